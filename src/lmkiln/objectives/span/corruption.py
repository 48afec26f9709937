"""Span corruption (Raffel et al., 2020): sentinels replace spans, and the output restores them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lmkiln.models.family import Lengths
from lmkiln.models.packed import Packed
from lmkiln.objectives.cross_entropy import TokenBatch
from lmkiln.objectives.seq2seq.batches import teacher_forced
from lmkiln.objectives.text.windows import Windows, seeded_windows
from lmkiln.ops.order import noise
from lmkiln.tokenizer.tokenizer import SENTINELS, Tokenizer
from lmkiln.train.batches import Examples


@dataclass(frozen=True)
class Corruption:
    noise_density: float  # The fraction of the tokens that are masked.
    mean_span: float

    def counts(self, length: int) -> tuple[int, int]:
        """The tokens and the spans that are cut out of a window. Some token stays before each."""
        cut = min(max(1, round(length * self.noise_density)), max(1, length - 1))
        return cut, max(1, min(round(cut / self.mean_span), length - cut, cut, len(SENTINELS)))

    def lengths(self, window: int) -> Lengths:
        cut, spans = self.counts(window)
        return Lengths(window - cut + spans + 1, cut + spans + 1)

    def apply(
        self, ids: NDArray[np.int64], seed: int, sentinels: Sequence[int], eos_id: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The input has a sentinel for each span. The output has each sentinel, then its span."""
        cut, spans = self.counts(len(ids))
        bits = noise(np.arange(len(ids)), seed)
        kept_ends = _part_ends(bits[: len(ids) - cut], spans)
        cut_ends = _part_ends(bits[len(ids) - cut :], spans)
        lengths = np.diff(np.stack([kept_ends, cut_ends]), prepend=0).T.flatten()  # In turn.
        is_cut = np.repeat(np.arange(2 * spans) % 2 == 1, lengths.astype(np.int64))
        inputs = np.insert(ids[~is_cut], kept_ends, sentinels[:spans])
        outputs = np.insert(ids[is_cut], [0, *cut_ends[:-1]], sentinels[:spans])
        return np.append(inputs, eos_id), np.append(outputs, eos_id)


def _part_ends(bits: NDArray[np.uint64], parts: int) -> NDArray[np.int64]:
    """Cuts as many tokens as there are `bits` into `parts`, uniformly at random."""
    return np.append(np.sort(bits[1:].argsort()[: parts - 1]) + 1, len(bits))


@dataclass(frozen=True)
class CorruptedWindows:
    """Without a `seed`, a window's spans follow from its own ids, wherever it is."""

    windows: Examples[Windows]  # One a row.
    corruption: Corruption
    tokenizer: Tokenizer
    start_id: int
    seed: int | None = None

    def __len__(self) -> int:
        return len(self.windows)

    def batch(self, positions: Sequence[int]) -> TokenBatch:
        windows = seeded_windows(self.windows, positions, self.seed)
        sentinels, eos_id = self.tokenizer.sentinel_ids, self.tokenizer.eos_id
        assert eos_id is not None
        pairs = [self.corruption.apply(ids, seed, sentinels, eos_id) for ids, seed in windows]
        inputs, outputs = map(Packed.of_sequences, zip(*pairs, strict=True))
        return teacher_forced(inputs, outputs, self.start_id)
