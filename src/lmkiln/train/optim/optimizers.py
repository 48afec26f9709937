"""Which optimizer updates which weights; and the kinds of Adam. Each keeps state for local rows."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from lmkiln.config.plan import OptimizerPlan
from lmkiln.ops import updates
from lmkiln.ops.embeddings import TokenEmbedding
from lmkiln.ops.mixing import Mixing
from lmkiln.ops.shards import is_sharded, local
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.optim.muon import Muon
from lmkiln.train.optim.parameters import Weights, output_weights, parameter_kinds, stored_name
from lmkiln.train.optim.sparse import RowAdagrad


class Optimizer(Protocol):
    def step(self, multiplier: float, divisor: Tensor) -> None:
        """Updates at `multiplier` times the peak learning rate, with gradients over `divisor`.

        If the divisor is not finite, nothing changes.
        """

    def state(self) -> dict[str, Tensor]:
        """The live tensors, as "weight:what". All but scalars have their weight's local shape."""


def build_optimizers(replica: Replica, settings: OptimizerPlan) -> list[Optimizer]:
    kinds = parameter_kinds(replica.model)
    betas, eps, decay = settings.betas, settings.eps, settings.weight_decay
    embedding_decay = settings.table_decay  # Per step, whatever the learning rate.
    dtype = torch.bfloat16 if replica.backend.precision == "bf16" else torch.float32
    adam = RectifiedAdam if settings.name == "radam" else AdamW
    scales: Mapping[Tensor, float] = getattr(replica.model, "update_scales", dict)()
    heads = output_weights(replica.model)
    dividing = replica.shards if replica.sharded else replica.ranks  # Muon's work.
    apart: list[Optimizer] = []
    for name, module in replica.model.named_modules():
        if isinstance(module, TokenEmbedding) and module.mixing:
            apart.append(MixedAdam(module.weight, module.mixing, replica.shards, settings))
            for weights in kinds.values():
                weights.pop(stored_name(replica.model, f"{name}.weight"), None)
    for weights in kinds["head"], kinds["vector"]:
        for name in [name for name, weight in weights.items() if weight in scales]:
            weight = weights.pop(name)
            apart.append(adam({name: weight}, settings.head_lr * scales[weight], betas, eps))
    sparse_lrs = {
        name: settings.sparse_head_lr if x.weight in heads else settings.sparse_embedding_lr
        for name, x in replica.sparse.records.items()
    }
    return [
        Muon(kinds["matrix"], settings.lr, settings.momentum, decay, dtype, dividing, scales)
        if settings.name == "muon"
        else adam(kinds["matrix"], settings.lr, betas, eps, decay),
        adam(
            kinds["embedding"],
            settings.embedding_lr,
            betas,
            eps,
            embedding_decay / settings.embedding_lr,
        ),
        adam(kinds["head"], settings.head_lr, betas, eps, embedding_decay / settings.head_lr),
        adam(kinds["vector"], settings.head_lr, betas, eps),
        RowAdagrad(replica.sparse, sparse_lrs, eps, embedding_decay),
        *apart,
    ]


