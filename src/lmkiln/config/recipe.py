"""A recipe: every setting of a run, as the user gives it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from lmkiln.config.ranges import (
    Context,
    FeedForward,
    Heads,
    Layers,
    LoRAAlpha,
    LoRARank,
    VocabSize,
    Width,
)
from lmkiln.config.reading import Reading
from lmkiln.config.training import (
    Budget,
    CheckpointSettings,
    EvalSettings,
    OptimizerSettings,
    ScheduleSettings,
    TrainSettings,
)
from lmkiln.config.values import BelowOne, Positive, Word, flagged, setting


@dataclass(frozen=True)
class DataSettings(Reading):
    held_out: BelowOne | None = setting(
        None, "The fraction to validate on, without `--val`. By default up to a tenth; 0 is none."
    )
    named_splits: bool = setting(
        True, "Use files named for validation or testing as such, and do not train on them."
    )
    deduplicate: bool = setting(
        False, "Keep only the first of documents that are the same or nearly so.", "deduplicate"
    )
    weights: tuple[Positive, ...] = setting(
        (),
        "For each source, its fraction of the training sequences. By default its size decides.",
        "weights",
        consume_multiple=1,
    )
    pack: bool = setting(
        True, "Pack documents into full sequences. Otherwise each begins a new one, with padding."
    )

    @property
    def reading(self) -> Reading:
        return Reading(**{key.name: getattr(self, key.name) for key in fields(Reading)})


@dataclass(frozen=True)
class GeneralSettings:
    data: tuple[Word, ...] = setting(
        (),
        "Other text, which is mixed into each step and scored, to limit and to show forgetting. By "
        "default none.",
        "general",
        consume_multiple=1,
    )
    weight: BelowOne = setting(
        0.2,
        "The general text's loss, and its sequences in a step, as a fraction of the data's. 0 only "
        "scores it.",
    )


@dataclass(frozen=True)
class TokenizerSettings:
    kind: Word | tuple[Word, ...] = setting(
        "bpe",
        "The tokenizer: `bpe`, `char`, `unigram`, `words` or `auto` to train one; a path, a glob "
        "or a Hub name to load one. Several files of words are joined in the order given.",
        "vocab",
    )
    size: VocabSize | None = setting(
        None, "The largest vocabulary to train. By default it suits the model.", "vocab_size"
    )
    separator: Word | None = setting(
        None,
        "What separates words. By default white space; in pairs, it is detected.",
        "separator",
        allow_leading_hyphen=True,
    )
    add: tuple[Word, ...] = setting(
        (),
        "Texts that each become one more token. By default none.",
        "add_tokens",
        consume_multiple=1,
    )
    reserved: tuple[Word, ...] = setting(
        (), "Tokens before a word list's own: padding, EOS, unknown, a mask, then any words."
    )


@dataclass(frozen=True)
class TaskSettings:
    """An objective with settings of its own has a subclass."""

    name: Word = setting("causal", "The objective.")

    def meaning_of_metrics(self, batch_size: int) -> Hashable:
        """Equal for two runs whose metrics can be compared."""
        return self.name


@dataclass(frozen=True)
class SentenceSettings(TaskSettings):
    frozen_embeddings: bool = setting(
        True, "Leave a trained model's token embeddings as they are, unless it gets new tokens."
    )


@dataclass(frozen=True)
class EmbeddingSettings:
    sparse: bool | None = setting(
        None,
        "Update only the embedding rows that a step reads, with a sampled softmax. By default for "
        "long word lists.",
    )
    samples: VocabSize | None = setting(None, "Tokens in a step's sampled softmax.")
    type: Literal["fp32", "bf16"] | None = setting(
        None, "The type of sparse embedding matrices. By default bf16 from 1 GiB on."
    )
    traits: bool = setting(
        False, "For `similarity`: train an instruction's embedding as a sum over its parts."
    )


@dataclass(frozen=True)
class ModelSettings:
    start: Word | None = setting(
        None,
        "A model to continue: a run folder, a model folder, a checkpoint or a Hub name. By default "
        "a new one is made.",
        "from_",
    )
    code: Word | None = setting(
        None,
        "A network of your own, as FILE.py:NAME. `NAME(vocab_size, context)` gives a module from "
        "ids to logits. By default a built-in family.",
        "model",
    )
    family: Word | None = setting(None, "The model family. By default the objective's usual one.")
    layers: Layers | None = setting(None, "The number of blocks; in a T5, of the encoder's.")
    decoder_layers: Layers | None = setting(None, "For T5. By default as many as `layers`.")
    width: Width | None = setting(None, "The hidden size.")
    heads: Heads | None = setting(None, "The number of attention heads.")
    feed_forward: FeedForward | None = setting(None, "The intermediate size of the MLP.")
    activation: Literal["relu", "gated-gelu"] | None = setting(None, "For T5. By default `relu`.")
    context: Context | None = setting(
        None, "The sequence length. By default it suits the budget, or fits the pairs.", "context"
    )
    dropout: BelowOne | None = setting(
        None,
        "On embeddings, attention and residual branches. By default that of the config, or else 0; "
        "for a new T5, what suits the epochs.",
        "dropout",
    )
    adaptive_dropout: bool | None = setting(
        None, "Raise dropout from 0 up to `dropout` only as the model overfits."
    )
    tied: bool | None = setting(
        None, "Tie the LM head to the embeddings. By default it is in Gemma 3, GPT-2, T5 and BERT."
    )
    init: Literal["scaled", "truncated"] | None = setting(
        None, "For GPT-2 and BERT. `truncated` is Keras's truncated normal. By default `scaled`."
    )
    isolate_documents: bool | None = setting(
        None, "Keep packed documents from attending to each other. By default they may."
    )
    weight_type: Literal["fp32", "bf16", "fp16"] | None = setting(
        None,
        "The type of the weights in `model/`. By default that of the model of `--from`, or else "
        "fp32. Training and checkpoints are not affected.",
    )
    config: dict[str, Any] | None = setting(
        None,
        "A Hugging Face `config.json` for the architecture, which other settings override. By "
        "default the architecture suits the budget.",
        "model_config",
    )


@dataclass(frozen=True)
class LoRASettings:
    rank: LoRARank | Literal["auto"] = setting(
        0,
        "Freeze the model and train a LoRA adapter of this rank; 0 tunes all weights. `auto`, "
        "which `finetune` has, chooses by the data and the memory.",
        "lora",
    )
    alpha: LoRAAlpha = setting(32.0, "The adapter's update is scaled by this over its rank.")
    base_type: Literal["fp32", "bf16", "int8"] | None = setting(
        None, "How the frozen matrices are held. By default in their own type, if that fits."
    )
    tokens: bool = setting(
        True, "Also train the embeddings of new tokens and of those that end a reply."
    )


@dataclass(frozen=True)
class Recipe:
    budget: Budget = field(default_factory=Budget)
    task: TaskSettings = field(default_factory=TaskSettings)
    data: DataSettings = field(default_factory=DataSettings)
    general: GeneralSettings = field(default_factory=GeneralSettings)
    vocab: TokenizerSettings = field(default_factory=TokenizerSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    lora: LoRASettings = field(default_factory=LoRASettings)
    tables: EmbeddingSettings = field(default_factory=EmbeddingSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)


SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(Recipe)}
# The dotted key that each Python keyword, and so each flag, sets.
FLAGS = {
    keyword: f"{name}.{found.name}"
    for name, section in SECTIONS.items()
    for keyword, found in flagged(section).items()
}
READING_FLAGS = list(flagged(Reading))
PREPARING_FLAGS = [*flagged(DataSettings), *flagged(TokenizerSettings)]
# How the keys begin that `--set` takes in `eval`, and in `prepare` and `inspect`.
SCORING_KEYS = "data.", "task.", "vocab.kind", "train.batch_size"
PREPARING_KEYS = "data.", "vocab."


def dotted(recipe: Recipe) -> dict[str, Any]:
    return {
        f"{name}.{key}": value
        for name in SECTIONS
        for key, value in vars(getattr(recipe, name)).items()
    }


def with_settings(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    for key, value in changes.items():
        section, _, name = key.partition(".")
        recipe = replace(recipe, **{section: replace(getattr(recipe, section), **{name: value})})
    return recipe
