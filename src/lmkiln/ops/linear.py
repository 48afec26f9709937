"""Linear layers. The plain formula is `F.linear`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.ops.accumulation import held_gradient
from lmkiln.ops.embeddings import row_blocks
from lmkiln.ops.int8 import Int8Matrix, Matrix
from lmkiln.ops.machine import native
from lmkiln.ops.machine.hardware import matmul_dtype

_FEW_ROWS = 8
_UNPACKED_ROWS = 64  # Up to so many, packing a matrix costs more than it saves.
_LARGEST_COPY = 2**24  # Values.
_NO_LOW_RANK = (0,) * 13  # Two Operand structs, and the rank.


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """The model initialises or loads it."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def is_decoding(x: Tensor) -> bool:
    """Whether there are so few rows that reading the weights is much of the work."""
    if torch.is_grad_enabled():
        return False
    most = _UNPACKED_ROWS if native.multiplies(matmul_dtype(x)) else _FEW_ROWS
    return x.numel() <= most * x.size(-1)


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    dtype = matmul_dtype(x)
    if isinstance(weight, Int8Matrix) or not torch.is_grad_enabled():
        return frozen_linear(x, weight, bias, dtype)
    is_narrow = weight.dtype not in (dtype, torch.float32)  # It is frozen, and held in fewer bits.
    if is_narrow or (native.takes(x, weight) and native.multiplies(dtype)):
        return _Linears.apply(x, dtype, weight, bias)[0]
    return F.linear(x, weight, bias)


def project(x: Tensor, *layers: nn.Module) -> tuple[Tensor, ...]:
    """Each layer's output for `x`. The kernels add up their gradients for it as they multiply."""
    dtype = matmul_dtype(x)
    plain = [layer for layer in layers if type(layer) is Linear and not layer._forward_hooks]
    is_joint = len(plain) == len(layers) and torch.is_grad_enabled()
    if (
        is_joint
        and native.takes(x, *(layer.weight for layer in plain))
        and native.multiplies(dtype)
    ):
        return _Linears.apply(x, dtype, *(y for layer in plain for y in (layer.weight, layer.bias)))
    return tuple(layer(x) for layer in layers)


def frozen_linear(x: Tensor, weight: Matrix, bias: Tensor | None, out_type: torch.dtype) -> Tensor:
    """Without gradients. The kernels round their sums only to `out_type`."""
    dtype = matmul_dtype(x)
    is_native = native.takes(x, weight.scales if isinstance(weight, Int8Matrix) else weight)
    if is_native and is_decoding(x):
        return matvec(x, weight, bias, out_type)
    if not (is_native and native.multiplies(dtype)):
        return F.linear(x, weight.to(dtype), bias).to(out_type)
    return _run("matmul", x.to(dtype), weight, bias, out_type)


def matvec(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    out_type: torch.dtype,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`linear` by the kernel for few rows. That of a contiguous `low_rank` pair is added."""
    thin: tuple[Any, ...] = _NO_LOW_RANK
    if low_rank:
        rank = low_rank[1].size(1)
        thin = (low_rank[0], rank, True, None), (low_rank[1], rank, True, None), rank
    return _run("matvec", x, weight, bias, out_type, thin)


def _run(
    kernel: str,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    out_type: torch.dtype,
    thin: tuple[Any, ...] = _NO_LOW_RANK,
) -> Tensor:
    outputs, inputs = weight.shape
    out = x.new_empty(*x.shape[:-1], outputs, dtype=out_type)
    if isinstance(weight, Int8Matrix):
        matrix: tuple[Any, ...] = weight.values, inputs, True, weight.scales
    else:
        matrix = weight.contiguous(), inputs, True, None
    operands = (x.contiguous(), inputs, True, None), matrix
    sizes = x.numel() // inputs, outputs, inputs
    native.call(kernel, operands, out, bias, sizes, False, matmul_dtype(x) == torch.bfloat16, thin)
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


def _operand(x: Tensor) -> tuple[Tensor, int, bool, None]:
    """The kernel's Operand struct, for a matrix whose second dimension is summed over."""
    across, along = x.stride()
    if along == 1:
        return x, across, True, None
    return (x, along, False, None) if across == 1 else _operand(x.contiguous())


class _Linears(torch.autograd.Function):
    """Of one input. Weights and biases come in turn."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, *layers: Any) -> tuple[Tensor, ...]:
        rows = x.reshape(-1, x.size(-1)).to(dtype)
        ctx.save_for_backward(rows, *layers[::2])
        ctx.input = x.shape, x.dtype
        return tuple(
            product(rows, weight.T, dtype, rows.new_empty(*x.shape[:-1], len(weight)), bias)
            for weight, bias in zip(layers[::2], layers[1::2], strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, *weights = ctx.saved_tensors
        shape, input_dtype = ctx.input
        needs_x, _, *needs = ctx.needs_input_grad
        x_grad = rows.new_empty(shape, dtype=input_dtype) if needs_x else None
        found: list[Tensor | None] = []
        for number, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
            gradient = gradient.contiguous().view(len(rows), -1)
            if x_grad is not None:
                product(gradient, weight, rows.dtype, x_grad, adds=number > 0)
            weight_grad = None
            if (held := held_gradient(weight)) is not None:
                product(gradient.T, rows, rows.dtype, held, adds=True)
            elif needs[2 * number]:
                weight_grad = product(gradient.T, rows, rows.dtype, weight.new_empty(weight.shape))
            found += weight_grad, column_sums(gradient) if needs[2 * number + 1] else None
        return x_grad, None, *found
