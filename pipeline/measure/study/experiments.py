"""Changes one thing and times both sides again. If the gap closes, that thing caused it."""

import ctypes
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pipeline.errors import LayerlabError
from pipeline.load.pairs import Pair
from pipeline.measure.calls import Call, Feed
from pipeline.measure.duel import time_calls
from pipeline.measure.interleave import interleave
from pipeline.measure.statistics import call_s

BUDGET_S = 0.35
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def retime(pair: Pair, calls: dict[str, Call]) -> dict[str, float]:
    return {name: call_s(side) for name, side in time_calls(pair, calls, BUDGET_S).items()}


def by_phase(pair: Pair, calls: dict[str, Call]) -> dict[str, dict[str, float]]:
    """Whole calls and their forward halves, interleaved together."""
    sides = {f"whole {name}": call for name, call in calls.items()}
    timed = interleave(
        {**sides, **{f"forward {name}": call.forward for name, call in calls.items()}},
        pair.device.synchronize,
        2 * BUDGET_S,
        seed=0,
        around=lambda key: calls[key.split()[1]].running(),
    )
    return {part: {name: call_s(timed[f"{part} {name}"]) for name in calls} for part in ("whole", "forward")}


def keep_freed_memory() -> bool:
    """From here on glibc reuses freed memory, so fresh buffers cost no page faults. It cannot be undone."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    return bool(mallopt and mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, 2**31 - 1))


@contextmanager
def one_thread(pair: Pair) -> Iterator[None]:
    """Also holds a layer that sets the thread count itself to one."""
    owners: list[Any] = [pair, *pair.sides.values()]
    set_threads, before = torch.set_num_threads, [(owner, owner.threads) for owner in owners]
    set_threads(1)
    torch.set_num_threads = lambda _: None  # type: ignore[assignment]
    for owner, _ in before:
        owner.threads = 1
    try:
        yield
    finally:
        torch.set_num_threads = set_threads
        for owner, threads in before:
            owner.threads = threads
        set_threads(pair.threads)


@contextmanager
def subnormals_flushed() -> Iterator[None]:
    """For the calling thread only, so use it inside `one_thread`."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def new_shapes(pair: Pair) -> list[dict[str, Any]]:
    """Each side's first call on two batch sizes that it has not seen, beside its later ones."""
    found = []
    for batch in (pair.inputs.batch + 2, pair.inputs.batch + 4) if pair.inputs.batch else ():
        feed, row = Feed(pair, batch), {}
        try:
            for name in ("baseline", "candidate"):
                call = Call(pair.sides[name], feed)
                row[name] = {
                    "first_call_s": call.first(),
                    "later_call_s": statistics.median(call.first() for _ in range(3)),
                }
        except LayerlabError:  # a side is tied to its shape
            return []
        found.append({"batch": batch, **row})
    return found
