"""Batches of pairs or triplets. Each text is a sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from lmkiln.infer.encoding import input_of, packed
from lmkiln.models.encoder_heads import for_pooling
from lmkiln.models.family import Pooling
from lmkiln.models.packed import Packed
from lmkiln.objectives.ordered import Numbers
from lmkiln.objectives.sentences import StoredTexts
from lmkiln.readers.passages import Ids

ABSENT = 0  # In place of the hash of a negative that a row lacks.
_SAMPLE = 2**20  # Examples whose scores stand for those of all.


class MatchBatch(NamedTuple):
    inputs: Packed  # The texts of each example in turn.
    prompt_lengths: Tensor  # Of each text.
    contents: Tensor  # [B] scores, or else [B, texts] hashes.
    numbers: Tensor  # [B]: the examples, in their split.


def hashes_of(examples: Sequence[Sequence[Ids]]) -> Tensor:
    def hashed(ids: Ids) -> int:
        return xxhash.xxh3_64_intdigest(ids.astype("<u4").tobytes()) >> 1 if len(ids) else ABSENT

    return torch.tensor([list(map(hashed, texts)) for texts in examples])


@dataclass(frozen=True)
class StoredMatches(StoredTexts[MatchBatch]):
    pooling: Pooling
    prompt_lengths: Sequence[int]  # Of an example's texts.

    @property
    def score_range(self) -> tuple[float, float] | None:
        """The lowest score and the highest; or 0 and 1, if the scores could be cosines."""
        if self.values is None:
            return None
        scores = self.values.ids[self.spaced(_SAMPLE)]
        least, most = float(scores.min()), float(scores.max())
        return (0.0, 1.0) if -1 <= least < most <= 1 else (least, most)

    def lengths(self, numbers: Numbers) -> Numbers:
        return self.text_lengths(numbers) + self.template.marks(1)

    def batch(self, numbers: Numbers, context: int) -> MatchBatch:
        examples = self.texts(numbers)
        texts = [ids for example in examples for ids in example]
        inputs = packed([input_of([ids], self.template, context, self.filler) for ids in texts])
        if self.values is None:
            contents = hashes_of(examples)
        else:
            contents = torch.from_numpy(np.array(self.values.ids[numbers]))
        prompt_lengths = torch.tensor(self.prompt_lengths).repeat(len(numbers))
        inputs = for_pooling(inputs, self.pooling)
        return MatchBatch(inputs, prompt_lengths, contents, torch.from_numpy(numbers))
