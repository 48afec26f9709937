"""`lmkiln.report`, and the callback that keeps a run's own report current."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from lmkiln.errors import UserError
from lmkiln.files import check_creatable, write_text
from lmkiln.pipeline.run_folder import RunFolder
from lmkiln.readers.paths import Data, names_of
from lmkiln.reports.history import History, finite, read_history
from lmkiln.reports.page import OPENING, page
from lmkiln.terminal import say
from lmkiln.train.progress import Callback, Progress, Timing

_INTERVAL_SECONDS = 10
_PATIENCE = 500  # Times what writing took, where that is longer.


@dataclass
class Reporter(Callback):
    folder: RunFolder
    history: History
    timing: Timing
    _progress: Progress = field(default_factory=Progress)
    _tokens: int = 0  # A step ago.
    _due: float = 0.0

    def start(self, progress: Progress) -> None:
        self._progress, self._tokens, self.history.status = progress, progress.tokens, "running"
        self._write()

    def after_step(self, progress: Progress) -> None:
        history, timing = self.history, self.timing
        place = {"step": progress.step, "tokens": progress.tokens, "seconds": timing.elapsed}
        speed = {"speed": (progress.tokens - self._tokens) / pace} if (pace := timing.pace) else {}
        history.add_step(place | progress.metrics | {"lr": progress.lr} | speed)
        self._tokens = progress.tokens
        if progress.validation:
            history.validations.append(finite(place | progress.validation))
        if progress.best_step == progress.step:
            history.best = finite(progress.best | {"step": progress.step})
        if time.monotonic() >= self._due:
            self._write()

    def close(self) -> None:
        self.history.status = (
            "finished" if self._progress.done == 1 or self._progress.stop else "stopped"
        )
        self._write()

    def state_dict(self) -> dict[str, Any]:
        return {"history": msgspec.json.encode(self.history).decode()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        old = vars(msgspec.json.decode(state["history"], type=History))
        vars(self.history).update(old, facts=self.history.facts, settings=self.history.settings)

    def _write(self) -> None:
        began, history = time.monotonic(), self.history
        history.done = self._progress.done
        with suppress(OSError):  # No run is lost for its report, which a browser may have locked.
            write_text(self.folder.history, msgspec.json.encode(history).decode())
            name = self.folder.path.resolve().name
            write_text(self.folder.report, page({name: history}, history.status == "running"))
        ended = time.monotonic()
        self._due = ended + max(_INTERVAL_SECONDS, _PATIENCE * (ended - began))


def report(runs: Data, *, out: str | os.PathLike[str] | None = None) -> Path:
    """Writes one page for a run, or for several side by side, and returns its path.

    By default that is the run's own report.html; for several, report.html in the working folder.
    """
    folders = [RunFolder(Path(name).expanduser()) for name in names_of(runs)]
    if not folders:
        raise UserError("Name a run folder to report on.")
    for folder in folders:
        if not folder.history.is_file():
            raise UserError(f"{folder.path}: not a run folder, or its training has yet to begin.")
    target = Path(out or ("report.html" if folders[1:] else folders[0].report)).expanduser()
    if target.exists() and not (target.is_file() and _is_report(target)):
        raise UserError(f"{target}: exists, and is not a report. Choose another --out.")
    check_creatable(target.parent)
    histories = [read_history(folder.history) for folder in folders]
    target.parent.mkdir(parents=True, exist_ok=True)
    write_text(target, page(dict(zip(_names(folders), histories, strict=True))))
    say(f"The report is {target}.")
    return target


def _is_report(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as stream:
        return stream.read(len(OPENING)) in (OPENING, "")


def _names(folders: Sequence[RunFolder]) -> list[str]:
    names = [folder.path.resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else [str(folder.path) for folder in folders]
