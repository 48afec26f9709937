"""What a run is warned of at its start: things that are allowed, but seldom meant."""

import math
from collections.abc import Iterator

from lmkiln.config.recipe import dotted
from lmkiln.ops.machine import native
from lmkiln.ops.machine.hardware import best_precision
from lmkiln.planning.sizing import MANY_EPOCHS
from lmkiln.run.setup import Setup

_TOKENS_A_GPU = 1024  # With fewer in a step, it spends its time on launches and collectives.
_RARE_FRACTION = 0.02  # Some rare instructions are always left unknown.
_OF_SOME_FAMILIES = "decoder_layers", "activation", "init", "isolate_documents"


def warnings_about(setup: Setup) -> Iterator[str]:
    for kind in (_of_hardware, _of_budget, _of_settings, _of_tokenizer):
        yield from kind(setup)


def _of_hardware(setup: Setup) -> Iterator[str]:
    backend = setup.backend
    if backend.device.type != "cpu":
        batch_size, count = setup.plan.train.batch_size, backend.ranks.size
        step_tokens = batch_size * sum(setup.cost.lengths)
        if count > (enough := max(1, min(batch_size, int(step_tokens / _TOKENS_A_GPU)))):
            filling = count * math.ceil(_TOKENS_A_GPU / sum(setup.cost.lengths))
            advice = f"--devices {enough} would be nearly as quick"
            if setup.cost.layout.shards > enough:  # The model needs their memory.
                advice = f"--batch-size {filling} would keep them busy"
            yield (
                f"A step has only {batch_size:,} sequence(s) and {step_tokens:,.0f} tokens for "
                f"{count} GPUs, which will mostly wait. {advice}."
            )
        return
    if notice := native.notice():
        yield notice
    if backend.precision not in ("fp32", best_precision(backend.device)):
        yield f"This CPU may have to emulate {backend.precision}, which is far slower than fp32."


def _of_budget(setup: Setup) -> Iterator[str]:
    plan, steps = setup.plan, setup.plan.steps
    is_regularised = setup.config.most_dropout or setup.objective.is_regularised
    if setup.epochs > MANY_EPOCHS and not (is_regularised or plan.most_steps):
        yield (
            f"This budget goes over the corpus {setup.epochs:,.0f} times, so the model will "
            "likely overfit. --epochs 8, --dropout 0.1 or more text would suit it better."
        )
    if plan.schedule.units == "steps" and (plan.schedule.warmup or 0) > steps:
        yield (
            f"The warm-up takes {plan.schedule.warmup:,.0f} steps, so the run ends before the "
            f"learning rate has peaked. --set schedule.warmup={steps // 10} would suit it."
        )


def _of_settings(setup: Setup) -> Iterator[str]:
    given = dotted(setup.given)
    for name in _OF_SOME_FAMILIES:
        if given[f"model.{name}"] is not None and name not in setup.config.hf_names:
            yield f"model.{name} has no effect on a {setup.config.model_type}."


def _of_tokenizer(setup: Setup) -> Iterator[str]:
    plan = setup.plan
    tokenizer = setup.store.tokenizer
    rows = setup.config.vocab_size
    if rows > len(tokenizer) and not (plan.model.start or setup.objective.trains_spare_ids):
        yield (
            f"The embedding matrix has {rows:,} rows for {len(tokenizer):,} tokens. "
            "To fit it to the vocabulary, remove vocab_size from --model-config."
        )
    columns = {f"{name} part": split for name, split in setup.store.splits.items()}
    for name, split in setup.store.splits.items():
        columns |= {f"{name} {column}": tokens for column, tokens in split.columns.items()}
    for name, part in columns.items():
        if part.unknown > (0 if part.groups is None else _RARE_FRACTION * len(part)):
            what = {"char": "character", "words": "word"}.get(tokenizer.kind, "token")
            can_grow = plan.model.start and what != "token" and name.startswith("train")
            advice = f" --vocab {tokenizer.kind} adds them."
            yield (
                f"{part.unknown:,} {what}(s) of the {name} are not in the vocabulary "
                f"({part.unknown / len(part):.2%})."
                + (advice if can_grow and part.groups is None else "")
            )
