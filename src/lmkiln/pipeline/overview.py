"""What the user is told before a run and after it."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

from lmkiln.models.causal import CausalModel
from lmkiln.ops.hardware import best_precision
from lmkiln.pipeline.run_folder import Plan, RunFolder
from lmkiln.store.tokens import TokenStore
from lmkiln.terminal import say, warn
from lmkiln.train.backend import Backend
from lmkiln.train.parameters import parameter_kinds

_MANY_EPOCHS = 20


def show_plan(plan: Plan, model: CausalModel, store: TokenStore, backend: Backend) -> None:
    recipe, config, train = plan.recipe, model.config, store.parts["train"]
    total = sum(weight.numel() for weight in model.parameters())
    hidden = sum(weight.numel() for weight in parameter_kinds(model)["matrix"].values())
    rows = recipe.train.batch_size or 1
    epochs = plan.steps * rows / train.rows(config.context)
    tokens = (
        round(epochs * len(train)) if train.ends is not None else plan.steps * rows * config.context
    )
    passes = math.ceil(rows / backend.ranks.size / (recipe.train.micro_batch or rows))
    about = f"{recipe.budget.minutes:g} min: about " if recipe.budget.minutes else ""
    lines = {
        "Data": f"{len(train):,} tokens in {train.documents:,} document(s)",
        **_sources(store, tokens),
        "Validation": _validation(plan, store, config.context),
        "Vocabulary": f"{len(store.vocabulary):,} tokens ({store.vocabulary.kind})"
        + (f", {train.bytes / len(train):.2f} bytes a token" if train.bytes else ""),
        "Model": f"{config.model_type}, {config.layers} layers, width {config.width}, "
        f"{config.heads} heads, feed-forward {config.inner_width}, context {config.context}"
        + (f", from {recipe.model.start}" if recipe.model.start else ""),
        "Parameters": f"{total:,}, of which {hidden:,} are in the blocks' matrices",
        "Budget": f"{about}{plan.steps:,} steps, {tokens:,} tokens, "
        f"{tokens / len(train):.2f} epochs",
        "Step": f"{rows} rows{f' in {passes} passes' if passes > 1 else ''}, "
        f"{recipe.optimizer.name} at {recipe.optimizer.lr:g}, {recipe.schedule.name} schedule",
        "Hardware": f"{backend}, "
        + ("compiled (the first step takes longer)" if recipe.train.compile else "not compiled"),
    }
    for label, line in lines.items():
        say(f"{label:<11} {line}")
    if tokens > _MANY_EPOCHS * len(train) and not config.residual_dropout:
        warn(
            f"This budget goes over the corpus {tokens / len(train):,.0f} times, so the model will "
            "likely overfit. --epochs 8, --dropout 0.1 or more text would suit it better."
        )
    if backend.device.type == "cpu" and backend.precision not in (
        "fp32",
        best_precision(backend.device),
    ):
        warn(f"This CPU may have to emulate {backend.precision}, which is far slower than fp32.")
    if config.vocab_size > len(store.vocabulary) and not recipe.model.start:
        warn(
            f"The model has {config.vocab_size:,} rows for {len(store.vocabulary):,} tokens. "
            "To fit it to the vocabulary, remove vocab_size from --model-config."
        )
    for name, part in store.parts.items():
        if part.unknown:
            what = {"char": "character", "words": "word"}.get(store.vocabulary.kind, "token")
            can_grow = recipe.model.start and what != "token" and name == "train"
            warn(
                f"{part.unknown:,} {what}(s) of the {name} part are not in the vocabulary "
                f"({part.unknown / len(part.ids):.2%})."
                + (f" --vocab {store.vocabulary.kind} adds them." if can_grow else "")
            )


def _sources(store: TokenStore, tokens: int) -> dict[str, str]:
    lines, sources = {}, store.parts["train"].by_source()
    for number, weight in enumerate(store.weights):
        share, size = weight / sum(store.weights), len(sources[number])
        lines[f"Source {number + 1}"] = (
            f"{size:,} tokens, {share:.0%} of the rows, {share * tokens / size:.2f} epochs"
        )
    return lines


def _validation(plan: Plan, store: TokenStore, context: int) -> str:
    if (held := store.parts.get("validation")) is None:
        return "none"
    line = f"{len(held):,} tokens, scored {plan.recipe.train.validations} time(s)"
    if plan.validation_rows < held.rows(context):
        line += f" on a fixed sample of {plan.validation_rows * context:,}, to save time"
    return line


def show_summary(summary: Mapping[str, Any], folder: RunFolder) -> None:
    say(
        f"Trained {summary['steps']:,} steps in {summary['train_seconds']:.1f} s, "
        f"at {summary['tokens_per_second']:,.0f} tokens/s."
    )
    if summary["val_loss"] is not None:
        bits = summary["val_bits_per_byte"]
        say(
            f"Lowest validation loss {summary['val_loss']:.4f}"
            f"{f' ({bits:.3f} bits per byte)' if bits else ''}, at step {summary['best_step']:,}."
        )
    say(f"The model is in {folder.model}. Try: lmkiln generate {shlex.quote(str(folder.path))}")
