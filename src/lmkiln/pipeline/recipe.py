"""A recipe: every setting of a run. Each layer overrides the one before: the built-in recipe, the
user's file, the flags, `--set`.
"""

import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from lmkiln import settings
from lmkiln.errors import UserError, suggest
from lmkiln.files import read_json
from lmkiln.settings import BelowOne, Count
from lmkiln.train.config import Budget, OptimizerSettings, ScheduleSettings, TrainSettings

DEFAULT = "causal"
RECORD = "run"  # The table of a run's config.toml that holds facts instead of settings.

_FLAGS = {
    "steps": "budget.steps",
    "epochs": "budget.epochs",
    "tokens": "budget.tokens",
    "minutes": "budget.minutes",
    "text_field": "data.text_field",
    "vocab": "vocab.kind",
    "vocab_size": "vocab.size",
    "model_config": "model.config",
    "context": "model.context",
    "dropout": "model.dropout",
    "batch_size": "train.batch_size",
    "seed": "train.seed",
    "precision": "train.precision",
    "lr": "optimizer.lr",
}


@dataclass(frozen=True)
class DataSettings:
    text_field: str = "text"
    held_out: BelowOne | None = None  # A share of the characters; 0 trains without validation.


@dataclass(frozen=True)
class VocabSettings:
    kind: Literal["bpe", "char"] = "bpe"
    size: Count | None = None


@dataclass(frozen=True)
class ModelSettings:
    family: Literal["qwen3", "gpt2"] | None = None
    layers: Count | None = None
    width: Count | None = None
    heads: Count | None = None
    feed_forward: Count | None = None
    context: Count | None = None
    dropout: BelowOne | None = None
    tied: bool | None = None
    config: dict[str, Any] | None = None  # A Hugging Face config.json, which the above override.


@dataclass(frozen=True)
class Recipe:
    budget: Budget = field(default_factory=Budget)
    data: DataSettings = field(default_factory=DataSettings)
    vocab: VocabSettings = field(default_factory=VocabSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)


_Layer = dict[str, tuple[Any, str]]  # For each dotted key, its value and where it was set.


def read_recipe(
    name: str | os.PathLike[str], flags: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Recipe:
    """`flags` are keyword arguments, of which None is unset. `overrides` have dotted keys."""
    given: _Layer = {
        _FLAGS[key]: (
            read_json(Path(value)) if key == "model_config" else value,
            settings.flag(key),
        )
        for key, value in flags.items()
        if value is not None
    }
    given |= {key: (value, f"--set {key}") for key, value in overrides.items()}
    merged: _Layer = {}
    for layer in (_read_file(DEFAULT), _read_file(os.fspath(name)), given):
        if budgets := [where for key, (_, where) in layer.items() if _is_budget(key)]:
            if len(budgets) > 1:
                raise UserError(f"{' and '.join(budgets)}: give only one budget.")
            merged = {key: entry for key, entry in merged.items() if not _is_budget(key)}
        merged |= layer
    tables: dict[str, Any] = {}
    for key, (value, where) in merged.items():
        settings.check_key(Recipe, key, where)
        section, _, setting = key.partition(".")
        tables.setdefault(section, {})[setting] = value
    return settings.decode(Recipe, tables, where=lambda key: merged[key][1])


def parse_override(text: str) -> tuple[str, Any]:
    """`section.key=value`, where the value is TOML or else a bare word."""
    key, found, value = text.partition("=")
    if not found:
        raise UserError(f"--set {text}: expected section.key=value, as in model.layers=4.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()


def _is_budget(key: str) -> bool:
    return key.startswith("budget.") and key in _FLAGS.values()


def _read_file(name: str) -> _Layer:
    folder = resources.files(__package__) / "recipes"
    built_in = {entry.name.removesuffix(".toml"): entry for entry in folder.iterdir()}
    if name not in built_in and not os.path.isfile(name):
        raise UserError(f"--recipe {name}: no such recipe or file. {suggest(name, built_in)}")
    try:
        tables = tomllib.loads(built_in.get(name, Path(name)).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{name}: cannot be read as TOML ({error}).") from error
    if isinstance(record := tables.get(RECORD), dict) and "format" in record:
        del tables[RECORD]
    return {key: (value, f"{name}, {key}") for key, value in _flatten(tables)}


def _flatten(tables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for section, table in tables.items():
        if isinstance(table, dict):
            yield from ((f"{section}.{key}", value) for key, value in table.items())
        else:
            yield section, table
