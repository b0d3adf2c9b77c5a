"""Logs result folders as MLflow runs, each once."""

import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, ViewType

from pipeline.errors import say, without_credentials
from pipeline.record.folder import read_result
from pipeline.report.run_text import hardware
from pipeline.track import fields, store

HASH_TAG = "layerlab.result"


def log_results(results: dict[Path, list[Path]]) -> None:
    """Each result's index file maps to pages that were drawn from it later, which replace earlier drawings.

    The results are already on disk, so a store that fails is a warning.
    """
    try:
        with store.experiment() as (client, experiment):
            added = sum(_log(client, experiment, index, pages) for index, pages in results.items())
    except Exception as error:
        reason = without_credentials(str(error)).strip().partition("\n")[0][:300]
        say(f"warning: the result is kept, but MLflow at {without_credentials(store.uri())} failed: {reason}")
    else:
        say(f"MLflow: {added} new and {len(results) - added} known, in {without_credentials(store.uri())}")


def _log(client: MlflowClient, experiment: str, index: Path, pages: list[Path]) -> bool:
    result, digest = read_result(index), hashlib.sha256(index.read_bytes()).hexdigest()
    known = client.search_runs([experiment], f"tags.`{HASH_TAG}` = '{digest}'", ViewType.ALL)
    whole = [run.info for run in known if run.info.status == "FINISHED"]
    active = [run.info for run in known if run.info.lifecycle_stage == "active"]
    for info in active:
        if info.status != "FINISHED":  # logging was cut short
            client.delete_run(info.run_id)
    # A whole run that the user deleted stays deleted.
    targets = (
        [info.run_id for info in whole if info in active]
        if whole
        else [_create(client, experiment, index, result, digest)]
    )
    for run_id in targets:
        for page in pages:
            client.log_artifact(run_id, str(page))
    return not whole


def _create(client: MlflowClient, experiment: str, index: Path, result: dict[str, Any], digest: str) -> str:
    environment, data = result["environment"], result["data"]
    created = int(datetime.fromisoformat(result["created"]).timestamp() * 1000)
    tags = {HASH_TAG: digest, "hardware": hardware(environment), "mlflow.source.name": "layerlab"}
    if environment["commit"]:
        tags["mlflow.source.git.commit"] = environment["commit"]
    run_id = client.create_run(experiment, created, tags, result["name"]).info.run_id

    is_speed = "speeds" in result
    scalars = fields.speed_metrics(result) if is_speed else fields.run_metrics(result) | fields.cost_metrics(result)
    series = {name: [value] for name, value in scalars.items()} | fields.curves(result)
    client.log_batch(
        run_id,
        [Metric(name, value, created, step) for name, values in series.items() for step, value in enumerate(values)],
        [Param(key, value) for key, value in fields.params(result["config"])],
    )
    source = Dataset(data["name"], data["sha256"][:16], "code", json.dumps({"tags": {}}), profile=json.dumps(data))
    client.log_inputs(run_id, [DatasetInput(source)])
    for name in [index.name, *result["files"]]:
        client.log_artifact(run_id, str(index.parent / name))
    client.set_terminated(run_id, "FINISHED", created + int(1000 * result["duration_s"]))
    return run_id
