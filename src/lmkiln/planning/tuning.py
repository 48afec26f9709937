"""Defaults for a model that is already trained. docs/finetuning.md gives the rules."""

import math

from lmkiln.models.family import ModelConfig

RANK = 16
SMALL_MODEL = 2 * 10**7  # Weights in its blocks. LoRA saves such a model little time.


def adapter_weights(config: ModelConfig, rank: int) -> int:
    """An estimate: rank × (inputs + outputs) for each matrix, in blocks of the usual shape."""
    return round(1.7 * rank * config.hidden_weights / config.width)


def lora_learning_rate(width: int) -> float:
    """For AdamW and an alpha of 32, at any rank."""
    return 0.04 / math.sqrt(width)


def row_learning_rate(width: int) -> float:
    """Of the LM head's rows that LoRA trains. At the adapter's, each step would move a token's
    logit by more than 1, and a model that knows its end token would begin to stop early.
    """
    return 0.15 / width


def batch_size(tokens: float, corpus_tokens: float, sequence_tokens: float) -> int:
    """A trained model gains more from further steps than from less noise in each."""
    step_tokens = min(0.8 * math.sqrt(tokens), corpus_tokens / 16)
    return max(1, round(max(256, step_tokens) / sequence_tokens))


def context(tokens: float, longest: int) -> int:
    """For documents. A short run has so few tokens a step that they make one short sequence."""
    return min(longest, max(512, 2 ** round(math.log2(0.4 * math.sqrt(tokens)))))
