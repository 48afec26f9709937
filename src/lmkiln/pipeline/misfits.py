"""What a run is warned of at its start: things that are allowed, but seldom meant."""

import sys
from collections.abc import Iterator

from lmkiln.ops import native
from lmkiln.ops.hardware import best_precision
from lmkiln.pipeline.beginning import Beginning
from lmkiln.pipeline.recipe import Recipe, dotted

_MANY_EPOCHS = 20
_RARE_SHARE = 0.02  # Some rare instructions are always left unknown.

_TASKS_OF = {
    "task.truncation": ("seq2seq", "span"),
    **dict.fromkeys(["task.noise", "task.span_length"], ("span",)),
    **dict.fromkeys(["task.spare_twins", "task.neighbours", "task.thinning"], ("similarity",)),
}
_OF_SOME_FAMILIES = "decoder_layers", "activation", "init", "isolate_documents"


def misfits(run: Beginning) -> Iterator[str]:
    for kind in (_of_hardware, _of_budget, _of_settings, _of_vocabulary):
        yield from kind(run)


def _of_hardware(run: Beginning) -> Iterator[str]:
    backend = run.backend
    if backend.device.type != "cpu":
        return
    if sys.platform == "linux" and (obstacle := native.obstacle()):
        yield f"Running without lmkiln's kernels, which is slower: {obstacle}."
    if backend.precision not in ("fp32", best_precision(backend.device)):
        yield f"This CPU may have to emulate {backend.precision}, which is far slower than fp32."


def _of_budget(run: Beginning) -> Iterator[str]:
    recipe, steps = run.plan.recipe, run.plan.steps
    is_regularised = run.config.most_dropout or recipe.task.name == "similarity"
    if run.epochs > _MANY_EPOCHS and not is_regularised:
        yield (
            f"This budget goes over the corpus {run.epochs:,.0f} times, so the model will "
            "likely overfit. --epochs 8, --dropout 0.1 or more text would suit it better."
        )
    if recipe.schedule.units == "steps" and (recipe.schedule.warmup or 0) > steps:
        yield (
            f"The warm-up takes {recipe.schedule.warmup:,.0f} steps, so the run ends before the "
            f"rate has risen. --set schedule.warmup={steps // 10} would suit it."
        )


def _of_settings(run: Beginning) -> Iterator[str]:
    given, usual, task = dotted(run.given), dotted(Recipe()), run.given.task.name
    for key, tasks in _TASKS_OF.items():
        if task not in tasks and given[key] != usual[key]:
            yield f"{key} has no effect on the task {task}."
    for name in _OF_SOME_FAMILIES:
        if given[f"model.{name}"] is not None and name not in run.config.hf_names:
            yield f"model.{name} has no effect on a {run.config.model_type}."


def _of_vocabulary(run: Beginning) -> Iterator[str]:
    recipe, vocabulary, rows = run.plan.recipe, run.store.vocabulary, run.config.vocab_size
    if rows > len(vocabulary) and not (recipe.model.start or recipe.task.generation):
        yield (
            f"The model has {rows:,} rows for {len(vocabulary):,} tokens. "
            "To fit it to the vocabulary, remove vocab_size from --model-config."
        )
    for name, part in run.store.parts.items():
        if part.unknown > (0 if part.groups is None else _RARE_SHARE * len(part)):
            what = {"char": "character", "words": "word"}.get(vocabulary.kind, "token")
            name = name.replace("-", " ") if "-" in name else f"{name} part"
            can_grow = recipe.model.start and what != "token" and name.startswith("train")
            advice = f" --vocab {vocabulary.kind} adds them."
            yield (
                f"{part.unknown:,} {what}(s) of the {name} are not in the vocabulary "
                f"({part.unknown / len(part):.2%})."
                + (advice if can_grow and part.groups is None else "")
            )
