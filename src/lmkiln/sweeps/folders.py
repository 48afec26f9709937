"""Reads a sweep, or any folder of runs, as groups of runs that differ only in their seeds."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lmkiln.cache import content_hashes, fingerprint
from lmkiln.config.recipe import dotted
from lmkiln.data.store.ledger import HELD_OUT
from lmkiln.reports.comparison import Basis
from lmkiln.reports.history import History, read_history
from lmkiln.reports.ranking import Group, Member, label_of
from lmkiln.run.folder import MAY_CHANGE, RunFolder
from lmkiln.sweeps.record import read_sweep
from lmkiln.tokenizer.load import saved_tokenizer

_DEEPEST = 3


def runs_in(folder: Path, depth: int = _DEEPEST) -> Iterator[RunFolder]:
    """Those whose training has begun."""
    if (run := RunFolder(folder)).history.is_file():
        yield run
    elif depth and folder.is_dir():
        for child in sorted(folder.glob("[!.]*")):
            yield from runs_in(child, depth - 1)


def sweep_groups(folder: Path) -> list[Group]:
    record = read_sweep(folder)
    return [
        Group(
            label_of(entry.settings),
            entry.settings,
            [_member(RunFolder(folder / Path(x).name), record.errors.get(x)) for x in entry.runs],
            entry.command,
        )
        for entry in record.entries
    ]


def run_groups(runs: Sequence[RunFolder]) -> list[Group]:
    """Each is named by the settings in which the groups differ, or else by its first folder."""
    alike: dict[str, list[RunFolder]] = defaultdict(list)
    settings: dict[str, Mapping[str, Any]] = {}
    for run in runs:
        own, others = _identity(run)
        alike[key := json.dumps([own, others], sort_keys=True)].append(run)
        settings[key] = own
    names = dict.fromkeys(name for own in settings.values() for name in own)
    varying = [x for x in names if len({json.dumps(own.get(x)) for own in settings.values()}) > 1]
    shown = {key: {name: own.get(name) for name in varying} for key, own in settings.items()}
    labels = {key: label_of(own) for key, own in shown.items()}
    is_clear = all(labels.values()) and len(set(labels.values())) == len(labels)
    return [
        Group(labels[key] if is_clear else str(own[0].path), shown[key], list(map(_member, own)))
        for key, own in alike.items()
    ]


def basis_of(folder: RunFolder) -> Basis:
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
        inherited = content_hashes(list(folder.base_ledger.glob(HELD_OUT)))
        validation_data = tuple(data.values()), plan.data.reading, split, *inherited
    tokenizer = saved_tokenizer(folder.tokenizer).digest()
    return Basis(plan.task.meaning_of_metrics(plan.train.batch_size), tokenizer, validation_data)


def _member(run: RunFolder, error: str | None = None) -> Member:
    if not run.history.is_file():
        return Member(run.path, History(status="stopped"), None, error)
    return Member(run.path, read_history(run.history), basis_of(run), error)


def _identity(run: RunFolder) -> tuple[dict[str, Any], list[Any]]:
    """Its settings apart from the seed, and what else tells it from another experiment."""
    if not run.config.is_file():
        return {}, [str(run.path)]
    record = run.read()
    given = dotted(record.given) | {f"budget.{k}": x for k, x in vars(record.plan.budget).items()}
    own = {key: x for key, x in given.items() if not key.startswith(("train.seed", *MAY_CHANGE))}
    if own["model.config"]:
        own["model.config"] = fingerprint(sorted(own["model.config"].items()))[:8]
    data = [x for name, x in record.data.items() if name != "the starting weights"]
    return own, [data, record.starting_files]
