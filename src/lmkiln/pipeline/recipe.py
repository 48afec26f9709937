"""A recipe: every setting of a run. Each layer overrides the one before: the built-in recipe, the
user's file, the flags, `--set`.
"""

import operator
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from importlib import resources
from pathlib import Path
from typing import Any, Literal, TypedDict

from lmkiln import settings
from lmkiln.errors import UserError, suggest
from lmkiln.files import read_json
from lmkiln.readers.config import Reading
from lmkiln.readers.paths import Data
from lmkiln.settings import BelowOne, Count, Positive, Word
from lmkiln.train.config import (
    Budget,
    CheckpointSettings,
    OptimizerSettings,
    ScheduleSettings,
    TrainSettings,
)

DEFAULT = "causal"
RECORD = "run"  # The table of a run's config.toml that holds facts instead of settings.

FLAGS = {
    "steps": "budget.steps",
    "epochs": "budget.epochs",
    "tokens": "budget.tokens",
    "minutes": "budget.minutes",
    "deduplicate": "data.deduplicate",
    "weights": "data.weights",
    "vocab": "vocab.kind",
    "vocab_size": "vocab.size",
    "separator": "vocab.separator",
    "add_tokens": "vocab.add",
    "from_": "model.start",
    "model_config": "model.config",
    "context": "model.context",
    "dropout": "model.dropout",
    "batch_size": "train.batch_size",
    "seed": "train.seed",
    "precision": "train.precision",
    "devices": "train.devices",
    "lr": "optimizer.lr",
    "save_every": "checkpoint.every",
}


class ReadingFlags(TypedDict, total=False):
    """The keywords of every function that reads data."""

    text_field: str
    input_field: str
    output_field: str
    encoding: str | Sequence[str]
    documents: str
    format: str
    header: bool
    skip_bad: bool


class TrainFlags(ReadingFlags, total=False):
    """The keywords of `pretrain` and `plan`. None leaves one unset."""

    steps: int | None
    epochs: float | None
    tokens: int | None
    minutes: float | None
    deduplicate: bool | None
    weights: Sequence[float] | None
    vocab: Data | None
    vocab_size: int | None
    separator: str | None
    add_tokens: Sequence[str] | None
    from_: str | os.PathLike[str] | None
    model_config: str | os.PathLike[str] | None
    context: int | None
    batch_size: int | None
    lr: float | None
    dropout: float | None
    seed: int | None
    precision: str | None
    devices: int | None
    save_every: int | None
    set: Mapping[str, Any] | None


@dataclass(frozen=True)
class DataSettings(Reading):
    held_out: BelowOne | None = None
    """The share to validate on, without `--val`. Unset, at most a tenth; 0 is no validation."""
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
    """`bpe`, `char`, `unigram` or `words` to build one; or where to load one from."""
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
    """Of an input or output that is longer than the context. Unset, its beginning is kept."""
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


Layer = dict[str, tuple[Any, str]]  # For each dotted key, its value and where it was set.


def read_recipe(
    name: str | os.PathLike[str],
    flags: Mapping[str, Any],
    overrides: Mapping[str, Any],
    reading: ReadingFlags | None = None,
) -> Recipe:
    """`flags` are keyword arguments, of which None is unset. `overrides` have dotted keys."""
    _check_keywords(reading or {}, ReadingFlags.__optional_keys__)
    given: Layer = {
        FLAGS.get(key, f"data.{key}"): (
            read_json(Path(value)) if key == "model_config" else value,
            settings.flag(key),
        )
        for key, value in {**flags, **(reading or {})}.items()
        if value is not None
    }
    given |= {key: (value, f"--set {key}") for key, value in overrides.items()}
    return merge([_read_file(DEFAULT), _read_file(os.fspath(name)), given])


def read_flags(name: str | os.PathLike[str], flags: TrainFlags) -> Recipe:
    _check_keywords(flags, TrainFlags.__optional_keys__)
    return read_recipe(name, {**flags, "set": None}, flags.get("set") or {})


