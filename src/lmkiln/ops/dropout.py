"""Dropout, alone or on a residual branch. The plain formula is `base + F.dropout(x, share)`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lmkiln.ops.machine import native


def dropout(x: Tensor, share: float) -> Tensor:
    if not share:
        return x
    return _Residual.apply(None, x, share) if native.takes(x) else F.dropout(x, share)


def residual(base: Tensor, x: Tensor, share: float) -> Tensor:
    """Both have one shape. The sum has the type of `base`."""
    return _Residual.apply(base, x, share) if native.takes(base, x) else base + dropout(x, share)


def _summed(base: Tensor | None, x: Tensor, dtype: torch.dtype, draw: tuple[float, int]) -> Tensor:
    out, base = x.new_empty(x.shape, dtype=dtype), base if base is None else base.contiguous()
    native.call("residual", base, x.contiguous(), out, x.numel(), draw)
    return out


class _Residual(torch.autograd.Function):
    """The mask is a hash of each value's place, so it is made again rather than kept."""

    @staticmethod
    def forward(ctx: Any, base: Tensor | None, x: Tensor, share: float) -> Tensor:
        ctx.draw, ctx.dtype = native.dropout_draw(share), x.dtype
        return _summed(base, x, (x if base is None else base).dtype, ctx.draw)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), is_same = gradients, not ctx.draw[0] and gradients[0].dtype == ctx.dtype
        own = gradient if is_same else _summed(None, gradient, ctx.dtype, ctx.draw)
        return gradient if ctx.needs_input_grad[0] else None, own, None
