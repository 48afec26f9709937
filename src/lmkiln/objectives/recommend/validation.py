"""Validation by each held-out item's rank among all items, beside its rank by popularity."""

import torch
from torch import Tensor, nn

from lmkiln.data.store.store import Tokens
from lmkiln.evaluation.names import POPULAR
from lmkiln.evaluation.ranking import HIT, NDCG, RANKS, by_popularity
from lmkiln.models.heads import LMHead
from lmkiln.objectives.cross_entropy import TokenBatch
from lmkiln.ops.machine.hardware import moved
from lmkiln.ops.softmax import target_ranks
from lmkiln.train.task import Counts, Outputs, Task


class RankingHead(LMHead):
    def forward(
        self,
        hidden: Tensor,
        targets: Tensor | None = None,
        by_token: bool = False,
        barred: Tensor | None = None,
    ) -> Tensor:
        """With the ids that are `barred` from a ranking: [2, N] losses and ranks of the targets."""
        if barred is None or targets is None:
            return super().forward(hidden, targets, by_token)
        found = target_ranks(hidden, targets, self.output.weight, barred)
        return torch.stack([found.losses, found.above.float()])


class RankingTask(Task[TokenBatch]):
    metric_names = ("loss", HIT, NDCG, POPULAR + HIT, POPULAR + NDCG)

    def __init__(self, train: Tokens, vocab_size: int, barred: Tensor) -> None:
        counts = train.counts(vocab_size)
        counts[barred.numpy()] = -1
        self._popular = by_popularity(counts)[:RANKS].copy()
        self._barred = barred

    def counts(self, batch: TokenBatch) -> Counts:
        return dict.fromkeys(("targets", "tokens", *self.metric_names[1:]), len(batch.targets))

    def forward(self, model: nn.Module, batch: TokenBatch, device: torch.device) -> Outputs:
        targets = moved(batch.targets, device)
        losses, ranks = model(batch.inputs.to(device), targets, barred=moved(self._barred, device))
        places = torch.arange(RANKS, device=device)
        gains = 1 / (places + 2).log2()
        found = {  # [N, RANKS]: whether the target is in that place.
            "": ranks[:, None] == places,
            POPULAR: targets[:, None] == moved(torch.from_numpy(self._popular), device),
        }
        metrics = {}
        for prefix, hits in found.items():
            metrics[prefix + HIT] = hits.sum().float()
            metrics[prefix + NDCG] = (hits * gains[: hits.size(1)]).sum()
        return Outputs({"targets": losses.sum()}, metrics)
