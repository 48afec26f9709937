"""Batches of labelled texts. Two texts are one sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.config.reading import LabelKind
from lmkiln.infer.encoding import input_of, packed
from lmkiln.models.classifier import for_classifier
from lmkiln.models.family import ModelConfig, ProblemType
from lmkiln.models.packed import Packed
from lmkiln.objectives.ordered import Numbers
from lmkiln.objectives.sentences import StoredTexts

PROBLEM_TYPES: dict[LabelKind, ProblemType] = {
    "one": "single_label_classification",
    "several": "multi_label_classification",
    "number": "regression",
}


def label_kind(config: ModelConfig) -> LabelKind:
    """`transformers` takes a lone output for a number, where the config does not say."""
    named = (kind for kind, name in PROBLEM_TYPES.items() if name == config.problem_type)
    return next(named, "one" if config.labels[1:] else "number")


class LabelledBatch(NamedTuple):
    inputs: Packed
    targets: Tensor  # As `targets_of` gives them.
    numbers: Tensor  # [B]: the examples, in their split.


def targets_of(rows: Sequence[Any], kind: LabelKind, labels: int) -> Tensor:
    """[B] ids, [B, labels] flags or [B] numbers, given each row's ids or number."""
    values = np.concatenate(rows)
    if kind != "several":
        return torch.from_numpy(values.astype(np.int64 if kind == "one" else np.float32))
    flags = np.zeros((len(rows), labels), dtype=bool)
    flags[np.repeat(np.arange(len(rows)), list(map(len, rows))), values.astype(np.int64)] = True
    return torch.from_numpy(flags)


@dataclass(frozen=True)
class StoredLabelled(StoredTexts[LabelledBatch]):
    config: ModelConfig | None = None
    model_ids: NDArray[np.int64] | None = None  # Of the store's labels.

    def lengths(self, numbers: Numbers) -> Numbers:
        texts = self.text_lengths(numbers)
        return np.asarray(texts.sum(0, keepdims=True) + self.template.marks(len(texts)))

    def targets(self, numbers: Numbers) -> Tensor:
        assert self.config and self.values is not None
        rows = self.values.sequences(numbers)
        rows = rows if self.model_ids is None else [self.model_ids[ids] for ids in rows]
        return targets_of(rows, label_kind(self.config), len(self.config.labels))

    def batch(self, numbers: Numbers, context: int) -> LabelledBatch:
        assert self.config
        inputs = [input_of(x, self.template, context, self.filler) for x in self.texts(numbers)]
        batch = for_classifier(packed(inputs), self.config)
        return LabelledBatch(batch, self.targets(numbers), torch.from_numpy(numbers))
