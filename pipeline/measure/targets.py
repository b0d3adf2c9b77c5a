"""Calls what a config's `_target_` names. Workers do this without Hydra, so that they run on a bare host."""

import inspect
from collections.abc import Callable
from typing import Any

from pipeline.errors import BadInput
from pipeline.load import importing, specs
from pipeline.measure.watchdog import watching


def load(key: str, spec: dict[str, Any]) -> Callable[..., Any]:
    """The target, an import path or FILE.py:Name, with the config's other keys as its keyword arguments."""
    target, keywords = spec["_target_"], {name: value for name, value in spec.items() if name != "_target_"}
    with watching(f"loading {target}", BadInput):
        function = importing.resolve(specs.parse_code(target))

    def call(*args: Any) -> Any:
        try:
            inspect.signature(function).bind(*args, **keywords)
        except TypeError as error:
            raise BadInput(f"{key}: {target} {error}") from error
        try:
            return function(*args, **keywords)
        except ValueError as error:
            raise BadInput(f"{key}: {error}") from error

    return call
