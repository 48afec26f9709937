"""`lmkiln.pretrain`: checks all that can be checked without torch, then trains."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from lmkiln.access import as_private_as
from lmkiln.errors import SmallerPassesError, UserError
from lmkiln.ops import building
from lmkiln.pipeline.data import Source, find_data, vocabulary_files
from lmkiln.pipeline.launcher import launch
from lmkiln.pipeline.layers import DEFAULT, TrainFlags, read_flags
from lmkiln.pipeline.recipe import Recipe, with_settings
from lmkiln.pipeline.run_folder import RunFolder
from lmkiln.readers.paths import Data
from lmkiln.terminal import warn


@dataclass(frozen=True)
class Run:
    """A finished run. It can be passed wherever its path can."""

    path: Path
    summary: Mapping[str, Any]  # What summary.json holds.

    def __fspath__(self) -> str:
        return str(self.path)


def pretrain(
    data: Data,
    *,
    out: str | os.PathLike[str],
    recipe: str | os.PathLike[str] = DEFAULT,
    val: Data | None = None,
    **flags: Unpack[TrainFlags],
) -> Run:
    """Trains a language model on `data`: a file, a folder, a glob, a list of them, or a store.

    The keywords are the flags of `lmkiln train`, such as `minutes`, `steps`, `vocab`, `context` and
    `batch_size`. `from_` is `--from`, and `set` maps `"section.key"` to a value.
    The same call again resumes the run, or returns it if it has finished.
    Raises `lmkiln.UserError` for bad data or settings, before anything is written to `out`.
    """
    return run_recipe(read_flags(recipe, flags), data, val, RunFolder(Path(out).expanduser()))


def run_recipe(recipe: Recipe, data: Data, val: Data | None, folder: RunFolder) -> Run:
    started = time.monotonic()
    folder.check_usable()
    building.begin()
    found = find_data(data, val, recipe)
    base = [Path(recipe.model.start).expanduser()] if recipe.model.start else []
    with as_private_as([*found.paths, *vocabulary_files(recipe), *base], folder.path):
        return _start_ranks(recipe, found, folder, started)


def _start_ranks(recipe: Recipe, found: Source, folder: RunFolder, started: float) -> Run:
    count, launched = recipe.train.devices or 1, os.environ.get("WORLD_SIZE")
    if launched and recipe.train.devices not in (None, int(launched)):
        raise UserError(f"--devices {count}: torchrun has started {launched} ranks. Leave it out.")
    if launched or count == 1:
        return Run(folder.path, _train(recipe, found, folder, started))
    while True:
        try:
            return Run(folder.path, launch(partial(_train, recipe, found, folder, started), count))
        except SmallerPassesError as error:
            warn(f"Out of device memory. Starting again at {error.micro_batch} row(s) a pass.")
            recipe = with_settings(recipe, {"train.micro_batch": error.micro_batch})


def _train(recipe: Recipe, data: Source, folder: RunFolder, started: float) -> dict[str, Any]:
    from lmkiln.pipeline.training import train  # Imports torch, which a launcher does not need.

    return train(recipe, data, folder, started)
