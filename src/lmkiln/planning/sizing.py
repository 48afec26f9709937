"""The sizing rule: a model and a batch, from the tokens that a run will see.

docs/sizing.md states the rule and how it was checked. It is arithmetic alone.
"""

import math
from typing import Literal

# Layers and width. A narrower model than the first would not be much quicker.
SHAPES = [
    *[(2, 96), (2, 128), (3, 128), (4, 128), (4, 160), (4, 192), (4, 256), (6, 256)],
    *[(6, 320), (6, 384), (8, 448), (8, 512), (10, 640), (12, 768), (16, 1024), (20, 1280)],
    *[(24, 1536), (28, 2048), (32, 2560), (32, 3072), (32, 4096), (40, 5120), (48, 6144)],
    *[(64, 7168), (80, 8192)],
]
_REFERENCE_TOKENS = 300_000  # Each power law passes through the run of this size.
_TOKENS_A_WEIGHT = 10  # Of the blocks. Hoffmann et al. (2022) find about 20 over all weights.
_USEFUL_EPOCHS = 8  # Beyond these, repeated text does not call for a larger model or batch.
_TUNING_EPOCHS, MANY_EPOCHS, _MOST_EPOCHS = 10, 20, 60
_FEW_STEPS = 200

SPARSE_WORDS = 2**14  # From this many words on, an exact softmax would be most of a step.
MANY_TOKENS = 1024  # From this vocabulary on, induction heads do better with a doubled batch.
SHORT_RUN = 1.5e6  # Tokens. In fewer, induction heads do better with half the vocabulary.
BYTES_A_TOKEN = 3  # An estimate for BPE, needed before there is a tokenizer.


def shape(tokens: float, corpus_tokens: float) -> tuple[int, int]:
    """Layers and width."""
    weights = _useful(tokens, corpus_tokens) / _TOKENS_A_WEIGHT
    return min(SHAPES, key=lambda size: abs(math.log(12 * size[0] * size[1] ** 2 / weights)))


def heads(width: int) -> int:
    """Heads of 32 in narrow models and of 64 in wide ones, or the nearest that divide the width."""
    wanted = width / (32 if width < 256 else 64)
    return min((n for n in range(1, 257) if width % n == 0), key=lambda n: abs(n - wanted))


def context(tokens: float, corpus_tokens: float, has_induction_heads: bool) -> int:
    """A model that begins with induction heads has a use for long sequences sooner."""
    wanted = 64 * (_useful(tokens, corpus_tokens) / _REFERENCE_TOKENS) ** (1 / 3)
    if has_induction_heads:
        wanted = max(wanted, min(3 * wanted, 512))
    return max(16, power_of_two(min(max(64, wanted), 2048, corpus_tokens / 8)))


def batch_size(tokens: float, corpus_tokens: float, sequence_tokens: float, doubled: bool) -> int:
    """Sequences a step. The number has at most two significant bits, so that it divides well."""
    useful = _useful(tokens, corpus_tokens)
    small_run = 768 * (2 if doubled else 1) * (useful / _REFERENCE_TOKENS) ** 0.5
    large_run = 5 * useful**0.5  # nanochat and Llama have from 3 to 5 times the root.
    largeness = min(1, max(0, math.log10(useful / 1e8) / 2))
    step_tokens = small_run * (large_run / small_run) ** largeness
    sequences = max(512, step_tokens) / sequence_tokens
    unit = 2 ** max(0, int(math.log2(sequences)) - 1)
    return int(unit * max(1, round(sequences / unit)))


def most_steps(epoch_steps: float, is_regularised: bool, is_trained: bool) -> int:
    """Under a budget of minutes. Later ones would only overfit. A tiny dataset may take more
    epochs than its kind of run, since a model learns little in very few steps.
    """
    epochs = _MOST_EPOCHS if is_regularised else _TUNING_EPOCHS if is_trained else MANY_EPOCHS
    steps = min(_MOST_EPOCHS * epoch_steps, max(epochs * epoch_steps, _FEW_STEPS))
    return max(1, math.floor(steps))


def samples(vocab_size: int) -> int:
    """For a sampled softmax."""
    return max(64, min(8192, vocab_size // 8))


def embedding_type(vocab_size: int, width: int) -> Literal["fp32", "bf16"]:
    """Of sparse embedding matrices: bf16 where fp32 would take 1 GiB or more."""
    return "bf16" if vocab_size * width >= 2**28 else "fp32"


def vocab_size(width: int, corpus_bytes: int, halved: bool = False) -> int:
    """For BPE. A larger one would spend a small model's time on its LM head."""
    return max(512, power_of_two(min((16 if halved else 32) * width, corpus_bytes / 200, 2**17)))


def vocab_size_for_an_epoch(corpus_bytes: int) -> int:
    """Where there is no budget to go by."""
    tokens = corpus_bytes / BYTES_A_TOKEN
    return vocab_size(shape(tokens, tokens)[1], corpus_bytes)


def _useful(tokens: float, corpus_tokens: float) -> float:
    return min(tokens, _USEFUL_EPOCHS * corpus_tokens)


def power_of_two(value: float) -> int:
    return int(2 ** round(math.log2(max(1, value))))
