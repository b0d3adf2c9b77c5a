"""What the stages share: params.yaml as config, and the paths that dvc.yaml declares."""

import shlex
from pathlib import Path
from typing import Any

import yaml

from pipeline.config.composing import compose
from pipeline.errors import BadInput

MODELS = ("builtin", "naive", "custom", "compiled")
FINGERPRINT, DATA, RUNS, SPEEDS, PLOTS = (
    Path("results", name) for name in ("fingerprint", "data", "runs", "speeds", "plots")
)
METRICS, REPORT, PROFILES = Path("results/metrics"), Path("reports/index.html"), Path("reports/profiles")

_KEYS = {name: name for name in ("data", "device", "sync", "profiler", "threads", "seed")} | {"epochs": "train.epochs"}


def params() -> dict[str, Any]:
    found = yaml.safe_load(Path("params.yaml").read_text(encoding="utf-8-sig"))
    expected = {*_KEYS, "inputs", "root", "overrides"}
    if odd := sorted(expected.symmetric_difference(found)):
        raise BadInput(f"params.yaml {'lacks' if odd[0] in expected else 'has the unknown key'} {odd[0]}")
    return found


def source_config(size: str) -> dict[str, Any]:
    """For the stages that read the original files."""
    root = (params()["root"] or {}).get(size)
    quoted = str(root).replace("'", "\\'")
    return _config(f"input={size}", f"data.root='{quoted}'" if root else "data.root=null")


def measuring_config(model: str, size: str) -> dict[str, Any]:
    return _config(f"model={model}", f"input={size}", f"data.prepared={DATA / size}", "report=false")


def run_folder(model: str, size: str) -> Path:
    return RUNS / f"{model}-{size}"


def profile_page(run_name: str, phase: str) -> Path:
    return PROFILES / f"{run_name}-{phase}.html"


def _config(*fixed: str) -> dict[str, Any]:
    given = params()
    knobs = [f"{key}={'null' if given[name] is None else given[name]}" for name, key in _KEYS.items()]
    extra = shlex.split(given["overrides"] or "")
    # dvc.yaml names the files of these groups, so a change here would escape it.
    if taken := {override.partition("=")[0] for override in extra} & {"model", "input", "net", "data.root"}:
        raise BadInput(f"`overrides` in params.yaml cannot set {min(taken)}, which the stages choose")
    return compose([*knobs, *extra, *fixed])
