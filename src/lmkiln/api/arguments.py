"""Turns the keywords of a function of the interface into a recipe, and its data into a dataset."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from lmkiln.config.reading import Reading
from lmkiln.config.recipe import FLAGS, PREPARING_KEYS, Recipe
from lmkiln.config.synonyms import check_keywords
from lmkiln.config.values import Exempt, none_exempt
from lmkiln.data.dataset import Dataset, PreparedDataset, open_dataset
from lmkiln.data.general import WithGeneralText
from lmkiln.objectives.recipes import read_recipe, setting_types
from lmkiln.objectives.table import OBJECTIVES, schema_of
from lmkiln.readers.sources.inputs import Data
from lmkiln.terminal import warn


def recipe_of(
    name: str | os.PathLike[str],
    keywords: Mapping[str, Any],
    allowed: Collection[str],
    exempt: Exempt = none_exempt,
) -> Recipe:
    """`keywords` may have those that are `allowed`, and `set`."""
    is_training = "steps" in allowed
    keys = [key for key in setting_types() if is_training or key.startswith(PREPARING_KEYS)]
    check_keywords(keywords, [*allowed, "set"], keys)
    flags = {keyword: value for keyword, value in keywords.items() if keyword != "set"}
    return read_recipe(name, flags, keywords.get("set") or {}, exempt)


def reading_of(keywords: Mapping[str, Any], allowed: Collection[str]) -> Reading:
    """How the data is to be read, before its objective is known. It checks no other setting."""
    paired = next(name for name in OBJECTIVES if schema_of(name).has_named_fields)
    for_data = {k: x for k, x in (keywords.get("set") or {}).items() if k.startswith("data.")}
    return recipe_of(paired, {**keywords, "set": for_data}, allowed).data.reading


def training_recipe(
    name: str | os.PathLike[str], keywords: Mapping[str, Any], exempt: Exempt = none_exempt
) -> Recipe:
    return recipe_of(name, keywords, FLAGS, exempt)


def open_data(data: Data, val: Data | None, recipe: Recipe) -> Dataset:
    dataset = open_dataset(data, val, schema_of(recipe.task.name), recipe)
    if isinstance(dataset, PreparedDataset):
        usual = read_recipe(recipe.task.name, {}, {})
        if (recipe.data, recipe.vocab) != (usual.data, usual.vocab):
            warn(
                f"{dataset.folder} is already prepared, "
                "so the data and vocab settings have no effect."
            )
    return WithGeneralText.open(dataset, recipe) if recipe.general.data else dataset
