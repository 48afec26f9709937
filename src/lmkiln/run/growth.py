"""What a run makes of a corpus that has grown, since it began or since the run of --from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lmkiln.config.recipe import Recipe, TokenizerSettings
from lmkiln.data.dataset import Dataset
from lmkiln.data.general import PREFIX as GENERAL
from lmkiln.data.growth.dataset import GrownDataset
from lmkiln.data.schemas.documents import DocumentDataset
from lmkiln.data.split.seen import Seen, read_seen
from lmkiln.data.store.ledger import has_ledger
from lmkiln.errors import UserError
from lmkiln.files import read_json
from lmkiln.run.folder import RunFolder, RunRecord
from lmkiln.terminal import say, warn


class NothingNewError(UserError):
    def __init__(self, base: RunFolder, summary: dict[str, Any]) -> None:
        super().__init__(base, summary)
        self.base = base
        self.summary = summary

    def __str__(self) -> str:
        return (
            f"No document is new to {self.base.path}, which had {self.summary['epochs']:.2f} "
            "epochs, so there is nothing to train on. --no-incremental trains on them all again."
        )


def data_for_run(dataset: Dataset, recipe: Recipe, folder: RunFolder | None) -> Dataset:
    if not (folder and folder.is_run and folder.config.is_file()):
        return _since_base(dataset, recipe)
    if not folder.summary.exists():
        dataset = _as_begun(dataset, folder)
    if isinstance(dataset, DocumentDataset) and has_ledger(folder.base_ledger):
        return _trained_part(
            _grown(dataset, folder.base_ledger, folder.base_ledger, recipe), recipe
        )
    return dataset


def _as_begun(dataset: Dataset, folder: RunFolder) -> Dataset:
    recorded = [x for name, x in folder.read().data.items() if not name.startswith(GENERAL)]
    begun = dataset.restricted_to(recorded)
    if added := len(dataset.identity) - len(begun.identity):
        warn(
            f"{added:,} file(s) have been added since {folder.path} began, and it goes on without "
            "them. To train on them afterwards, pass it as --from, with another --out."
        )
    return begun


def _since_base(dataset: Dataset, recipe: Recipe) -> Dataset:
    base = _base_run(recipe)
    if not (base and isinstance(dataset, DocumentDataset)):
        return dataset
    record = base.read()
    if record.plan.task.name != recipe.task.name:
        return dataset
    if recipe.data.weights or not has_ledger(base.ledger):
        cause = "With --weights" if recipe.data.weights else f"Since {base.path} has no ledger"
        say(f"{cause}, all of the data counts as new, and is split anew.")
        return dataset
    summary = read_json(base.summary) if base.summary.is_file() else {}
    is_grown = has_ledger(base.base_ledger)
    if is_grown and summary.get("best_step") == 0:  # Its model is still that of its own base.
        grown = _grown(dataset, base.base_ledger, base.base_ledger, recipe)
    else:
        grown = _grown(dataset, base.ledger, base.path, recipe)
    if not grown.has_old:  # It is no corpus that has grown, but another one.
        return replace(dataset, inherited=grown.base)
    count, is_incremental = grown.new_documents, recipe.train.incremental
    if is_incremental and count:
        say(f"{count:,} document(s) are new to {base.path}, and what it held out stays so.")
    elif is_incremental and summary and not _changes_model(recipe, record):
        raise NothingNewError(base, summary)
    elif not is_grown and list(dataset.identity.values()) == list(record.data.values()):
        return dataset  # It has the very same split.
    return _trained_part(grown, recipe)


def _grown(dataset: DocumentDataset, ledger: Path, seen: Path, recipe: Recipe) -> GrownDataset:
    return GrownDataset(dataset, ledger, read_seen(seen) or Seen(), recipe.train.replay)


def _trained_part(grown: GrownDataset, recipe: Recipe) -> GrownDataset:
    return (
        grown if recipe.train.incremental and grown.new_documents else replace(grown, repeats=True)
    )


def _base_run(recipe: Recipe) -> RunFolder | None:
    if not recipe.model.start:
        return None
    path = Path(recipe.model.start).expanduser()
    runs = (RunFolder(path), RunFolder(path.parent))
    is_its = (x for x in runs if path in (x.path, x.model) and x.has_model)
    return next((x for x in is_its if x.is_run and x.config.is_file()), None)


def _changes_model(recipe: Recipe, base: RunRecord) -> bool:
    """As by a longer context, more tokens or an adapter, for which the old data serves."""
    plan = base.plan
    return (
        recipe.vocab not in (TokenizerSettings(), base.given.vocab)
        or recipe.model.context not in (None, plan.model.config.get("training_context"))
        or recipe.lora.rank not in (0, "auto", plan.lora.rank)
    )
