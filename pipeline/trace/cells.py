"""Each host thread's time, cut wherever one of its events starts or ends.

No call tree is built, because real events do not nest: a range opens inside the Python function
that enters it, and runtime calls are timed on another clock than ops.
"""

import numpy as np

from pipeline.trace.intervals import Ints, Mask, distinct, highest, pick
from pipeline.trace.model import Trace


class Cells:
    def __init__(self, trace: Trace) -> None:
        self.host, self._span = trace.host, trace.end + 1
        start, end = (self._key(self.host.thread, time) for time in (self.host.start, self.host.end))
        self._edges = distinct(start, end)
        self.thread, self.start = np.divmod(self._edges, self._span)
        # A thread's last edge opens a cell of no length, which nothing covers.
        self.end = np.where(np.roll(self.thread, -1) == self.thread, np.roll(self.start, -1), 0)
        self.end = np.maximum(self.end, self.start)
        # Each event covers the cells from `first` up to, and without, `last`.
        self.first, self.last = np.searchsorted(self._edges, start), np.searchsorted(self._edges, end)

    def __len__(self) -> int:
        return len(self._edges)

    def at(self, thread: Ints, time: Ints) -> Ints:
        cell = np.searchsorted(self._edges, self._key(thread, time), side="right") - 1
        return np.where(pick(self.thread, cell) == thread, cell, -1)

    def middle(self, events: Ints) -> Ints:
        """The cell halfway through each event, where a skew between clocks matters least."""
        time = (pick(self.host.start, events) + pick(self.host.end, events)) // 2
        return np.where(events >= 0, self.at(pick(self.host.thread, events), time), -1)

    def innermost(self, chosen: Mask) -> Ints:
        """For each cell, the chosen event over it that started last."""
        events = np.flatnonzero(chosen)
        return self.highest(events, events)

    def outermost(self, chosen: Mask) -> Ints:
        events = np.flatnonzero(chosen)
        return pick(events[::-1], self.highest(events[::-1], np.arange(len(events))))

    def highest(self, events: Ints, value: Ints) -> Ints:
        return highest(self.first[events], self.last[events], value, len(self))

    def _key(self, thread: Ints, time: Ints) -> Ints:
        return thread.astype(np.int64) * self._span + time
