"""Checks, measures and explains models. Importing it imports nothing heavy."""
