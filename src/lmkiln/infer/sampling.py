"""Picks the next token from logits."""

import math
from collections.abc import Collection, Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.config.generation import Sampling
from lmkiln.errors import UserError


def check_finite(values: Tensor) -> None:
    """For logits, or the states that they come from."""
    if not all(map(math.isfinite, values.aminmax())):
        raise UserError("The model gives NaN or infinite logits: its training has diverged.")


class Sampler:
    """For one text. It never picks an id that is `barred`."""

    def __init__(self, sampling: Sampling, prompt: Iterable[int], barred: list[int]) -> None:
        self._sampling = sampling
        self._seen = set(prompt)
        self._barred = barred
        self._generator = generator = torch.Generator()
        generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)

    def restart(self, prompt: Iterable[int]) -> None:
        """For another text, with the random numbers going on."""
        self._seen = set(prompt)

    def pick(self, logits: Tensor) -> int:
        """From [V] logits, which it changes. `torch.multinomial` stops at 2**24 ids."""
        check_finite(logits)
        logits[self._barred] = -torch.inf
        ids, weights = candidates(logits, self._seen, self._sampling)
        cumulative = weights.cumsum()
        point = float(torch.rand((), dtype=torch.float64, generator=self._generator))
        token = int(ids[cumulative[:-1].searchsorted(point * cumulative[-1], side="right")])
        self._seen.add(token)
        return token


def candidates(
    logits: Tensor, seen: Collection[int], sampling: Sampling
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The ids that can be picked, in order, and their probabilities: after the repetition penalty
    (Keskar et al., 2019), the temperature, top-k (Fan et al., 2018) and top-p (Holtzman et al.,
    2020), in that order.
    """
    values = logits.cpu().double().numpy().copy()
    with np.errstate(over="ignore"):
        if (penalty := sampling.repetition_penalty) != 1:
            old = values[repeats := list(seen)]
            new = np.where(old < 0, old * penalty, old / penalty)
            values[repeats] = np.nan_to_num(new, neginf=-np.inf)
        if sampling.temperature == 0:
            return np.array([values.argmax()]), np.ones(1)
        has_top_k = 0 < sampling.top_k < len(values)
        least = np.partition(values, -sampling.top_k)[-sampling.top_k] if has_top_k else -np.inf
        ids = np.flatnonzero(values >= least)  # Ties with the k-th stay.
        weights = np.exp((values[ids] - values.max()) / sampling.temperature)
    # All that are below this add up to less than what top-p leaves out, so they need no sorting.
    total = weights.sum()
    kept = np.flatnonzero(weights > (1 - sampling.top_p) * total / (2 * len(weights)))
    if sampling.top_p < 1:  # The token that crosses top_p stays.
        order = kept[np.argsort(-weights[kept], kind="stable")]
        count = 1 + weights[order].cumsum().searchsorted(sampling.top_p * total)
        kept = np.sort(order[:count])
    return ids[kept], weights[kept] / weights[kept].sum()
