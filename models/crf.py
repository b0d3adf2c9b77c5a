"""A conditional random field over pixels: a few heavy ops with nothing to read until the end."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Messages(nn.Module):
    """Each pixel gathers its neighbours' beliefs with Gaussian weights."""

    kernel: Tensor

    def __init__(self, labels: int, radius: int = 3) -> None:
        super().__init__()
        line = torch.exp(-2 * (torch.arange(-radius, radius + 1) / radius) ** 2)
        kernel = torch.outer(line, line)
        kernel[radius, radius] = 0  # a pixel sends no message to itself
        self.register_buffer("kernel", (kernel / kernel.sum()).repeat(labels, 1, 1, 1))

    def forward(self, beliefs: Tensor) -> Tensor:
        return F.conv2d(beliefs, self.kernel, padding=self.kernel.shape[-1] // 2, groups=len(self.kernel))


class CRF(nn.Module):
    """Mean-field inference, unrolled. A small head classifies the image from the pooled labelling."""

    def __init__(self, channels: int, classes: int, labels: int = 8, iterations: int = 10) -> None:
        super().__init__()
        self.iterations = iterations
        self.unary = nn.Conv2d(channels, labels, 3, padding=1)
        self.normalise = nn.Softmax(dim=1)
        self.messages = Messages(labels)
        self.compatibility = nn.Conv2d(labels, labels, 1)
        self.pool = nn.AdaptiveAvgPool2d(4)
        self.classify = nn.Linear(16 * labels, classes)

    def forward(self, image: Tensor) -> Tensor:
        scores = unary = self.unary(image)
        for _ in range(self.iterations):
            scores = unary - self.compatibility(self.messages(self.normalise(scores)))
        return self.classify(self.pool(scores).flatten(1))
