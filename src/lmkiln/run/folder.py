"""The folder that a run writes, and its format."""

import itertools
import shlex
import shutil
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w

from lmkiln.cache import content_hashes, fingerprint
from lmkiln.config.plan import Plan
from lmkiln.config.recipe import Recipe, dotted
from lmkiln.config.values import encode
from lmkiln.errors import LockedError, UserError
from lmkiln.files import (
    atomic,
    check_format,
    check_vacant,
    explaining_writes,
    is_locked,
    lock_file,
    read_json,
    write_json,
    write_text,
)
from lmkiln.objectives.recipes import CHECKSUMS, RECORD, setting_checksums, stored_recipe
from lmkiln.objectives.table import OBJECTIVES
from lmkiln.readers.sources.outputs import OUTPUT_MARKER
from lmkiln.readers.sources.paths import is_store

FORMAT = 2
SWEEP = "sweep.json"
# These may differ between launches: they say how a run is computed or saved, not what it computes.
MAY_CHANGE = (
    *("train.micro_batch", "train.compile", "train.device", "train.devices", "train.shard"),
    *("train.activation_checkpointing", "train.wandb", "train.patience", "checkpoint."),
    *("train.timeout", "eval."),
)

_held_locks: set[Path] = set()  # A process that opens and closes such a file again loses its lock.


@dataclass(frozen=True)
class RunRecord:
    """What config.toml and data.json hold."""

    plan: Plan
    given: Recipe  # As the user gave it.
    data: Mapping[str, str]  # A fingerprint for each thing trained on, in order.
    format: int = FORMAT  # Version 1 has none of what follows.
    revision: int = 0  # `cache.REVISION`, where the run reads and splits files itself.
    run_id: str = ""  # A fingerprint of all that the run began with.
    tokenizer: str = ""  # A fingerprint of vocabulary/.
    # Fingerprints of the files that only its beginning needs, by the setting that names them.
    starting_files: Mapping[str, str] = field(default_factory=dict)
    given_keys: Sequence[str] = ()  # The settings of `given` that were not at their defaults.
    first_format: int = FORMAT  # That in which it began.
    skipped: int | None = None  # The records that reading passed over, if that is known.

    @property
    def data_hash(self) -> str:
        return fingerprint(self.data.values())

    @property
    def owner(self) -> dict[str, Any]:
        """What each of the run's checkpoints says of itself."""
        return {
            "run": self.run_id,
            "data": self.data_hash,
            "revision": self.revision,
            "tokenizer": self.tokenizer,
        }