class AdamW:
    """Adam (Kingma and Ba, 2015) with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        weights: Weights,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float = 0.0,
    ) -> None:
        self.weights, self.lr, self.betas, self.eps = weights, lr, betas, eps
        self.weight_decay = weight_decay
        self.means = {name: torch.zeros_like(local(weight)) for name, weight in weights.items()}
        self.squares = {name: torch.zeros_like(mean) for name, mean in self.means.items()}
        self.steps = {
            name: mean.new_zeros((), dtype=torch.float32) for name, mean in self.means.items()
        }
        self._is_native = type(self) is AdamW and updates.takes_weights(list(weights.values()))

    def step(self, multiplier: float, divisor: Tensor) -> None:
        gradients = {name: g for name, w in self.weights.items() if (g := w.grad) is not None}
        if not gradients:
            return
        if self._is_native:
            self._native_step(gradients, self.lr * multiplier, float(divisor))
            return
        steps = [self.steps[name] for name in gradients]
        torch._foreach_add_(steps, [divisor.isfinite().float()] * len(steps))
        if held := {name: local(x) for name, x in gradients.items() if self.means[name].numel()}:
            self._update(held, self.lr * multiplier, self.weight_decay, divisor)

    def _native_step(self, gradients: Weights, lr: float, divisor: float) -> None:
        parts = self.weights, gradients, self.means, self.squares, self.steps
        if math.isfinite(divisor):
            tensors = [tuple(part[name] for part in parts) for name in gradients]
            updates.native_adamw(tensors, (lr, *self.betas, self.eps, self.weight_decay, divisor))

    def _update(self, gradients: Weights, lr: float, decay: float, divisor: Tensor) -> None:
        updates.adamw(
            [local(self.weights[name]) for name in gradients],
            list(gradients.values()),
            *(
                [part[name] for name in gradients]
                for part in (self.means, self.squares, self.steps)
            ),
            lr=lr,
            betas=self.betas,
            eps=self.eps,
            weight_decay=decay,
            divisor=divisor,
        )

    def state(self) -> dict[str, Tensor]:
        parts = {"mean": self.means, "square": self.squares, "step": self.steps}
        return {f"{name}:{what}": part[name] for what, part in parts.items() for name in part}


class RectifiedAdam(AdamW):
    """RAdam (Liu et al., 2020), as in TensorFlow Addons. It is plain momentum until the adaptive
    learning rate has a finite variance, and then Adam with a rectified learning rate.
    """

    _counts: dict[str, float] | None = None  # The host's copy of `steps`.

    def recount(self) -> None:
        """After a step that the device has skipped."""
        self._counts = None

    def _update(self, gradients: Weights, lr: float, decay: float, divisor: Tensor) -> None:
        if self._counts is None:
            counts = torch.stack(list(self.steps.values())).tolist()
            self._counts = dict(zip(self.steps, counts, strict=True))
        else:
            self._counts |= {name: self._counts[name] + 1 for name in gradients}
        by_step: dict[float, Weights] = defaultdict(dict)
        for name, gradient in gradients.items():
            by_step[self._counts[name]][name] = gradient
        beta1, beta2 = self.betas
        limit = 2 / (1 - beta2) - 1
        for step, group in by_step.items():
            if not step:  # The first was skipped.
                continue
            length = limit - 2 * step * beta2**step / (1 - beta2**step)  # Of the moving average.
            if length >= 5:
                rectifier = math.sqrt(
                    (length - 4) * (length - 2) * limit / (limit - 4) / (limit - 2) / length
                )
                super()._update(group, lr * rectifier, decay / rectifier, divisor)
                continue
            if not divisor.isfinite():  # Only the first few steps wait for the device here.
                continue
            super()._update(group, 0.0, 0.0, divisor)  # The moments alone.
            weights = [local(self.weights[name]) for name in group]
            torch._foreach_mul_(weights, 1 - lr * decay)
            means = [self.means[name] for name in group]
            torch._foreach_add_(weights, means, alpha=-lr / (1 - beta1**step))


class MixedAdam:
    """Adam for an embedding matrix whose rows are mixed from shared parts.

    The mixing is linear, so the parts need not exist: their update is mixed and added to the
    matrix. The model keeps a plain matrix, which is all that is saved and used.
    """

    def __init__(
        self, weight: Tensor, mixing: Mixing, ranks: Ranks, settings: OptimizerPlan
    ) -> None:
        self._weight, self._mixing, self._ranks = weight, mixing, ranks
        self._change = local(weight).new_zeros(mixing.parts, weight.size(1))
        self._adam = AdamW(
            {"parts": self._change}, settings.embedding_lr, settings.betas, settings.eps
        )

    def step(self, multiplier: float, divisor: Tensor) -> None:
        assert self._weight.grad is not None
        gradient = local(self._weight.grad)
        rows = range(len(self._weight))
        if is_sharded(self._weight):
            gradient = self._ranks.gather_shards(gradient, len(rows))
            rows = self._ranks.shard(len(rows))
        self._change.zero_().grad = self._mixing.collect(gradient)
        self._adam.step(multiplier, divisor)
        local(self._weight).add_(self._mixing.mix(self._change)[rows.start : rows.stop])

    def state(self) -> dict[str, Tensor]:
        return self._adam.state()
