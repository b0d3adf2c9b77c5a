"""Composes configs with Hydra, and words its errors for someone who mistyped a key."""

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ValueType
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from pipeline.config import schema
from pipeline.errors import BadInput

PACKAGE = "conf"


def compose(overrides: Sequence[str]) -> dict[str, Any]:
    with plain_errors(), hydra.initialize_config_module(PACKAGE, version_base="1.3"):
        return schema.validate(hydra.compose("config", list(overrides)))


def check_sweep(arguments: Sequence[str]) -> None:
    """Validates every job of a --multirun grid, so that a bad value in the last one is refused before the first."""
    options = get_args_parser().parse_intermixed_args(arguments)
    if not options.multirun or options.help or options.cfg:
        return
    axes = [[f"hydra.searchpath=['file://{Path(options.config_dir).resolve()}']"]] if options.config_dir else []
    for override in OverridesParser.create().parse_overrides(options.overrides):
        if override.value_type in (ValueType.GLOB_CHOICE_SWEEP, ValueType.INTERVAL_SWEEP):
            return  # these have no list of values yet, so each job is checked as it starts
        if override.is_sweep_override():
            axes.append([f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()])
        else:
            axes.append([str(override.input_line)])
    for overrides in itertools.product(*axes):
        compose(overrides)


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise BadInput(_reword(str(error))) from error


def _reword(message: str) -> str:
    # Hydra suggests adding a mistyped key with "+", after which nothing would read it.
    if unknown := re.match(r"Could not override '([^']+)'", message):
        close = difflib.get_close_matches(unknown[1], _keys(), n=1)
        return f"unknown config key {unknown[1]}" + (f"; did you mean {close[0]}?" if close else "")
    if missing := re.search(r"Could not find '(\w+)/([^']*)'\s+Available options in '\w+':\n((?:\t.*\n?)+)", message):
        return f"unknown option {missing[1]}={missing[2]}; choose from {', '.join(missing[3].split())}"
    return " ".join(message.split("Config search path")[0].split("See https://")[0].split())


def _keys() -> list[str]:
    sections = schema.Config.model_fields
    nested = [f"{name}.{key}" for name in sections for key in getattr(sections[name].annotation, "model_fields", ())]
    return [*sections, *nested]
