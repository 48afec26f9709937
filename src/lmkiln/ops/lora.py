"""A frozen linear layer with a low-rank update: LoRA (Hu et al., 2022).

The plain formula is `F.linear(x, weight, bias) + scale * F.linear(F.linear(x, a), b)`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lmkiln.ops.embeddings import row_blocks
from lmkiln.ops.linear import Linear, is_decoding, matvec, product
from lmkiln.ops.machine import native
from lmkiln.ops.machine.hardware import matmul_dtype

_LARGEST_INT8 = 127


class LoRALinear(nn.Module):
    """It takes over a layer's weights. Its update starts at zero."""

    row_scales: Tensor | None  # [out, 1], where the weight is int8.

    def __init__(self, layer: Linear, rank: int, scale: float, quantises: bool) -> None:
        super().__init__()
        weight, row_scales = quantised(layer.weight) if quantises else (layer.weight, None)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_buffer("row_scales", row_scales, persistent=False)
        self.bias = layer.bias
        self.scale = scale
        bound = layer.in_features**-0.5  # As in PEFT.
        self.lora_a = nn.Parameter(torch.empty(rank, layer.in_features).uniform_(-bound, bound))
        self.lora_b = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        if not (native.takes(x, self.weight) and is_decoding(x)):
            return _LoRA.apply(x, self.lora_a, self.lora_b, self)
        dtype = matmul_dtype(self.lora_a)
        low = matvec(x, self.lora_a, None, dtype).mul_(self.scale)
        return matvec(x, self.weight, self.bias, dtype, (low, self.lora_b))

    def frozen(self, dtype: torch.dtype) -> Tensor:
        """The weight in a floating type: in `dtype`, if it has to be converted."""
        if self.row_scales is None:
            return self.weight
        return self.weight.to(dtype).mul_(self.row_scales)


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 values, and a scale for each row: its largest magnitude over 127."""
    values = torch.empty_like(weight, dtype=torch.int8)
    scales = weight.new_empty(len(weight), 1, dtype=torch.float32)
    for block in () if weight.is_meta else row_blocks(*weight.shape):
        rows = weight.detach()[block].float()
        scales[block] = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / _LARGEST_INT8
        values[block] = (rows / scales[block]).round()
    return values, scales


class _LoRA(torch.autograd.Function):
    """It keeps only its input and the [N, rank] values, and adds the update within each matmul."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, layer: LoRALinear) -> Tensor:
        dtype = matmul_dtype(a)
        rows = x.reshape(-1, x.size(-1)).to(dtype)  # [N, in]
        low = product(rows, a.T, dtype, rows.new_empty(len(rows), len(a))).mul_(layer.scale)
        out = rows.new_empty(*x.shape[:-1], len(b))
        product(rows, layer.frozen(dtype).T, dtype, out, layer.bias, low_rank=(low, b.T))
        ctx.save_for_backward(rows, low, a, b)
        ctx.layer = layer
        ctx.input = x.shape, x.dtype
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, low, a, b = ctx.saved_tensors
        dtype, layer = rows.dtype, ctx.layer
        gradient = gradients[0].contiguous().view(len(rows), -1)  # [N, out]
        low_grad = product(gradient, b, dtype, torch.empty_like(low)).mul_(layer.scale)
        a_grad = product(low_grad.T, rows, dtype, torch.empty_like(a))
        b_grad = product(gradient.T, low, dtype, torch.empty_like(b))
        x_grad = None
        if ctx.needs_input_grad[0]:
            shape, input_dtype = ctx.input
            x_grad = rows.new_empty(shape, dtype=input_dtype)
            product(gradient, layer.frozen(dtype), dtype, x_grad, low_rank=(low_grad, a))
        return x_grad, a_grad, b_grad, None
