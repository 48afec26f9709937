"""The losses of embed, over [B, texts, W] vectors; and its validation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.objectives.contrastive import ContrastiveTask, cosines, info_nce
from lmkiln.objectives.embed.batches import ABSENT, MatchBatch
from lmkiln.objectives.embed.scoring import Embedded
from lmkiln.train.batches import MicroBatch
from lmkiln.train.distributed.replica import Replica, Sums
from lmkiln.train.task import Counts, Outputs, Task, Totals, gathered


@dataclass
class EmbedTask(ContrastiveTask[MatchBatch]):
    scale: float  # From cosines to logits.
    score_range: tuple[float, float] | None  # Of scored pairs: those of the cosines 0 and 1.

    def counts(self, batch: MatchBatch) -> Counts:
        return {"rows": len(batch.numbers), "tokens": len(batch.inputs.ids)}

    def vectors(
        self, model: nn.Module, batch: MatchBatch, device: torch.device
    ) -> tuple[Tensor, Sums]:
        inputs = batch.inputs.to(device)
        return model(inputs, inputs, batch.prompt_lengths).unflatten(
            0, (len(batch.numbers), -1)
        ), {}

    def contrast(self, vectors: Tensor, contents: Tensor) -> Outputs:
        if not self.score_range:
            return Outputs({"rows": _by_matches(vectors, contents, self.scale)})
        least, most = self.score_range
        wanted = (contents - least) / (most - least)
        found = F.cosine_similarity(vectors[:, 0], vectors[:, 1])
        return Outputs({"rows": (found - wanted).square().sum()})

    def accumulate(
        self,
        replica: Replica,
        parts: Sequence[MicroBatch[MatchBatch]],
        counts: Counts,
        scale: float,
    ) -> Sequence[Outputs]:
        """A scored pair's loss needs no other example."""
        if self.score_range:
            return Task.accumulate(self, replica, parts, counts, scale)
        return super().accumulate(replica, parts, counts, scale)


def _by_matches(vectors: Tensor, hashes: Tensor, scale: float) -> Tensor:
    """Each anchor picks its positive among the step's positives and negatives. A text that is a
    positive of that anchor in any row, or is the anchor itself, is no negative of it.
    """
    candidates = hashes[:, 1:].T.flatten()  # The positives come first.
    is_same_anchor = (hashes[:, :1] == hashes[:, 0]).float()  # [B, B]
    barred = is_same_anchor @ (hashes[:, 1:2] == candidates).float() > 0  # [B, candidates]
    barred |= (candidates == ABSENT) | (candidates == hashes[:, :1])
    partners = torch.arange(len(hashes), device=hashes.device)
    barred[partners, partners] = False
    logits = scale * cosines(vectors[:, 0], vectors[:, 1:].transpose(0, 1).flatten(0, 1))
    return info_nce(logits, partners, barred)[0]


@dataclass
class ValidationTask(EmbedTask):
    batch_size: int
    metric_names: tuple[str, ...]

    def evaluate(self, replica: Replica, parts: Iterable[MicroBatch[MatchBatch]]) -> Totals:
        def run(batch: MatchBatch) -> tuple[Tensor, ...]:
            vectors, _ = self.vectors(replica.model, batch, replica.backend.device)
            lengths = batch.inputs.lengths.view(len(vectors), -1)
            return batch.numbers, vectors, batch.contents, lengths

        _, vectors, contents, lengths = gathered(replica, parts, run)
        steps = zip(vectors.split(self.batch_size), contents.split(self.batch_size), strict=True)
        loss = sum(float(self.contrast(*step).losses["rows"]) for step in steps) / len(vectors)
        scores = {"loss": loss, **Embedded(vectors, contents).scores()}
        return Totals({}, scores, {"tokens": int(lengths.sum())})

    def metrics(self, totals: Totals) -> dict[str, float]:
        return dict(totals.metrics)
