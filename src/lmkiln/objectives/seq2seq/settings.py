"""The settings of seq2seq, apart from torch so that `prepare` can read them."""

from dataclasses import dataclass
from typing import Literal

from lmkiln.config.recipe import TaskSettings
from lmkiln.config.values import BelowOne, setting


@dataclass(frozen=True)
class Seq2SeqSettings(TaskSettings):
    truncation: Literal["keep_first", "keep_last"] | None = setting(
        None,
        "Which end of an input to keep if it is longer than the context. By default `keep_first`; "
        "for histories of items, `keep_last`.",
    )


@dataclass(frozen=True)
class PairSettings(Seq2SeqSettings):
    label_smoothing: BelowOne | None = setting(
        None,
        "The fraction of each target that is spread over all tokens. By default it suits the "
        "epochs. A sampled softmax has none.",
    )
    word_dropout: BelowOne | None = setting(
        None,
        "The fraction of the tokens that the model reads which training hides. By default it "
        "suits the epochs.",
    )
