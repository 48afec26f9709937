"""The settings of generation and scoring."""

from dataclasses import dataclass

from lmkiln.config.ranges import (
    Beams,
    Context,
    NewTokens,
    OutputTokens,
    PoolSize,
    Seed,
    TopK,
    VocabSize,
)
from lmkiln.config.values import Fraction, NonNegative, Positive, Word, setting


@dataclass(frozen=True)
class Sampling:
    max_tokens: NewTokens = setting(
        200, "The most new tokens. They may go past the model's context.", "max_tokens"
    )
    temperature: NonNegative = setting(
        0.8, "Lower is more predictable; 0 is greedy decoding.", "temperature"
    )
    top_k: TopK = setting(0, "Sample among this many likeliest tokens; 0 is all.", "top_k")
    top_p: Fraction = setting(
        1.0, "Sample among the likeliest tokens that add up to this probability.", "top_p"
    )
    repetition_penalty: Positive = setting(
        1.0, "Above 1, tokens that have appeared become less likely.", "repetition_penalty"
    )
    seed: Seed | None = setting(
        None, "Makes the text repeatable. By default each call differs.", "seed"
    )
    stop: tuple[Word, ...] = setting(
        (),
        "End the new text just before this string. May be repeated. By default none.",
        "stop",
        allow_leading_hyphen=True,
    )


@dataclass(frozen=True)
class Decoding:
    beams: Beams = setting(1, "For seq2seq: the beam width. 1 is greedy.", "beams")
    max_tokens: OutputTokens | None = setting(
        None,
        "For seq2seq: the longest output. By default twice the longest trained on.",
        "max_tokens",
    )
    exclude_input: bool = setting(
        False, "Leave the words of the input out of a ranking.", "exclude_input"
    )


@dataclass(frozen=True)
class Search(Decoding):
    top_k: VocabSize | None = setting(
        None,
        "Give this many words that are likeliest to come first, with their probabilities. By "
        "default the whole output.",
        "top_k",
    )


@dataclass(frozen=True)
class Scoring:
    context: Context | None = setting(
        None, "The tokens in a window. By default the model's training context.", "context"
    )
    pool_size: PoolSize | None = setting(
        None, "Search in random pools of this many functions. By default in all.", "pool_size"
    )
