"""The arithmetic of the optimizers, over many tensors at once."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lmkiln.ops.machine import native

# The quintic Newton-Schulz iteration of Muon (Jordan et al., 2024): five rounds take any singular
# value above 0.002 of the Frobenius norm to between 0.68 and 1.2.
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ROUNDS = 5


def _iteration(dtype: torch.dtype) -> tuple[Any, ...]:
    """The kernels' NewtonSchulz struct."""
    return dtype == torch.bfloat16, _ROUNDS, _NEWTON_SCHULZ


def _fill_threads(count: int, largest: int) -> bool:
    """Whether so many matrices can each be left to one thread."""
    return count >= torch.get_num_threads() or largest < 2**16


def _are_native(*tensors: Tensor) -> bool:
    return native.takes(*tensors) and all(x.is_contiguous() for x in tensors)


def takes_weights(weights: Sequence[Tensor]) -> bool:
    """Whether `native_adamw` can update them."""
    return (
        bool(weights) and _are_native(*weights) and all(x.dtype == torch.float32 for x in weights)
    )


def native_adamw(tensors: Sequence[tuple[Tensor, ...]], settings: tuple[float, ...]) -> None:
    """For each weight: itself, its gradient, its two moments and its step, which is counted.

    `settings` are the learning rate, the betas, epsilon, the weight decay and the divisor.
    """
    fields = ((w, g.contiguous(), *state, w.numel()) for w, g, *state in tensors)
    native.call("adamw", tuple(map(float, settings)), len(tensors), *fields)


def takes_muon(weights: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Whether `muon` can update these weights."""
    if not takes_weights(weights):
        return False
    sizes = [weight.numel() for weight in weights]
    return native.multiplies(dtype) and _fill_threads(sum(sizes) // max(sizes), max(sizes))


def muon(
    matrices: Sequence[tuple[Tensor, Tensor, Tensor, float]],
    dtype: torch.dtype,
    *,
    lr: float,
    momentum: float,
    weight_decay: float,
    divisor: float,
) -> None:
    """A whole step in one kernel. For each matrix: its weight, gradient, mean and step's scale."""
    fields = tuple(
        (w, g.contiguous(), m, len(w), w.numel() // len(w), x) for w, g, m, x in matrices
    )
    settings = tuple(map(float, (lr, momentum, weight_decay, divisor)))
    native.call("muon", _iteration(dtype), settings, len(fields), fields)


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Approximates U·Vᵀ for each U·S·Vᵀ of [N, rows, columns], computing in `dtype`."""
    fills_threads = _fill_threads(len(matrices), matrices.shape[1:].numel())
    if native.takes(matrices) and native.multiplies(dtype) and fills_threads:
        found = matrices.new_empty(matrices.shape, dtype=dtype)
        native.call("orthogonalise", _iteration(dtype), matrices.contiguous(), found, *found.shape)
        return found
    a, b, c = _NEWTON_SCHULZ
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = (matrices / norms.clamp(min=1e-12)).to(dtype)
    tall = x.size(1) > x.size(2)
    for _ in range(_ROUNDS):
        gram = x.mT @ x if tall else x @ x.mT  # The smaller of the two.
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x


def gradient_norm(gradients: list[Tensor]) -> Tensor:
    if _are_native(*gradients):
        norm = gradients[0].new_empty((), dtype=torch.float32)
        native.call("gradient_norm", norm, len(gradients), *((x, x.numel()) for x in gradients))
        return norm
    if gradients[0].device.type == "cpu":
        # BLAS uses every core for one tensor; PyTorch's norm uses one.
        flat = [gradient.flatten() for gradient in gradients]
        return torch.stack([values @ values for values in flat]).sum().sqrt()
    return torch.nn.utils.get_total_norm(gradients)


def adamw(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    divisor: Tensor,
) -> None:
    """AdamW (Loshchilov and Hutter, 2019), by PyTorch's fused kernel.

    `torch.optim` would first spend 2 s importing the compiler.
    Gradients are divided by `divisor`. If that is not finite, nothing changes.
    """
    if divisor.device.type in ("cpu", "mps") and not math.isfinite(divisor):
        return
    options: dict[str, Any] = {"grad_scale": divisor, "found_inf": (~divisor.isfinite()).float()}
    if divisor.device.type == "mps":  # Its kernel takes neither.
        torch._foreach_div_(gradients, divisor)
    if divisor.device.type == "mps" or (divisor.is_cpu and divisor == 1):  # It spares a write.
        options = {}
    torch._fused_adamw_(
        weights,
        gradients,
        means,
        squares,
        [],
        steps,
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=weight_decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
        **options,
    )
