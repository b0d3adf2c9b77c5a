"""Opens the MLflow store: MLFLOW_TRACKING_URI, or mlflow.db in the current folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient

EXPERIMENT = "layerlab"


def uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"


@contextmanager
def experiment() -> Iterator[tuple[MlflowClient, str]]:
    """Held under a lock, since two processes that create the database together corrupt its migration."""
    address = uri()
    is_file = address.startswith("sqlite:///")
    database = Path(address.removeprefix("sqlite:///") if is_file else "mlflow.db").resolve()
    with FileLock(database.with_name(database.name + ".lock")):
        # MLflow caches a store by its URI, so a relative one would outlive a change of folder.
        client = MlflowClient(f"sqlite:///{database}" if is_file else address)
        found = client.get_experiment_by_name(EXPERIMENT)
        if found is None:
            artifacts = (database.parent / "mlruns" / EXPERIMENT).as_uri() if is_file else None
            tags = {"mlflow.experimentKind": "custom_model_development"}
            yield client, client.create_experiment(EXPERIMENT, artifacts, tags)
            return
        if found.lifecycle_stage == "deleted":
            client.restore_experiment(found.experiment_id)
        yield client, found.experiment_id
