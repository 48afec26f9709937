"""Scores some data as questions, or else by the objective that suits it."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from lmkiln.config.generation import Scoring
from lmkiln.config.values import flag
from lmkiln.errors import UserError
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel
from lmkiln.objectives.questions.answers import answer_scores
from lmkiln.objectives.questions.choices import likelihood_scores
from lmkiln.objectives.questions.shots import SHOT_FLAGS
from lmkiln.objectives.table import objective_of
from lmkiln.readers.questions.layout import Layout
from lmkiln.readers.questions.records import layouts_of, read_questions
from lmkiln.tokenizer.words import WordList

_USES = {  # Of the flags that only some data takes.
    "stride": "a decoder's loss on text",
    "shots": "questions and pairs",
    "shots_from": "questions and pairs",
    "seed": "drawing shots",
    "choices_field": "multiple choice",
    "gold": "multiple choice",
    "exact_match": "a decoder's pairs and conversations",
}


def are_questions_for(loaded: LoadedModel, layouts: Sequence[Layout]) -> bool:
    """Otherwise the model has been trained on such records as pairs, and is scored so."""
    config = loaded.model.config
    if not layouts or config.labels or (config.kind == "encoder" and layouts[0].kind == "answers"):
        return False
    if layouts[0].kind == "choices":
        return True
    lists_are_words = layouts[0].kind == "answers" and isinstance(loaded.tokenizer, WordList)
    return not (lists_are_words or config.output_field in layouts[0].answers)


@torch.no_grad()
def scores_of(
    loaded: LoadedModel, request: EvalRequest, layouts: Sequence[Layout]
) -> dict[str, Any]:
    """`layouts` are those of the data's files, if they are to be scored as questions."""
    if request.scoring.shots_from and not request.scoring.shots:
        raise UserError("--shots-from needs --shots too, to say how many.")
    with loaded.backend.autocast():
        if layouts:
            return _of_questions(loaded, request, layouts)
        objective = objective_of(request.recipe.task)
        _refuse_other_flags(request.scoring, objective.eval_flags)
        return objective.evaluate(loaded, request)


def _of_questions(
    loaded: LoadedModel, request: EvalRequest, layouts: Sequence[Layout]
) -> dict[str, Any]:
    first, reading, scoring = layouts[0], request.recipe.data.reading, request.scoring
    if loaded.model.config.kind == "encoder":
        raise UserError(
            f"{first.file.source}: holds questions with {first.kind}, which are scored by the text "
            "that a model predicts. An encoder predicts none: use a decoder or a T5."
        )
    request.refuse_pool_size()
    own = ["choices_field", "gold"] if first.kind == "choices" else []
    _refuse_other_flags(scoring, [*SHOT_FLAGS, *own])
    questions = shots = read_questions(layouts, reading, scoring)
    if other := request.of_shots():
        sources = [first.file.source, *other.corpus("documents").files]  # All of one kind.
        shots = read_questions(layouts_of(sources, reading, scoring)[1:], reading, scoring)
    score = answer_scores if first.kind == "answers" else likelihood_scores
    return score(loaded, request, questions, shots)


def _refuse_other_flags(scoring: Scoring, taken: Collection[str]) -> None:
    for name, use in _USES.items():
        if name not in taken and getattr(scoring, name) != getattr(Scoring, name):
            raise UserError(f"{flag(name)} is for {use}, which this is not. Leave it out.")
