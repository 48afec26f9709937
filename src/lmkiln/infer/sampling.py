"""Picks the next token from logits."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from lmkiln.config.generation import Sampling
from lmkiln.errors import UserError


def check_finite(values: Tensor) -> None:
    """For logits, or the states that they come from."""
    if not values.isfinite().all():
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
        cumulative = probabilities(logits, self._seen, self._sampling).cumsum(0)
        point = torch.rand((), dtype=cumulative.dtype, generator=self._generator) * cumulative[-1]
        token = int(torch.searchsorted(cumulative, point, right=True))
        self._seen.add(token)
        return token


def probabilities(logits: Tensor, seen: Collection[int], sampling: Sampling) -> Tensor:
    """[V]: after the repetition penalty (Keskar et al., 2019), the temperature, top-k (Fan et al.,
    2018) and top-p (Holtzman et al., 2020), in that order.
    """
    logits = logits.cpu().to(torch.float64, copy=True)  # Apple's GPUs have no float64.
    if sampling.repetition_penalty != 1:
        repeats = torch.tensor(list(seen), dtype=torch.long)
        penalty = sampling.repetition_penalty
        old = logits[repeats]
        new = torch.where(old < 0, old * penalty, old / penalty)
        logits[repeats] = new.nan_to_num(neginf=-torch.inf)
    if sampling.temperature == 0:
        return torch.zeros_like(logits).index_fill_(0, logits.argmax(), 1)
    logits = (logits - logits.max()) / sampling.temperature
    if 0 < sampling.top_k < len(logits):  # Ties with the k-th stay.
        logits[logits < logits.topk(sampling.top_k).values[-1]] = -torch.inf
    if sampling.top_p < 1:  # The token that crosses top_p stays.
        descending, order = logits.softmax(0).sort(descending=True, stable=True)
        logits[order[1:][descending.cumsum(0)[:-1] >= sampling.top_p]] = -torch.inf
    return logits.softmax(0)
