"""Draws the report, and writes DVC's metrics and plots, from the stored results."""

from typing import Any

import pandas

from pipeline.errors import BadInput, exit_on_error
from pipeline.record import machine, runs, speeds
from pipeline.record.folder import read_result, write_json
from pipeline.report import explanation_page, index_page
from pipeline.report.run_text import explanations
from pipeline.stages import layout
from pipeline.track import fields


def main() -> None:
    sizes = [_read(size) for size in layout.params()["inputs"]]
    for folder in (layout.PROFILES, layout.PLOTS):
        folder.mkdir(parents=True, exist_ok=True)
    _write_dvc_files(sizes)
    links = {}
    for run in (run for size in sizes for run in size.runs.values()):
        for phase, explanation in explanations(run).items():
            page = layout.profile_page(run["name"], phase)
            explanation_page.write(explanation | {"trace": f"{run['name']}, {phase}"}, page)
            links[run["name"], phase] = page.relative_to(layout.REPORT.parent).as_posix()
    index_page.write(sizes, links, layout.REPORT)


def _read(size: str) -> index_page.Size:
    found = index_page.Size(
        size,
        read_result(layout.SPEEDS / size / speeds.INDEX),
        {model: read_result(layout.run_folder(model, size) / runs.INDEX) for model in layout.MODELS},
    )
    here = machine.describe()["machine_id"]
    for result in (found.speed, *found.runs.values()):
        if result["environment"]["machine_id"] != here:  # `dvc repro -s` skips the fingerprint
            raise BadInput(f"{result['name']} was measured on another machine; run the whole `dvc repro`")
    return found


def _write_dvc_files(sizes: list[index_page.Size]) -> None:
    metrics: dict[str, Any] = {}
    speedups = []
    for size in sizes:
        metrics[size.name] = {model: fields.run_metrics(run) for model, run in size.runs.items()}
        for row in size.speed["speeds"]:
            if "speedup" in row:
                metrics[size.name][row["model"]][f"{row['work']}_speedup"] = row["speedup"]["median"]
                speedups.append(
                    {"case": f"{size.name} {row['work']} {row['model']}", "speedup": row["speedup"]["median"]}
                )
        losses = pandas.DataFrame({model: run["train"]["loss"] for model, run in size.runs.items()})
        losses.to_csv(layout.PLOTS / f"loss-{size.name}.csv", index_label="step")
    pandas.DataFrame(speedups).to_csv(layout.PLOTS / "speedups.csv", index=False)
    write_json(layout.METRICS, metrics)


if __name__ == "__main__":
    with exit_on_error():
        main()
