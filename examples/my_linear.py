"""A layer that is right, and slower than it looks. Try it with `compare`."""

import torch
import torch.nn.functional as F


class MyLinear(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = F.linear(x.to(float), self.weight.to(float), self.bias.to(float))
        return y.to(x.dtype)
