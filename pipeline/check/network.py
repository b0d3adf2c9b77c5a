"""Checks a network's output and every gradient against its built-in twin in float64."""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.check.bound import Deviation, deviation

# Rounding can flip a ReLU or pooling decision that was nearly a tie. The output barely moves, but a gradient takes
# another path. That is rare and belongs to one input, while a bug shows on all. So where only gradients are off,
# the check draws a fresh input, up to this many times, and never widens the bound.
DRAWS = 8


class Checker:
    """`baseline` is the built-in network, and `put` moves a tensor to where both it and the model are."""

    def __init__(self, model: nn.Module, baseline: nn.Module, exact: nn.Module, put: Callable[[Tensor], Tensor]):
        self.model, self.baseline, self.put = model, baseline, put
        self.exact = copy.deepcopy(exact).double()

    def gradients(self, shape: tuple[int, ...], seed: int) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(seed)
        self._share_weights()
        for draws in range(1, DRAWS + 1):
            x = torch.randn(shape, generator=generator)
            with torch.no_grad():
                output_shape = self.exact(x.double()).shape
            grad = torch.randn(output_shape, generator=generator)
            exact = _output_and_gradients(self.exact, x.double(), grad.double())
            got, usual = (
                _output_and_gradients(net, self.put(x), self.put(grad)) for net in (self.model, self.baseline)
            )
            found = [deviation(name, got.get(name), usual[name], exact[name], self._terms(x)) for name in exact]
            may_be_a_flip = found[0].passed and all(math.isfinite(each.error) for each in found)
            if all(each.passed for each in found) or not may_be_a_flip:
                return _verdict(found) | {"shape": list(shape), "draws": draws}
        return _verdict(found) | {"shape": list(shape), "draws": DRAWS}

    @torch.no_grad()
    def timed_output(self, x: Tensor, output: Tensor) -> dict[str, Any] | None:
        """Checks what the model gave for `x` while it was timed, with the weights that it has now.

        None if the baseline overflows too: training has diverged, which says nothing about the model.
        """
        self._share_weights()
        usual = self.baseline(self.put(x)).cpu()
        if not usual.isfinite().all():
            return None
        return _verdict([deviation("the timed output", output, usual, self.exact(x.double()), self._terms(x))])

    def _share_weights(self) -> None:
        weights = plain_state(self.model)
        self.exact.load_state_dict(weights)
        self.baseline.load_state_dict({name: self.put(value) for name, value in weights.items()})
        for net in (self.model, self.baseline, self.exact):
            net.eval()

    def _terms(self, x: Tensor) -> int:
        """A weight gradient sums over at most the input's elements, and an output over a weight's row."""
        return max([x.numel(), *(weight[0].numel() for weight in self.exact.parameters() if weight.dim() > 1)])


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, whose names have no prefix."""
    return getattr(model, "_orig_mod", model)


def plain_state(model: nn.Module) -> dict[str, Tensor]:
    """A copy on the CPU that loads into the built-in network."""
    return {name: value.cpu().clone() for name, value in unwrapped(model).state_dict().items()}


def _output_and_gradients(net: nn.Module, x: Tensor, grad: Tensor) -> dict[str, Tensor]:
    leaves = {"the input": x.detach().requires_grad_()}
    leaves |= {name: weight for name, weight in unwrapped(net).named_parameters() if weight.requires_grad}
    output = net(leaves["the input"])
    found = {"the output": output.detach().cpu()}
    if output.shape == grad.shape and output.requires_grad:
        grads = torch.autograd.grad(output, list(leaves.values()), grad, allow_unused=True)
        found |= {f"the gradient of {name}": g.cpu() for name, g in zip(leaves, grads, strict=True) if g is not None}
    return found


def _verdict(found: list[Deviation]) -> dict[str, Any]:
    failed = [each for each in found if not each.passed]
    return {
        "passed": not failed,
        "problem": str(failed[0]) if failed else None,
        "tensors": [asdict(each) for each in found],
    }
