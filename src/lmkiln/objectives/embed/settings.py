"""The settings of embed, apart from torch so that `prepare` can read them."""

from collections.abc import Hashable
from dataclasses import dataclass

from lmkiln.config.recipe import SentenceSettings
from lmkiln.config.values import Positive, setting


@dataclass(frozen=True)
class EmbedSettings(SentenceSettings):
    scale: Positive = setting(20.0, "For matching pairs, what cosines are multiplied by.")

    def meaning_of_metrics(self, batch_size: int) -> Hashable:
        """The loss is over the texts of a batch."""
        return self.name, self.scale, batch_size
