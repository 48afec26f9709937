"""Predicting the next token, in windows over documents."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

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


class PackedWindows(NamedTuple):
    """Whole windows laid end to end, each hidden from the others."""

    ids: Tensor  # [B, T]
    targets: Tensor  # [B, T]
    begins: Tensor | None  # [B, T]: true where a window begins. None if each has its own row.


@dataclass(frozen=True)
class ShuffledWindows:
    """For training. Packed tokens form a ring, in which the first input follows the last target.

    Each epoch cuts the ring at a new place, so every token is a target in every epoch, in a new
    window, and no row is padded. The last window wraps round and repeats a few tokens.
    """

    tokens: Tokens
    context: int
    seed: int

    def __len__(self) -> int:
        return self._rows

    def batch(self, positions: Sequence[int]) -> Window:
        epochs, windows = shuffled(positions, len(self), self.seed)
        if self.tokens.ends is not None:
            return self._padded(windows, self.tokens.ends)
        ring = len(self.tokens)
        cuts = epoch_cuts(epochs, ring, self.seed)
        places = ((cuts + windows * self.context)[:, None] + np.arange(self.context)) % ring
        return Window(self._ids_at(places), self._ids_at(places + 1))

    def _padded(self, windows: Places, ends: Places) -> Window:
        """Documents that are not packed each begin a new window."""
        documents = self._first_rows.searchsorted(windows, side="right") - 1
        starts = np.where(documents > 0, ends[documents - 1], 0)
        starts += (windows - self._first_rows[documents]) * self.context
        places = starts[:, None] + np.arange(self.context)
        past_end = torch.from_numpy(places + 1 >= ends[documents, None])
        return Window(self._ids_at(places), self._ids_at(places + 1).masked_fill(past_end, IGNORED))

    def _ids_at(self, places: Places) -> Tensor:
        return torch.from_numpy(self.tokens.ids.take(places, mode="clip").astype(np.int64))

    @cached_property
    def _rows(self) -> int:
        return self.tokens.rows(self.context)

    @cached_property
    def _first_rows(self) -> Places:
        return np.concatenate([[0], self.tokens.rows_by_document(self.context).cumsum()])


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


class CausalTask(Task[Window | PackedWindows]):
    metric_names = ("loss", "bits_per_byte")

    def __init__(
        self, tokens: Tokens, isolating_id: int | None = None, bytes_a_target: float | None = None
    ) -> None:
        """Nothing before an `isolating_id` is attended to, from it on.

        `bytes_a_target` is that of the windows to be scored. By default it is that of all `tokens`.
        """
        self._isolating_id = isolating_id
        self._bytes_a_target = bytes_a_target or tokens.bytes / max(1, len(tokens))
        self._spelling_bits = None  # For each byte of the text.
        if tokens.bytes and tokens.lost is not None:
            self._spelling_bits = 8 * tokens.lost / tokens.bytes

    def counts(self, batch: Window | PackedWindows) -> Mapping[str, int]:
        return {"tokens": int((batch.targets != IGNORED).sum())}

    def sums(
        self, model: nn.Module, batch: Window | PackedWindows, device: torch.device
    ) -> Mapping[str, Tensor]:
        ids, targets = (x.to(device, non_blocking=True) for x in (batch.ids, batch.targets))
        begins = None if self._isolating_id is None else ids == self._isolating_id
        if isinstance(batch, PackedWindows) and batch.begins is not None:
            begins = batch.begins.to(device, non_blocking=True)
        return {"tokens": model(ids, targets, begins=begins)}

    def metrics(self, loss: Loss) -> dict[str, float]:
        """Bytes that the ids do not give back, as of unknown words, cost 8 bits each.

        Ready ids have no bytes, and so no bits per byte.
        """
        metrics = super().metrics(loss)
        if self._spelling_bits is not None:
            predicted_bits = metrics["loss"] / math.log(2) / self._bytes_a_target
            metrics["bits_per_byte"] = predicted_bits + self._spelling_bits
        return metrics


def isolating_id(config: CausalConfig, vocabulary: Vocabulary) -> int | None:
    return vocabulary.first_id if config.isolate_documents else None
