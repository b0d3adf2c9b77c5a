"""MNIST's IDX files, plain or gzip."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from pipeline.errors import BadInput

_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(\.gz)?", re.IGNORECASE)


def find(root: Path) -> dict[tuple[str, str], Path]:
    """(split, "images" or "labels") to its file, or nothing if `root` has no IDX files."""
    for folder in (root, root / "raw", root / "MNIST" / "raw", root / "FashionMNIST" / "raw"):
        found = {
            ("train" if match[1].lower() == "train" else "eval", match[2].lower()): file
            for file in (sorted(folder.iterdir()) if folder.is_dir() else [])
            if file.is_file() and (match := _NAME.fullmatch(file.name))
        }
        if found:
            return found
    return {}


def read_split(files: dict[tuple[str, str], Path], split: str) -> tuple[np.ndarray, np.ndarray]:
    for kind, dimensions in (("images", 3), ("labels", 1)):
        if (split, kind) not in files:
            name = f"{'train' if split == 'train' else 't10k'}-{kind}-idx{dimensions}-ubyte"
            raise BadInput(f"{next(iter(files.values())).parent} has IDX files, but no {name}")
    pixels, labels = _read(files[split, "images"], 3), _read(files[split, "labels"], 1)
    if len(pixels) != len(labels):
        raise BadInput(f"{files[split, 'images']} has {len(pixels)} images, but there are {len(labels)} labels")
    return pixels, labels.astype(np.int64)


def _read(path: Path, dimensions: int) -> np.ndarray:
    try:
        raw = path.read_bytes()
        if raw.startswith(b"\x1f\x8b"):
            raw = gzip.decompress(raw)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"cannot read {path}: {error}") from error
    start = 4 + 4 * dimensions
    if raw[:4] != bytes([0, 0, 8, dimensions]) or len(raw) < start:
        raise BadInput(f"{path} is not an IDX file of bytes in {dimensions} dimensions")
    shape = np.frombuffer(raw, ">u4", dimensions, 4).tolist()
    if len(raw) - start != math.prod(shape) or 0 in shape:
        raise BadInput(f"{path} declares the shape {shape}, but holds {len(raw) - start} bytes: it is cut or empty")
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)
