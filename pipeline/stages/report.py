"""Draws the report, and writes DVC's metrics and plots, from the stored results."""

import pandas

from pipeline.errors import BadInput, exit_on_error
from pipeline.record import machine, runs, speeds
from pipeline.record.folder import read_result, write_json
from pipeline.report import explanation_page, index_page
from pipeline.report.run_text import WORK, explanations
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
        {model: read_result(layout.run_folder(model, size) / runs.INDEX) for model in layout.models()},
    )
    here = machine.describe()["machine_id"]
    for result in (found.speed, *found.runs.values()):
        if result["environment"]["machine_id"] != here:  # `dvc repro -s` skips the fingerprint
            raise BadInput(f"{result['name']} was measured on another machine; run the whole `dvc repro`")
    return found


def _write_dvc_files(sizes: list[index_page.Size]) -> None:
    speedups = []
    for size in sizes:
        for model, run in size.runs.items():
            ratios = {work: size.row(work, model).get("speedup", {"median": 1.0})["median"] for work in WORK}
            speedups += [{"case": f"{size.name} {work} {model}", "speedup": ratio} for work, ratio in ratios.items()]
            metrics = fields.run_metrics(run) | {f"{work}_speedup": ratio for work, ratio in ratios.items()}
            write_json(layout.METRICS / f"{size.name}-{model}.json", metrics)
        losses = pandas.DataFrame({model: run["train"]["loss"] for model, run in size.runs.items()})
        losses.to_csv(layout.PLOTS / f"loss-{size.name}.csv", index_label="step")
    pandas.DataFrame(speedups).to_csv(layout.PLOTS / "speedups.csv", index=False)


if __name__ == "__main__":
    with exit_on_error():
        main()
