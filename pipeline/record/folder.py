"""Result folders: written under a temporary name, and published whole."""

import json
import math
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.errors import BadInput, RunFailed

FORMAT = 1


def write_json(path: Path, value: Any) -> None:
    """Writes strict JSON, in which a number that is not finite is null, and renames it into place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(_finite(value), indent=1, allow_nan=False) + "\n", encoding="utf-8")
    partial.replace(path)


def read_result(path: Path) -> dict[str, Any]:
    try:
        result = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot read the result {path}: {error}") from error
    if not isinstance(result, dict) or not isinstance(result.get("format"), int):
        raise BadInput(f"{path} is not a layerlab result: it has no format number")
    if result["format"] > FORMAT:
        raise BadInput(f"{path} has format {result['format']}; this layerlab reads up to {FORMAT}. Upgrade it.")
    return result


class Draft:
    """A result being written. Put its files in `path`, then call `publish`."""

    def __init__(self, path: Path, out: Path, index: str) -> None:
        self.path, self.out, self.index = path, out, index

    def publish(self, result: dict[str, Any]) -> dict[str, Any]:
        """Moves the files into place, the index last: a folder that has its index is whole.

        An earlier result of the same kind is replaced. Other files in the folder are left alone.
        """
        files = sorted(file.name for file in self.path.iterdir())
        result = {"format": FORMAT, **result, "files": files}
        write_json(self.path / self.index, result)
        earlier = _files_of_earlier_result(self.out / self.index)
        if taken := [name for name in files if (self.out / name).exists() and name not in earlier]:
            kept = self.path.rename(self.out / self.path.name.replace(".partial", "result"))
            raise RunFailed(f"{self.out / taken[0]} would be overwritten, so the result is in {kept} instead")
        for name in [self.index, *earlier]:
            (self.out / name).unlink(missing_ok=True)
        for name in [*files, self.index]:
            (self.path / name).replace(self.out / name)
        return read_result(self.out / self.index)


@contextmanager
def draft(out: Path, index: str) -> Iterator[Draft]:
    """Opens a result whose main JSON file is `out / index`. An unusable `out` is refused at once."""
    _files_of_earlier_result(out / index)
    path = out / f".partial-{uuid.uuid4().hex[:8]}"
    try:
        path.mkdir(parents=True)
    except OSError as error:
        raise BadInput(f"cannot write a result in {out}: {error.strerror}") from error
    try:
        yield Draft(path, out, index)
    finally:
        shutil.rmtree(path, ignore_errors=True)
        if not any(out.iterdir()) and out.resolve() != Path.cwd():
            out.rmdir()


def claim_folder(parent: Path, name: str) -> Path:
    """Creates `parent/name`, or `name-2`, `name-3`... if that is taken."""
    path, number = parent / name, 1
    while True:
        try:
            path.mkdir(parents=True)
        except OSError as error:
            if not path.exists():
                raise BadInput(f"cannot write a result in {parent}: {error.strerror}") from error
            number += 1
            path = parent / f"{name}-{number}"
        else:
            return path


def _files_of_earlier_result(index: Path) -> list[str]:
    if not index.is_file():
        return []
    return [Path(name).name for name in read_result(index).get("files", [])]


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
