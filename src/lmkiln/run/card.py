"""The card and the licence of a run's model."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lmkiln import hub
from lmkiln.files import read_json, remove, write_text
from lmkiln.models.io.folder import CONFIG
from lmkiln.models.io.licence import CARD, Licence, read_licence
from lmkiln.models.io.lineage import read_lineage
from lmkiln.reports.card import OWN_TAGS, write_card
from lmkiln.reports.history import History, read_history
from lmkiln.run.folder import RunFolder

_BASE = "base"  # In a run's folder: the licence of the model that it began from.


def keep_licence(run: RunFolder, licence: Licence | None) -> None:
    """For a run's beginning: the model that it begins from may be gone when it resumes."""
    folder = run.path / _BASE
    if folder.exists():
        remove(folder)
    if licence is not None:
        folder.mkdir()
        licence.write_files(folder)
        lines = "---", *licence.front_matter(), OWN_TAGS, "---", ""
        write_text(folder / CARD, "\n".join(lines))


def inherited_licence(run: RunFolder) -> Licence:
    if (run.path / _BASE).is_dir():
        return read_licence(run.path / _BASE)
    if not (start := run.read().plan.model.start):
        return Licence()
    # A run that kept none has it from its base model, while that is on the disk.
    path = Path(start).expanduser()
    for folder in (path, RunFolder(path).model):
        if (folder / CONFIG).is_file():
            return read_licence(folder)
    cached = hub.cached_folder(start)
    return read_licence(cached).with_base(start) if cached else Licence()


def write_run_card(run: RunFolder, folder: Path, history: History) -> None:
    """Into `folder`, which holds a model of the run."""
    model_type = read_json(folder / CONFIG)["model_type"]
    lineage = replace(read_lineage(run.path), data_hash=run.read().data_hash)
    write_card(folder, model_type, history, inherited_licence(run), lineage)


def finish_card(run: RunFolder) -> None:
    """For a run's end, however it ends: its best weights were saved before the rest was known."""
    if (run.model / CONFIG).is_file() and run.history.is_file():
        with suppress(OSError):  # A full disk has been reported already.
            write_run_card(run, run.model, read_history(run.history))
