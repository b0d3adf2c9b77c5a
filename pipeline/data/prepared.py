"""Data that is decoded once and stored as arrays, so that a step measures the model."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from pipeline.data import sources
from pipeline.errors import BadInput
from pipeline.record.folder import draft, read_result

INDEX = "data.json"


def prepare(config: dict[str, Any], out: Path) -> None:
    dataset = sources.open_dataset(config)
    with draft(out, INDEX) as result:
        for name, split in dataset.images.items():
            np.save(result.path / f"{name}-labels.npy", split.labels)
            shape = (len(split), split.channels, split.side, split.side)
            with (result.path / f"{name}-images.npy").open("wb") as file:
                header = {"descr": "|u1", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                for position in tqdm(range(len(split)), f"Decoding {name} images", delay=1, leave=False, disable=None):
                    file.write(split[position].tobytes())
        result.publish({"settings": sources.settings(config), "about": dataset.about})


def ensure(config: dict[str, Any]) -> Path | None:
    """The folder of arrays for this config, from `data.prepared` or the cache. Streamed data has none."""
    if given := config["data"]["prepared"]:
        stored = read_result(Path(given, INDEX))["settings"]
        for key, value in sources.settings(config).items():
            if stored[key] != value:
                raise BadInput(f"{given} was prepared with {key}={stored[key]}, but this run has {value}")
        return Path(given)

    cache = sources.cache_folder() / "data"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / ".lock"):
        name, root = sources.locate(config)
        if config["data"]["loading"] == "stream":
            return None
        origin = root and (str(root.resolve()), sources.listing_hash(root))
        digest = hashlib.sha256(repr((sources.settings(config), origin)).encode())
        for module in sorted(Path(__file__).parent.glob("*.py")):
            digest.update(module.read_bytes())
        folder = cache / f"{name}-{digest.hexdigest()[:16]}"
        if not (folder / INDEX).exists():
            prepare(config, folder)
    return folder


def load(config: dict[str, Any], folder: str | None) -> sources.Dataset:
    """Opens what `ensure` returned."""
    if folder is None:
        return sources.open_dataset(config)
    images, labels = (
        {split: np.load(Path(folder, f"{split}-{kind}.npy"), mmap_mode="r") for split in ("train", "eval")}
        for kind in ("images", "labels")
    )
    return sources.Dataset(read_result(Path(folder, INDEX))["about"], images, labels)
