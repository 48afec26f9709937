"""Reads a recipe. Its layers are the default recipe, that of its objective, the one that the user
names, the flags, and `--set`.
"""

import json
import os
import tomllib
import zlib
from collections.abc import Mapping
from dataclasses import fields
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from lmkiln.config.merging import Layer, flag_layer, merge, table_layer
from lmkiln.config.recipe import SECTIONS, Recipe, dotted
from lmkiln.config.values import Exempt, all_exempt, none_exempt
from lmkiln.errors import UserError, suggest
from lmkiln.objectives.table import OBJECTIVES, schema_of, settings_class
from lmkiln.terminal import warn

DEFAULT, TUNING = "causal", "finetune"
RECORD = "run"  # The table of a run's config.toml that holds facts instead of settings.
CHECKSUMS = "checksums"  # One of those: it tells which settings have been edited since.


def read_recipe(
    name: str | os.PathLike[str],
    flags: Mapping[str, Any],
    overrides: Mapping[str, Any],
    exempt: Exempt = none_exempt,
    tunes: bool = False,
    is_draft: bool = False,
) -> Recipe:
    """`flags` are keyword arguments, of which None is unset. `overrides` have dotted keys.

    If it `tunes` a trained model, the defaults for that come after the objective's.
    A draft serves to find the objective, so it may have settings that only another one takes.
    """
    named = _read_file(os.fspath(name))
    given = flag_layer(flags, overrides)
    if "model.code" in named and "model.code" not in given:
        code, where = named["model.code"]
        raise UserError(
            f"{where}: lmkiln runs only code that the command names. Pass --model {code}."
        )
    objective = _objective_in(named | given)
    layers = [_read_file(DEFAULT), _read_file(objective)]
    if tunes:
        own = {key: (value, TUNING) for key, value in OBJECTIVES[objective].tuning.items()}
        layers += [_read_file(TUNING), own]
    layers += [given] if name == objective or (tunes and name == TUNING) else [named, given]
    own_layers = [_without_others_settings(x, objective, warns=not is_draft) for x in layers]
    recipe = merge(own_layers, settings_class(objective), exempt)
    if is_draft:
        return recipe
    for key, value in dotted(recipe).items():
        takers = [other for other, entry in OBJECTIVES.items() if key in entry.own_keys]
        if value and takers and objective not in takers:
            raise UserError(f"{key} is for --recipe {' or '.join(takers)}.")
    schema_of(objective).check(recipe.data)
    return recipe


def names_objective(name: str | os.PathLike[str]) -> bool:
    return name in OBJECTIVES or "task.name" in _read_file(os.fspath(name))


def stored_recipe(tables: Mapping[str, Any], source: str) -> Recipe:
    """The recipe that a run's config.toml records."""
    layer = table_layer(tables, source)
    objective = _objective_in(layer)
    own = _without_others_settings(layer, objective, warns=False)
    return merge([own], settings_class(objective), all_exempt)


def setting_checksums(tables: Mapping[str, Any]) -> str:
    return " ".join(_checksum(key, value) for key, (value, _) in table_layer(tables, "").items())


def given_keys(recipe: Recipe) -> list[str]:
    """The settings that differ from the defaults of the recipe's objective."""
    defaults = dotted(read_recipe(recipe.task.name, {}, {}))
    return [key for key, value in dotted(recipe).items() if value != defaults[key]]


def setting_types() -> dict[str, Any]:
    """Of every setting of any objective, by its dotted key."""
    classes = [*SECTIONS.items(), *(("task", settings_class(name)) for name in OBJECTIVES)]
    return {f"{section}.{x.name}": x.type for section, kind in classes for x in fields(kind)}


def recipe_summaries() -> dict[str, str]:
    """Each objective is a recipe. Any other is a file that opens with its summary."""
    summaries = {name: entry.summary for name, entry in OBJECTIVES.items()}
    for name, file in sorted(_built_in_files().items()):
        first_line = file.read_text(encoding="utf-8").partition("\n")[0]
        summaries.setdefault(name, first_line.removeprefix("# "))
    return summaries


def _objective_in(layer: Layer) -> str:
    name, where = layer.get("task.name", (DEFAULT, ""))
    if not isinstance(name, str) or name not in OBJECTIVES:
        raise UserError(f"{where}: expected {' or '.join(OBJECTIVES)}, not {name!r}.")
    return name


def _without_others_settings(layer: Layer, objective: str, warns: bool) -> Layer:
    """A config.toml of format 1 has the settings of every objective."""
    own = _task_defaults(objective)
    unknown = [key for key in layer if key.startswith("task.") and key not in own]
    kept = dict(layer)
    for other in OBJECTIVES if unknown else ():
        for key, default in _task_defaults(other).items():
            if key not in unknown or key not in kept:
                continue
            value, _ = kept.pop(key)
            if warns and value != default:
                warn(f"{key} has no effect on the task {objective}.")
    return kept


def _task_defaults(objective: str) -> dict[str, Any]:
    return {f"task.{field.name}": field.default for field in fields(settings_class(objective))}


def _built_in_files() -> dict[str, Traversable]:
    folder = resources.files(__package__) / "built_in"
    return {file.name.removesuffix(".toml"): file for file in folder.iterdir()}


def _read_file(name: str) -> Layer:
    files = _built_in_files()
    if name in OBJECTIVES and name not in files:
        return {"task.name": (name, "--recipe")}
    if name not in files and not os.path.isfile(name):
        advice = suggest(name, {*files, *OBJECTIVES})
        raise UserError(f"--recipe {name}: no such recipe or file. {advice}")
    try:
        tables = tomllib.loads(files.get(name, Path(name)).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{name}: cannot be read as TOML ({error}).") from error
    record = tables.get(RECORD)
    if not (isinstance(record, dict) and "format" in record):
        return table_layer(tables, name)
    del tables[RECORD]
    return _as_given(table_layer(tables, name), record, name)


def _as_given(resolved: Layer, record: Mapping[str, Any], name: str) -> Layer:
    """A run's config.toml without its automatic choices. It keeps its latest budget, and whatever
    has been edited in it. Without checksums that cannot be told, so all is kept.
    """
    if not (isinstance(record.get("given"), dict) and CHECKSUMS in record):
        return resolved
    given = table_layer(record["given"], name)
    written = str(record[CHECKSUMS]).split()
    layer = {key: entry for key, entry in given.items() if not key.startswith("budget.")}
    for key, (value, where) in resolved.items():
        if key.startswith("budget.") or _checksum(key, value) not in written:
            layer[key] = value, where
    return layer


def _checksum(key: str, value: Any) -> str:
    return f"{zlib.crc32(json.dumps([key, value], sort_keys=True, default=str).encode()):x}"
