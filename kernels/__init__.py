"""Convolution and dense kernels in C++, built at first use and registered as torch ops."""

from kernels.build import BuildError
from kernels.registry import RUNGS, load

__all__ = ["RUNGS", "BuildError", "load"]
