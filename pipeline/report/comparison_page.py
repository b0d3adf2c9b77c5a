"""report.html of a comparison, drawn from the stored result alone."""

from pathlib import Path
from typing import Any

import seaborn
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from pipeline.report import comparison_text, explanation_figures
from pipeline.report.explanation_text import micros, signed
from pipeline.report.page import PALETTE, embed, plot_style, render

_DARK, _LIGHT = "#26303d", "#b9c2cd"


def write(result: dict[str, Any], path: Path) -> None:
    figures = {}
    if result["verdict"] != "wrong":
        ops = {"layers": [{"name": name, "caused_us": time} for name, time in result["gap"]["ops_us"].items()]}
        with plot_style():
            figures = {
                "processes": embed(_processes(result)),
                "waterfall": embed(_waterfall(result)),
                "ops": embed(explanation_figures.layer_changes(ops)),
                "sweep": embed(_sweep(result["sweep"]["points"])) if result["sweep"] else "",
            }
    page = render("comparison.html", result=result, figures=figures, text=comparison_text, signed=signed)
    path.write_text(page, encoding="utf-8")


def _processes(result: dict[str, Any]) -> Figure:
    blocks = [
        (number, name, 1e3 * time)
        for number, process in enumerate(result["samples"], 1)
        for name in ("baseline", "candidate")
        for time in process[name]["call_s"]
    ]
    drawn = Figure((5, 3.2))
    axes = drawn.subplots()
    process, side, time = zip(*blocks, strict=True)
    seaborn.stripplot(x=process, y=time, hue=side, palette=[PALETTE[7], PALETTE[0]], dodge=True, size=3, ax=axes)
    axes.set(xlabel="fresh process", ylabel="time for one call (ms)", ylim=(0, None))
    seaborn.move_legend(axes, "lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, markerscale=2)
    return drawn


def _waterfall(result: dict[str, Any]) -> Figure:
    start, end = (1e6 * result["time_s"][name]["median"] for name in ("baseline", "candidate"))
    bars, reached = [("baseline", 0.0, start, _DARK, micros(start))], start
    steps = {owner: time for owner, time in result["gap"]["ledger_us"].items() if time}
    for name, time in (steps | {"profiler overhead": result["gap"]["profiler_overhead_us"]}).items():
        bars.append((name, reached, time, explanation_figures.OWNER_COLOURS.get(name, _LIGHT), signed(time)))
        reached += time
    bars.append(("candidate", 0.0, end, _DARK, micros(end)))
    drawn = Figure((5, 1 + 0.32 * len(bars)))
    axes = drawn.subplots()
    for row, (_, left, width, colour, label) in enumerate(bars):
        axes.barh(row, width / 1e3, left=left / 1e3, color=colour, linewidth=0)
        axes.annotate(label, (max(left, left + width) / 1e3, row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(bars)), [bar[0] for bar in bars])
    axes.set(xlabel="time for one call (ms)", xlim=(0, 1.4e-3 * max(max(bar[1], bar[1] + bar[2]) for bar in bars)))
    axes.invert_yaxis()
    axes.grid(False)
    return drawn


def _sweep(points: list[dict[str, Any]]) -> Figure:
    (name,) = points[0]["sizes"]
    sizes = [point["sizes"][name] for point in points]
    low, centre, high = ([point["ratio"][key] for point in points] for key in ("low", "median", "high"))
    drawn = Figure((5, 3.2))
    axes = drawn.subplots()
    seaborn.lineplot(x=sizes, y=centre, marker="o", color=PALETTE[0], ax=axes)
    axes.fill_between(sizes, low, high, color=PALETTE[0], alpha=0.2, linewidth=0)
    axes.axhline(1, color=_DARK, linestyle="--")
    axes.set(xscale="log", xlabel=f"{name} (log scale)", ylabel="candidate's time over baseline's", ylim=(0, None))
    axes.set_xticks(sizes)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    return drawn
