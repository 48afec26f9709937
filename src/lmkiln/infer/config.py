"""The settings of generation, apart from torch so that the help can show their defaults."""

from dataclasses import dataclass

from lmkiln.settings import Count, Natural, NonNegative, Positive, Share


@dataclass(frozen=True)
class Sampling:
    max_tokens: Natural = 200
    temperature: NonNegative = 0.8  # 0 always picks the likeliest.
    top_k: Natural = 0  # 0 keeps all.
    top_p: Share = 1.0
    repetition_penalty: Positive = 1.0
    seed: Natural | None = None


@dataclass(frozen=True)
class Search:
    beams: Count = 1
    max_tokens: Count | None = None
    top_k: Count | None = None
    exclude_input: bool = False
