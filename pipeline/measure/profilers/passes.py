"""Runs a profiled pass between two plain ones, to tell how much the profiler slowed it."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.measure.devices import Device
from pipeline.measure.loops import Pass
from pipeline.measure.marks import Mark, no_range
from pipeline.measure.profilers import chrome, cprofile, nvtx, pyspy

PASS_S = 1.5
MIN_STEPS = 2
BLAMED = 10


@dataclass(frozen=True)
class Profiler:
    record: Callable[[Device, Path], AbstractContextManager[Mark]]
    suffix: str | None
    blamed: Callable[[Path], list[dict[str, Any]]] | None = None
    require: Callable[[], object] | None = None
    samples: bool = False  # then it needs a long pass, however many steps that takes


PROFILERS = {
    "torch": Profiler(chrome.record, ".trace.json.gz"),
    "cprofile": Profiler(cprofile.record, ".prof", cprofile.blamed),
    "pyspy": Profiler(pyspy.record, ".speedscope.json", pyspy.blamed, pyspy.program, samples=True),
    "nvtx": Profiler(nvtx.record, None, require=nvtx.require_support),
}


def require(name: str) -> None:
    """Refuses a profiler that cannot work here, before the run spends its time."""
    if name in PROFILERS and (check := PROFILERS[name].require):
        check()


def profile(
    settings: dict[str, Any],
    device: Device,
    prepare: Callable[[int], Callable[[Mark], Pass]],
    step_s: float,
    stem: Path,
) -> dict[str, Any] | None:
    """`prepare(steps)` readies a pass, and what it returns runs it."""
    if settings["name"] not in PROFILERS:
        return None
    profiler = PROFILERS[settings["name"]]
    steps = max(round(PASS_S / step_s), MIN_STEPS)
    steps = steps if profiler.samples else min(steps, settings["steps"])
    path = stem.with_suffix(profiler.suffix or "")

    before, run = prepare(steps)(no_range), prepare(steps)
    with profiler.record(device, path) as mark:
        during = run(mark)
    plain_s = [before.total_s, prepare(steps)(no_range).total_s]
    found = {
        "profiler": settings["name"],
        "file": path.name if profiler.suffix else None,
        "steps": steps,
        "profiled_s": during.total_s,
        "unprofiled_s": plain_s,
        "slowdown": during.total_s / statistics.fmean(plain_s),
    }
    if profiler.blamed:
        found["blamed"] = sorted(profiler.blamed(path), key=lambda row: -row["share"])[:BLAMED]
    return found
