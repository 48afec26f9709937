"""Linear layers. The plain formula is `F.linear`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.ops.embeddings import row_blocks
from lmkiln.ops.machine import native
from lmkiln.ops.machine.hardware import matmul_dtype

_FEW_ROWS = 8
_LARGEST_COPY = 2**24  # Values.
_NO_LOW_RANK = (0,) * 9  # Two Operand structs, and the rank.


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """The model initialises or loads it."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def is_decoding(x: Tensor) -> bool:
    """Whether there are so few rows that reading the weights is all the work."""
    return x.numel() <= _FEW_ROWS * x.size(-1) and not torch.is_grad_enabled()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_native = native.takes(x, weight)
    dtype = matmul_dtype(x)
    if is_native and is_decoding(x):
        return matvec(x, weight, bias, dtype)
    if is_native and native.multiplies(dtype):
        return _Linear.apply(x, weight, bias, dtype)
    if weight.dtype not in (dtype, torch.float32):  # It is frozen, and held in fewer bits.
        return _Linear.apply(x, weight, bias, dtype)
    return F.linear(x, weight, bias)


def matvec(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`linear` by the kernel for few rows. That of a contiguous `low_rank` pair is added."""
    outputs, inputs = weight.shape
    out = x.new_empty(*x.shape[:-1], outputs, dtype=dtype)
    operands = (x.contiguous(), inputs, True), (weight, weight.stride(0), True)
    thin: tuple[Any, ...] = _NO_LOW_RANK
    if low_rank:
        rank = low_rank[1].size(1)
        thin = (low_rank[0], rank, True), (low_rank[1], rank, True), rank
    sizes = x.numel() // inputs, outputs, inputs
    native.call("matvec", operands, out, bias, sizes, False, False, thin)
    return out


def product(
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype,
    out: Tensor,
    bias: Tensor | None = None,
    adds: bool = False,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """a·b, multiplied in `dtype`. It is written to `out` with any `bias`, or else added to it.

    The product of the two `low_rank` matrices is added too.
    """
    if native.takes(a, b) and native.multiplies(dtype):
        operands = _operand(a), _operand(b.T)
        sizes = len(a), b.size(1), len(b)
        thin: tuple[Any, ...] = _NO_LOW_RANK
        if low_rank:
            thin = _operand(low_rank[0]), _operand(low_rank[1].T), len(low_rank[1])
        native.call("matmul", operands, out, bias, sizes, adds, dtype == torch.bfloat16, thin)
        return out
    out_shape, out = out.shape, out.view(len(a), -1)
    if b.dtype != dtype and b.numel() > _LARGEST_COPY and b.element_size() < dtype.itemsize:
        _product_in_blocks(a, b, dtype, out, bias, adds)
    else:
        _plain_product(a, b, dtype, out, bias, adds)
    if low_rank:
        _plain_product(*low_rank, dtype, out, None, adds=True)
    return out.view(out_shape)


def _product_in_blocks(
    a: Tensor, b: Tensor, dtype: torch.dtype, out: Tensor, bias: Tensor | None, adds: bool
) -> None:
    """A frozen LM head is widened a part at a time, along its vocabulary."""
    if len(b) > b.size(1):
        for number, block in enumerate(row_blocks(*b.shape)):
            is_first = not (number or adds)
            _plain_product(
                a[:, block], b[block], dtype, out, bias if is_first else None, not is_first
            )
        return
    for block in row_blocks(*b.T.shape):
        part = None if bias is None else bias[block]
        _plain_product(a, b[:, block], dtype, out[:, block], part, adds)


def _plain_product(
    a: Tensor, b: Tensor, dtype: torch.dtype, out: Tensor, bias: Tensor | None, adds: bool
) -> Tensor:
    a, b = a.to(dtype), b.to(dtype)
    if out.dtype != dtype:
        return out.add_(a @ b) if adds else out.copy_(F.linear(a, b.T, bias))
    if bias is None:
        return out.addmm_(a, b, beta=int(adds))
    return torch.addmm(bias.to(dtype), a, b, out=out)


def column_sums(x: Tensor) -> Tensor:
    """In fp32."""
    if not native.takes(x):
        return x.sum(0, dtype=torch.float32)
    sums = x.new_zeros(x.size(1), dtype=torch.float32)
    native.call("add_rows", x, sums, *x.shape)
    return sums


def _operand(x: Tensor) -> tuple[Tensor, int, bool]:
    """The kernel's Operand struct, for a matrix whose second dimension is summed over."""
    across, along = x.stride()
    if along == 1:
        return x, across, True
    return (x, along, False) if across == 1 else _operand(x.contiguous())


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
        rows, weight = ctx.saved_tensors
        shape, dtype = ctx.input
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        gradient = gradients[0].contiguous().view(len(rows), -1)
        x_grad = weight_grad = None
        if needs_x:
            x_grad = product(gradient, weight, rows.dtype, rows.new_empty(shape, dtype=dtype))
        if needs_weight:
            weight_grad = product(gradient.T, rows, rows.dtype, weight.new_empty(weight.shape))
        return x_grad, weight_grad, column_sums(gradient) if needs_bias else None, None
