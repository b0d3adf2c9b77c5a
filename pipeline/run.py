"""python -m pipeline.run [KEY=VALUE ...]: check, train, evaluate and profile one model."""

import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from pipeline.config import composing, schema
from pipeline.errors import exit_on_error, say, show
from pipeline.record import runs
from pipeline.record.folder import claim_folder
from pipeline.report.run_text import summary


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors, and does not print them and exit with 1
    with exit_on_error(), composing.plain_errors():
        composing.check_sweep(sys.argv[1:])
        _job()


@hydra.main(config_path=f"pkg://{composing.PACKAGE}", config_name="config", version_base="1.3")
def _job(composed: DictConfig) -> None:
    config, launch = schema.validate(composed), HydraConfig.get()
    in_sweep = launch.mode == RunMode.MULTIRUN
    if config["out"] and not in_sweep:
        out = Path(config["out"]).expanduser()
    else:
        out = claim_folder(Path(config["out"] or "outputs").expanduser(), runs.name_of(config))
    say(f"Running {runs.name_of(config)}" + (f" ({' '.join(launch.overrides.task)})" if in_sweep else ""))
    run = runs.record_run(config, out)
    show(summary(run))
    say(f"Wrote {out / runs.INDEX}" + (f" and {out / 'report.html'}" if "report.html" in run["files"] else ""))
    if config["track"]:
        from pipeline.track import mirror  # MLflow takes seconds to import

        mirror.log_results({out / runs.INDEX: []})
    runs.raise_if_wrong(run)


if __name__ == "__main__":
    main()
