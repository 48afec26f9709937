"""Turns the keywords of a function of the interface into a recipe, and its data into a dataset."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from lmkiln.config.reading import Reading
from lmkiln.config.recipe import FLAGS, PREPARING_KEYS, READING_FLAGS, Recipe
from lmkiln.config.synonyms import check_keywords
from lmkiln.config.values import Exempt, none_exempt
from lmkiln.data.dataset import Dataset, PreparedDataset, open_dataset
from lmkiln.data.general import WithGeneralText
from lmkiln.errors import UserError
from lmkiln.objectives.detection import detect_objective, objective_from_scratch
from lmkiln.objectives.recipes import DEFAULT, TUNING, names_objective, read_recipe, setting_types
from lmkiln.objectives.table import OBJECTIVES, schema_of
from lmkiln.readers.sources.inputs import Data, Inputs
from lmkiln.run.folder import RunFolder
from lmkiln.run.growth import data_for_run
from lmkiln.terminal import say, warn


def recipe_of(
    name: str | os.PathLike[str],
    keywords: Mapping[str, Any],
    allowed: Collection[str],
    exempt: Exempt = none_exempt,
    tunes: bool = False,
    is_draft: bool = False,
) -> Recipe:
    """`keywords` may have those that are `allowed`, and `set`."""
    is_training = "steps" in allowed
    keys = [key for key in setting_types() if is_training or key.startswith(PREPARING_KEYS)]
    check_keywords(keywords, [*allowed, "set"], keys)
    flags = {keyword: value for keyword, value in keywords.items() if keyword != "set"}
    return read_recipe(name, flags, keywords.get("set") or {}, exempt, tunes, is_draft)


def without_factory(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """A recipe holds only the name of a function that is given as `model`. Also returns that."""
    given = keywords.get("model")
    if given is None or isinstance(given, str | os.PathLike):
        return {**keywords}, None
    return {**keywords, "model": f"FILE.py:{getattr(given, '__name__', 'NAME')}"}, given


def reading_of(keywords: Mapping[str, Any], allowed: Collection[str]) -> Reading:
    """How the data is to be read, before its objective is known. It checks no other setting."""
    for_data = {k: x for k, x in (keywords.get("set") or {}).items() if k.startswith("data.")}
    return recipe_of(DEFAULT, {**keywords, "set": for_data}, allowed, is_draft=True).data.reading


def recipe_name(
    name: str | os.PathLike[str] | None,
    inputs: Inputs,
    keywords: Mapping[str, Any],
    allowed: Collection[str],
) -> str | os.PathLike[str]:
    """Unless one is named, that of the objective which suits the data."""
    if name or "task.name" in (keywords.get("set") or {}):
        return name or DEFAULT
    reading = {key: x for key, x in keywords.items() if key in (*READING_FLAGS, "set")}
    return objective_from_scratch(inputs, reading_of(reading, allowed))


def recipe_for(
    name: str | os.PathLike[str] | None,
    inputs: Inputs,
    keywords: Mapping[str, Any],
    folder: RunFolder | None = None,
) -> Recipe:
    """For `train` and `plan`. A run that is in `folder` may have values over today's limits."""
    if name == TUNING:
        return tuning_recipe(None, inputs, keywords, folder)
    if not name and folder and folder.is_run and folder.config.is_file():
        name = DEFAULT if folder.read().given.task.name == DEFAULT else None  # It goes on as it is.
    name = recipe_name(name, inputs, keywords, FLAGS)
    return recipe_of(name, keywords, FLAGS, folder.has_setting if folder else none_exempt)


def tuning_recipe(
    name: str | os.PathLike[str] | None,
    inputs: Inputs,
    keywords: Mapping[str, Any],
    folder: RunFolder | None = None,
) -> Recipe:
    """Unless an objective is named, it is the run's, or else follows from the model and data."""
    exempt = folder.has_setting if folder else none_exempt
    overrides = dict(keywords.get("set") or {})
    if "task.name" not in overrides and not (name and names_objective(name)):
        own = {key: x for key, x in overrides.items() if key.startswith(("data.", "model."))}
        given = recipe_of(name or TUNING, {**keywords, "set": own}, FLAGS, exempt, is_draft=True)
        overrides["task.name"] = _objective(given, inputs, folder)
    return recipe_of(name or TUNING, {**keywords, "set": overrides}, FLAGS, exempt, tunes=True)


def _objective(given: Recipe, inputs: Inputs, folder: RunFolder | None) -> str:
    if not given.model.start:
        raise UserError(f"--recipe {TUNING} needs a model. Name it with --from.")
    if folder and folder.is_run and folder.config.is_file():  # Its base model may be gone.
        return folder.read().given.task.name
    from lmkiln.run.saved_model import kind_of  # It imports torch.

    kind, own = kind_of(given.model.start, given.model.config)
    name = detect_objective(inputs, given.data.reading, kind, own)
    say(f"The objective is {name}. {OBJECTIVES[name].summary} --recipe names another.")
    return name


def open_data(
    data: Data, val: Data | None, recipe: Recipe, folder: RunFolder | None = None
) -> Dataset:
    dataset = open_dataset(data, val, schema_of(recipe.task.name), recipe)
    if isinstance(dataset, PreparedDataset):
        usual = read_recipe(recipe.task.name, {}, {})
        if (recipe.data, recipe.vocab) != (usual.data, usual.vocab):
            warn(
                f"{dataset.folder} is already prepared, "
                "so the data and vocab settings have no effect."
            )
    dataset = data_for_run(dataset, recipe, folder)
    return WithGeneralText.open(dataset, recipe) if recipe.general.data else dataset
