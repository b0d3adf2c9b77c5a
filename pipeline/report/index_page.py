"""reports/index.html: every model at every input size."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.report import index_figures as figures
from pipeline.report import run_text
from pipeline.report.page import embed, plot_style, render


@dataclass(frozen=True)
class Size:
    """The results at one input size. `runs` is keyed by model."""

    name: str
    speed: dict[str, Any]
    runs: dict[str, dict[str, Any]]

    def row(self, work: str, model: str) -> dict[str, Any]:
        return next(row for row in self.speed["speeds"] if (row["work"], row["model"]) == (work, model))


def write(sizes: list[Size], links: dict[tuple[str, str], str], path: Path) -> None:
    """`links` leads from a run's name and phase to the page of its profile."""
    with plot_style():
        drawn = {
            size.name: {
                "times": embed(figures.step_times(size.speed)),
                "speedups": embed(figures.speedups(size.speed)),
                "losses": embed(figures.losses(size.runs)),
                "accuracies": embed(figures.accuracies(size.runs)),
            }
            for size in sizes
        }
    path.write_text(render("index.html", sizes=sizes, figures=drawn, links=links, text=run_text), encoding="utf-8")
