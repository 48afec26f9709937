"""Hit rate and NDCG (Järvelin and Kekäläinen, 2002), from the rank of one relevant item each."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from lmkiln.evaluation.names import STANDARD_ERROR

RANKS = 10
HIT, NDCG = f"hit@{RANKS}", f"ndcg@{RANKS}"
NEGATIVES = 100  # As in SASRec (Kang and McAuley, 2018).

Values = NDArray[np.float64]

_PLACES = np.arange(RANKS)
_GAINS = 1 / np.log2(_PLACES + 2)


def ranked(above: Values) -> dict[str, Values]:
    """For each target, given how many items rank `above` it. One that has no rank has infinity."""
    return _scores((above[:, None] == _PLACES).astype(np.float64))


def ranked_among_sampled(fraction_above: Values, negatives: int) -> dict[str, Values]:
    """The same among so many items drawn with replacement. How many of them rank above the target
    is binomial, so this is the exact mean over all draws (Krichene and Rendle, 2020).
    """
    above, below = fraction_above[:, None], 1 - fraction_above[:, None]
    ways = np.array([float(math.comb(negatives, place)) for place in range(RANKS)])
    return _scores(ways * above**_PLACES * below ** (negatives - _PLACES).clip(min=0))


def _scores(odds: Values) -> dict[str, Values]:
    """[N, RANKS]: the probability that the target is in each place."""
    return {HIT: odds.sum(1), NDCG: odds @ _GAINS}


def by_popularity(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """The ids, the commonest first. Of two that are as common, the lower id comes first."""
    return np.argsort(-counts, kind="stable")


def popularity_ranks(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Of each item, from 0."""
    ranks = np.empty_like(counts)
    ranks[by_popularity(counts)] = np.arange(len(counts))
    return ranks


class Means:
    """Of named values, which come a batch at a time."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._sums = Counter[str]()
        self._squares = Counter[str]()

    def add(self, values: Mapping[str, Values], prefix: str = "") -> None:
        for name, own in values.items():
            self._counts.update({prefix + name: len(own)})
            self._sums.update({prefix + name: own.sum().item()})
            self._squares.update({prefix + name: np.square(own).sum().item()})

    def result(self) -> dict[str, float]:
        """Each with its standard error."""
        found: dict[str, float] = {}
        for name, count in (+self._counts).items():
            mean = self._sums[name] / count
            variance = max(0.0, self._squares[name] / count - mean**2)
            found |= {name: mean, name + STANDARD_ERROR: math.sqrt(variance / max(1, count - 1))}
        return found
