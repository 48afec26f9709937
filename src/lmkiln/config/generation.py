"""The settings of generation."""

from dataclasses import dataclass

from lmkiln.config.values import Count, Fraction, Natural, NonNegative, Positive, Word, setting


@dataclass(frozen=True)
class Sampling:
    max_tokens: Natural = setting(
        200, "The most new tokens. They may go past the model's context.", "max_tokens"
    )
    temperature: NonNegative = setting(
        0.8, "Lower is more predictable; 0 is greedy decoding.", "temperature"
    )
    top_k: Natural = setting(0, "Sample among this many likeliest tokens; 0 is all.", "top_k")
    top_p: Fraction = setting(
        1.0, "Sample among the likeliest tokens that add up to this probability.", "top_p"
    )
    repetition_penalty: Positive = setting(
        1.0, "Above 1, tokens that have appeared become less likely.", "repetition_penalty"
    )
    seed: Natural | None = setting(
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
    beams: Count = setting(1, "For seq2seq: the beam width. 1 is greedy.", "beams")
    max_tokens: Count | None = setting(
        None,
        "For seq2seq: the longest output. By default twice the longest trained on.",
        "max_tokens",
    )
    exclude_input: bool = setting(
        False, "Leave the words of the input out of a ranking.", "exclude_input"
    )


@dataclass(frozen=True)
class Search(Decoding):
    top_k: Count | None = setting(
        None,
        "Give this many words that are likeliest to come first, with their probabilities. By "
        "default the whole output.",
        "top_k",
    )
