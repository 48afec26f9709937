"""The settings of seq2seq, apart from torch so that `prepare` can read them."""

from dataclasses import dataclass
from typing import Literal

from lmkiln.config.recipe import TaskSettings
from lmkiln.config.values import setting


@dataclass(frozen=True)
class Seq2SeqSettings(TaskSettings):
    truncation: Literal["keep_first", "keep_last"] | None = setting(
        None,
        "Which end of an input to keep if it is longer than the context. By default `keep_first`; "
        "for histories of items, `keep_last`.",
    )
