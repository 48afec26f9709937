"""Reads a recipe from layers. Each overrides the one before: the task's built-in recipe, the one
that is named, the flags, `--set`.
"""

import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypedDict

from lmkiln import settings
from lmkiln.errors import UserError, suggest
from lmkiln.files import read_json
from lmkiln.pipeline.recipe import Recipe, TaskSettings, dotted
from lmkiln.readers.paths import Data

DEFAULT = "causal"
RECORD = "run"  # The table of a run's config.toml that holds facts instead of settings.

FLAGS = {
    "steps": "budget.steps",
    "epochs": "budget.epochs",
    "tokens": "budget.tokens",
    "minutes": "budget.minutes",
    "deduplicate": "data.deduplicate",
    "weights": "data.weights",
    "vocab": "vocab.kind",
    "vocab_size": "vocab.size",
    "separator": "vocab.separator",
    "add_tokens": "vocab.add",
    "from_": "model.start",
    "model_config": "model.config",
    "context": "model.context",
    "dropout": "model.dropout",
    "batch_size": "train.batch_size",
    "seed": "train.seed",
    "precision": "train.precision",
    "device": "train.device",
    "devices": "train.devices",
    "lr": "optimizer.lr",
    "save_every": "checkpoint.every",
}

Layer = dict[str, tuple[Any, str]]  # For each dotted key, its value and where it was set.


class ReadingFlags(TypedDict, total=False):
    """The keywords of every function that reads data."""

    text_field: str
    input_field: str
    output_field: str
    encoding: str | Sequence[str]
    documents: str
    format: str
    header: bool
    skip_bad: bool


class TrainFlags(ReadingFlags, total=False):
    """The keywords of `pretrain` and `plan`. None leaves one unset."""

    steps: int | None
    epochs: float | None
    tokens: int | None
    minutes: float | None
    deduplicate: bool | None
    weights: Sequence[float] | None
    vocab: Data | None
    vocab_size: int | None
    separator: str | None
    add_tokens: Sequence[str] | None
    from_: str | os.PathLike[str] | None
    model_config: str | os.PathLike[str] | None
    context: int | None
    batch_size: int | None
    lr: float | None
    dropout: float | None
    seed: int | None
    precision: str | None
    device: str | None
    devices: int | None
    save_every: int | None
    set: Mapping[str, Any] | None


def read_recipe(
    name: str | os.PathLike[str],
    flags: Mapping[str, Any],
    overrides: Mapping[str, Any],
    reading: ReadingFlags | None = None,
) -> Recipe:
    """`flags` are keyword arguments, of which None is unset. `overrides` have dotted keys."""
    check_keywords(reading or {}, ReadingFlags.__optional_keys__)
    given: Layer = {
        FLAGS.get(key, f"data.{key}"): (
            read_json(Path(value)) if key == "model_config" else value,
            settings.flag(key),
        )
        for key, value in {**flags, **(reading or {})}.items()
        if value is not None
    }
    given |= {key: (value, f"--set {key}") for key, value in overrides.items()}
    named = _read_file(os.fspath(name))
    task, where = (named | given).get("task.name", (DEFAULT, ""))
    task = settings.decode(TaskSettings, {"name": task}, lambda _: where).name
    return merge([_read_file(DEFAULT), _read_file(task), named, given])


def given_keys(recipe: Recipe) -> list[str]:
    """The settings that differ from the defaults of the recipe's task."""
    defaults = dotted(read_recipe(DEFAULT, {}, {"task.name": recipe.task.name}))
    return [key for key, value in dotted(recipe).items() if value != defaults[key]]


def check_overrides(overrides: Mapping[str, Any], prefixes: tuple[str, ...], command: str) -> None:
    """For a command on which only settings with these `prefixes` bear."""
    for key in overrides:
        settings.check_key(Recipe, key, f"--set {key}")
        if not key.startswith(prefixes):
            raise UserError(f"--set {key}: has no effect on {command}. Leave it out.")


def read_flags(name: str | os.PathLike[str], flags: TrainFlags) -> Recipe:
    check_keywords(flags, TrainFlags.__optional_keys__)
    return read_recipe(name, {**flags, "set": None}, flags.get("set") or {})


def check_keywords(given: Iterable[str], known: frozenset[str]) -> None:
    if unknown := min(set(given) - known, default=None):
        advice = suggest(unknown, known)
        raise TypeError(f"got an unexpected keyword argument {unknown!r}. {advice}")


def recipe_from_tables(tables: Mapping[str, Any], source: str) -> Recipe:
    return merge([_layer(tables, source)])


def merge(layers: Iterable[Layer]) -> Recipe:
    merged: Layer = {}
    for layer in layers:
        if budgets := [where for key, (_, where) in layer.items() if _is_budget(key)]:
            if len(budgets) > 1:
                raise UserError(f"{' and '.join(budgets)}: give only one budget.")
            merged = {key: entry for key, entry in merged.items() if not _is_budget(key)}
        if "model.start" in layer:  # It brings its own architecture.
            merged.pop("model.config", None)
        merged |= layer
    tables: dict[str, Any] = {}
    for key, (value, where) in merged.items():
        settings.check_key(Recipe, key, where)
        section, _, setting = key.partition(".")
        tables.setdefault(section, {})[setting] = _without_nulls(value)
    recipe = settings.decode(Recipe, tables, where=lambda key: merged[key][1])
    if not any(vars(recipe.budget).values()):
        raise UserError("The budget is unset. Give steps, epochs, tokens or minutes.")
    if recipe.task.name != "seq2seq" and (recipe.data.input_field or recipe.data.output_field):
        raise UserError("--input-field and --output-field are for rows. Pass --recipe seq2seq too.")
    if recipe.task.name != "similarity" and (recipe.tables.traits or recipe.task.generation):
        raise UserError("tables.traits and task.generation are for --recipe similarity.")
    if recipe.vocab.separator and "\n" in recipe.vocab.separator:
        raise UserError("--separator: a line end always separates words. Name something else.")
    if recipe.schedule.units == "run" and (recipe.schedule.warmup or 0) > 1:
        raise UserError(
            f"{merged['schedule.warmup'][1]}: expected a share of the run, from 0 to 1. "
            'To count in steps, set schedule.unit to "steps".'
        )
    return recipe


def _without_nulls(value: Any) -> Any:
    """A config.json has them, and TOML cannot."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and None in value:
        return [item for item in value if item is not None]
    return value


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
    return key.startswith("budget.") and key in FLAGS.values()


def _read_file(name: str) -> Layer:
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
    return _layer(tables, name)


def _layer(tables: Mapping[str, Any], source: str) -> Layer:
    return {key: (value, f"{source}, {key}") for key, value in _flatten(tables)}


def _flatten(tables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for section, table in tables.items():
        if isinstance(table, dict):
            yield from ((f"{section}.{key}", value) for key, value in table.items())
        else:
            yield section, table
