"""Intervals and verdicts. The unit of replication is the process: samples within one share its memory layout."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, median, stdev
from typing import Any

MIN_PROCESSES = 5
GC_SHARE = 0.1


def estimate(values: Sequence[float]) -> dict[str, float]:
    """From one positive value a process: the centre and 95% t interval of their logarithms.

    The centre is the geometric mean, which estimates the median of a log-normal quantity.
    """
    from scipy.special import stdtrit  # workers use this module too, and may lack SciPy

    if len(values) < MIN_PROCESSES:
        raise ValueError(f"an interval needs at least {MIN_PROCESSES} processes, not {len(values)}")
    logs = [math.log(value) for value in values]
    centre, half = fmean(logs), stdtrit(len(logs) - 1, 0.975) * stdev(logs) / math.sqrt(len(logs))
    return {"median": math.exp(centre), "low": math.exp(centre - half), "high": math.exp(centre + half)}


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """One process's ratio. Each round is divided by its own partner, so slow drift cancels."""
    return math.exp(median(math.log(a / b) for a, b in zip(numerators, denominators, strict=True)))


def call_s(side: dict[str, Any]) -> float:
    """One process's time for a call, from a side's interleaved samples."""
    return (fmean if _collects(side) else median)(side["call_s"])


def ratio_of(numerator: dict[str, Any], denominator: dict[str, Any]) -> float:
    if _collects(numerator) or _collects(denominator):
        return call_s(numerator) / call_s(denominator)
    return paired_ratio(numerator["call_s"], denominator["call_s"])


def _collects(side: dict[str, Any]) -> bool:
    """A median would drop a side's rare, long garbage collections as noise, but they are its own cost."""
    return side["counters"]["gc_s"] > GC_SHARE * side["calls"] * sum(side["call_s"])


def verdict(ratio: dict[str, float]) -> str:
    """`ratio` is the candidate's time over the baseline's."""
    if ratio["low"] >= 1 / 1.1 and ratio["high"] <= 1.1:
        return "same"
    if ratio["low"] > 1.05:
        return "slower"
    return "faster" if ratio["high"] < 1 / 1.05 else "unclear"


def proportion_interval(share: float, count: int) -> dict[str, float]:
    """The share, with Wilson's 95% interval."""
    z = NormalDist().inv_cdf(0.975)
    centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
    half = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return {"median": share, "low": centre - half, "high": centre + half}
