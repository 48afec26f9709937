"""Batches of histories, laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from lmkiln.data.events.histories import Numbers
from lmkiln.data.store.store import Tokens
from lmkiln.models.family import Lengths
from lmkiln.models.packed import Packed
from lmkiln.objectives.cross_entropy import TokenBatch
from lmkiln.ops.order import ranges, shuffled
from lmkiln.planning.dataset_size import DatasetSize


class HistorySize(DatasetSize):
    """Of training, in which every item is a target."""

    def __init__(self, histories: Tokens) -> None:
        self._histories = histories
        self._windows: dict[int, int] = {}

    def tokens(self, context: int | None = None) -> float:
        return len(self._histories)

    def sequences(self, context: int) -> int:
        if context not in self._windows:
            self._windows[context] = self._histories.rows(context)
        return self._windows[context]

    def lengths(self, context: int) -> Lengths:
        return Lengths(0, self.tokens() / self.sequences(context))


@dataclass(frozen=True)
class LastItemSize(DatasetSize):
    """Of validation, in which a history has one target."""

    users: int

    def tokens(self, context: int | None = None) -> float:
        return self.users

    def sequences(self, context: int) -> int:
        return self.users

    def lengths(self, context: int) -> Lengths:
        return Lengths(0, 1)


@dataclass(frozen=True)
class ShuffledWindows:
    """A history that is longer than the context is cut into windows, from its end."""

    histories: Tokens
    context: int
    seed: int

    def __len__(self) -> int:
        return int(self._window_ends[-1])

    @cached_property
    def _window_ends(self) -> Numbers:
        return self.histories.rows_by_document(self.context).cumsum()

    def batch(self, positions: Sequence[int]) -> TokenBatch:
        _, windows = shuffled(positions, len(self), self.seed)
        users = self._window_ends.searchsorted(windows, side="right")
        starts, ends = self.histories.spans(users)
        stops = ends - 1 - (self._window_ends[users] - 1 - windows) * self.context
        lengths = np.minimum(stops - starts, self.context)
        indices = ranges(stops - lengths, lengths)
        targets = torch.from_numpy(self.histories.ids[indices + 1].astype(np.int64))
        return TokenBatch(Packed.of_lengths(self.histories.ids[indices], lengths), targets)


@dataclass(frozen=True)
class LastItems:
    """Each history's last item is its target. A `limit` keeps evenly spaced users."""

    histories: Tokens
    context: int
    limit: int = 0

    def __len__(self) -> int:
        return min(self.histories.documents, self.limit or self.histories.documents)

    def batch(self, positions: Sequence[int]) -> TokenBatch:
        users = np.array(positions, dtype=np.int64) * self.histories.documents // len(self)
        starts, ends = self.histories.spans(users)
        targets = torch.from_numpy(self.histories.ids[ends - 1].astype(np.int64))
        return TokenBatch(latest_items(self.histories, starts, ends - 1, self.context), targets)


def latest_items(histories: Tokens, starts: Numbers, stops: Numbers, context: int) -> Packed:
    """What fits the context of each span. Only the last one's state is wanted."""
    lengths = np.minimum(stops - starts, context)
    packed = Packed.of_lengths(histories.ids[ranges(stops - lengths, lengths)], lengths)
    return packed._replace(wanted=packed.ends - 1)
