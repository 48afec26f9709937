"""`LanguageModel.evaluate`: from the keywords of `eval` to its scores."""

from collections.abc import Mapping
from typing import Any

from lmkiln.api.arguments import reading_of, recipe_of
from lmkiln.config import values
from lmkiln.config.generation import Decoding, Scoring, Search
from lmkiln.config.merging import check_overrides
from lmkiln.config.recipe import READING_FLAGS, SCORING_KEYS
from lmkiln.errors import UserError
from lmkiln.objectives.detection import scoring_objective
from lmkiln.objectives.eval_request import EvalRequest, Trained
from lmkiln.objectives.objective import LoadedModel
from lmkiln.objectives.table import OBJECTIVES, objective_of
from lmkiln.readers.sources.inputs import Data, inputs_of


def evaluate(
    loaded: LoadedModel, trained: Trained, data: Data, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    flags = dict(keywords)
    scoring = values.decode(Scoring, _taken(flags, Scoring))
    search = values.decode(Search, _taken(flags, Decoding))
    check_overrides(flags.get("set") or {}, SCORING_KEYS, "eval")
    inputs, config = inputs_of(data), loaded.model.config
    reading = reading_of(flags, READING_FLAGS)
    remembered = config.input_field, config.output_field
    name = scoring_objective(inputs, reading, trained.objectives, remembered)
    recipe = recipe_of(OBJECTIVES[name].eval_recipe or name, flags, READING_FLAGS)
    if recipe.task.name not in trained.objectives:
        raise UserError(f"--set task.name: this model cannot be scored by {recipe.task.name}.")
    request = EvalRequest(
        data=inputs,
        recipe=recipe,
        context=scoring.context,
        search=search,
        pool_size=scoring.pool_size,
        seen=trained.seen,
        vocab_files=trained.vocab_files,
        trained_fields=remembered,
        trained_reading=trained.reading,
    )
    with loaded.backend.autocast():
        return objective_of(recipe.task).evaluate(loaded, request)


def _taken(flags: dict[str, Any], settings: type) -> dict[str, Any]:
    """Removes the keywords of these settings from `flags`, and returns them."""
    return {name: flags.pop(name) for name in values.flagged(settings) if name in flags}
