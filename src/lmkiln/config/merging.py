"""Merges files, flags and `--set` into a recipe. A later layer overrides an earlier one."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from lmkiln.config import values
from lmkiln.config.recipe import FLAGS, SECTIONS, Recipe, TaskSettings
from lmkiln.config.synonyms import key_for
from lmkiln.errors import UserError, suggest
from lmkiln.files import read_json

Layer = dict[str, tuple[Any, str]]  # For each dotted key, its value and where it was set.


def table_layer(tables: Mapping[str, Any], source: str) -> Layer:
    flat: dict[str, Any] = {}
    for section, table in tables.items():
        if isinstance(table, dict):
            flat |= {f"{section}.{key}": value for key, value in table.items()}
        else:
            flat[section] = table
    return {key: (value, f"{source}, {key}") for key, value in flat.items()}


def flag_layer(flags: Mapping[str, Any], overrides: Mapping[str, Any]) -> Layer:
    """`flags` are keyword arguments, of which None is unset. `overrides` have dotted keys."""
    layer: Layer = {}
    for keyword, value in flags.items():
        if value is not None:
            key = FLAGS[keyword]
            value = read_json(Path(value)) if key == "model.config" else value
            layer[key] = value, values.flag(keyword)
    return layer | {key: (value, f"--set {key}") for key, value in overrides.items()}


def parse_override(text: str) -> tuple[str, Any]:
    """`section.key=value`, where the value is TOML or else a bare word."""
    key, found, value = text.partition("=")
    if not found:
        raise UserError(f"--set {text}: expected section.key=value, as in model.layers=4.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()


def merge(
    layers: Iterable[Layer],
    task: type[TaskSettings] = TaskSettings,
    exempt: values.Exempt = values.none_exempt,
) -> Recipe:
    """`task` is the class of the objective's settings. `exempt` takes dotted keys."""
    merged: Layer = {}
    for layer in layers:
        if budgets := [where for key, (_, where) in layer.items() if _is_budget(key)]:
            if len(budgets) > 1:
                raise UserError(f"{' and '.join(budgets)}: give only one budget.")
            merged = {key: entry for key, entry in merged.items() if not _is_budget(key)}
        if "model.start" in layer:  # It brings its own architecture.
            merged.pop("model.config", None)
        merged |= layer
    sections = SECTIONS | {"task": task}
    for key, (_, where) in merged.items():
        check_key(key, where, task)
    recipe = Recipe(
        **{name: _section(name, kind, merged, exempt) for name, kind in sections.items()}
    )
    if not any(vars(recipe.budget).values()):
        raise UserError("The budget is unset. Give steps, epochs, tokens or minutes.")
    if recipe.vocab.separator and "\n" in recipe.vocab.separator:
        raise UserError("--separator: a line end always separates words. Name something else.")
    if recipe.schedule.units == "run" and (recipe.schedule.warmup or 0) > 1:
        raise UserError(
            f"{merged['schedule.warmup'][1]}: expected a fraction of the run, from 0 to 1. "
            'To count in steps, set schedule.unit to "steps".'
        )
    return recipe


def check_key(key: str, where: str, task: type[TaskSettings] = TaskSettings) -> None:
    """Refuses a dotted key that is no setting, and suggests the nearest."""
    sections = SECTIONS | {"task": task}
    known = [f"{name}.{found.name}" for name, kind in sections.items() for found in fields(kind)]
    if key not in known:
        name = key.split(".")[-1]
        misplaced = [other for other in known if other.split(".")[-1] == name]
        synonym = key_for(name, known)
        candidates = misplaced or ([synonym] if synonym else known)
        raise UserError(f"{where}: no such setting. {suggest(key, candidates)}")


def check_overrides(overrides: Iterable[str], prefixes: tuple[str, ...], command: str) -> None:
    """For a command on which only the settings with these `prefixes` have an effect."""
    for key in overrides:
        if not key.startswith(prefixes):
            check_key(key, f"--set {key}")
            raise UserError(f"--set {key}: has no effect on {command}. Leave it out.")


def _section(name: str, kind: type, merged: Layer, exempt: values.Exempt) -> Any:
    prefix = f"{name}."
    table = {
        key.removeprefix(prefix): _without_nulls(value)
        for key, (value, _) in merged.items()
        if key.startswith(prefix)
    }
    return values.decode(
        kind,
        table,
        where=lambda key: merged[prefix + key][1],
        exempt=lambda key, value: exempt(prefix + key, value),
    )


def _without_nulls(value: Any) -> Any:
    """A config.json has them, and TOML cannot."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and None in value:
        return [item for item in value if item is not None]
    return value


def _is_budget(key: str) -> bool:
    return key.startswith("budget.") and key in FLAGS.values()
