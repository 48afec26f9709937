"""The sizing rule: a model, a batch and rates, from the tokens that a run will see.

docs/sizing.md states the rule and how it was checked. It is arithmetic alone.
"""

import math
from dataclasses import replace
from typing import Literal

from lmkiln.pipeline.recipe import Recipe, with_settings
from lmkiln.train.config import DECAYED_ROWS, OptimizerSettings

# Layers and width. A narrower model than the first would not be much quicker.
SHAPES = [
    *[(2, 96), (2, 128), (3, 128), (4, 128), (4, 160), (4, 192), (4, 256), (6, 256)],
    *[(6, 320), (6, 384), (8, 448), (8, 512), (10, 640), (12, 768), (16, 1024), (20, 1280)],
    *[(24, 1536), (28, 2048)],
]
_ENCODER_SHAPES = {5e5: (2, 128), 1.5e7: (2, 256), 2e8: (3, 256), 2e9: (4, 512), math.inf: (6, 768)}
_REFERENCE_TOKENS = 300_000  # Each power law passes through the run of this size.
_TOKENS_A_WEIGHT = 10
_USEFUL_EPOCHS = 8  # Beyond these, repeated text does not call for a larger model or batch.

SPARSE_WORDS = 2**14  # From this many words on, an exact softmax would be most of a step.
FUNCTION_CONTEXT = 512
BYTES_A_TOKEN = 3  # An estimate for BPE, needed before there is a vocabulary.


def shape(tokens: float, corpus_tokens: float) -> tuple[int, int]:
    """Layers and width."""
    weights = _useful(tokens, corpus_tokens) / _TOKENS_A_WEIGHT
    return min(SHAPES, key=lambda size: abs(math.log(12 * size[0] * size[1] ** 2 / weights)))


def encoder_shape(tokens: float, corpus_tokens: float) -> tuple[int, int]:
    """The same for similarity, where width counts for more than depth."""
    useful = min(tokens, 8 * _USEFUL_EPOCHS * corpus_tokens)
    return next(size for most, size in _ENCODER_SHAPES.items() if useful < most)


def function_rows(tokens: float) -> int:
    """Rows a step, for similarity. They are each other's negatives, so few would teach little."""
    return min(1024, max(32, _power_of_two(128 * (tokens / 5e6) ** (1 / 4))))


def heads(width: int) -> int:
    """Heads of 32 in narrow models and of 64 in wide ones, or the nearest that divide the width."""
    wanted = width / (32 if width < 256 else 64)
    return min((n for n in range(1, 257) if width % n == 0), key=lambda n: abs(n - wanted))


def gated_feed_forward(width: int) -> int:
    """As many weights as an ungated layer of four times the width."""
    return 32 * max(1, round(width * 8 / 3 / 32))


def context(tokens: float, corpus_tokens: float) -> int:
    wanted = _power_of_two(64 * (_useful(tokens, corpus_tokens) / _REFERENCE_TOKENS) ** (1 / 3))
    return max(16, min(max(64, wanted), 2048, _power_of_two(corpus_tokens / 8)))


def batch_size(tokens: float, corpus_tokens: float, row_tokens: float) -> int:
    """Rows a step. The number has at most two significant bits, so that it divides well."""
    rows = max(512, 768 * (_useful(tokens, corpus_tokens) / _REFERENCE_TOKENS) ** 0.5) / row_tokens
    unit = 2 ** max(0, int(math.log2(rows)) - 1)
    return int(unit * max(1, round(rows / unit)))


def dropout(epochs: float) -> float:
    """The most for T5. Each doubling of the epochs adds 0.05."""
    return round(min(0.3, max(0.0, 0.05 * math.log2(epochs))), 2)


