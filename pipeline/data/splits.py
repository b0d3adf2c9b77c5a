"""A data set before decoding: labels, and a way to open each image."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from PIL import Image, ImageOps


class Images(Protocol):
    def open(self, index: int) -> Image.Image: ...

    def content(self, index: int) -> bytes:
        """What identifies the image, for the data's hash."""


@dataclass(frozen=True)
class PixelArrays:
    """Grey images, [count, rows, cols] uint8."""

    pixels: np.ndarray

    def open(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])

    def content(self, index: int) -> bytes:
        return self.pixels[index].tobytes()


@dataclass(frozen=True)
class Split:
    """The images at `indices`, decoded to [channels, side, side] uint8 on access."""

    images: Images
    indices: np.ndarray
    labels: np.ndarray
    channels: int
    side: int

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> np.ndarray:
        image = self.images.open(int(self.indices[position])).convert("L" if self.channels == 1 else "RGB")
        if image.size != (self.side, self.side):
            image = ImageOps.fit(image, (self.side, self.side), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(self.side, self.side, self.channels).transpose(2, 0, 1)

    def take(self, positions: np.ndarray) -> "Split":
        return replace(self, indices=self.indices[positions], labels=self.labels[positions])

    def at_most(self, count: int | None) -> "Split":
        return self if count is None else self.take(np.sort(stratified_order(self.labels)[:count]))

    def hold_out(self) -> tuple["Split", "Split"]:
        """Four fifths for training and one fifth for evaluation."""
        order = stratified_order(self.labels)
        held = max(len(self) // 5, 1)
        return self.take(np.sort(order[held:])), self.take(np.sort(order[:held]))


def stratified_order(labels: np.ndarray) -> np.ndarray:
    """A shuffle in which every prefix holds the classes in proportion.

    Its seed is fixed, so that runs with different seeds are evaluated on the same images.
    """
    shuffled = np.random.default_rng(0).permutation(len(labels))
    progress = np.empty(len(labels))
    for label in np.unique(labels):
        members = np.flatnonzero(labels[shuffled] == label)
        progress[members] = (np.arange(len(members)) + 0.5) / len(members)
    return shuffled[np.argsort(progress, kind="stable")]
