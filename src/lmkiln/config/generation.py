"""The settings of generation."""

from dataclasses import dataclass

from lmkiln.config.values import Count, Fraction, Natural, NonNegative, Positive, setting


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


@dataclass(frozen=True)
class Search:
    beams: Count = 1
    max_tokens: Count | None = None
    top_k: Count | None = None
    exclude_input: bool = False
