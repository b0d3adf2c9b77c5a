"""Turns Hydra overrides into a checked, plain dictionary, which is all that the other subpackages see."""
