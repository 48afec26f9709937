"""What a run makes of a corpus that has grown, since it began or since the run of --from."""

from pathlib import Path

from lmkiln.config.recipe import Recipe, TokenizerSettings
from lmkiln.data.dataset import Dataset
from lmkiln.data.general import PREFIX as GENERAL
from lmkiln.data.growth.dataset import GrownDataset
from lmkiln.data.schemas.documents import DocumentDataset
from lmkiln.data.store.ledger import has_ledger
from lmkiln.errors import UserError
from lmkiln.run.folder import RunFolder, RunRecord
from lmkiln.terminal import say, warn


class NothingNewError(UserError):
    def __init__(self, base: RunFolder) -> None:
        super().__init__(base)
        self.base = base

    def __str__(self) -> str:
        return (
            f"{self.base.path} has had every document of this data, so there is nothing to train "
            "on. --no-incremental trains on them again."
        )


def data_for_run(dataset: Dataset, recipe: Recipe, folder: RunFolder | None) -> Dataset:
    if not (folder and folder.is_run and folder.config.is_file()):
        return _since_base(dataset, recipe)
    if not folder.summary.exists():
        dataset = _as_begun(dataset, folder)
    if isinstance(dataset, DocumentDataset) and has_ledger(folder.base_ledger):
        return GrownDataset(dataset, folder.base_ledger, recipe.train.replay)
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
    """Data that has nothing of the base's is no corpus that has grown, but another one."""
    base = _base_run(recipe) if recipe.train.incremental else None
    if not (base and isinstance(dataset, DocumentDataset)):
        return dataset
    record = base.read()
    if record.plan.task.name != recipe.task.name or recipe.data.weights:
        return dataset
    if not has_ledger(base.ledger):
        say(f"{base.path} has no record of its documents, so all of the data counts as new.")
        return dataset
    grown = GrownDataset(dataset, base.ledger, recipe.train.replay)
    if not grown.has_old:
        return dataset
    if count := grown.new_documents:
        say(f"{count:,} document(s) are new to {base.path}, and what it held out stays so.")
        return grown
    if base.summary.is_file() and not _changes_model(recipe, record):
        raise NothingNewError(base)
    return dataset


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
