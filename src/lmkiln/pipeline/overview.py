"""What the user is told before a run and after it."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.hub import is_hub_name
from lmkiln.models.family import ModelConfig, TokenModel
from lmkiln.pipeline.beginning import Beginning
from lmkiln.pipeline.data import Source
from lmkiln.pipeline.extents import FunctionExtent, extent_of
from lmkiln.pipeline.misfits import misfits
from lmkiln.pipeline.objectives import Objective
from lmkiln.pipeline.run_folder import Plan, RunFolder
from lmkiln.store.pairs import Pairs
from lmkiln.store.tokens import TokenStore
from lmkiln.tasks.function_rows import longest_function
from lmkiln.tasks.seq2seq import PairBatches
from lmkiln.terminal import printable, say, warn
from lmkiln.train.parameters import count_weights
from lmkiln.vocab.vocabulary import Vocabulary


def show_plan(
    run: Beginning, model: TokenModel, source: Source, objective: Objective
) -> dict[str, str]:
    """Returns what it has said, by label."""
    plan, store, recipe, config = run.plan, run.store, run.plan.recipe, run.config
    about = f"{recipe.budget.minutes:g} min: about " if recipe.budget.minutes else ""
    share = config.most_dropout
    lines = {
        "Files": _files(list(source.identity)),
        **_data(run, objective),
        **_sources(store, run.tokens, plan),
        "Validation": _validation(run),
        **model_facts(config, count_weights(model), store.vocabulary),
        "Dropout": share and f"{'up to ' * bool(recipe.model.adaptive_dropout)}{share:g}",
        "Begun from": recipe.model.start and _public_name(recipe.model.start),
        "Tables": _tables(run),
        "Budget": f"{about}{plan.steps:,} steps, {run.tokens:,} tokens, {run.epochs:.2f} epochs",
        "Step": _step(run),
        "Hardware": _hardware(run),
    }
    facts = {label: printable(str(line)) for label, line in lines.items() if line}
    for label, line in facts.items():
        say(f"{label:<11} {line}")
    for misfit in misfits(run):
        warn(misfit)
    return facts


def model_facts(config: ModelConfig, parameters: int, vocabulary: Vocabulary) -> dict[str, str]:
    separator = f", separated by {vocabulary.separator!r}" if vocabulary.separator else ""
    return {
        "Vocabulary": f"{len(vocabulary):,} tokens ({vocabulary.kind}){separator}",
        "Model": f"{config.model_type}, {config.depth} layers, width {config.width}, "
        f"{config.heads} heads, feed-forward {config.inner_width}, context {config.context}",
        "Parameters": f"{parameters:,}, of which {config.hidden_weights:,} are in the blocks' "
        "matrices",
    }


def _data(run: Beginning, objective: Objective) -> dict[str, str]:
    train, text, context = run.extent, run.store.parts["train"], run.config.context
    if isinstance(objective.batches, PairBatches):
        return _rows(run.store, context, objective.batches, run.plan.recipe.train.micro_batch or 1)
    if isinstance(train, FunctionExtent):
        cut = (train.lengths > longest_function(context, train.generates)).mean()
        forms = f"{text.documents:,} forms, of which {cut:.0%} are truncated"
        return {"Data": f"{train.rows(0) // 2:,} functions in {forms}"}
    density = f", {text.bytes / len(text):.2f} bytes a token" if text.bytes else ""
    return {"Data": f"{len(text):,} tokens in {text.documents:,} document(s){density}"}


def _tables(run: Beginning) -> str:
    if not (samples := run.plan.recipe.tables.samples):
        return ""
    return f"sparse, in {run.config.table_type}, with a softmax over {samples:,} sampled tokens"


def _step(run: Beginning) -> str:
    recipe, lr = run.plan.recipe, run.plan.recipe.optimizer.lr or 0
    passes = math.ceil(run.rows / run.backend.ranks.size / (recipe.train.micro_batch or 1))
    rows = f"{run.rows} rows" + f" in {passes} passes" * (passes > 1)
    floor = f" down to {recipe.schedule.lowest * lr:g}" if recipe.schedule.lowest else ""
    return f"{rows}, {recipe.optimizer.name} at {lr:g}, {recipe.schedule.name} schedule{floor}"


def _hardware(run: Beginning) -> str:
    if run.plan.recipe.train.compile:
        return f"{run.backend}, compiled (the first step takes longer)"
    way = "with lmkiln's kernels" if run.backend.has_kernels else "not compiled"
    return f"{run.backend}, {way}"


def _files(paths: Sequence[str]) -> str:
    names = [Path(path).name for path in paths if not path.startswith("--val ")]
    shown = list(dict.fromkeys(names))[:5]
    return ", ".join(shown) + f", and {len(names) - len(shown):,} more" * (shown != names)


def _public_name(model: str) -> str:
    """A model card may be published, so it names no folder of this machine."""
    return model if is_hub_name(model) else Path(model).resolve().name


def _rows(
    store: TokenStore, context: int, batches: PairBatches, micro_batch: int
) -> dict[str, str]:
    pairs = Pairs.of(store.parts, "train")
    lines = {"Data": f"{len(pairs):,} rows, {batches.padding_share(micro_batch):.1%} padding"}
    for name, side in zip(("Inputs", "Outputs"), pairs.sides(), strict=True):
        assert side.ends is not None
        cut = (np.diff(side.ends, prepend=0) > context).mean()
        lines[name] = (
            f"{len(side) / len(pairs):.1f} tokens a row, {side.unknown / max(1, len(side)):.2%} "
            f"unknown, {cut:.2%} of rows truncated"
        )
    return lines


def _sources(store: TokenStore, tokens: int, plan: Plan) -> dict[str, str]:
    if not store.weights:
        return {}
    lines, sources = {}, store.parts["train"].by_source()
    for number, (weight, source) in enumerate(zip(store.weights, sources, strict=True), start=1):
        size, unit, seen = len(source), "tokens", tokens
        if plan.recipe.task.name == "seq2seq":
            assert source.ends is not None and plan.recipe.train.batch_size
            size, unit, seen = len(source.ends), "rows", plan.steps * plan.recipe.train.batch_size
        share = weight / sum(store.weights)
        lines[f"Source {number}"] = (
            f"{size:,} {unit}, {share:.0%} of the rows, {share * seen / size:.2f} epochs"
        )
    return lines


def samples_validation(run: Beginning) -> bool:
    held = extent_of(run.store, "validation", run.plan.recipe.task)
    return held is not None and 0 < run.plan.validation_rows < held.rows(run.config.context)


def _validation(run: Beginning) -> str:
    plan, context = run.plan, run.config.context
    if (held := extent_of(run.store, "validation", plan.recipe.task)) is None:
        return "none"
    by_epoch = plan.recipe.checkpoint.every_epoch
    when = "after each epoch" if by_epoch else f"{run.validations} time(s)"
    when = f"at the start and {when}" if plan.recipe.model.start else when
    line = f"{held.tokens(context):,.0f} tokens, scored {when}"
    if samples_validation(run):
        sample = plan.validation_rows * held.row_tokens(context)
        line += f" on a fixed sample of {sample:,.0f}, to save time"
    return line


def show_summary(summary: Mapping[str, Any], folder: RunFolder, task: str) -> None:
    """A summary of format 1 lacks some of the keys."""
    say(
        f"Trained {summary['steps']:,} steps in {summary['train_seconds']:.1f} s, "
        f"at {summary['tokens_per_second']:,.0f} tokens/s."
    )
    if skipped := summary.get("skipped_steps"):
        say(f"{skipped:,} of those steps were skipped, because their gradients were not finite.")
    if summary["val_loss"] is not None:
        line = f"Lowest validation loss {summary['val_loss']:.4f}"
        if bits := summary.get("val_bits_per_byte"):
            line += f" ({bits:.3f} bits per byte)"
        if summary.get("val_sampled"):
            line += f" on a sample of {summary['val_tokens']:,} tokens"
        say(f"{line}, at step {summary['best_step']:,}.")
    if summary["best_step"] == 0:
        say(
            "Training did not improve on the starting weights, so the model is those, unchanged. "
            "A lower --lr or more data may help."
        )
    elif summary.get("best_of_shorter_budget"):
        say("The longer run did not improve on the shorter one, whose model stays.")
    say(f"The model is in {folder.model}, and the report is {folder.report}.")
    say(f"Try: lmkiln {folder.try_command(task)}")
