"""Plain networks, the custom layers, and `convert`, which swaps one for the other."""

from models.conversion import convert
from models.lenet import LeNet

__all__ = ["LeNet", "convert"]