def samples(vocab_size: int) -> int:
    """For a sampled softmax."""
    return max(64, min(8192, vocab_size // 8))


def table_type(vocab_size: int, width: int) -> Literal["fp32", "bf16"]:
    """For sparse tables. From 1 GiB on, they are halved."""
    return "bf16" if vocab_size * width >= 2**28 else "fp32"


def vocab_size(width: int, corpus_bytes: int) -> int:
    """For BPE. A larger one would spend a small model's time on its output layer."""
    return max(512, _power_of_two(min(32 * width, corpus_bytes / 200)))


def vocab_size_for_an_epoch(corpus_bytes: int) -> int:
    """Where there is no budget to go by."""
    tokens = corpus_bytes / BYTES_A_TOKEN
    return vocab_size(shape(tokens, tokens)[1], corpus_bytes)


def for_ranks(recipe: Recipe, ranks: int) -> Recipe:
    """Resolves the settings that are given for each device."""
    train, optimizer = recipe.train, recipe.optimizer
    rows = train.batch_size or (train.device_batch and train.device_batch * ranks)
    lr = optimizer.lr or (optimizer.device_lr and optimizer.device_lr * ranks)
    return with_settings(recipe, {"train.batch_size": rows, "optimizer.lr": lr})


def with_rates(recipe: Recipe, width: int, steps: int, epochs: float | None) -> Recipe:
    """Fills in the optimizer and the warm-up. `epochs` is None for a user's own module."""
    schedule, continues = recipe.schedule, recipe.model.start is not None
    optimizer = _rates(recipe, width, steps, epochs)
    if schedule.warmup is None and schedule.units == "run":
        # Muon's updates have a fixed size from the first step, so it needs little.
        short = optimizer.name == "muon" and not continues
        schedule = replace(schedule, warmup=0.01 if short else 0.05)
    if schedule.floor is None and schedule.min_lr is not None and optimizer.lr:
        schedule = replace(schedule, floor=min(1.0, schedule.min_lr / optimizer.lr))
    return replace(recipe, optimizer=optimizer, schedule=schedule)


def with_sparse_rates(recipe: Recipe, rows: int, width: int, steps: int, epochs: float) -> Recipe:
    """Under Adagrad a row's distance grows with the root of its updates. So this rate, with a fixed
    decay over the whole run, holds rows back equally at any number of epochs.
    """
    given, scale = recipe.optimizer, 0.1 if recipe.model.start else 1.0
    lr = 0.6 * scale / math.sqrt(max(1, epochs))
    goes_round = steps * DECAYED_ROWS >= 30 * max(rows, DECAYED_ROWS)  # Often enough to be even.
    decay = _rounded(3 * scale * min(1, epochs) / steps) if goes_round else 0.0
    optimizer = replace(
        given,
        sparse_embedding_lr=given.sparse_embedding_lr or _rounded(lr),
        sparse_head_lr=given.sparse_head_lr or _rounded(lr / math.sqrt(width)),
        table_decay=decay if given.table_decay is None else given.table_decay,
    )
    return replace(recipe, optimizer=optimizer)


def _rates(recipe: Recipe, width: int, steps: int, epochs: float | None) -> OptimizerSettings:
    """Fills in what is unset. A given `lr` moves the other rates with it."""
    given, continues = recipe.optimizer, recipe.model.start is not None
    task, epochs = (None, 1.0) if epochs is None else (recipe.task.name, epochs)
    scale, table_decay = 0.1 if continues else 1.0, None
    if given.name != "muon":
        lr = embedding_lr = head_lr = given.lr or _rounded(0.4 * scale / width)
        betas, weight_decay = (0.9, 0.95), 0.1
    else:
        is_encoder, is_new_decoder = task == "similarity", task == "causal" and not continues
        if is_new_decoder:  # A short run has to get far in few steps.
            scale = min(2, max(1, math.sqrt(1200 / steps)))
        lr = given.lr or _rounded((0.004 if is_encoder else 0.02) * scale)
        head_lr = (2 if is_encoder else 0.4) * lr * math.sqrt(96 / width)
        embedding_lr = head_lr if continues else 5 * lr  # Others' tables are far smaller than ours.
        betas, weight_decay = (0.8, 0.95), min(0.2, max(1, epochs) / (0.02 * steps))
        if is_new_decoder:  # What an epoch has memorised should have faded by the next.
            weight_decay = min(0.01, max(0.5, epochs) / steps) / lr
        if is_new_decoder and not recipe.tables.sparse:
            table_decay = _rounded(min(0.02, 1.5 * epochs / steps))
    return replace(
        given,
        lr=lr,
        embedding_lr=given.embedding_lr or _rounded(embedding_lr, digits=6),
        head_lr=given.head_lr or _rounded(head_lr, digits=6),
        betas=given.betas or betas,
        weight_decay=_rounded(weight_decay) if given.weight_decay is None else given.weight_decay,
        table_decay=table_decay if given.table_decay is None else given.table_decay,
    )


def _useful(tokens: float, corpus_tokens: float) -> float:
    return min(tokens, _USEFUL_EPOCHS * corpus_tokens)


def _power_of_two(value: float) -> int:
    return int(2 ** round(math.log2(max(1, value))))


def _rounded(value: float, digits: int = 2) -> float:
    return float(f"{value:.{digits}g}")
