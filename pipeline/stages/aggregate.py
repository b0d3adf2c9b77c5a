"""Mirrors the results and their pages into MLflow."""

from pathlib import Path

from pipeline.errors import exit_on_error
from pipeline.record import runs, speeds
from pipeline.record.folder import read_result
from pipeline.report.run_text import explanations
from pipeline.stages import layout
from pipeline.track import mirror


def main() -> None:
    results: dict[Path, list[Path]] = {}
    for size in layout.params()["inputs"]:
        results[layout.SPEEDS / size / speeds.INDEX] = [layout.REPORT]
        for model in layout.models():
            run = read_result(index := layout.run_folder(model, size) / runs.INDEX)
            results[index] = [layout.profile_page(run["name"], phase) for phase in explanations(run)]
    mirror.log_results(results)


if __name__ == "__main__":
    with exit_on_error():
        main()
