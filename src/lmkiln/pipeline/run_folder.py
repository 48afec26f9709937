"""The folder that a run writes, and its format."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from lmkiln.errors import UserError
from lmkiln.files import write_text
from lmkiln.pipeline.recipe import RECORD, Recipe
from lmkiln.readers.paths import OUTPUT_MARKER
from lmkiln.settings import encode

FORMAT = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    def check_free(self) -> None:
        """Refuses a path that holds anything, or that cannot be written. Changes nothing."""
        if self.path.is_dir() and (entries := sorted(self.path.iterdir())):
            held = "a run" if (self.path / OUTPUT_MARKER).exists() else entries[0].name
            raise UserError(
                f"--out {self.path}: already holds {held}. Choose a new or empty folder."
            )
        existing = next(p for p in (self.path, *self.path.absolute().parents) if os.path.lexists(p))
        if not existing.is_dir():
            raise UserError(f"--out {self.path}: {existing} is not a folder. Choose another path.")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise UserError(f"--out {self.path}: {existing} is not writable. Choose another path.")

    def create(self, recipe: Recipe, record: Mapping[str, Any]) -> None:
        self.check_free()  # Preparing the data may have taken long.
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / OUTPUT_MARKER).touch(exist_ok=False)  # Of two processes, one fails here.
        write_text(
            self.config, tomli_w.dumps({RECORD: {"format": FORMAT, **record}} | encode(recipe))
        )
