"""The settings of similarity, apart from torch so that `prepare` can read them."""

from collections.abc import Hashable
from dataclasses import dataclass

from lmkiln.config.ranges import BatchSize
from lmkiln.config.recipe import TaskSettings
from lmkiln.config.values import BelowOne, Positive, setting


@dataclass(frozen=True)
class SimilaritySettings(TaskSettings):
    generation: bool = setting(False, "Also learn to generate a function's other form.")
    scale: Positive = setting(30.0, "What cosines are multiplied by: 1 / temperature.")
    spare_twins: bool = setting(True, "Do not use identical functions as negatives.")
    neighbours: BatchSize = setting(
        1, "How many functions in the order of their names share a batch, as hard negatives."
    )
    thinning: BelowOne = setting(
        0.0, "Token dropout: the fraction of a function's tokens left out."
    )
    link_dropout: BelowOne = setting(
        0.0, "The fraction of pairs that are trained without their strings and imports."
    )

    def meaning_of_metrics(self, batch_size: int) -> Hashable:
        """A function is ranked among those of its batch."""
        return self.name, self.generation, self.spare_twins, self.scale, batch_size
