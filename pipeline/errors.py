"""The errors that users see, and the exit status of each."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class LayerlabError(Exception):
    """An error whose message says all that the user needs."""

    exit_status = 3


class WrongResult(LayerlabError):
    """The model computes the wrong values. Raised after the result is written."""

    exit_status = 1


class BadInput(LayerlabError):
    """A file, option or value from the user cannot be used."""

    exit_status = 2


class RunFailed(LayerlabError):
    """The input was fine, but the work could not be finished."""


class OverLimit(LayerlabError):
    """The candidate is right, but slower than the user's limit."""

    exit_status = 4


def say(message: str) -> None:
    """Progress and warnings go to stderr, so that stdout holds results alone."""
    print(message, file=sys.stderr, flush=True)


def show(result: str) -> None:
    """Prints a result, whatever the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    if encoding.lower() in ("ascii", "ansi_x3.4-1968"):
        result = result.replace("µ", "u")
    print(result.encode(encoding, "replace").decode(encoding), flush=True)


def without_credentials(text: str) -> str:
    """Drops the user, password and query from every URI in the text."""
    return re.sub(r"(\w://[^\s?]*)\?\S*", r"\1", re.sub(r"(\w://)\S*@", r"\1", text))


def debugging() -> bool:
    return os.environ.get("LAYERLAB_DEBUG", "0") not in ("", "0")


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Wraps an entry point: one message and the documented status. Status 1 is kept for wrong results."""
    try:
        yield
    except KeyboardInterrupt:
        say("error: interrupted")
        sys.exit(130)
    except Exception as error:
        if debugging() or not isinstance(error, LayerlabError | OSError):
            traceback.print_exc()
        say(f"error: {error}")
        sys.exit(error.exit_status if isinstance(error, LayerlabError) else RunFailed.exit_status)
