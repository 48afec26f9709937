"""Activation functions, fused with their gate and their dropout."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from lmkiln.ops.dropout import dropout
from lmkiln.ops.machine import native

Curve = Literal["silu", "gelu_tanh", "gelu", "relu"]

_PLAIN: dict[Curve, Callable[[Tensor], Tensor]] = {  # In the kernel's order.
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
}


def activate(
    curve: Curve, x: Tensor, other: Tensor | None = None, dropout_p: float = 0.0
) -> Tensor:
    """dropout(curve(x) · other). Both have one shape."""
    if native.takes(x):
        other = other if other is None else other.contiguous()
        return _Activation.apply(x.contiguous(), other, list(_PLAIN).index(curve), dropout_p)
    y = _PLAIN[curve](x) if other is None else _PLAIN[curve](x) * other
    return dropout(y, dropout_p)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor | None, curve: int, dropout_p: float) -> Tensor:
        ctx.save_for_backward(x, other)
        ctx.settings = x.numel(), curve, native.dropout_draw(dropout_p)
        y = torch.empty_like(x)
        native.call("activation", x, other, y, None, None, None, ctx.settings)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = tuple(ctx.saved_tensors)
        input_grads = tuple(x if x is None else torch.empty_like(x) for x in inputs)
        native.call(
            "activation", inputs, None, gradients[0].contiguous(), input_grads, ctx.settings
        )
        return *input_grads, None, None
