"""A recipe: every setting of a run."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from lmkiln import settings
from lmkiln.readers.config import Reading
from lmkiln.settings import BelowOne, Count, Positive, Word
from lmkiln.train.config import (
    Budget,
    CheckpointSettings,
    OptimizerSettings,
    ScheduleSettings,
    TrainSettings,
)


@dataclass(frozen=True)
class DataSettings(Reading):
    held_out: BelowOne | None = None
    """The share to validate on, without `--val`. Unset, up to a tenth; 0 is no validation."""
    named_splits: bool = True
    """Whether files named for validation or for testing are used as such, and not trained on."""
    deduplicate: bool = False
    """Whether only one copy of each document is kept."""
    weights: tuple[Positive, ...] = ()
    """For each source, its share of the rows. Otherwise its size decides."""
    pack: bool = True
    """Otherwise a row holds one document, or a part of one, and padding."""

    @property
    def reading(self) -> Reading:
        return Reading(**{key.name: getattr(self, key.name) for key in fields(Reading)})


@dataclass(frozen=True)
class VocabSettings:
    kind: Word | tuple[Word, ...] = "bpe"
    """`bpe`, `char`, `unigram`, `words` or `auto` to build one; or where to load one from."""
    size: Count | None = None
    """The most tokens in one that is built. Unset, it suits the model."""
    separator: Word | None = None
    """What stands between words. Unset, white space; in rows, it is found."""
    add: tuple[Word, ...] = ()
    """Texts that each become one more token."""
    reserved: tuple[Word, ...] = ()
    """Tokens before a list's words: padding, end, unknown, a mask, then any words."""


@dataclass(frozen=True)
class TaskSettings:
    name: Literal["causal", "seq2seq", "span", "similarity"] = "causal"
    """The objective."""
    truncation: Literal["keep_first", "keep_last"] | None = None
    """Of an input longer than the context. Unset, `keep_first`; for histories, `keep_last`."""
    noise: BelowOne = 0.15
    """For `span`: the share of tokens that are cut out."""
    span_length: Positive = 3.0
    """For `span`: the mean length of a cut."""
    generation: bool = False
    """For `similarity`: whether a row also writes the function's other form."""
    spare_twins: bool = True
    """For `similarity`: whether identical functions are kept from being negatives."""
    neighbours: Count = 1
    """For `similarity`: how many functions in the order of their names share a step."""
    thinning: BelowOne = 0.0
    """For `similarity`: the share of a function's tokens that training leaves out."""


@dataclass(frozen=True)
class TableSettings:
    sparse: bool | None = None
    """Whether token tables are trained by rows, with a sampled softmax. Unset, for long lists."""
    samples: Count | None = None
    """Tokens in a step's softmax, where the tables are sparse."""
    type: Literal["fp32", "bf16"] | None = None
    """Of sparse tables. Unset, bf16 from 1 GiB on."""
    traits: bool = False
    """For `similarity`: whether instructions share what they have in common."""


@dataclass(frozen=True)
class ModelSettings:
    start: Word | None = None
    """A model to continue. Unset, a new one is made."""
    family: Literal["qwen3", "llama", "gpt2", "t5", "bert"] | None = None
    """Unset, `qwen3`; for rows and spans, `t5`; for functions, `bert`."""
    layers: Count | None = None
    """In a T5, those of the encoder."""
    decoder_layers: Count | None = None
    """T5's. Unset, as many as `layers`."""
    width: Count | None = None
    """Of the residual stream."""
    heads: Count | None = None
    """Of attention."""
    feed_forward: Count | None = None
    """The width inside a feed-forward layer."""
    activation: Literal["relu", "gated-gelu"] | None = None
    """T5's. Unset, `relu`."""
    context: Count | None = None
    """Tokens a row."""
    dropout: BelowOne | None = None
    """On embeddings, attention and residual branches."""
    adaptive_dropout: bool | None = None
    """Whether dropout rises to that share only as the model overfits. Not for BERT."""
    tied: bool | None = None
    """Whether the output layer is the embedding. Unset, it is, except in Qwen3 and Llama."""
    init: Literal["scaled", "truncated"] | None = None
    """For GPT-2 and BERT. `truncated` is Keras's: one spread at every depth. Unset, `scaled`."""
    isolate_documents: bool | None = None
    """Whether packed documents are hidden from each other. Unset, they are not."""
    config: dict[str, Any] | None = None
    """A Hugging Face `config.json`, which the settings above override."""


@dataclass(frozen=True)
class Recipe:
    budget: Budget = field(default_factory=Budget)
    task: TaskSettings = field(default_factory=TaskSettings)
    data: DataSettings = field(default_factory=DataSettings)
    vocab: VocabSettings = field(default_factory=VocabSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    tables: TableSettings = field(default_factory=TableSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)


def dotted(recipe: Recipe) -> dict[str, Any]:
    return {key: operator.attrgetter(key)(recipe) for key in settings.keys(Recipe)}


def with_settings(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    for key, value in changes.items():
        section, _, setting = key.partition(".")
        recipe = replace(recipe, **{section: replace(getattr(recipe, section), **{setting: value})})
    return recipe
