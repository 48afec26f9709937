"""Scores of predicted labels and numbers."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lmkiln.evaluation.names import STANDARD_ERROR
from lmkiln.evaluation.ranking import Values

Flags = NDArray[np.bool_]  # [N, labels]
Numbers = NDArray[np.int64]

_GROUPS = 50


def label_counts(true: Numbers | Flags, predicted: Numbers | Flags, labels: int) -> Numbers:
    """[3, labels]: how often each is rightly predicted, predicted, and true. Rows are given as
    the id of their one label, or as flags.
    """
    if true.ndim == 2:
        return np.stack([(true & predicted).sum(0), predicted.sum(0), true.sum(0)])
    parts = true[true == predicted], predicted, true
    return np.stack([np.bincount(part, minlength=labels) for part in parts])


def f1_of(counts: Numbers) -> Values:
    """Of each label."""
    right, predicted, true = counts
    return np.asarray(2 * right / np.maximum(1, predicted + true))


def macro_f1(counts: Numbers) -> float:
    """Over the labels that are true or predicted anywhere, as in scikit-learn."""
    occurs = counts[1:].any(0)
    return float(f1_of(counts)[occurs].mean()) if occurs.any() else 1.0


def micro_f1(counts: Numbers) -> float:
    return float(f1_of(counts.sum(1)))


def pearson(first: Values, second: Values) -> float:
    """0 if either is constant."""
    first, second = first - first.mean(), second - second.mean()
    spread = math.sqrt((first @ first) * (second @ second))
    return float(first @ second / spread) if spread else 0.0


def spearman(first: Values, second: Values) -> float:
    return pearson(_ranks(first), _ranks(second))


def _ranks(values: Values) -> Values:
    """Equal values share the mean of theirs."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[inverse])


def jackknifed(scores: Callable[[Numbers], dict[str, float]], rows: int) -> dict[str, float]:
    """The `scores` of all rows, each with its standard error. That is from leaving out one random
    group of rows at a time.
    """
    everything = np.arange(rows)
    whole, groups = scores(everything), min(rows, _GROUPS)
    if groups < 2:
        return whole
    group_of = np.random.default_rng(0).permutation(rows) % groups
    partial = [scores(everything[group_of != group]) for group in range(groups)]
    found: dict[str, float] = {}
    for name, value in whole.items():
        spread = float(np.std([own[name] for own in partial]))
        found |= {name: value, name + STANDARD_ERROR: spread * math.sqrt(groups - 1)}
    return found
