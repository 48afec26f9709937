"""`lmkiln.pretrain`: checks all that can be checked without torch, then trains."""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.errors import SmallerPassesError, UserError
from lmkiln.pipeline.launcher import launch
from lmkiln.pipeline.recipe import DEFAULT, DataSettings, Recipe, read_recipe, with_settings
from lmkiln.pipeline.run_folder import RunFolder
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.paths import Data, find_files
from lmkiln.store.prepare import Sources
from lmkiln.terminal import say, warn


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
    text_field: str | None = None,
    vocab: str | None = None,
    vocab_size: int | None = None,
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
) -> Run:
    """Trains a language model on `data`: a file, a folder, a glob, or a list of them.

    The keywords are the flags of `lmkiln train`; `set` maps `"section.key"` to a value.
    The same call again resumes the run, or returns it if it has finished.
    Raises `lmkiln.UserError` for bad data or settings, before anything is written to `out`.
    """
    started = time.monotonic()
    flags = {
        "steps": steps,
        "epochs": epochs,
        "tokens": tokens,
        "minutes": minutes,
        "text_field": text_field,
        "vocab": vocab,
        "vocab_size": vocab_size,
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
    settings = read_recipe(recipe, flags, set or {})
    folder = RunFolder(Path(out).expanduser())
    folder.check_usable()
    sources = _sources(data, val, settings.data)
    count, launched = settings.train.devices or 1, os.environ.get("WORLD_SIZE")
    if launched and settings.train.devices not in (None, int(launched)):
        raise UserError(f"--devices {count}: torchrun has started {launched} ranks. Leave it out.")
    if launched or count == 1:
        return Run(folder.path, _train(settings, sources, folder, started))
    while True:
        try:
            return Run(
                folder.path, launch(partial(_train, settings, sources, folder, started), count)
            )
        except SmallerPassesError as error:
            warn(f"Out of device memory. Starting again at {error.micro_batch} row(s) a pass.")
            settings = with_settings(settings, {"train.micro_batch": error.micro_batch})


def _train(recipe: Recipe, sources: Sources, folder: RunFolder, started: float) -> dict[str, Any]:
    from lmkiln.pipeline.training import train  # Imports torch, which a launcher does not need.

    return train(recipe, sources, folder, started)


def _sources(data: Data, val: Data | None, settings: DataSettings) -> Sources:
    files, validation = find_files(data), None
    if val is not None:
        validation = Corpus(tuple(find_files(val)), settings.text_field)
        files = _without(files, validation.files)
    return Sources(Corpus(tuple(files), settings.text_field), validation, settings.held_out)


def _without(files: list[Path], validation: Iterable[Path]) -> list[Path]:
    held = {path.resolve() for path in validation}
    rest = [path for path in files if path.resolve() not in held]
    if not rest:
        warn("--val is the training data itself, so the validation loss cannot show overfitting.")
    elif len(rest) < len(files):
        say(f"{len(files) - len(rest)} file(s) of --val are left out of training.")
    return rest or files
