"""How much data there is, in the sequences that an objective makes of it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from lmkiln.models.family import Lengths


class DatasetSize(ABC):
    """Of one split, for any context length."""

    @abstractmethod
    def tokens(self, context: int | None = None) -> float:
        """In an epoch."""

    @abstractmethod
    def sequences(self, context: int) -> int:
        """In an epoch."""

    @abstractmethod
    def lengths(self, context: int) -> Lengths:
        """Of the mean example, as the model sees it."""

    def sequence_tokens(self, context: int) -> float:
        """How many of `tokens` a sequence uses up."""
        return sum(self.lengths(context))

    def longest_output(self, context: int) -> int:
        return int(self.lengths(context).outputs)

    def epoch_steps(self, context: int, batch_size: int) -> float:
        """A step may span two epochs."""
        return self.sequences(context) / batch_size


@dataclass(frozen=True)
class EstimatedSize(DatasetSize):
    """Of text that is yet to be tokenized, and will fill each sequence."""

    count: float

    def tokens(self, context: int | None = None) -> float:
        return self.count

    def sequences(self, context: int) -> int:
        return int(-(-self.count // context))

    def lengths(self, context: int) -> Lengths:
        return Lengths(0, context)

    def sequence_tokens(self, context: int) -> float:
        return context


@dataclass(frozen=True)
class TokenizedSize:
    """All that planning knows of a token store."""

    train: DatasetSize
    validation: DatasetSize | None
    vocab_size: int
    is_word_list: bool
