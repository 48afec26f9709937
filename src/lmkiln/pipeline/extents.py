"""How much data there is, in the rows that a task makes of it."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lmkiln.models.family import Lengths
from lmkiln.pipeline.recipe import TaskSettings
from lmkiln.pipeline.sizing import FUNCTION_CONTEXT
from lmkiln.store.pairs import Pairs, spans
from lmkiln.store.tokens import Tokens, TokenStore
from lmkiln.tasks.documents import DocumentWindows
from lmkiln.tasks.function_rows import longest_function
from lmkiln.tasks.span import Corruption
from lmkiln.vocab.vocabulary import Vocabulary

_SAMPLE_ROWS = 2**16


class Extent(Protocol):
    def tokens(self, context: int | None = None) -> float:
        """In an epoch."""

    def rows(self, context: int) -> int:
        """In an epoch."""

    def row(self, context: int) -> Lengths:
        """The mean, as the model sees it."""

    def row_tokens(self, context: int) -> float:
        """How many of `tokens` a full row uses up."""


@dataclass(frozen=True)
class TextExtent:
    text: Tokens | float  # Or an estimate of how many tokens it will have.
    corruption: Corruption | None = None
    _rows: dict[int, int] = field(default_factory=dict)

    def tokens(self, context: int | None = None) -> float:
        return len(self.text) if isinstance(self.text, Tokens) else self.text

    def rows(self, context: int) -> int:
        if not isinstance(self.text, Tokens):
            return math.ceil(self.text / context)
        if context not in self._rows:
            self._rows[context] = self.text.rows(context)
        return self._rows[context]

    def row(self, context: int) -> Lengths:
        return self.corruption.lengths(context) if self.corruption else Lengths(0, context)

    def row_tokens(self, context: int) -> float:
        return context


@dataclass(frozen=True)
class DocumentExtent:
    """Text as it is scored, each document alone."""

    text: Tokens
    vocabulary: Vocabulary
    corruption: Corruption | None
    _windows: dict[int, DocumentWindows] = field(default_factory=dict)

    def tokens(self, context: int | None = None) -> float:
        return self._all(context).targets if context else len(self.text)

    def rows(self, context: int) -> int:
        return len(self._all(context))

    def row(self, context: int) -> Lengths:
        return TextExtent(self.text, self.corruption).row(context)

    def row_tokens(self, context: int) -> float:
        return self.tokens(context) / max(1, self.rows(context))

    def _all(self, context: int) -> DocumentWindows:
        if context not in self._windows:
            self._windows[context] = DocumentWindows(
                self.text, self.vocabulary, context, for_spans=self.corruption is not None
            )
        return self._windows[context]


class PairExtent:
    def __init__(self, pairs: Pairs) -> None:
        self._count = len(pairs)
        rows = np.arange(0, len(pairs), 1 + len(pairs) // _SAMPLE_ROWS)
        self.sample: NDArray[np.int64] = pairs.lengths(rows)  # [2, N]

    def tokens(self, context: int | None = None) -> float:
        return self._count * float(self.sample.clip(max=context or 2**62).sum(0).mean())

    def rows(self, context: int) -> int:
        return self._count

    def row(self, context: int) -> Lengths:
        return Lengths(*self.sample.clip(max=context).mean(1).tolist())

    def row_tokens(self, context: int) -> float:
        return sum(self.row(context))


@dataclass(frozen=True)
class FunctionExtent:
    functions: Tokens
    generates: bool
    thinning: float = 0.0

    def tokens(self, context: int | None = None) -> float:
        return self.rows(0) * self.row_tokens(context or FUNCTION_CONTEXT)

    def rows(self, context: int) -> int:
        assert self.functions.groups is not None
        return 2 * len(self.functions.groups)

    def row(self, context: int) -> Lengths:
        mean = float(self.lengths.clip(max=longest_function(context, self.generates)).mean())
        return Lengths(mean * (1 - self.thinning) + 2, mean * self.generates)

    def row_tokens(self, context: int) -> float:
        return sum(self.row(context))

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """Of a sample of the forms."""
        count = self.functions.documents
        starts, ends = spans(self.functions, np.arange(0, count, 1 + count // _SAMPLE_ROWS))
        return ends - starts


def epoch_steps(extent: Extent, context: int, batch_size: int) -> float:
    """An epoch of functions ends with its last full step. Other steps may span two epochs."""
    steps = extent.rows(context) / batch_size
    return int(steps) if isinstance(extent, FunctionExtent) else steps


def corruption_of(task: TaskSettings) -> Corruption | None:
    return Corruption(task.noise, task.span_length) if task.name == "span" else None


def extent_of(store: TokenStore, part: str, task: TaskSettings) -> Extent | None:
    if part not in store.parts:
        return None
    if task.name == "similarity":
        return FunctionExtent(store.parts[part], task.generation, task.thinning * (part == "train"))
    if task.name == "seq2seq":
        return PairExtent(Pairs.of(store.parts, part))
    if part == "validation":
        return DocumentExtent(store.parts[part], store.vocabulary, corruption_of(task))
    return TextExtent(store.parts[part], corruption_of(task))
