"""What the user is told before a run and after it."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lmkiln.config.recipe import Recipe
from lmkiln.data.dataset import Dataset
from lmkiln.data.general import PREFIX as GENERAL
from lmkiln.hub import is_hub_name
from lmkiln.models.family import ModelConfig
from lmkiln.models.model import Model
from lmkiln.objectives.objective import Training
from lmkiln.run.folder import RunFolder
from lmkiln.run.setup import Setup
from lmkiln.run.warnings import warnings_about
from lmkiln.terminal import printable, say, warn
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.train.optim.parameters import count_weights

_HEADLINES = "accuracy", "f1", "spearman", "mrr"
_LOSS_OF_A_PART = re.compile(r"val_(general|old|new|source_(\d+))_loss")


def show_plan(
    setup: Setup, model: Model[Any, Any], dataset: Dataset, training: Training
) -> dict[str, str]:
    """Returns what it has said, by label."""
    plan, store, config = setup.plan, setup.store, setup.config
    about = f"{plan.budget.minutes:g} min: about " if plan.budget.minutes else ""
    amount = f"{plan.steps:,} steps, {setup.tokens:,} tokens, {setup.epochs:.2f} epochs"
    dropout = config.most_dropout
    up_to = "up to " if plan.model.adaptive_dropout else ""
    lines = {
        "Files": _files(list(dataset.identity)),
        **setup.objective.describe_data(plan, config, store, training),
        **_sources(setup),
        "General": _general(setup),
        "Validation": _validation(setup),
        **model_facts(config, count_weights(model), store.tokenizer),
        "Dropout": dropout and f"{up_to}{dropout:g}",
        "Base model": plan.model.start and _public_name(plan.model.start),
        "Adapter": _adapter(setup, model),
        "Embeddings": _sparse_embeddings(setup),
        "Budget": about + amount,
        "Limit": plan.ends_early
        and "it ends before its time, since more epochs would only overfit",
        "Step": _step(setup),
        "Hardware": _hardware(setup),
        "Layout": _layout(setup),
    }
    facts = {label: printable(str(line)) for label, line in lines.items() if line}
    for label, line in facts.items():
        say(f"{label:<11} {line}")
    for warning in warnings_about(setup):
        warn(warning)
    return facts


def model_facts(config: ModelConfig, parameters: int, tokenizer: Tokenizer) -> dict[str, str]:
    separator = f", separated by {tokenizer.separator!r}" if tokenizer.separator else ""
    return {
        "Vocabulary": f"{len(tokenizer):,} tokens ({tokenizer.kind}){separator}",
        "Model": config.summary,
        "Parameters": f"{parameters:,}, of which {config.hidden_weights:,} are in the blocks"
        + "' matrices" * config.is_stock,
    }


def _adapter(setup: Setup, model: Model[Any, Any]) -> str:
    if not (lora := setup.plan.lora).rank:
        return ""
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return f"LoRA of rank {lora.rank}: {trained:,} parameters, over frozen ones in {lora.base_type}"


def _sparse_embeddings(setup: Setup) -> str:
    if not (samples := setup.plan.tables.samples):
        return ""
    return (
        f"sparse, in {setup.config.embedding_type}, with a softmax over {samples:,} sampled tokens"
    )


def _step(setup: Setup) -> str:
    plan = setup.plan
    size = plan.train.batch_size
    lr = plan.optimizer.lr
    micro_batches = math.ceil(size / setup.backend.ranks.size / plan.train.micro_batch)
    batch = f"batch size {size}" + (f" in {micro_batches} micro-batches" * (micro_batches > 1))
    floor = f" down to {plan.schedule.lowest * lr:g}" if plan.schedule.lowest else ""
    return f"{batch}, {plan.optimizer.name} at {lr:g}, {plan.schedule.name} schedule{floor}"


def _hardware(setup: Setup) -> str:
    if setup.plan.train.compile:
        return f"{setup.backend}, compiled (the first step takes longer)"
    way = "with lmkiln's kernels" if setup.backend.has_kernels else "not compiled"
    return f"{setup.backend}, {way}"


def _layout(setup: Setup) -> str:
    train, ranks = setup.plan.train, setup.backend.ranks.size
    shards = train.shards(ranks)
    parts = []
    if shards > 1:
        copies = f", in {ranks // shards} copies" if shards < ranks else ""
        parts.append(f"FSDP2 over {shards} ranks{copies}")
    elif ranks > 1:
        parts.append("DDP")
    if fraction := train.activation_checkpointing:
        parts.append(f"activation checkpointing of {fraction:.0%} of the blocks")
    return "; ".join(parts)


def _files(paths: Sequence[str]) -> str:
    names = [Path(path).name for path in paths if not path.startswith(("--val ", GENERAL))]
    shown = list(dict.fromkeys(names))[:5]
    more = f", and {len(names) - len(shown):,} more" if shown != names else ""
    return ", ".join(shown) + more


def _public_name(model: str) -> str:
    """A model card may be published, so it names no folder of this machine."""
    return model if is_hub_name(model) else Path(model).resolve().name


def _sources(setup: Setup) -> dict[str, str]:
    if not (weights := setup.store.weights):
        return {}
    lines = {}
    sources = setup.objective.source_epochs(setup.plan, setup.store, setup.tokens)
    for number, (weight, (size, epochs)) in enumerate(zip(weights, sources, strict=True), start=1):
        fraction = weight / sum(weights)
        label = ("Old data", "New data")[number - 1] if setup.store.is_grown else f"Source {number}"
        lines[label] = f"{size}, {fraction:.0%} of each batch, {fraction * epochs:.2f} epochs"
    return lines


def _general(setup: Setup) -> str:
    if not (general := setup.store.general):
        return ""
    tokens, weight = len(general.splits["train"]), setup.plan.general.weight
    return f"{tokens:,} tokens of other text, mixed in with a weight of {weight:g}"


def _validation(setup: Setup) -> str:
    if (held := setup.size.validation) is None:
        return "none"
    when = (
        "after each epoch" if setup.plan.checkpoint.every_epoch else f"{setup.validations} time(s)"
    )
    when = f"at the start and {when}" if setup.plan.model.start else when
    line = f"{held.tokens(setup.config.context):,.0f} tokens, scored {when}"
    if setup.samples_validation:
        line += f" on a fixed sample of {setup.validation_tokens:,.0f}, to save time"
    return line


def show_summary(summary: Mapping[str, Any], folder: RunFolder, recipe: Recipe) -> None:
    """A summary of format 1 lacks some of the keys."""
    say(
        f"Trained {summary['steps']:,} steps in {summary['train_seconds']:.1f} s, "
        f"at {summary['tokens_per_second']:,.0f} tokens/s."
    )
    if summary.get("reached_epoch_limit"):
        say(
            f"It ended before its time, after {summary['epochs']:.0f} epochs: more would only "
            "overfit. More data would use the time; --epochs sets another limit."
        )
    if skipped := summary.get("skipped_steps"):
        say(f"{skipped:,} of those steps were skipped, because their gradients were not finite.")
    if summary["val_loss"] is not None:
        named = (name for name in _HEADLINES if summary.get(f"val_{name}") is not None)
        others = [f", {name} {summary[f'val_{name}']:.4f}" for name in named]
        is_lowest = not (others or "val_old_loss" in summary)  # Or something else chose the best.
        line = (
            f"{'Lowest validation' if is_lowest else 'Validation'} loss {summary['val_loss']:.4f}"
        )
        line += "".join(others)
        if bits := summary.get("val_bits_per_byte"):
            line += f" ({bits:.3f} bits per byte)"
        if summary.get("val_sampled"):
            line += f" on a sample of {summary['val_tokens']:,} tokens"
        say(f"{line}, at step {summary['best_step']:,}.")
    for key, loss in summary.items():
        if (found := _LOSS_OF_A_PART.fullmatch(key)) and loss is not None:
            part = f"source {found[2]}" if found[2] else f"the {found[1]} text"
            before = summary.get(f"{key}_before")
            change = "is" if before is None else f"went from {before:.4f} to"
            say(f"The loss on {part} {change} {loss:.4f}.")
    if summary["best_step"] == 0:
        say(
            "Training did not improve on the starting weights, so the model is those, unchanged "
            "but for any new head. A lower --lr, or more data to train and validate on, may help."
        )
    elif summary.get("best_of_shorter_budget"):
        say("The longer run did not improve on the shorter one, whose model stays.")
    say(f"The model is in {folder.model}, and the report is {folder.report}.")
    say(f"Try: lmkiln {folder.try_command(recipe)}")
