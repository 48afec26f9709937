"""Predicting the next token, in windows over packed documents."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lmkiln.ops.loss import IGNORED
from lmkiln.store.order import noise, shuffled
from lmkiln.store.tokens import Tokens
from lmkiln.train.task import Loss, Task


class Window(NamedTuple):
    ids: Tensor  # [B, T]
    targets: Tensor  # [B, T]


@dataclass(frozen=True)
class ShuffledWindows:
    """For training. The tokens form a ring, since they begin and end with a boundary.

    Each epoch cuts the ring at a new place, so every token is a target in every epoch, in a new
    window, and no row is padded. The last window wraps round and repeats a few tokens.
    """

    tokens: Tokens
    context: int
    seed: int

    def __len__(self) -> int:
        return math.ceil(len(self.tokens) / self.context)

    def batch(self, positions: Sequence[int]) -> Window:
        epochs, windows = shuffled(positions, len(self), self.seed)
        cuts = (noise(epochs, self.seed) % np.uint64(len(self.tokens))).astype(np.int64)
        places = (cuts + windows * self.context)[:, None] + np.arange(self.context + 1)
        rows = torch.from_numpy(self.tokens.ids[places % len(self.tokens)].astype(np.int64))
        return Window(rows[:, :-1], rows[:, 1:])


@dataclass(frozen=True)
class OrderedWindows:
    """For scoring: every token is a target once. A `limit` keeps evenly spaced windows."""

    tokens: Tokens
    context: int
    limit: int | None = None

    @property
    def whole(self) -> int:
        return math.ceil(len(self.tokens) / self.context)

    def __len__(self) -> int:
        return min(self.whole, self.limit or self.whole)

    def batch(self, positions: Sequence[int]) -> Window:
        windows = np.array(positions) * self.whole // len(self)
        places = windows[:, None] * self.context + np.arange(self.context + 1)
        rows = torch.from_numpy(self.tokens.ids.take(places, mode="clip").astype(np.int64))
        past_end = torch.from_numpy(places[:, 1:] > len(self.tokens))
        return Window(rows[:, :-1], rows[:, 1:].masked_fill(past_end, IGNORED))


class CausalTask(Task[Window]):
    metric_names = ("loss", "bits_per_byte")

    def __init__(self, tokens: Tokens) -> None:
        self._tokens_a_byte = len(tokens) / max(1, tokens.bytes)

    def counts(self, batch: Window) -> Mapping[str, int]:
        return {"tokens": int((batch.targets != IGNORED).sum())}

    def sums(self, model: nn.Module, batch: Window, device: torch.device) -> Mapping[str, Tensor]:
        return {"tokens": model(batch.ids.to(device), batch.targets.to(device))}

    def metrics(self, loss: Loss) -> dict[str, float]:
        """Bits per byte is exact over all the tokens, and an estimate over some of them."""
        mean = super().metrics(loss)["loss"]
        return {"loss": mean, "bits_per_byte": mean * self._tokens_a_byte / math.log(2)}
