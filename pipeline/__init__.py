"""Checks, measures and explains models. Importing it imports nothing heavy."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.record.recording import profile

__all__ = ["profile"]


def __getattr__(name: str) -> Any:
    if name != "profile":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pipeline.record.recording import profile

    return profile
