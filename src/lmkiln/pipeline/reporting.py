"""`lmkiln.report`: one page for a run, or for several."""

import os
from collections.abc import Sequence
from pathlib import Path

from lmkiln.errors import UserError
from lmkiln.files import check_creatable, write_text
from lmkiln.pipeline.run_folder import RunFolder
from lmkiln.readers.paths import Data, names_of
from lmkiln.reports.history import read_history
from lmkiln.reports.page import OPENING, page
from lmkiln.terminal import say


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
