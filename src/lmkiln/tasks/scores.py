"""Scores of outputs against the wanted ones."""

import math
from collections import Counter
from collections.abc import Sequence

RANKS = 10


class OutputScores:
    """Exact match, and corpus BLEU from 0 to 100 over the words as they are given."""

    def __init__(self) -> None:
        self._rows = self._exact = self._wanted_length = 0
        self._matches, self._totals = [0] * 4, [0] * 4

    def add(self, words: Sequence[str], wanted: Sequence[str]) -> None:
        self._rows += 1
        self._exact += words == wanted
        self._wanted_length += len(wanted)
        for n in range(4):
            ours, theirs = (
                Counter(tuple(x[at : at + n + 1]) for at in range(len(x) - n))
                for x in (words, wanted)
            )
            self._matches[n] += (ours & theirs).total()
            self._totals[n] += ours.total()

    def result(self) -> dict[str, float]:
        bleu = 0.0
        if all(self._matches):
            precision = math.prod(a / b for a, b in zip(self._matches, self._totals, strict=True))
            brevity = math.exp(min(0, 1 - self._wanted_length / self._totals[0]))
            bleu = 100 * precision**0.25 * brevity
        return {"exact_match": self._exact / self._rows, "bleu": bleu}


class RankScores:
    """Of one wanted word in each ranking."""

    def __init__(self) -> None:
        self._rows, self._hits, self._gain = 0, 0, 0.0

    def add(self, ranking: Sequence[int], wanted: int) -> None:
        self._rows += 1
        if wanted in ranking[:RANKS]:
            self._hits += 1
            self._gain += 1 / math.log2(ranking.index(wanted) + 2)

    def result(self) -> dict[str, float]:
        return {f"hit@{RANKS}": self._hits / self._rows, f"ndcg@{RANKS}": self._gain / self._rows}
