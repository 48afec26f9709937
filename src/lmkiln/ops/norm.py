"""LayerNorm (Ba et al., 2016), RMSNorm (Zhang and Sennrich, 2019) and RoPE (Su et al., 2021)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.ops.machine import native
from lmkiln.ops.machine.hardware import matmul_dtype

# Each block of rows has its own sums, so their order is fixed.
_BLOCK_VALUES, _MOST_BLOCKS = 2**14, 64


class Rotation(NamedTuple):
    """Rotates each pair (x[i], x[i + D/2]) of [B, T, H, D] by its angle."""

    cos: Tensor  # [B or 1, T, 1, D/2]
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor) -> "Rotation":
        """For [B or 1, T] positions and [D/2] frequencies."""
        angles = positions[..., None, None] * frequencies
        return cls(angles.cos(), angles.sin())

    def __call__(self, x: Tensor, norm: "RMSNorm | None" = None) -> Tensor:
        """Applies any `norm` first. The result has the type of `x`."""
        if native.takes(x):
            gain, eps = (norm.gain(), norm.eps) if norm else (None, 0.0)
            return _Norm.apply(x.contiguous(), gain, None, eps, x.dtype, self)
        first, second = (norm.plain(x) if norm else x).chunk(2, -1)
        rotated = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return torch.cat(rotated, -1).to(x.dtype)


class RMSNorm(nn.Module):
    """Its output has the type of the matmul that follows, or is fp32 if it `is_residual`."""

    def __init__(self, size: int, eps: float, is_residual: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.eps = eps
        self.is_residual = is_residual
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def gain(self) -> Tensor:
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        dtype = _wide(self.weight) if self.is_residual else matmul_dtype(self.weight)
        if native.takes(x, self.weight):
            return _Norm.apply(x.contiguous(), self.gain(), None, self.eps, dtype, None)
        return self.plain(x).to(dtype)

    def plain(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(_wide(self.weight)), x.shape[-1:], eps=self.eps) * self.gain()


class ZeroCentredRMSNorm(RMSNorm):
    """Gemma's: its weight is the gain less one."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def gain(self) -> Tensor:
        return 1 + self.weight.float()


class LayerNorm(nn.LayerNorm):
    """Its output has the type of the matmul that follows, or is fp32 if it `is_residual`."""

    def __init__(self, size: int, eps: float, is_residual: bool = False) -> None:
        super().__init__(size, eps)
        self.is_residual = is_residual

    def forward(self, x: Tensor) -> Tensor:
        dtype = _wide(self.weight) if self.is_residual else matmul_dtype(self.weight)
        if native.takes(x, self.weight):
            return _Norm.apply(x.contiguous(), self.weight, self.bias, self.eps, dtype, None)
        x, weight, bias = (part.to(_wide(self.weight)) for part in (x, self.weight, self.bias))
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.eps).to(dtype)


def _wide(weight: Tensor) -> torch.dtype:
    """FSDP2 gathers the weights in bf16, and the residual stream stays in fp32 all the same."""
    return torch.float32 if weight.dtype == torch.bfloat16 else weight.dtype


def _layout(x: Tensor, eps: float, rotation: Rotation | None) -> tuple[Any, ...]:
    """The fields that end a Norm struct."""
    width = x.size(-1)
    blocks = min(_MOST_BLOCKS, 1 + x.numel() // _BLOCK_VALUES)
    positions = (x.size(-2), 2 * rotation.cos.numel() // width) if rotation else (1, 1)
    return tuple(rotation or (None, None)), x.numel() // width, width, blocks, positions, float(eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        dtype: torch.dtype,
        rotation: Rotation | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.layout = _layout(x, eps, rotation)
        y = torch.empty_like(x, dtype=dtype)
        native.call("norm_forward", x, weight, bias, y, (None,) * 5, ctx.layout)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        _, _, width, blocks, *_ = ctx.layout
        x_grad = torch.empty_like(x)
        sums = x.new_empty(blocks, 2, width, dtype=torch.float32)
        given = x, weight, bias, None, gradients[0].contiguous()
        totals = tuple(part if part is None else torch.empty_like(part) for part in (weight, bias))
        native.call("norm_backward", given, x_grad, totals, sums, ctx.layout)
        return x_grad, *totals, None, None, None
