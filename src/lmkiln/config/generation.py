"""The settings of generation and scoring."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from lmkiln.config.ranges import (
    Beams,
    Context,
    Cosine,
    NewTokens,
    OutputTokens,
    PoolSize,
    Seed,
    Shots,
    TopK,
    VocabSize,
)
from lmkiln.config.values import Fraction, NonNegative, Positive, Word, decode, flag, setting

_HF_NAMES = {
    "max_tokens": "max_new_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "repetition_penalty": "repetition_penalty",
}


@dataclass(frozen=True)
class Loading:
    device: Literal["auto", "cpu", "cuda", "mps"] = setting("auto", "Where it runs.", "device")
    precision: Literal["auto", "fp32", "bf16", "int8", "fp16"] = setting(
        "fp32", "The type of its weights and matmuls.", "precision"
    )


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
class ChatSampling(Sampling):
    max_tokens: NewTokens = setting(1024, "The most tokens in a reply.", "max_tokens")

    @classmethod
    def of_model(cls, generation: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        """What was `given`, over the settings in a model's generation_config.json."""
        own = {name: generation.get(key) for name, key in _HF_NAMES.items()}
        if generation.get("do_sample") is False:
            own["temperature"] = 0
        own = {name: value for name, value in own.items() if value is not None}

        def where(name: str) -> str:
            return flag(name) if name in given else f"generation_config.json, {_HF_NAMES[name]}"

        return decode(cls, own | dict(given), where)


@dataclass(frozen=True)
class Decoding:
    beams: Beams = setting(1, "The beam width. 1 is greedy.", "beams")
    max_tokens: OutputTokens | None = setting(
        None,
        "The longest output. By default 256, or for a T5 twice the longest trained on.",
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
        "default the whole output, or 10 items for each user of an event table.",
        "top_k",
    )
    exact: bool = setting(
        False, "Rank all of a million words or more, and do not use an index.", "exact"
    )


@dataclass(frozen=True)
class Scoring:
    context: Context | None = setting(
        None,
        "The tokens in a window of text, or in an input or an output. Give two models the same to "
        "compare them. By default the model's training context; for questions, all its positions.",
        "context",
    )
    stride: Context | None = setting(
        None,
        "For text: the tokens by which the window slides. By default windows do not overlap.",
        "stride",
    )
    shots: Shots = setting(0, "The solved questions that come before each question.", "shots")
    shots_from: Word | None = setting(
        None, "A file to draw the shots from. By default they are other questions.", "shots_from"
    )
    seed: Seed = setting(0, "Decides which shots each question gets.", "seed")
    choices_field: tuple[Word, ...] = setting(
        (),
        "The field that lists a question's choices; or repeated, the field of each. By default "
        "`choices` or a similar name.",
        "choices_field",
    )
    gold: Literal["auto", "from-0", "from-1", "letter", "text"] = setting(
        "auto", "How a record names its right choice.", "gold"
    )
    exact_match: Literal["auto", "on", "off"] = setting(
        "auto",
        "Whether a decoder also generates the replies of pairs; `auto` does if they are short.",
        "exact_match",
    )
    pool_size: PoolSize | None = setting(
        None,
        "For builds: search in random pools of this many functions, and not in all. For events: "
        "the items that the sampled scores rank, with the true one. By default 101.",
        "pool_size",
    )


@dataclass(frozen=True)
class Matching:
    threshold: Cosine | None = setting(
        None,
        "The cosine from which two functions match. By default the calibrated one for the pool.",
        "threshold",
    )
