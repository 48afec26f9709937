"""AdamW, and Muon for hidden matrices with Adam for the rest."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from lmkiln.ops import updates
from lmkiln.train.config import OptimizerSettings

Kind = Literal["matrix", "embedding", "head", "vector"]


class Optimizer(Protocol):
    def step(self, multiplier: float, clip_scale: float) -> None:
        """Updates at `multiplier` times the peak rate, with gradients times `clip_scale`."""


def build_optimizers(
    model: nn.Module, settings: OptimizerSettings, dtype: torch.dtype
) -> list[Optimizer]:
    """`settings` has no unset value. `dtype` is that of Muon's matmuls."""
    kinds = parameter_kinds(model)
    assert settings.lr and settings.embedding_lr and settings.head_lr
    assert settings.betas and settings.weight_decay is not None
    betas, eps, decay = settings.betas, settings.eps, settings.weight_decay
    return [
        Muon(kinds["matrix"], settings.lr, settings.momentum, decay, dtype)
        if settings.name == "muon"
        else AdamW(kinds["matrix"], settings.lr, betas, eps, decay),
        AdamW(kinds["embedding"], settings.embedding_lr, betas, eps),
        AdamW(kinds["head"] + kinds["vector"], settings.head_lr, betas, eps),
    ]


def parameter_kinds(model: nn.Module) -> dict[Kind, list[Tensor]]:
    """Sorts parameters by what they are, never by their names."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    heads = set(head.parameters()) if head else set()
    tables = {part.weight for part in model.modules() if isinstance(part, nn.Embedding)}
    if heads & tables:  # A tied table has the scale of a head, and so have those added to it.
        heads |= tables
    kinds: dict[Kind, list[Tensor]] = defaultdict(list)
    for weight in model.parameters():
        if weight.ndim < 2:
            kinds["vector"].append(weight)
        elif weight in heads:
            kinds["head"].append(weight)
        else:
            kinds["embedding" if weight in tables else "matrix"].append(weight)
    return kinds


def gradients(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]


class AdamW:
    def __init__(
        self,
        weights: list[Tensor],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float = 0.0,
    ) -> None:
        self.weights, self.lr, self.betas, self.eps = weights, lr, betas, eps
        self.weight_decay = weight_decay
        self.means = [torch.zeros_like(weight) for weight in weights]
        self.squares = [torch.zeros_like(weight) for weight in weights]
        self.steps = 0

    @torch.no_grad()
    def step(self, multiplier: float, clip_scale: float) -> None:
        self.steps += 1
        if self.weights:
            updates.adamw(
                self.weights,
                gradients(self.weights),
                self.means,
                self.squares,
                step=self.steps,
                lr=self.lr * multiplier,
                betas=self.betas,
                eps=self.eps,
                weight_decay=self.weight_decay,
                clip_scale=clip_scale,
            )


class Muon:
    """Nesterov momentum, orthogonalised. Matrices of one shape go through it as one batch."""

    def __init__(
        self,
        weights: list[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype,
    ) -> None:
        self.lr, self.momentum, self.weight_decay, self.dtype = lr, momentum, weight_decay, dtype
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        self.groups = list(by_shape.values())
        self.means = [group[0].new_zeros(len(group), *group[0].shape) for group in self.groups]

    @torch.no_grad()
    def step(self, multiplier: float, clip_scale: float) -> None:
        lr = self.lr * multiplier
        for weights, mean in zip(self.groups, self.means, strict=True):
            gradient = torch.stack(gradients(weights)).mul_(clip_scale)  # [N, rows, columns]
            mean.lerp_(gradient, 1 - self.momentum)
            update = updates.orthogonalise(gradient.lerp_(mean, self.momentum), self.dtype)
            # A tall matrix spreads each input over more outputs, so it takes a longer step.
            stretch = max(1, mean.size(1) / mean.size(2)) ** 0.5
            if self.weight_decay:
                torch._foreach_mul_(weights, 1 - lr * self.weight_decay)
            torch._foreach_add_(weights, update.unbind(), alpha=-lr * stretch)
