"""RMSNorm and rotary positions.

Compilation fuses the plain formulas. Uncompiled on a CPU, each operation in them is a pass over
memory and autograd triples their number, so the same functions are written here in fewer passes.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x / √(mean(x²) + eps) · weight, over the last dimension, in the type of `weight`."""
    x = x.to(weight.dtype)
    if x.device.type != "cpu" or torch.compiler.is_compiling():
        return F.rms_norm(x, x.shape[-1:], eps=eps) * weight
    return _RMSNorm.apply(x, weight, eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = length.square_().div_(x.size(-1)).add_(eps).rsqrt_()
        unit = x * scale
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, scale, weight = ctx.saved_tensors
        weight_grad = (gradients[0] * unit).sum_to_size(weight.shape)
        unit_grad = gradients[0] * weight
        along = torch.linalg.vecdot(unit_grad, unit)[..., None]
        return (
            unit_grad.addcmul_(unit, along, value=-1 / unit.size(-1)).mul_(scale),
            weight_grad,
            None,
        )


def rotation(angles: Tensor) -> tuple[Tensor, Tensor]:
    """The two [..., D] tables that `rotate` takes, for [..., D/2] angles."""
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each pair (x[i], x[i + D/2]) of [..., D] by its angle."""
    if torch.compiler.is_compiling():
        return x * cos + _swap_halves(x) * sin
    return _Rotate.apply(x, cos, sin)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return (x * cos).addcmul_(_swap_halves(x), sin)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return (gradients[0] * cos).addcmul_(_swap_halves(gradients[0]), sin, value=-1), None, None


def _swap_halves(x: Tensor) -> Tensor:
    return x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
