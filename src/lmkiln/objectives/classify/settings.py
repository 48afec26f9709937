"""The settings of classify, apart from torch so that `prepare` can read them."""

from dataclasses import dataclass

from lmkiln.config.recipe import SentenceSettings
from lmkiln.config.values import BelowOne, setting


@dataclass(frozen=True)
class ClassifySettings(SentenceSettings):
    probe: BelowOne = setting(
        0.1, "The most of the run's time that goes to fitting a new head to frozen features first."
    )
    label_smoothing: BelowOne = setting(
        0.1, "With one label for each text, the part of its target that is spread over all labels."
    )
