"""Images in one folder a class, with or without train/ and val/ above them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pipeline.errors import BadInput

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_TRAIN_NAMES, _EVAL_NAMES = ("train", "training"), ("val", "valid", "validation", "test", "testing")


@dataclass(frozen=True)
class ImageFiles:
    paths: list[Path]

    def open(self, index: int) -> Image.Image:
        try:
            with Image.open(self.paths[index]) as file:
                image = ImageOps.exif_transpose(file)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise BadInput(f"cannot decode the image {self.paths[index]}: {error}") from error
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image

    def content(self, index: int) -> bytes:
        try:
            return self.paths[index].read_bytes()
        except OSError as error:
            raise BadInput(f"cannot read the image {self.paths[index]}: {error.strerror}") from error


def find(root: Path) -> dict[str, dict[str, list[Path]]]:
    """Split, then class name, to image files. Without a folder to evaluate on, there is only "train"."""
    children = {child.name.lower(): child for child in _subfolders(root)}
    training = next((children[name] for name in _TRAIN_NAMES if name in children), None)
    found = {"train": _classes(training or root)}
    if len(found["train"]) < 2:
        only = (training or root) / next(iter(found["train"]))
        raise BadInput(
            f"{only} is the only class folder, so accuracy would mean nothing; is data.root a level too high?"
        )
    labelled = (children[name] for name in _EVAL_NAMES if name in children and _subfolders(children[name]))
    if training and (held_out := next(labelled, None)):
        found["eval"] = _classes(held_out)
        if unknown := sorted(found["eval"].keys() - found["train"].keys()):
            raise BadInput(f"{held_out} has the class {unknown[0]}, which {training} lacks")
    return found


def read_split(found: dict[str, dict[str, list[Path]]], split: str) -> tuple[ImageFiles, np.ndarray]:
    """Classes are numbered in the order of their names."""
    numbers = {name: number for number, name in enumerate(found["train"])}
    labelled = [(path, numbers[name]) for name, paths in found[split].items() for path in paths]
    return ImageFiles([path for path, _ in labelled]), np.array([label for _, label in labelled], np.int64)


def _classes(folder: Path) -> dict[str, list[Path]]:
    classes = {
        child.name: files
        for child in _subfolders(folder)
        if (files := [file for file in sorted(child.rglob("*")) if _is_image(file.relative_to(child))])
    }
    if not classes:
        raise BadInput(f"{folder} has neither IDX files nor class folders with images in them")
    return classes


def _subfolders(folder: Path) -> list[Path]:
    return [child for child in sorted(folder.iterdir()) if child.is_dir() and not _is_stray(child.name)]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not any(_is_stray(part) for part in path.parts)


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
