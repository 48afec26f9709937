"""For each set of data of `--eval`, what scores a model in training on it."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import PurePath

from lmkiln.config.generation import Scoring, Search
from lmkiln.config.plan import Plan
from lmkiln.config.reading import Reading
from lmkiln.config.recipe import DataSettings, Recipe
from lmkiln.data.split.seen import Seen
from lmkiln.objectives.detection import scoring_objective
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.evaluator import are_questions_for, scores_of
from lmkiln.objectives.objective import LoadedModel
from lmkiln.objectives.recipes import read_recipe
from lmkiln.objectives.table import OBJECTIVES, objectives_of
from lmkiln.readers.questions.layout import Layout
from lmkiln.readers.sources.inputs import Inputs, name_of
from lmkiln.run.eval.callback import Evaluator
from lmkiln.run.eval.data import eval_data
from lmkiln.train.distributed.ranks import Ranks


def evaluators(plan: Plan, loaded: LoadedModel) -> dict[str, Evaluator]:
    """Each file of questions is scored apart. Others that one objective scores are one set."""
    alone = replace(loaded, backend=replace(loaded.backend, ranks=Ranks()))
    config, reading = loaded.model.config, plan.data.reading
    own = objectives_of(config, loaded.tokenizer.kind)
    remembered = config.input_field, config.output_field

    def evaluator(inputs: Inputs, recipe: Recipe, layouts: list[Layout]) -> Evaluator:
        scoring = Scoring(shots=plan.eval.shots if layouts else 0)
        request = partial(EvalRequest, inputs, recipe, scoring, Search(), Seen())
        # A new `LoadedModel` has no index of the words as they were at an earlier step.
        return lambda: scores_of(
            replace(alone), request(trained_fields=remembered, trained_reading=reading), layouts
        )

    found: dict[str, Evaluator] = {}
    by_objective: dict[str, Inputs] = {}
    for data in eval_data(plan.as_recipe()):
        if are_questions_for(loaded, data.layouts):
            recipe = Recipe(data=DataSettings(**vars(data.reading)))
            found[_name(data.inputs, found)] = evaluator(data.inputs, recipe, data.layouts)
        else:
            name = scoring_objective(data.inputs, reading, own, remembered)
            by_objective[name] = Inputs([*by_objective.get(name, ()), *data.inputs])
    given = {key: value for key, value in vars(reading).items() if value != getattr(Reading, key)}
    for name, inputs in by_objective.items():
        recipe = read_recipe(OBJECTIVES[name].eval_recipe or name, {}, {})
        recipe = replace(recipe, data=replace(recipe.data, **given))
        found[_name(inputs, found)] = evaluator(inputs, recipe, [])
    return found


def _name(inputs: Inputs, taken: Collection[str]) -> str:
    """Without its folder, unless that tells it from another. The report may be shared."""
    first, more = name_of(inputs[0]), f" and {len(inputs) - 1:,} more" if inputs[1:] else ""
    short = (PurePath(first).name or first) + more
    return first + more if short in taken else short
