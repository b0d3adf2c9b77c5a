"""What the stages share: params.yaml as config, and the paths that dvc.yaml declares."""

import shlex
from pathlib import Path
from typing import Any

import yaml

from pipeline.config.composing import compose
from pipeline.errors import BadInput

FINGERPRINT, DATA, RUNS, SPEEDS, PLOTS = (
    Path("results", name) for name in ("fingerprint", "data", "runs", "speeds", "plots")
)
METRICS, REPORT, PROFILES = Path("results/metrics"), Path("reports/index.html"), Path("reports/profiles")

_KEYS = {name: name for name in ("net", "data", "device", "sync", "profiler", "threads", "seed")} | {
    "epochs": "train.epochs"
}


def params() -> dict[str, Any]:
    found = yaml.safe_load(Path("params.yaml").read_text(encoding="utf-8-sig"))
    expected = {*_KEYS, "inputs", "torch", "kernels", "own", "root", "overrides"}
    if odd := sorted(expected.symmetric_difference(found)):
        raise BadInput(f"params.yaml {'lacks' if odd[0] in expected else 'has the unknown key'} {odd[0]}")
    return found


def models() -> list[str]:
    """The baseline comes first."""
    given = params()
    if not all(isinstance(own, dict) and own.keys() == {"name", "old", "new"} for own in given["own"]):
        raise BadInput("each entry of `own` in params.yaml needs a name, old and new")
    others = [name for name in given["torch"] if name != "builtin"]
    names = ["builtin", *given["kernels"], *others, *(own["name"] for own in given["own"])]
    if "builtin" not in given["torch"] or len(set(names)) != len(names) or len(names) < 2:
        raise BadInput("params.yaml must list builtin under `torch`, at least one other model, and no name twice")
    return names


def source_config(size: str) -> dict[str, Any]:
    """For the stages that read the original files."""
    root = (params()["root"] or {}).get(size)
    return _config(f"input={size}", f"data.root={_quoted(root) if root else 'null'}")


def measuring_config(model: str, size: str) -> dict[str, Any]:
    own = next((own for own in params()["own"] if own["name"] == model), None)
    chosen = (
        ["model=own", *(f"model.{key}={_quoted(value)}" for key, value in own.items())] if own else [f"model={model}"]
    )
    return _config(*chosen, f"input={size}", f"data.prepared={DATA / size}", "report=false")


def run_folder(model: str, size: str) -> Path:
    return RUNS / f"{model}-{size}"


def profile_page(run_name: str, phase: str) -> Path:
    return PROFILES / f"{run_name}-{phase}.html"


def _quoted(value: object) -> str:
    return "'" + str(value).replace("'", "\\'") + "'"


def _config(*fixed: str) -> dict[str, Any]:
    given = params()
    knobs = [f"{key}={'null' if given[name] is None else given[name]}" for name, key in _KEYS.items()]
    extra = shlex.split(given["overrides"] or "")
    # dvc.yaml names the files of these groups, so a change here would escape it.
    if taken := {override.partition("=")[0] for override in extra} & {"model", "input", "net", "data.root"}:
        raise BadInput(f"`overrides` in params.yaml cannot set {min(taken)}, which the stages choose")
    return compose([*knobs, *extra, *fixed])
