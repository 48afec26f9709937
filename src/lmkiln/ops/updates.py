"""The arithmetic of the optimizers, over many tensors at once."""

from typing import Any

import torch
from torch import Tensor

from lmkiln.ops.machine import native

# The quintic Newton-Schulz iteration of Muon (Jordan et al., 2024): five rounds take any singular
# value above 0.002 of the Frobenius norm to between 0.68 and 1.2.
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ROUNDS = 5


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Approximates U·Vᵀ for each U·S·Vᵀ of [N, rows, columns], computing in `dtype`."""
    fills_threads = len(matrices) >= torch.get_num_threads() or matrices.shape[1:].numel() < 2**16
    if native.takes(matrices) and native.multiplies(dtype) and fills_threads:
        found = matrices.new_empty(matrices.shape, dtype=dtype)
        sizes = *matrices.shape, _ROUNDS
        native.call("orthogonalise", matrices.contiguous(), found, sizes, _NEWTON_SCHULZ)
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
    options: dict[str, Any] = {"grad_scale": divisor, "found_inf": (~divisor.isfinite()).float()}
    if divisor.device.type in ("cpu", "mps") and not divisor.isfinite():
        return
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
