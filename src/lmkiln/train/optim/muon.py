"""Muon, for the hidden matrices."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from lmkiln.config.training import MUON_ROUND
from lmkiln.ops import updates
from lmkiln.ops.shards import chunk, is_sharded, local
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.optim.parameters import Weights


class Muon:
    """Muon (Jordan et al., 2024): Nesterov momentum, orthogonalised by Newton-Schulz iteration.

    Matrices of one shape go through it in stacks, which the ranks divide among them. The momentum
    of a sharded matrix stays sharded, and only the rank that orthogonalises it sees it whole.
    """

    def __init__(
        self,
        weights: Weights,
        lr: float,
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype,
        ranks: Ranks,
        scales: Mapping[Tensor, float] | None = None,
    ) -> None:
        """`scales` are for matrices whose updates must be smaller than the others'."""
        # A tall matrix spreads each input over more outputs, so it takes a longer step.
        self.scales = {
            name: (scales or {}).get(x, 1.0) * max(1, len(x) / x.shape[1:].numel()) ** 0.5
            for name, x in weights.items()
        }
        self.weights = weights
        self._is_fused = ranks.size == 1 and updates.takes_muon(list(weights.values()), dtype)
        self.lr, self.momentum, self.weight_decay = lr, momentum, weight_decay
        self.dtype, self.ranks = dtype, ranks
        self.means = {name: torch.zeros_like(local(weight)) for name, weight in weights.items()}
        self.stacks: dict[torch.Size, Weights] = defaultdict(dict)
        for name, weight in weights.items():
            self.stacks[weight.shape][name] = weight

    def step(self, multiplier: float, divisor: Tensor) -> None:
        if self._is_fused:
            self._fused_step(self.lr * multiplier, float(divisor))
        else:
            self._step_in_stacks(self.lr * multiplier, divisor)

    def _step_in_stacks(self, lr: float, divisor: Tensor) -> None:
        taken = divisor.isfinite()  # On the device, so a skipped step needs no synchronisation.
        kept = 1 - lr * self.weight_decay * taken
        for shape, weights in self.stacks.items():
            names = [name for name, weight in weights.items() if weight.grad is not None]
            size = self.ranks.size * max(1, MUON_ROUND // shape.numel())
            for start in range(0, len(names), size):
                stack = {name: weights[name] for name in names[start : start + size]}
                update = self._direction(stack, divisor, taken).to(kept.dtype) * taken
                torch._foreach_mul_(update.unbind(), [self.scales[name] for name in stack])
                held = list(map(local, stack.values()))
                if self.weight_decay:
                    torch._foreach_mul_(held, kept)
                torch._foreach_add_(held, update.unbind(), alpha=-lr)

    def _fused_step(self, lr: float, divisor: float) -> None:
        matrices = [
            (weight, gradient, self.means[name], self.scales[name])
            for name, weight in self.weights.items()
            if (gradient := weight.grad) is not None
        ]
        if math.isfinite(divisor):
            settings = {"lr": lr, "momentum": self.momentum, "weight_decay": self.weight_decay}
            updates.muon(matrices, self.dtype, **settings, divisor=divisor)

    def _direction(self, stack: Weights, divisor: Tensor, taken: Tensor) -> Tensor:
        """Updates the momentum, and returns this rank's rows of the orthogonalised update."""
        means = [self.means[name] for name in stack]
        gradients = [local(weight.grad) for weight in stack.values() if weight.grad is not None]
        update = torch.stack(gradients).div_(divisor)  # [N, rows, ...]
        update = update.where(taken, torch.stack(means))
        torch._foreach_lerp_(means, update.unbind(), 1 - self.momentum)
        torch._foreach_lerp_(update.unbind(), means, self.momentum)
        weight = next(iter(stack.values()))
        if is_sharded(weight):
            return self._across_shards(update.flatten(2), len(weight)).view(update.shape)
        mine = self.ranks.shard(len(update))
        done = updates.orthogonalise(update[mine.start : mine.stop].flatten(2), self.dtype)
        return self.ranks.gather_shards(done, len(update)).view(update.shape)

    def _across_shards(self, shards: Tensor, rows: int) -> Tensor:
        """For [N, own rows, columns] of matrices that have so many `rows` in all."""
        ranks = self.ranks
        count, own_rows, columns = shards.shape
        counts = [len(chunk(count, rank, ranks.size)) for rank in range(ranks.size)]
        heights = [len(chunk(rows, rank, ranks.size)) for rank in range(ranks.size)]
        shapes = [(counts[ranks.rank], height, columns) for height in heights]
        whole = torch.cat(ranks.all_to_all(shards.to(self.dtype).split(counts), shapes), dim=1)
        done = updates.orthogonalise(whole, self.dtype)
        shapes = [(count, own_rows, columns) for count in counts]
        return torch.cat(ranks.all_to_all(done.split(heights, dim=1), shapes))

    def state(self) -> dict[str, Tensor]:
        return {f"{name}:mean": mean for name, mean in self.means.items()}
