"""Opens the data that a config names."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data import download, folders, idx, sample
from pipeline.data.splits import Images, PixelArrays, Split
from pipeline.errors import BadInput


@dataclass(frozen=True)
class Dataset:
    """`about` goes into results. Indexing `images[split]` gives one [channels, side, side] uint8 array."""

    about: dict[str, Any]
    images: dict[str, Any]
    labels: dict[str, np.ndarray]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "layerlab")
    return Path(os.environ.get("LAYERLAB_CACHE") or default)


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """The config keys that decide which pixels a run sees."""
    data = {f"data.{key}": config["data"][key] for key in ("name", "max_train", "max_eval")}
    return data | {f"input.{key}": config["input"][key] for key in ("name", "channels", "side", "classes")}


def locate(config: dict[str, Any]) -> tuple[str, Path | None]:
    """The data's name and folder, downloaded if need be. The sample has no folder."""
    data, size = config["data"], config["input"]
    if data["name"] == "sample":
        return "mnist-sample" if size["channels"] == 1 else "mnist-sample-on-photos", None
    if data["root"]:
        root = Path(data["root"]).expanduser()
        if not root.is_dir():
            raise BadInput(f"data.root={data['root']} is not a folder")
        return root.resolve().name, root
    if size["name"] not in download.DOWNLOADS:
        raise BadInput(f"input={size['name']} has no data to download; set data.root=DIR")
    wanted = download.DOWNLOADS[size["name"]]
    return wanted.name, download.fetch(wanted, cache_folder() / "downloads" / wanted.name, data["mirror"])


def listing_hash(root: Path) -> str:
    """Changes when a data file under `root` is added, removed or rewritten, without reading any."""
    files: Sequence[Path] = list(idx.find(root).values()) or [
        path for classes in folders.find(root).values() for paths in classes.values() for path in paths
    ]
    digest = hashlib.sha256()
    for path in files:
        try:
            status = path.stat()
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from error
        digest.update(repr((str(path.relative_to(root)), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def open_dataset(config: dict[str, Any]) -> Dataset:
    """Nothing is decoded until an image is indexed."""
    size = config["input"]
    name, root = locate(config)
    splits = {
        split: Split(images, np.arange(len(labels)), labels, size["channels"], size["side"])
        for split, (images, labels) in (_read_folder(root) if root else _read_sample(size)).items()
    }
    classes = max(int(split.labels.max()) for split in splits.values()) + 1
    if classes > size["classes"]:
        raise BadInput(f"{name} has {classes} classes, but the network has {size['classes']}; set input.classes")
    if "eval" not in splits:
        splits["train"], splits["eval"] = splits["train"].hold_out()
    about: dict[str, Any] = {"name": name, "classes": classes}
    digest = hashlib.sha256(repr((size["channels"], size["side"])).encode())
    for split, whole in splits.items():
        splits[split] = kept = whole.at_most(config["data"][f"max_{split}"])
        about |= {f"{split}_images": len(kept), f"{split}_available": len(whole)}
        digest.update(kept.labels.tobytes())
        for index in kept.indices:
            digest.update(kept.images.content(index))
    about["sha256"] = digest.hexdigest()
    return Dataset(about, splits, {name: split.labels for name, split in splits.items()})


def _read_sample(size: dict[str, Any]) -> dict[str, tuple[Images, np.ndarray]]:
    pixels, labels = sample.digits()
    images = PixelArrays(pixels) if size["channels"] == 1 else sample.DigitsOnPhotos(pixels, size["side"])
    return {"train": (images, labels)}


def _read_folder(root: Path) -> dict[str, tuple[Images, np.ndarray]]:
    if files := idx.find(root):
        arrays = {split: idx.read_split(files, split) for split in ("train", "eval")}
        return {split: (PixelArrays(pixels), labels) for split, (pixels, labels) in arrays.items()}
    found = folders.find(root)
    return {split: folders.read_split(found, split) for split in found}
