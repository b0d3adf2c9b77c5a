"""The figures of an explanation. Call them inside `plot_style`."""

from typing import Any

import numpy as np
import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pipeline.report.explanation_text import micros, shorten, signed, top_rows
from pipeline.report.page import PALETTE

_BLUE, _ORANGE, _GREEN, _RED, _VIOLET, _BROWN, _PINK, _GREY, _YELLOW, _SKY = PALETTE
OWNER_COLOURS = {
    "kernel": _BLUE,
    "copy": _SKY,
    "setup": _VIOLET,
    "allocation": _BROWN,
    "gc": _PINK,
    "data": _GREEN,
    "wait": _RED,
    "launch": _YELLOW,
    "operator": _ORANGE,
    "python": _GREY,
}
# Rows mix owners, so they take none of the owners' colours.
_LIGHT, _DARK = "#b9c2cd", "#26303d"
_WIDTH_IN = 5.0
_LABEL_LENGTH = 26
ROWS = 10


def owners(ledger_us: dict[str, float], *, change: bool = False) -> Figure:
    times = {owner: time for owner, time in ledger_us.items() if time}
    return _bars(times, [OWNER_COLOURS[owner] for owner in times], change)


def layer_changes(difference: dict[str, Any]) -> Figure:
    rows = [row for row in difference["layers"] if row["caused_us"]]
    times = {row["name"]: row["caused_us"] for row in rows[:ROWS]}
    if rest := rows[ROWS:]:
        times[f"{len(rest):,} other rows"] = sum(row["caused_us"] for row in rest)
    return _bars(times, [_DARK] * len(times), change=True)


def billed_and_caused(explanation: dict[str, Any]) -> Figure:
    rows = top_rows(explanation, ROWS)
    times = [row[key] for key in ("billed_us", "caused_us") for row in rows]
    unit, size = _unit(max(times))
    figure, axes = _canvas(1.2 + 0.36 * len(rows))
    seaborn.barplot(
        x=np.array(times) / size,
        y=[*range(len(rows))] * 2,
        hue=["billed"] * len(rows) + ["caused"] * len(rows),
        palette=[_LIGHT, _DARK],
        orient="y",
        errorbar=None,
        ax=axes,
    )
    axes.set_yticks(range(len(rows)), [_label(row["name"]) for row in rows])
    axes.set(xlabel=f"time ({unit})", ylabel=None)
    seaborn.move_legend(axes, "lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return figure


def timeline(explanation: dict[str, Any], *, narrow: bool = False) -> Figure:
    """The owners' shares over time, under a strip that marks the waits."""
    start, wall, bins = explanation["start_us"], explanation["wall_us"], explanation["timeline_us"]
    unit, size = _unit(start + wall)
    times = np.array(list(bins.values()))
    edges = np.linspace(start, start + wall, times.shape[1] + 1) / size
    figure, axes = _canvas(4.2) if narrow else _canvas(3.6, width_in=10)
    floor = np.zeros(times.shape[1])
    for owner, share in zip(bins, 100 * times / (wall / times.shape[1]), strict=True):
        axes.stairs(floor + share, edges, baseline=floor, fill=True, color=OWNER_COLOURS[owner], label=owner, lw=0)
        floor = floor + share
    if spans := [(wait["start_us"] / size, wait["duration_us"] / size) for wait in explanation["waits"]]:
        label = "host blocked" if len(spans) == explanation["wait_count"] else "longest waits"
        axes.broken_barh(spans, (103, 5), facecolor=_DARK, edgecolor=_DARK, lw=0.3, label=label)
    if 1 < len(explanation["steps"]) <= 50:
        starts = [step["start_us"] / size for step in explanation["steps"]]
        axes.vlines(starts, 0, 100, color="black", linestyle="dotted", lw=1.2, label="step begins")
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, 110 if spans else 100), yticks=range(0, 101, 25))
    axes.set(xlabel=f"time from the trace's first event ({unit})", ylabel="share of the time (%)")
    axes.grid(False)
    figure.legend(loc="outside upper center", ncols=3 if narrow else 6, frameon=False)
    return figure


def _bars(times_us: dict[str, float], colours: list[str], change: bool) -> Figure:
    values = list(times_us.values())
    unit, size = _unit(max(map(abs, values)))
    figure, axes = _canvas(0.9 + 0.3 * len(values))
    bars = axes.barh(range(len(values)), np.array(values) / size, color=colours)
    axes.bar_label(bars, [(signed if change else micros)(value) for value in values], padding=3, fontsize="small")
    axes.set_yticks(range(len(values)), [_label(name) for name in times_us])
    low, high = min(*values, 0) / size, max(*values, 0) / size
    room = (high - low) * (0.6 if low < 0 < high else 0.3)  # for the figures beside the bars
    axes.set(xlim=(low - room * (low < 0), high + room * (high > 0)), ylim=(len(values) - 0.4, -0.6))
    axes.set_xlabel(f"{'difference in time' if change else 'time'} ({unit})")
    axes.grid(False, axis="y")
    return figure


def _canvas(height_in: float, width_in: float = _WIDTH_IN) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width_in, height_in))
    return figure, figure.subplots()


def _unit(largest_us: float) -> tuple[str, float]:
    return ("s", 1e6) if largest_us >= 2e6 else ("ms", 1e3) if largest_us >= 2e3 else ("µs", 1.0)


def _label(name: str) -> str:
    return shorten("".join(letter if letter.isprintable() else "?" for letter in name), _LABEL_LENGTH)
