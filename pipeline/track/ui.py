"""Starts a light MLflow server on loopback."""

import argparse
import os
import sys

from pipeline.errors import exit_on_error, without_credentials
from pipeline.track import store


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="layerlab ui", description="Browse the runs in MLflow.")
    parser.add_argument("--port", type=int, default=5000)
    port = parser.parse_args(argv).port
    with exit_on_error():
        with store.experiment() as (_, experiment):
            # Without the last part, MLflow opens on an empty page of GenAI traces.
            page = f"/#/experiments/{experiment}/runs?workflowType=machine_learning"
        if store.uri().startswith("http"):
            print(f"The runs are at {without_credentials(store.uri()).rstrip('/')}{page}")
            return
        print(f"Open http://127.0.0.1:{port}{page} once the server has started", flush=True)
        command = [
            sys.executable,
            "-m",
            "mlflow",
            "server",
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
            "--workers",
            "1",
        ]
        light = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": store.uri()}
        os.execve(sys.executable, command, os.environ | light)
