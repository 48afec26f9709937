"""The folder that a run writes, and its format."""

import sys
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from importlib.metadata import version
from pathlib import Path

import tomli_w

from lmkiln.cache import fingerprint
from lmkiln.errors import UserError
from lmkiln.files import check_format, check_vacant, read_json, write_json, write_text
from lmkiln.pipeline.layers import RECORD, recipe_from_tables
from lmkiln.pipeline.recipe import Recipe
from lmkiln.readers.paths import OUTPUT_MARKER, is_store
from lmkiln.settings import encode

FORMAT = 1


@dataclass(frozen=True)
class Plan:
    """What is decided once, when a run begins."""

    recipe: Recipe  # With its automatic settings resolved.
    steps: int  # An estimate, where the budget is in minutes.
    seconds: float = 0.0  # The whole time, where the budget is in minutes.
    validation_rows: int = 0  # The most that a validation scores; 0 is all.
    epoch_steps: int = 0  # Where they had to be counted.
    validation_steps: float = 0.0  # What ending the run should cost, in steps.

    @property
    def horizon(self) -> str:
        return f"{self.seconds} seconds" if self.seconds else f"{self.steps} steps"


@dataclass(frozen=True)
class Record:
    plan: Plan
    given: Recipe  # As the user gave it.
    data: Mapping[str, str]  # A fingerprint for each thing trained on, in order.


@dataclass(frozen=True)
class RunFolder:
    path: Path
    # The original scripts name places of their own for these.
    model_place: Path | None = None
    tensorboard_place: Path | None = None

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def vocabulary(self) -> Path:
        return self.path / "vocabulary"

    @property
    def model(self) -> Path:
        return self.model_place or self.path / "model"

    @property
    def has_model(self) -> bool:
        return any(self.model.glob("*.safetensors"))

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def tensorboard(self) -> Path:
        return self.tensorboard_place or self.path / "tensorboard"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def history(self) -> Path:
        return self.path / "history.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def is_run(self) -> bool:
        """By its marker, or by its config where a copy has left hidden files behind."""
        names = {path.name for path in self.path.glob("*")}
        marked = OUTPUT_MARKER in names and not is_store(self.path)
        return marked or {"config.toml", "data.json", "checkpoints"} <= names

    def check_usable(self) -> None:
        """Refuses a path that holds anything but a run, or cannot be made. Changes nothing."""
        if not self.is_run:
            check_vacant(self.path, "a run")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder if need be. The system frees the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / OUTPUT_MARKER).open("a") as marker:
            try:
                _lock(marker.fileno())
            except (BlockingIOError, PermissionError) as error:
                raise UserError(
                    f"{self.path}: another process is training this run. "
                    "Wait for it, stop it, or choose another --out."
                ) from error
            yield

    def write(self, record: Record) -> None:
        """config.toml comes last: with it, the run exists."""
        write_json(self.path / "data.json", record.data)
        facts = {"format": FORMAT, "lmkiln": version("lmkiln"), **encode(record.plan)}
        settings = facts.pop("recipe")
        facts |= {
            "data_fingerprint": fingerprint(record.data.values()),
            "given": encode(record.given),
        }
        write_text(self.config, tomli_w.dumps(settings | {RECORD: facts}))

    def read(self) -> Record:
        try:
            tables = tomllib.loads(self.config.read_text(encoding="utf-8"))
            facts = tables.pop(RECORD)
            check_format(self.path, facts["format"], FORMAT)
            numbers = (facts[field.name] for field in fields(Plan)[1:])
            plan = Plan(recipe_from_tables(tables, str(self.config)), *numbers)
            given = recipe_from_tables(facts["given"], str(self.config))
        except (ValueError, KeyError) as error:
            raise UserError(f"{self.config}: damaged, or not a run's ({error}).") from error
        return Record(plan, given, read_json(self.path / "data.json"))


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Unlike flock, this is not inherited by DataLoader workers, which may outlive a killed run.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
