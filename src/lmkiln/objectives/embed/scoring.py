"""Scores of vectors: how their cosines go with given scores, or how well they find each match."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from lmkiln.evaluation.labels import Numbers, pearson, spearman
from lmkiln.objectives.contrastive import cosines
from lmkiln.objectives.embed.batches import ABSENT

_RECALLS = 1, 10
_BLOCK_SCORES = 2**22


def metric_names(is_scored: bool, texts: int) -> tuple[str, ...]:
    """The first decides which model is the best."""
    if is_scored:
        return "spearman", "pearson"
    return "mrr", *(f"recall@{k}" for k in _RECALLS), *["accuracy"] * (texts > 2)


@dataclass(frozen=True)
class Embedded:
    vectors: Tensor  # [N, texts, W], on the CPU.
    contents: Tensor  # As in `MatchBatch`.

    def scores(self, rows: Numbers | slice = slice(None)) -> dict[str, float]:
        """Of those rows. "accuracy" is how often a positive is nearer than its row's negative."""
        nearness = self._cosines[rows].astype(np.float64)
        if self.contents.is_floating_point():
            both = nearness[:, 0], self.contents.double().numpy()[rows]
            return {"spearman": spearman(*both), "pearson": pearson(*both)}
        ranks = self._ranks[rows]
        found = {"mrr": float((1 / ranks).mean())}
        found |= {f"recall@{k}": float((ranks <= k).mean()) for k in _RECALLS}
        if nearness.shape[1] > 1:
            has_negative = self.contents.numpy()[rows, 2] != ABSENT
            is_right = (nearness[:, 0] > nearness[:, 1])[has_negative]
            found["accuracy"] = float(is_right.sum() / max(1, len(is_right)))
        return found

    @cached_property
    def _cosines(self) -> np.ndarray:
        """[N, texts - 1]: of the first text with each other."""
        return F.cosine_similarity(self.vectors[:, :1], self.vectors[:, 1:], dim=2).numpy()

    @cached_property
    def _ranks(self) -> np.ndarray:
        """Of each positive among all positives and negatives, apart from its anchor's others."""
        hashes = self.contents.numpy()
        distinct, firsts, ids = np.unique(hashes[:, 1:], return_index=True, return_inverse=True)
        positives = ids.reshape(len(hashes), -1)[:, 0]
        pool = self.vectors[:, 1:].flatten(0, 1)[firsts]
        matches: dict[int, list[int]] = {}
        for anchor, positive in zip(hashes[:, 0].tolist(), positives.tolist(), strict=True):
            matches.setdefault(anchor, []).append(positive)
        ranks, step = [], max(1, _BLOCK_SCORES // len(pool))
        for start in range(0, len(hashes), step):
            block = slice(start, start + step)
            scores = cosines(self.vectors[block, 0], pool).numpy()
            own = np.take_along_axis(scores, positives[block, None], 1)
            is_rival = (scores >= own) & (distinct != ABSENT) & (distinct != hashes[block, :1])
            for row, anchor in enumerate(hashes[block, 0].tolist()):
                is_rival[row, matches[anchor]] = False
            ranks.append(1 + is_rival.sum(1))
        return np.concatenate(ranks)
