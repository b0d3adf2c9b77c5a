"""Calls what a config's `_target_` names. Workers do this without Hydra, so that they run on a bare host."""

import inspect
import pkgutil
from typing import Any

from pipeline.errors import BadInput


def call(key: str, spec: dict[str, Any], *args: Any) -> Any:
    target, keywords = spec["_target_"], {name: value for name, value in spec.items() if name != "_target_"}
    try:
        function = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise BadInput(f"{key}: cannot import {target}: {error}") from error
    try:
        inspect.signature(function).bind(*args, **keywords)
    except TypeError as error:
        raise BadInput(f"{key}: {target} {error}") from error
    try:
        return function(*args, **keywords)
    except ValueError as error:
        raise BadInput(f"{key}: {error}") from error
