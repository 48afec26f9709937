"""`lmkiln.pretrain`: checks all that can be checked without torch, then trains."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from lmkiln.errors import SmallerPassesError, UserError
from lmkiln.ops import building
from lmkiln.pipeline.data import Source, Store, unprepared
from lmkiln.pipeline.launcher import launch
from lmkiln.pipeline.recipe import (
    DEFAULT,
    ReadingFlags,
    Recipe,
    read_recipe,
    with_settings,
)
from lmkiln.pipeline.run_folder import RunFolder
from lmkiln.readers.paths import Data, is_store, names_of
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
    steps: int | None = None,
    epochs: float | None = None,
    tokens: int | None = None,
    minutes: float | None = None,
    val: Data | None = None,
    deduplicate: bool | None = None,
    weights: Sequence[float] | None = None,
    vocab: Data | None = None,
    vocab_size: int | None = None,
    separator: str | None = None,
    add_tokens: Sequence[str] | None = None,
    from_: str | os.PathLike[str] | None = None,
    model_config: str | os.PathLike[str] | None = None,
    context: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    dropout: float | None = None,
    seed: int | None = None,
    precision: str | None = None,
    devices: int | None = None,
    save_every: int | None = None,
    set: Mapping[str, Any] | None = None,
    **reading: Unpack[ReadingFlags],
) -> Run:
    """Trains a language model on `data`: a file, a folder, a glob, a list of them, or a store.

    The keywords are the flags of `lmkiln train`; `from_` is `--from`, and `set` maps
    `"section.key"` to a value.
    The same call again resumes the run, or returns it if it has finished.
    Raises `lmkiln.UserError` for bad data or settings, before anything is written to `out`.
    """
    flags = {
        "steps": steps,
        "epochs": epochs,
        "tokens": tokens,
        "minutes": minutes,
        "deduplicate": deduplicate,
        "weights": weights,
        "vocab": vocab,
        "vocab_size": vocab_size,
        "separator": separator,
        "add_tokens": add_tokens,
        "from_": from_,
        "model_config": model_config,
        "context": context,
        "batch_size": batch_size,
        "lr": lr,
        "dropout": dropout,
        "seed": seed,
        "precision": precision,
        "devices": devices,
        "save_every": save_every,
    }
    settings = read_recipe(recipe, flags, set or {}, reading)
    return run_recipe(settings, data, val, RunFolder(Path(out).expanduser()))


def run_recipe(recipe: Recipe, data: Data, val: Data | None, folder: RunFolder) -> Run:
    started = time.monotonic()
    folder.check_usable()
    building.begin()
    names = names_of(data)
    if len(names) == 1 and is_store(place := Path(names[0]).expanduser()):
        found: Source = _store(place, val, recipe)
    else:
        found = unprepared(names, val, recipe)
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


def _store(folder: Path, val: Data | None, recipe: Recipe) -> Store:
    if val is not None:
        raise UserError(f"--val: {folder} has its own validation part. Pass it to lmkiln prepare.")
    usual = read_recipe(recipe.task.name, {}, {})
    if (recipe.data, recipe.vocab) != (usual.data, usual.vocab):
        warn(f"{folder} is already prepared, so the data and vocab settings have no effect.")
    return Store(folder)
