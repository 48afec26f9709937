"""Dropout (Srivastava et al., 2014), alone or on a residual branch.

The plain formula is `base + F.dropout(x, dropout_p)`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lmkiln.ops.machine import native


def dropout(x: Tensor, dropout_p: float | Tensor) -> Tensor:
    """A compiled graph gets the probability as a tensor, if it changes during the run."""
    if isinstance(dropout_p, Tensor):
        return x * (torch.rand_like(x, dtype=torch.float32) >= dropout_p) / (1 - dropout_p)
    if not dropout_p:
        return x
    return _Residual.apply(None, x, dropout_p) if native.takes(x) else F.dropout(x, dropout_p)


def residual(base: Tensor, x: Tensor, dropout_p: float) -> Tensor:
    """Both have one shape. The sum has the type of `base`."""
    return (
        _Residual.apply(base, x, dropout_p)
        if native.takes(base, x)
        else base + dropout(x, dropout_p)
    )


def _summed(base: Tensor | None, x: Tensor, dtype: torch.dtype, draw: native.Draw) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    base = base if base is None else base.contiguous()
    native.call("residual", base, x.contiguous(), out, x.numel(), draw)
    return out


class _Residual(torch.autograd.Function):
    """The mask is a hash of each value's index, so it is recomputed rather than stored."""

    @staticmethod
    def forward(ctx: Any, base: Tensor | None, x: Tensor, dropout_p: float) -> Tensor:
        ctx.draw = native.dropout_draw(dropout_p)
        ctx.dtype = x.dtype
        return _summed(base, x, (x if base is None else base).dtype, ctx.draw)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = gradients
        dropout_p, _ = ctx.draw
        is_same = not dropout_p and gradient.dtype == ctx.dtype
        x_grad = gradient if is_same else _summed(None, gradient, ctx.dtype, ctx.draw)
        return gradient if ctx.needs_input_grad[0] else None, x_grad, None
