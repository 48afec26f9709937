"""The settings of dpo, apart from torch so that `prepare` can read them."""

from collections.abc import Hashable
from dataclasses import dataclass

from lmkiln.config.recipe import TaskSettings
from lmkiln.config.values import Positive, setting


@dataclass(frozen=True)
class DpoSettings(TaskSettings):
    beta: Positive = setting(
        0.1, "For `dpo`: the larger it is, the nearer the model stays to the one it began as."
    )

    def meaning_of_metrics(self, batch_size: int) -> Hashable:
        return self.name, self.beta
