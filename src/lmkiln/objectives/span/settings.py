"""The settings of span corruption, apart from torch so that `prepare` can read them."""

from collections.abc import Hashable
from dataclasses import dataclass

from lmkiln.config.ranges import SpanLength
from lmkiln.config.values import BelowOne, setting
from lmkiln.objectives.seq2seq.settings import Seq2SeqSettings


@dataclass(frozen=True)
class SpanSettings(Seq2SeqSettings):
    noise: BelowOne = setting(0.15, "The fraction of tokens that are masked.")
    span_length: SpanLength = setting(3.0, "The mean length of a masked span.")

    def meaning_of_metrics(self, batch_size: int) -> Hashable:
        return self.name, self.noise, self.span_length
