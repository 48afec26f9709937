"""Keeps where a classifier went wrong in its best validation, for the report."""

from collections.abc import Callable
from dataclasses import dataclass

from lmkiln.reports.history import History
from lmkiln.reports.labels import LabelReport
from lmkiln.train.progress import Callback, Progress


@dataclass
class BestLabelReport(Callback):
    """It comes after the reporter, which tells the history of each best validation."""

    latest: Callable[[], LabelReport]
    history: History

    def start(self, progress: Progress) -> None:
        if not (progress.step or self.history.labels):
            self.after_step(progress)

    def after_step(self, progress: Progress) -> None:
        if progress.validation and self.history.best.get("step") == progress.step:
            self.history.labels = self.latest()
