"""Predicting the next token, in windows over documents."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lmkiln.models.causal import CausalConfig
from lmkiln.ops.loss import IGNORED
from lmkiln.store.order import epoch_cuts, mixed, shuffled
from lmkiln.store.tokens import Tokens, TokenStore
from lmkiln.train.task import Loss, Task
from lmkiln.vocab.vocabulary import Vocabulary

Places = NDArray[np.int64]


class Window(NamedTuple):
    ids: Tensor  # [B, T]
    targets: Tensor  # [B, T]


def _padded(ids: NDArray[Any], starts: Places, ends: Places | int, context: int) -> Window:
    """Rows that begin at `starts`, and have no target from `ends` on."""
    places = starts[:, None] + np.arange(context + 1)
    rows = torch.from_numpy(ids.take(places, mode="clip").astype(np.int64))
    past_end = torch.from_numpy(places[:, 1:] >= np.reshape(ends, (-1, 1)))
    return Window(rows[:, :-1], rows[:, 1:].masked_fill(past_end, IGNORED))


@dataclass(frozen=True)
class _Windows:
    tokens: Tokens
    context: int

    @cached_property
    def whole(self) -> int:
        return self.tokens.rows(self.context)

    @cached_property
    def _first_rows(self) -> Places:
        return np.concatenate([[0], self.tokens.rows_by_document(self.context).cumsum()])

    def _in_order(self, windows: Places) -> Window:
        """Every target is in one window. Documents that are not packed each begin a new one."""
        ids, ends = self.tokens.ids, self.tokens.ends
        if ends is None:
            return _padded(ids, windows * self.context, len(ids), self.context)
        documents = self._first_rows.searchsorted(windows, side="right") - 1
        starts = np.where(documents > 0, ends[documents - 1], 0)
        starts += (windows - self._first_rows[documents]) * self.context
        return _padded(ids, starts, ends[documents], self.context)


@dataclass(frozen=True)
class ShuffledWindows(_Windows):
    """For training. Packed tokens form a ring, since they begin and end with a boundary.

    Each epoch cuts the ring at a new place, so every token is a target in every epoch, in a new
    window, and no row is padded. The last window wraps round and repeats a few tokens.
    """

    seed: int

    def __len__(self) -> int:
        return self.whole

    def batch(self, positions: Sequence[int]) -> Window:
        epochs, windows = shuffled(positions, len(self), self.seed)
        if self.tokens.ends is not None:
            return self._in_order(windows)
        ids = self.tokens.ids
        ring = len(ids) - int(ids[0] == ids[-1])
        cuts = epoch_cuts(epochs, ring, self.seed)
        places = (cuts + windows * self.context)[:, None] + np.arange(self.context + 1)
        rows = torch.from_numpy(ids[places % ring].astype(np.int64))
        return Window(rows[:, :-1], rows[:, 1:])


@dataclass(frozen=True)
class MixedWindows:
    """Each source has its weight's share of the rows, and goes through epochs of its own."""

    sources: Sequence[ShuffledWindows]
    weights: Sequence[float]

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def batch(self, positions: Sequence[int]) -> Window:
        sources, places = mixed(positions, self.weights)
        parts = [self.sources[n].batch(places[sources == n].tolist()) for n in np.unique(sources)]
        order = torch.from_numpy(sources.argsort(kind="stable").argsort())
        return Window(*(torch.cat(rows)[order] for rows in zip(*parts, strict=True)))


def training_windows(store: TokenStore, context: int, seed: int) -> ShuffledWindows | MixedWindows:
    tokens = store.parts["train"]
    context = tokens.row_length(context)
    if not store.weights:
        return ShuffledWindows(tokens, context, seed)
    sources = [ShuffledWindows(source, context, seed) for source in tokens.by_source()]
    return MixedWindows(sources, store.weights)


@dataclass(frozen=True)
class OrderedWindows(_Windows):
    """For scoring: every token is a target once. A `limit` keeps evenly spaced windows."""

    limit: int | None = None

    def __len__(self) -> int:
        return min(self.whole, self.limit or self.whole)

    def batch(self, positions: Sequence[int]) -> Window:
        return self._in_order(np.array(positions) * self.whole // len(self))


class CausalTask(Task[Window]):
    metric_names = ("loss", "bits_per_byte")

    def __init__(self, tokens: Tokens, isolating_id: int | None = None) -> None:
        """Nothing before an `isolating_id` is attended to, from it on."""
        self._tokens_a_byte = len(tokens) / tokens.bytes if tokens.bytes else None
        self._isolating_id = isolating_id

    def counts(self, batch: Window) -> Mapping[str, int]:
        return {"tokens": int((batch.targets != IGNORED).sum())}

    def sums(self, model: nn.Module, batch: Window, device: torch.device) -> Mapping[str, Tensor]:
        ids, targets = (x.to(device, non_blocking=True) for x in batch)
        begins = None if self._isolating_id is None else ids == self._isolating_id
        return {"tokens": model(ids, targets, begins=begins)}

    def metrics(self, loss: Loss) -> dict[str, float]:
        """Bits per byte is exact over all the tokens, and an estimate over some of them.

        Ready ids have no bytes, and so no such figure.
        """
        metrics = super().metrics(loss)
        if self._tokens_a_byte:
            metrics["bits_per_byte"] = metrics["loss"] * self._tokens_a_byte / math.log(2)
        return metrics


def isolating_id(config: CausalConfig, vocabulary: Vocabulary) -> int | None:
    return vocabulary.first_id if config.isolate_documents else None
