"""Turns windows of documents into sequences with masked tokens."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from lmkiln.errors import UserError
from lmkiln.models.packed import Packed
from lmkiln.objectives.cross_entropy import TokenBatch
from lmkiln.objectives.text.windows import Windows, seeded_windows
from lmkiln.ops.loss import IGNORED
from lmkiln.ops.order import noise
from lmkiln.tokenizer.framing import Template, mask_in
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.train.batches import Examples

Numbers = NDArray[np.int64]

USUAL_MASKING = 0.15


def mask_id(tokenizer: Tokenizer) -> int:
    if not (mask := mask_in(tokenizer.special)):
        raise UserError("The model's tokenizer has no [MASK] or <mask>, so it cannot fill one in.")
    return tokenizer.special[mask]


@dataclass(frozen=True)
class MaskedWindows:
    """Each document's part of a window is a sequence, so a short text is seen as it will be used.

    Of the tokens to predict, 80% are masked, 10% are replaced at random and 10% stay. Without a
    `seed`, they follow from the window's own ids, wherever it is.
    """

    windows: Examples[Windows]  # One a row.
    tokenizer: Tokenizer
    masking: float = USUAL_MASKING
    seed: int | None = None

    def __len__(self) -> int:
        return len(self.windows)

    @cached_property
    def _template(self) -> Template:
        return self.tokenizer.template("pair")

    def batch(self, positions: Sequence[int]) -> TokenBatch:
        windows = seeded_windows(self.windows, positions, self.seed)
        parts = zip(*itertools.starmap(self._masked, windows), strict=True)
        ids, targets, lengths = map(np.concatenate, parts)
        wanted = np.flatnonzero(targets != IGNORED)
        inputs = Packed.of_lengths(ids, lengths)._replace(wanted=torch.from_numpy(wanted))
        return TokenBatch(inputs, torch.from_numpy(targets[wanted]))

    def _masked(self, window: Numbers, seed: int) -> tuple[Numbers, Numbers, Numbers]:
        """The ids of its sequences, a target for each, and the sequences' lengths."""
        tokenizer, template = self.tokenizer, self._template
        is_mark = (window == tokenizer.eos_id) | (window == tokenizer.bos_id)
        parts = np.split(window, np.flatnonzero(is_mark))
        texts = [text for text in (parts[0], *(part[1:] for part in parts[1:])) if len(text)]
        texts = texts or [window[:1]]
        ids = np.concatenate([x for text in texts for x in (template.before, text, template.after)])
        ids, marks = ids.astype(np.int64), template.marks(1)
        lengths = np.array([len(text) + marks for text in texts])
        offsets = np.arange(len(ids)) - np.repeat(lengths.cumsum() - lengths, lengths)
        ends = np.repeat(lengths, lengths) - len(template.after)
        places = np.flatnonzero((offsets >= len(template.before)) & (offsets < ends))
        count = max(1, round(self.masking * len(places)))
        chosen = places[noise(places, seed).argsort()[:count]]
        targets = np.full_like(ids, IGNORED)
        targets[chosen] = ids[chosen]
        others, tenths = np.divmod(noise(chosen, seed ^ 1), np.uint64(10))
        at_random = (others % np.uint64(len(tokenizer))).astype(np.int64)
        kept = np.where(tenths == 8, at_random, ids[chosen])
        ids[chosen] = np.where(tenths < 8, mask_id(tokenizer), kept)
        return ids, targets, lengths
