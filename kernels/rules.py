"""What the fake and autograd rules of all ops share."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def register_fake(op: Any, rule: Callable[..., Any]) -> None:
    """A call with one meta tensor is sent to the fake rule and skips the C++ guards, so devices are checked here."""

    @functools.wraps(rule)
    def checked(*args: Any) -> Any:
        devices = sorted({str(arg.device) for arg in args if isinstance(arg, torch.Tensor)})
        if len(devices) > 1:
            raise RuntimeError(f"{op.__name__}: tensors are on devices {' and '.join(devices)}, expected cpu")
        return rule(*args)

    torch.library.register_fake(op.default, checked)


def register_backward(op: Any, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
    """The gradient ops have no gradients of their own, and autograd would drop those terms with only a warning."""

    def first_order(ctx: Any, *grads: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{op.__name__} has no second derivative, so create_graph=True is not supported")
        return backward(ctx, *grads)

    torch.library.register_autograd(op.default, first_order, setup_context=setup_context)


def wanted(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """One gradient for each input of the op: `grads` for the first ones, where autograd asked for them."""
    padded = [*grads, *[None] * len(ctx.needs_input_grad)]
    return tuple(grad if needed else None for grad, needed in zip(padded, ctx.needs_input_grad, strict=False))
