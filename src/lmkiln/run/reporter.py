"""The callback that keeps a run's history and its report current."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from lmkiln.files import write_text
from lmkiln.reports.history import History, finite
from lmkiln.reports.page import page
from lmkiln.run.folder import RunFolder
from lmkiln.train.progress import Callback, EarlierBest, Progress, Timing

_INTERVAL_SECONDS = 10
_WAIT_FACTOR = 500  # The wait is at least this many times what the last write took.


@dataclass
class Reporter(Callback):
    folder: RunFolder
    history: History
    timing: Timing
    earlier_best: EarlierBest
    _progress: Progress = field(default_factory=Progress)
    _tokens: int = 0  # A step ago.
    _due: float = 0.0

    def start(self, progress: Progress) -> None:
        self._progress = progress
        self._tokens = progress.tokens
        self.history.status = "running"
        if not (progress.step or self.history.validations):
            self._add_validation(progress)
        self._write()

    def after_step(self, progress: Progress) -> None:
        history, timing = self.history, self.timing
        speed = {"speed": (progress.tokens - self._tokens) / pace} if (pace := timing.pace) else {}
        history.add_step(
            self._coordinates(progress) | progress.metrics | {"lr": progress.lr} | speed
        )
        self._tokens = progress.tokens
        self._add_validation(progress)
        if time.monotonic() >= self._due:
            self._write()

    def close(self) -> None:
        progress = self._progress
        if progress.diverged:
            self.history.status = "diverged"
        else:
            self.history.status = "finished" if progress.done == 1 or progress.stop else "stopped"
        self._write()

    def state_dict(self) -> dict[str, Any]:
        return {"history": msgspec.json.encode(self.history).decode()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        old = vars(msgspec.json.decode(state["history"], type=History))
        current = "facts", "settings", "flops_a_token"
        vars(self.history).update({name: x for name, x in old.items() if name not in current})

    def _coordinates(self, progress: Progress) -> dict[str, float]:
        return {"step": progress.step, "tokens": progress.tokens, "seconds": self.timing.elapsed}

    def _add_validation(self, progress: Progress) -> None:
        if progress.validation:
            self.history.validations.append(
                finite(self._coordinates(progress) | progress.validation)
            )
        if progress.best_step == progress.step and not self.earlier_best.beats(progress):
            self.history.best = finite(progress.best | {"step": progress.step})

    def _write(self) -> None:
        began = time.monotonic()
        history = self.history
        history.done = self._progress.done
        history.skipped_steps = self._progress.skipped_steps
        with suppress(OSError):  # No run is lost for its report, which a browser may have locked.
            write_text(self.folder.history, msgspec.json.encode(history).decode())
            name = self.folder.path.resolve().name
            write_text(self.folder.report, page({name: history}, history.status == "running"))
        ended = time.monotonic()
        self._due = ended + max(_INTERVAL_SECONDS, _WAIT_FACTOR * (ended - began))
