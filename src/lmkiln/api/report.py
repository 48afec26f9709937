"""`lmkiln.report`: one page for a run, or for several."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path

from lmkiln.access import as_private_as
from lmkiln.errors import UserError
from lmkiln.files import check_creatable, explaining_writes, write_text
from lmkiln.readers.sources.paths import Paths, names_of
from lmkiln.reports.charts import SVG_OPENING
from lmkiln.reports.comparison import Basis
from lmkiln.reports.history import read_history
from lmkiln.reports.page import OPENING, image, page
from lmkiln.run.folder import RunFolder
from lmkiln.terminal import say
from lmkiln.tokenizer.load import saved_tokenizer


def report(runs: Paths, *, out: str | os.PathLike[str] | None = None) -> Path:
    """Writes one page for a run, or for several side by side, and returns its path.

    By default that is the run's own report.html; for several, report.html in the working folder.
    An `out` that ends in .svg gets the charts alone, as an image.
    """
    folders = [RunFolder(Path(name).expanduser()) for name in names_of(runs)]
    if not folders:
        raise UserError("Name a run folder to report on.")
    for folder in folders:
        if not folder.history.is_file():
            raise UserError(f"{folder.path}: not a run folder, or its training has yet to begin.")
    target = Path(out or ("report.html" if folders[1:] else folders[0].report)).expanduser()
    suffix = target.suffix.lower()
    if suffix[1:].isalpha() and suffix not in (".html", ".htm", ".svg"):
        raise UserError(f"--out {target}: a report is HTML or SVG. End its name in .html or .svg.")
    if target.exists() and not (target.is_file() and _is_report(target)):
        raise UserError(f"{target}: exists, and is not a report. Choose another --out.")
    check_creatable(target.parent)
    names = _names(folders)
    histories = {name: read_history(x.history) for name, x in zip(names, folders, strict=True)}
    bases = dict(zip(names, map(_basis, folders), strict=True)) if folders[1:] else None
    text = image(histories, bases) if suffix == ".svg" else page(histories, bases=bases)
    with explaining_writes(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with as_private_as([folder.history for folder in folders], target):
            write_text(target, text)
    say(f"The report is {target}.")
    return target


def _basis(folder: RunFolder) -> Basis:
    if not folder.config.is_file():  # Nothing is known, so nothing is shared.
        return Basis(folder.path, folder.path, folder.path)
    record = folder.read()
    plan, data = record.plan, record.data
    if not folder.tokenizer.is_dir():  # A Trainer's, whose loss and validation are the user's.
        return Basis("Trainer", None, data.get("the validation set"))
    validation_data: Hashable
    if given := sorted(value for name, value in data.items() if name.startswith("--val ")):
        validation_data = tuple(given), plan.data.reading
    else:  # Each format of runs has its own way to hold data out.
        split = record.format, plan.data.held_out, plan.data.deduplicate
        validation_data = tuple(data.values()), plan.data.reading, split
    tokenizer = saved_tokenizer(folder.tokenizer).digest()
    return Basis(plan.task.meaning_of_metrics(plan.train.batch_size), tokenizer, validation_data)


def _is_report(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as stream:
        start = stream.read(1024)
    return not start or start.startswith((OPENING, SVG_OPENING))


def _names(folders: Sequence[RunFolder]) -> list[str]:
    names = [folder.path.resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else [str(folder.path) for folder in folders]
