"""Activation functions, with their gate and their dropout in the same pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from lmkiln.ops.machine import native

Curve = Literal["silu", "gelu_tanh", "gelu", "relu"]

_PLAIN: dict[Curve, Callable[[Tensor], Tensor]] = {  # In the kernel's order.
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
}


def activate(curve: Curve, x: Tensor, other: Tensor | None = None, share: float = 0.0) -> Tensor:
    """dropout(curve(x) · other). Both have one shape."""
    if native.takes(x):
        other = other if other is None else other.contiguous()
        return _Activation.apply(x.contiguous(), other, list(_PLAIN).index(curve), share)
    y = _PLAIN[curve](x) if other is None else _PLAIN[curve](x) * other
    return F.dropout(y, share) if share else y


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor | None, curve: int, share: float) -> Tensor:
        ctx.save_for_backward(x, other)
        ctx.settings, y = (x.numel(), curve, native.dropout_draw(share)), torch.empty_like(x)
        native.call("activation", x, other, y, None, None, None, ctx.settings)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = tuple(ctx.saved_tensors)
        own = tuple(x if x is None else torch.empty_like(x) for x in inputs)
        native.call("activation", inputs, None, gradients[0].contiguous(), own, ctx.settings)
        return *own, None, None
