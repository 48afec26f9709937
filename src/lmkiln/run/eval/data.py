"""The data of `train --eval`, found and checked without torch."""

from contextlib import suppress
from typing import NamedTuple

from lmkiln.config.generation import Scoring
from lmkiln.config.reading import Reading
from lmkiln.config.recipe import Recipe
from lmkiln.errors import UserError
from lmkiln.readers.detection import examine
from lmkiln.readers.questions.layout import Layout
from lmkiln.readers.questions.records import find_layouts, read_questions
from lmkiln.readers.sources.discovery import find_sources
from lmkiln.readers.sources.inputs import Inputs
from lmkiln.terminal import silenced


class EvalData(NamedTuple):
    inputs: Inputs
    reading: Reading
    layouts: list[Layout]  # Empty unless it is questions.


def eval_data(recipe: Recipe) -> list[EvalData]:
    """One for each name. The run's flags for reading hold for all but questions."""
    reading, found = recipe.data.reading, []
    plain = Reading(skip_bad=reading.skip_bad)
    for name in dict.fromkeys(recipe.eval.data):
        if name == "-":
            raise UserError("--eval reads its data many times, so it needs a file and not a pipe.")
        layouts = find_layouts(Inputs([name]), plain, Scoring())
        found.append(EvalData(Inputs([name]), plain if layouts else reading, layouts))
    return found


def check_eval_data(recipe: Recipe) -> None:
    """What only a model can tell is found by its first scoring, which precedes the first step."""
    with silenced():
        for inputs, reading, layouts in eval_data(recipe):
            if layouts:
                read_questions(layouts, reading, Scoring())
            else:
                _check_records(inputs, reading)


def _check_records(inputs: Inputs, reading: Reading) -> None:
    """Binaries are left to the model that takes them."""
    try:
        sources = find_sources(inputs, reading, quiet=True)
    except UserError:
        with suppress(UserError):
            find_sources(inputs, reading, "code", quiet=True)
            return
        raise
    for file in (examine(source, reading) for source in sources):
        if file.format and not file.is_text:
            for _ in file.records(file.faults(reading.skip_bad)):
                pass
