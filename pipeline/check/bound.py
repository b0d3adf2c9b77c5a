"""How far a result may be from float64. The one place where a tolerance is set."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Times the baseline's own error.
BASELINE_MULTIPLE = 4


@dataclass(frozen=True)
class Deviation:
    """Both figures are the largest absolute difference, over the reference's largest magnitude."""

    tensor: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return math.isfinite(self.error) and self.error <= self.allowed

    def __str__(self) -> str:
        if not math.isfinite(self.error):
            return f"{self.tensor} is missing, has the wrong shape, or holds NaN or infinity"
        return f"{self.tensor} is off by {self.error:.2g} of its largest value, and {self.allowed:.2g} is allowed"


def deviation(name: str, got: Tensor | None, baseline: Tensor, exact: Tensor, terms: int) -> Deviation:
    """`terms` bounds the length of a sum. A plain loop's rounding grows as its square root, like a random walk."""
    scale = _largest(exact) or 1.0
    rounding = torch.finfo(baseline.dtype).eps * math.sqrt(terms)
    baseline_error = _largest(baseline.double() - exact) / scale
    allowed = max(rounding, BASELINE_MULTIPLE * baseline_error) if math.isfinite(baseline_error) else rounding
    if got is None or got.shape != exact.shape:
        return Deviation(name, math.nan, allowed)
    return Deviation(name, _largest(got.double() - exact) / scale, allowed)


def _largest(values: Tensor) -> float:
    return values.abs().max().item() if values.numel() else 0.0
