"""Linear layers. The plain formula is `F.linear`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.ops import native
from lmkiln.ops.hardware import matmul_dtype

_FEW_ROWS = 4


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """The model initialises or loads it."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not native.takes(x, weight):
        return F.linear(x, weight, bias)
    dtype = matmul_dtype(x)
    if x.numel() <= _FEW_ROWS * x.size(-1) and not torch.is_grad_enabled():
        rows, out = (
            x.contiguous().view(-1, x.size(-1)),
            x.new_empty(*x.shape[:-1], len(weight), dtype=dtype),
        )
        operands = (rows, rows.stride(0), 1), (weight, weight.stride(0), 1)
        native.call("matvec", *operands, out, bias, len(rows), *weight.shape, 0, 0)
        return out
    return (
        _Linear.apply(x, weight, bias, dtype)
        if native.multiplies(dtype)
        else F.linear(x, weight, bias)
    )


def product(
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype,
    out: Tensor,
    bias: Tensor | None = None,
    adds: bool = False,
) -> Tensor:
    """a·b + bias for matrices, multiplied in `dtype`. It is written, or added, to `out`."""
    if not (native.takes(a, b) and native.multiplies(dtype)):
        a, b, result = a.to(dtype), b.to(dtype), out.view(len(a), -1)
        if adds and out.dtype == dtype:
            result.addmm_(a, b)
        elif out.dtype == dtype:
            torch.mm(a, b, out=result) if bias is None else torch.addmm(
                bias.to(dtype), a, b, out=result
            )
        else:
            result.add_(a @ b) if adds else result.copy_(F.linear(a, b.T, bias))
        return out
    sizes = len(a), b.size(1), len(b)
    native.call(
        "matmul", _operand(a), _operand(b.T), out, bias, *sizes, adds, dtype == torch.bfloat16
    )
    return out


def column_sums(x: Tensor) -> Tensor:
    """In fp32."""
    if not native.takes(x):
        return x.sum(0, dtype=torch.float32)
    native.call("add_rows", x, sums := x.new_zeros(x.size(1), dtype=torch.float32), *x.shape)
    return sums


def _operand(x: Tensor) -> tuple[Tensor, int, bool]:
    """Of [rows, summed]."""
    if x.stride(1) != 1 and x.stride(0) != 1:
        x = x.contiguous()
    return (x, x.stride(0), True) if x.stride(1) == 1 else (x, x.stride(1), False)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        rows = x.reshape(-1, x.size(-1)).to(dtype)
        ctx.save_for_backward(rows, weight)
        ctx.input = x.shape, x.dtype
        return product(rows, weight.T, dtype, rows.new_empty(*x.shape[:-1], len(weight)), bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (shape, dtype), wanted = ctx.saved_tensors, ctx.input, ctx.needs_input_grad
        gradient = gradients[0].contiguous().view(len(rows), -1)
        return (
            product(gradient, weight, rows.dtype, rows.new_empty(shape, dtype=dtype))
            if wanted[0]
            else None,
            product(gradient.T, rows, rows.dtype, weight.new_empty(weight.shape))
            if wanted[1]
            else None,
            column_sums(gradient) if wanted[2] else None,
            None,
        )