_PLAN_NUMBERS = "steps", "seconds", "validation_rows", "epoch_steps", "validation_steps"
_SINCE_FORMAT_2 = "revision", "run_id", "tokenizer", "starting_files", "given_keys", "first_format"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def tokenizer(self) -> Path:
        return self.path / "vocabulary"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def base(self) -> Path:
        return self.path / "base.json"

    @property
    def ledger(self) -> Path:
        return self.path / "ledger"

    @property
    def base_ledger(self) -> Path:
        """That of the run of --from, where this one trains on what is new to it."""
        return self.path / "base-ledger"

    @property
    def network(self) -> Path:
        """A copy of the files of --model. lmkiln never runs them unasked."""
        return self.path / "network"

    @property
    def model_checksums(self) -> Path:
        return self.path / "model-checksums.json"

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
        return self.path / "tensorboard"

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
    def previous(self) -> Path:
        return self.path / "previous"

    @property
    def is_run(self) -> bool:
        """By its marker, or by its config where a copy has left hidden files behind."""
        names = {path.name for path in self.path.glob("*")}
        marked = OUTPUT_MARKER in names and not (is_store(self.path) or self.is_sweep)
        return marked or {"config.toml", "data.json", "checkpoints"} <= names

    @property
    def is_sweep(self) -> bool:
        return (self.path / SWEEP).is_file()

    @property
    def is_locked(self) -> bool:
        marker = self.path / OUTPUT_MARKER
        return marker.resolve() in _held_locks or (marker.is_file() and is_locked(marker))

    def check_usable(self) -> None:
        """Refuses a path that holds anything but a run, or cannot be made. Changes nothing."""
        if not self.is_run:
            check_vacant(self.path, "a run")
        elif not self.config.exists() and (self.has_model or any(self.checkpoints.glob("[!.]*"))):
            raise UserError(
                f"{self.path}: has trained weights but no {self.config.name}, which says what they "
                "were trained on. Restore that file to resume, or choose another --out."
            )

    def has_setting(self, key: str, value: Any) -> bool:
        """Whether it holds a run with that value, which may be over today's limit."""
        if not (self.is_run and self.config.is_file()):
            return False
        record = self.read()
        return value in (dotted(record.given).get(key), dotted(record.plan.as_recipe()).get(key))

    def try_command(self, recipe: Recipe) -> str:
        """What follows `lmkiln` in a command that uses the model."""
        command = OBJECTIVES[recipe.task.name].example.format(run=shlex.quote(str(self.path)))
        code = recipe.model.code
        return f"{command} --model {shlex.quote(code)}" if code else command

    def tokenizer_fingerprint(self) -> str:
        """Of the files, since what a library makes of them may change with its version."""
        files = sorted(filter(Path.is_file, self.tokenizer.glob("[!.]*")))
        return fingerprint(content_hashes(files)) if files else ""

    def keep_previous(self, name: str) -> Path | None:
        """Copies the model and its metrics to previous/NAME, unless that is there already."""
        target = self.previous / name
        if not self.has_model or target.exists():
            return None
        self.previous.mkdir(exist_ok=True)
        with atomic(target) as draft:
            shutil.copytree(self.model, draft / "model", ignore=shutil.ignore_patterns(".*"))
            for path in (self.config, self.metrics, self.summary, self.report):
                if path.exists():
                    shutil.copy(path, draft)
        return target

    def next_restart(self) -> str:
        """A name for `keep_previous`, where the run begins again because it has no checkpoint."""
        names = (f"restart-{number}" for number in itertools.count(1))
        return next(name for name in names if not (self.previous / name).exists())

    def writing(self) -> AbstractContextManager[None]:
        return explaining_writes(
            self.path, "The checkpoints already saved are whole, so run it again to resume."
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder if need be. The system frees the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        path = (self.path / OUTPUT_MARKER).resolve()
        refusal = LockedError(
            f"{self.path}: another process is training this run. "
            "Wait for it, stop it, or choose another --out."
        )
        if path in _held_locks:
            raise refusal
        with path.open("a") as marker:
            try:
                lock_file(marker.fileno())
            except (BlockingIOError, PermissionError) as error:
                raise refusal from error
            _held_locks.add(path)
            try:
                yield
            finally:
                _held_locks.remove(path)

    def write(self, record: RunRecord) -> None:
        """config.toml comes last: with it, the run exists."""
        write_json(self.path / "data.json", record.data)
        facts = {"format": record.format, "lmkiln": version("lmkiln"), **record.plan.numbers}
        settings = encode(record.plan.as_recipe())
        facts |= {
            "data_fingerprint": record.data_hash,
            "given": encode(record.given),
        }
        if record.format > 1:
            facts |= {name: getattr(record, name) for name in _SINCE_FORMAT_2}
        facts[CHECKSUMS] = setting_checksums(settings)
        if record.skipped is not None:
            facts["skipped"] = record.skipped
        write_text(self.config, tomli_w.dumps(settings | {RECORD: facts}))

    def read(self) -> RunRecord:
        try:
            tables = tomllib.loads(self.config.read_text(encoding="utf-8"))
            facts = tables.pop(RECORD)
            if facts["format"] == 1:
                rest: dict[str, Any] = {"first_format": 1}
            else:
                check_format(self.path, facts["format"], FORMAT)
                rest = {name: facts[name] for name in _SINCE_FORMAT_2}
            rest["skipped"] = facts.get("skipped")
            numbers = {name: facts[name] for name in _PLAN_NUMBERS}
            numbers["most_steps"] = facts.get("most_steps", 0)  # Version 1 had no limit.
            plan = Plan.of(stored_recipe(tables, str(self.config)), **numbers)
            given = stored_recipe(facts["given"], str(self.config))
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.config}: damaged, or not a run's ({error}).") from error
        return RunRecord(plan, given, read_json(self.path / "data.json"), facts["format"], **rest)
