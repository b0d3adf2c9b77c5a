"""What each call into the device's runtime really did. The name alone does not tell."""

from dataclasses import dataclass

import numpy as np

from pipeline.trace.context import Context
from pipeline.trace.intervals import Coverage, Ints, Mask, find, is_first, pick
from pipeline.trace.model import Trace
from pipeline.trace.roles import CALLS, Role

# A call that only queues work returns in some tens of microseconds at most.
BLOCKED_NS = 200_000
INITIALISING_NS = 2_000_000
LOADING_NS = 250_000_000  # too long for a free or a query to be doing only that
DEEP_QUEUE = 256  # drivers hold about a thousand launches


@dataclass(frozen=True)
class Calls:
    launch: Ints  # for each piece of device work: the host event that queued it
    # The rest have an entry for each host event.
    work: Ints  # the first piece of work that it queued
    waits: Mask  # blocks until the device has caught up
    held: Mask  # a launch or a free that a busy device held up
    initialises: Mask  # hides a first use


def calls_of(trace: Trace, context: Context) -> Calls:
    host, device = trace.host, trace.work
    ids = np.where(host.has(*CALLS), host.correlation, -1)
    launch, work = find(ids, device.correlation), find(device.correlation, ids)

    # The cpu_async queue has no limit and loads nothing: a slow call there only lost the GIL.
    slow = host.has(*CALLS) & (host.duration >= BLOCKED_NS) & (trace.device != "cpu_async")
    busy = Coverage(device.start, device.end).within(host.start, host.end)
    profiler = host.take(host.has(Role.PROFILER))
    profiling = Coverage(profiler.start, profiler.end).within(host.start, host.end)
    slow &= 2 * profiling < host.duration

    # An "async" copy has blocked if its transfer was already under way when it returned.
    under_way = pick(device.start, work) < host.end
    pageable = pick(trace.named(device, "Pageable"), work, False)
    on_device = pick(trace.named(device, "DtoD", "PtoP"), work, False)
    waits = host.has(Role.SYNC) | host.has(Role.ASYNC_COPY) & under_way & (pageable | slow & ~on_device)

    queued = np.sort(host.start[launch[launch >= 0]])
    pending = np.searchsorted(queued, host.start) - np.searchsorted(np.sort(device.end[launch >= 0]), host.start)
    can_be_held = host.has(Role.FREE, Role.ASYNC_COPY) | host.has(Role.LAUNCH) & (pending >= DEEP_QUEUE)
    held = slow & ~waits & can_be_held & (2 * busy >= host.duration)

    idle = np.where(slow & ~waits & ~held, host.duration - busy, 0)
    return Calls(launch, work, waits, held, _first_uses(trace, context, work, idle))


def _first_uses(trace: Trace, context: Context, work: Ints, idle: Ints) -> Mask:
    """Of the calls that stalled beside an idle device, those that did so because something was new."""
    host, stalled = trace.host, idle >= INITIALISING_NS
    if not stalled.any():
        return stalled
    first_call = is_first(host.name, host.start)
    # A kernel's code is loaded by its first launch. A graph's launch is slow every time.
    new_kernel = (work >= 0) & is_first(pick(trace.work.name, work), host.start)
    found = stalled & host.has(Role.LAUNCH) & (first_call | new_kernel) & ~trace.named(host, "Graph")

    # Libraries create their handles behind a free or a query, in the first op that needs them.
    # A stall that comes back in later ops of that name is no initialisation.
    others = np.flatnonzero(stalled & host.has(Role.FREE, Role.QUERY))
    op = pick(context.op, context.cells.middle(others))
    is_new = np.where(op >= 0, pick(first_call, op, False), first_call[others])
    site = host.name[others].astype(np.int64) * (len(trace.names) + 1) + pick(host.name, op)
    later_sites, repeats = np.unique(site[~is_new], return_counts=True)
    found[others] = is_new & ~np.isin(site, later_sites[repeats > 1])

    before_any_work = host.end <= trace.work.start.min(initial=trace.end)
    found |= stalled & host.has(Role.MALLOC) & first_call & before_any_work
    return found | stalled & host.has(Role.FREE, Role.QUERY) & (idle >= LOADING_NS)
