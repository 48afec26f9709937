"""The settings of mlm, apart from torch so that `prepare` can read them."""

from dataclasses import dataclass

from lmkiln.config.recipe import TaskSettings
from lmkiln.config.values import BelowOne, setting


@dataclass(frozen=True)
class MaskSettings(TaskSettings):
    masking: BelowOne | None = setting(
        None,
        "The fraction of tokens to predict in training. By default 0.3, or 0.15 for a trained "
        "model. Scores are always of 0.15.",
    )
