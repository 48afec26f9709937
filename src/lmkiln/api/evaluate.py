"""`LanguageModel.evaluate`: from the keywords of `eval` to its scores."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import reading_of, recipe_of
from lmkiln.config import values
from lmkiln.config.generation import Decoding, Scoring, Search
from lmkiln.config.merging import check_overrides
from lmkiln.config.recipe import READING_FLAGS, SCORING_KEYS, DataSettings, Recipe
from lmkiln.config.synonyms import check_keywords
from lmkiln.errors import UserError
from lmkiln.files import write_text
from lmkiln.objectives.detection import scoring_objective
from lmkiln.objectives.eval_request import EvalRequest, Trained
from lmkiln.objectives.evaluator import are_questions_for, scores_of
from lmkiln.objectives.objective import LoadedModel
from lmkiln.objectives.table import OBJECTIVES
from lmkiln.readers.questions.records import find_layouts
from lmkiln.readers.sources.inputs import Data, inputs_of
from lmkiln.terminal import warn

Samples = list[dict[str, Any]]


def evaluate(
    loaded: LoadedModel, trained: Trained, data: Data, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    flags = dict(keywords)
    known = [*values.flagged(Scoring), *values.flagged(Decoding), *READING_FLAGS]
    check_keywords(flags, [*known, "set", "log_samples"])
    scoring = values.decode(Scoring, _taken(flags, Scoring))
    search = values.decode(Search, _taken(flags, Decoding))
    log = flags.pop("log_samples", None)
    overrides = flags.get("set") or {}
    check_overrides(overrides, SCORING_KEYS, "eval")
    inputs, config = inputs_of(data), loaded.model.config
    reading = reading_of(flags, READING_FLAGS)
    remembered = config.input_field, config.output_field
    layouts = [] if "task.name" in overrides else find_layouts(inputs, reading, scoring)
    if are_questions_for(loaded, layouts):
        recipe = Recipe(data=DataSettings(**vars(reading)))
    else:
        layouts = []
        name = scoring_objective(inputs, reading, trained.objectives, remembered)
        recipe = recipe_of(OBJECTIVES[name].eval_recipe or name, flags, READING_FLAGS)
        if recipe.task.name not in trained.objectives:
            raise UserError(f"--set task.name: this model cannot be scored by {recipe.task.name}.")
    with logged_samples(log) as samples:
        request = EvalRequest(
            data=inputs,
            recipe=recipe,
            scoring=scoring,
            search=search,
            seen=trained.seen,
            vocab_files=trained.vocab_files,
            trained_fields=remembered,
            trained_reading=trained.reading,
            samples=samples,
        )
        return scores_of(loaded, request, layouts)


@contextmanager
def logged_samples(log: Samples | str | os.PathLike[str] | None) -> Iterator[Samples]:
    """A list for each example's record: `log` itself, or one that is then written to that file."""
    samples = log if isinstance(log, list) else []
    path = None if isinstance(log, list) or log is None else Path(log).expanduser()
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise UserError(f"--log-samples {path}: name a file, in a folder that exists.")
    yield samples
    if path and samples:
        write_text(path, "".join(json.dumps(sample) + "\n" for sample in samples))
    elif path:
        warn(f"Only questions and generated answers have samples, so {path} was not written.")


def _taken(flags: dict[str, Any], settings: type) -> dict[str, Any]:
    """Removes the keywords of these settings from `flags`, and returns them."""
    return {name: flags.pop(name) for name in values.flagged(settings) if name in flags}
