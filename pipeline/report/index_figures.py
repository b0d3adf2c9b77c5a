"""The figures of reports/index.html. A model has one colour throughout."""

import itertools
from collections.abc import Iterable
from typing import Any

import pandas
import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from pipeline.measure.statistics import proportion_interval
from pipeline.report.page import PALETTE
from pipeline.report.run_text import WORK
from pipeline.units import duration, figure

_KNOWN = {"builtin": PALETTE[7], "naive": PALETTE[3], "custom": PALETTE[0], "compiled": PALETTE[2]}
_SPARE = [PALETTE[number] for number in (4, 1, 5, 9, 6, 8)]
WIDTH = 5.0


def _colours(models: Iterable[str]) -> dict[str, str]:
    spare = itertools.cycle(_SPARE)
    return {model: _KNOWN.get(model) or next(spare) for model in models}


def step_times(speed: dict[str, Any]) -> Figure:
    drawn, panels = _by_work(speed, "time_s", 1e3, duration)
    panels[-1].set_xlabel("time for one batch (ms, log scale)")
    return drawn


def speedups(speed: dict[str, Any]) -> Figure:
    drawn, panels = _by_work(speed, "speedup", 1, lambda value: f"{figure(value)}x")
    for axes in panels:
        axes.axvline(1, color=_KNOWN["builtin"], linestyle="--", zorder=1)
    panels[-1].set_xlabel("builtin's time over the model's (log scale)")
    return drawn


def losses(runs: dict[str, dict[str, Any]]) -> Figure:
    table = pandas.DataFrame({model: run["train"]["loss"] for model, run in runs.items()}, dtype=float)
    window = max(len(table) // 50, 1)
    drawn = Figure((WIDTH, 3))
    axes = drawn.subplots()
    seaborn.lineplot(table.rolling(window).mean(), palette=_colours(runs), ax=axes)
    axes.set(xlabel="step" + (f" (mean of the last {window})" if window > 1 else ""), ylabel="cross-entropy (nats)")
    axes.set_ylim(bottom=0)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    return drawn


def accuracies(runs: dict[str, dict[str, Any]]) -> Figure:
    drawn = Figure((WIDTH, 3))
    axes = drawn.subplots()
    points = {
        model: proportion_interval(run["eval"]["accuracy"], run["data"]["eval_images"])
        for model, run in runs.items()
        if run["eval"]["accuracy"] is not None
    }
    _intervals(axes, points, 100, lambda value: f"{value:.1%}")
    axes.set_xlabel("held-out images classified correctly (%)")
    return drawn


def _by_work(speed: dict[str, Any], key: str, scale: float, label: Any) -> tuple[Figure, list[Axes]]:
    drawn = Figure((WIDTH, 4.2))
    panels = list(drawn.subplots(len(WORK), sharex=True))
    for axes, (work, title) in zip(panels, WORK.items(), strict=True):
        axes.set_xscale("log")
        rows = [row for row in speed["speeds"] if row["work"] == work and key in row]
        _intervals(axes, {row["model"]: row[key] for row in rows}, scale, label)
        axes.set_title(title, loc="left")
    panels[-1].xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    panels[-1].xaxis.set_minor_formatter(NullFormatter())
    return drawn, panels


def _intervals(axes: Axes, points: dict[str, dict[str, float]], scale: float, label: Any) -> None:
    """One row a model: a dot, its interval, and its value in words."""
    colours = _colours(points)
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    for row, (model, point) in enumerate(points.items()):
        low, centre, high = (scale * point[key] for key in ("low", "median", "high"))
        axes.plot([low, high], [row, row], color=colours[model], marker="|", markersize=10, markeredgewidth=1.5)
        seaborn.scatterplot(x=[centre], y=[row], color=colours[model], s=45, zorder=3, ax=axes)
        axes.annotate(
            label(point["median"]), (high, row), (7, 0), textcoords="offset points", va="center", bbox=backing
        )
    axes.set_yticks(range(len(points)), list(points))
    axes.set_ylim(len(points) - 0.4, -0.6)
    axes.grid(False, axis="y")
    axes.margins(x=0.28)