def _check_keywords(given: Iterable[str], known: frozenset[str]) -> None:
    if unknown := min(set(given) - known, default=None):
        advice = suggest(unknown, known)
        raise TypeError(f"got an unexpected keyword argument {unknown!r}. {advice}")


def recipe_from_tables(tables: Mapping[str, Any], source: str) -> Recipe:
    return merge([_layer(tables, source)])


def merge(layers: Iterable[Layer]) -> Recipe:
    merged: Layer = {}
    for layer in layers:
        if budgets := [where for key, (_, where) in layer.items() if _is_budget(key)]:
            if len(budgets) > 1:
                raise UserError(f"{' and '.join(budgets)}: give only one budget.")
            merged = {key: entry for key, entry in merged.items() if not _is_budget(key)}
        if "model.start" in layer:  # It brings its own architecture.
            merged.pop("model.config", None)
        merged |= layer
    tables: dict[str, Any] = {}
    for key, (value, where) in merged.items():
        settings.check_key(Recipe, key, where)
        section, _, setting = key.partition(".")
        tables.setdefault(section, {})[setting] = _without_nulls(value)
    recipe = settings.decode(Recipe, tables, where=lambda key: merged[key][1])
    if not any(vars(recipe.budget).values()):
        raise UserError("The budget is unset. Give steps, epochs, tokens or minutes.")
    if recipe.task.name != "seq2seq" and (recipe.data.input_field or recipe.data.output_field):
        raise UserError("--input-field and --output-field are for rows. Pass --recipe seq2seq too.")
    if recipe.task.name != "similarity" and (recipe.tables.traits or recipe.task.generation):
        raise UserError("tables.traits and task.generation are for --recipe similarity.")
    if recipe.vocab.separator and "\n" in recipe.vocab.separator:
        raise UserError("--separator: a line end always separates words. Name something else.")
    if recipe.schedule.units == "run" and (recipe.schedule.warmup or 0) > 1:
        raise UserError(
            f"{merged['schedule.warmup'][1]}: expected a share of the run, from 0 to 1. "
            'To count in steps, set schedule.unit to "steps".'
        )
    return recipe


def dotted(recipe: Recipe) -> dict[str, Any]:
    return {key: operator.attrgetter(key)(recipe) for key in settings.keys(Recipe)}


def with_settings(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    for key, value in changes.items():
        section, _, setting = key.partition(".")
        recipe = replace(recipe, **{section: replace(getattr(recipe, section), **{setting: value})})
    return recipe


def _without_nulls(value: Any) -> Any:
    """A config.json has them, and TOML cannot."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and None in value:
        return [item for item in value if item is not None]
    return value


def parse_override(text: str) -> tuple[str, Any]:
    """`section.key=value`, where the value is TOML or else a bare word."""
    key, found, value = text.partition("=")
    if not found:
        raise UserError(f"--set {text}: expected section.key=value, as in model.layers=4.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()


def _is_budget(key: str) -> bool:
    return key.startswith("budget.") and key in FLAGS.values()


def _read_file(name: str) -> Layer:
    folder = resources.files(__package__) / "recipes"
    built_in = {entry.name.removesuffix(".toml"): entry for entry in folder.iterdir()}
    if name not in built_in and not os.path.isfile(name):
        raise UserError(f"--recipe {name}: no such recipe or file. {suggest(name, built_in)}")
    try:
        tables = tomllib.loads(built_in.get(name, Path(name)).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{name}: cannot be read as TOML ({error}).") from error
    if isinstance(record := tables.get(RECORD), dict) and "format" in record:
        del tables[RECORD]
    return _layer(tables, name)


def _layer(tables: Mapping[str, Any], source: str) -> Layer:
    return {key: (value, f"{source}, {key}") for key, value in _flatten(tables)}


def _flatten(tables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for section, table in tables.items():
        if isinstance(table, dict):
            yield from ((f"{section}.{key}", value) for key, value in table.items())
        else:
            yield section, table
