"""`lmkiln.pretrain`: checks all that can be checked without torch, then trains."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.access import as_private_as
from lmkiln.api.arguments import open_data, recipe_for, without_factory
from lmkiln.config.plan import PROGRAM_BYTES
from lmkiln.config.recipe import Recipe, with_settings
from lmkiln.data.dataset import Dataset, tokenizer_files
from lmkiln.errors import SmallerMicroBatchError, UserError, explaining_memory
from lmkiln.ops.machine import building, host
from lmkiln.readers.sources.inputs import Data, inputs_of
from lmkiln.run.eval.data import check_eval_data
from lmkiln.run.folder import RunFolder
from lmkiln.run.growth import NothingNewError
from lmkiln.run.invocation import Invocation
from lmkiln.run.launcher import launch
from lmkiln.run.result import Run
from lmkiln.terminal import say, size_text, warn


def pretrain(
    data: Data,
    *,
    out: str | os.PathLike[str],
    recipe: str | os.PathLike[str] | None = None,
    val: Data | None = None,
    **flags: Any,
) -> Run:
    """Trains a language model on `data`: a file, a folder, a glob, a list of them, or a store.

    The keywords are the flags of `lmkiln train`, such as `minutes`, `steps`, `vocab`, `context` and
    `batch_size`. `from_` is `--from`, and `set` maps `"section.key"` to a value. `model` may be
    a function or a class, as well as "FILE.py:NAME".
    The same call again resumes the run, or returns it if it has finished.
    Raises `lmkiln.UserError` for bad data or settings, before anything is written to `out`.
    """
    flags, factory = without_factory(flags)
    invocation = Invocation(factory=factory)
    folder = RunFolder(Path(out).expanduser())
    inputs = inputs_of(data)
    return run_recipe(recipe_for(recipe, inputs, flags, folder), inputs, val, folder, invocation)


@explaining_memory()
def run_recipe(
    recipe: Recipe, data: Data, val: Data | None, folder: RunFolder, invocation: Invocation
) -> Run:
    folder.check_usable()
    building.begin()
    try:
        dataset = open_data(data, val, recipe, folder)
    except NothingNewError as found:
        say(str(found))
        return Run(found.base.path, found.summary, "nothing_new")
    return train_on(recipe, dataset, folder, invocation)


def private_sources(recipe: Recipe, dataset: Dataset) -> list[Path]:
    """Whoever cannot read all these cannot read the run."""
    base = [Path(recipe.model.start).expanduser()] if recipe.model.start else []
    return [*dataset.paths, *tokenizer_files(recipe.vocab), *base]


@explaining_memory()
def train_on(recipe: Recipe, dataset: Dataset, folder: RunFolder, invocation: Invocation) -> Run:
    check_eval_data(recipe)
    with folder.writing(), as_private_as(private_sources(recipe, dataset), folder.path):
        return _start_ranks(recipe, dataset, folder, invocation)


def _start_ranks(
    recipe: Recipe, dataset: Dataset, folder: RunFolder, invocation: Invocation
) -> Run:
    count = recipe.train.devices or 1
    launched = os.environ.get("WORLD_SIZE")  # By torchrun.
    if launched and recipe.train.devices not in (None, int(launched)):
        raise UserError(f"--devices {count}: torchrun has started {launched} ranks. Leave it out.")
    if launched or count == 1:
        return _train(recipe, dataset, folder, invocation)
    if invocation.factory:
        raise UserError(
            f"devices={count} starts new processes, which lack this one's functions. "
            'Put the network in a file, and pass model="FILE.py:NAME".'
        )
    if (memory := host.total_bytes()) and count * PROGRAM_BYTES > memory:
        raise UserError(
            f"--devices {count}: each is a process of over {size_text(PROGRAM_BYTES)}, and this "
            f"machine has {size_text(memory)}. Give fewer, or start several machines with torchrun."
        )
    while True:
        try:
            work = partial(_train, recipe, dataset, folder, invocation)
            return launch(work, count, recipe.train.timeout)
        except SmallerMicroBatchError as error:
            warn(f"Out of device memory. Starting again with micro-batches of {error.micro_batch}.")
            recipe = with_settings(recipe, {"train.micro_batch": error.micro_batch})


def _train(recipe: Recipe, dataset: Dataset, folder: RunFolder, invocation: Invocation) -> Run:
    from lmkiln.run.rank import train  # Imports torch, which a launcher does not need.

    return train(recipe, dataset, folder, invocation)
