"""Self-contained HTML pages: styles and figures are embedded, so they work offline and in MLflow."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jinja2
import matplotlib
import seaborn
from matplotlib.figure import Figure

from pipeline import units

PALETTE = seaborn.color_palette("colorblind").as_hex()


@contextmanager
def plot_style() -> Iterator[None]:
    """Draw inside this. It leaves the caller's matplotlib settings as they were."""
    fixed: Any = {"svg.hashsalt": "layerlab", "text.parse_math": False, "figure.constrained_layout.use": True}
    with (
        seaborn.axes_style("whitegrid"),
        seaborn.plotting_context("notebook", font_scale=0.9),
        matplotlib.rc_context(fixed),
    ):
        yield


def embed(figure: Figure) -> str:
    """The figure as the `src` of an image."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def render(template: str, **values: Any) -> str:
    """Fills a template. Every value is escaped, so names from users' code and traces stay text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pipeline.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=units.duration, figure=units.figure, size=units.size)
    return environment.get_template(template).render(**values)
