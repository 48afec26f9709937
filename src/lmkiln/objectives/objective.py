"""What an objective is: its data's size, its loss, and what can be done with its models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, TypeVar

from torch import Tensor

from lmkiln.config.generation import Sampling, Search
from lmkiln.config.plan import Plan
from lmkiln.config.recipe import ModelSettings, Recipe, TaskSettings
from lmkiln.data.store.store import TokenStore
from lmkiln.errors import UserError
from lmkiln.infer.chat import Chat
from lmkiln.infer.generation import Generation
from lmkiln.infer.top_words import TopWords, WordIndex, can_index, exact_top_words
from lmkiln.models.family import ModelConfig
from lmkiln.models.heads import Head
from lmkiln.models.model import Model
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.planning.dataset_size import DatasetSize
from lmkiln.planning.defaults import PlanningDefaults
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.rows import Rows
from lmkiln.reports.labels import LabelReport
from lmkiln.tokenizer.chat import ChatTemplate
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.train.backend import Backend
from lmkiln.train.batches import Batches
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.progress import Criterion
from lmkiln.train.task import Task

if TYPE_CHECKING:
    from lmkiln.asm.extraction import Extractor
    from lmkiln.objectives.similarity.embedder import Embedder
    from lmkiln.objectives.tuning.reference import Reference

Settings = TypeVar("Settings", bound=TaskSettings)


@dataclass(frozen=True)
class Calibration:
    """What is measured on the finished model, and saved in its config."""

    fields: Callable[["LoadedModel"], dict[str, Any]]
    steps: float  # What it costs, in training steps.


@dataclass(frozen=True)
class Training:
    """What an objective gives the training loop."""

    task: Task[Any]
    batches: Batches[Any]
    validation: Batches[Any] | None
    validation_task: Task[Any] | None = None  # By default `task`.
    write_sample: Callable[[int], str] | None = None  # For the report, of so many new tokens.
    samples_before_and_after: bool = False  # Otherwise after each quarter of the run.
    reference: "Reference | None" = None  # What must be computed from the initial weights.
    criterion: Criterion = field(default_factory=Criterion)
    calibration: Calibration | None = None
    fit_head: Callable[[Backend], None] | None = None  # A new one, before the first step.
    label_report: Callable[[], LabelReport] | None = None  # Of the latest validation.


@dataclass(frozen=True)
class LoadedModel:
    model: Model[Any, Any]
    tokenizer: Tokenizer
    backend: Backend
    _indexes: list[WordIndex] = field(default_factory=list, init=False)

    @cached_property
    def end_ids(self) -> list[int]:
        """The stop ids, and those with which a chat template ends a reply, if it works."""
        with suppress(UserError):
            return ChatTemplate(self.tokenizer).end_ids
        return self.tokenizer.stop_ids

    def top_words(self, is_exact: bool, queries: Callable[[], Tensor]) -> TopWords:
        """Through an index where that pays, which is opened once. `queries` are as it takes."""
        weight = self.model.head.output.weight
        if not (is_exact or self._indexes) and can_index(weight):
            self._indexes.append(WordIndex(weight, queries))
        return self._indexes[0] if self._indexes and not is_exact else exact_top_words(weight)


class Objective(PlanningDefaults, ABC, Generic[Settings]):
    """`size` and `training` are the only methods that a subclass must write."""

    head: ClassVar[type[Head] | None] = None  # By default the family's usual one.
    use: ClassVar[str] = "This model cannot do that."  # The error for a command that it lacks.
    usual_top_k: int | None = None  # If `predict` always gives a ranking.
    eval_flags: ClassVar[Collection[str]] = ()  # Those of `Scoring` that only some objectives take.
    trains_spare_ids = False  # Whether it uses a vocabulary that is larger than the tokenizer's.

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def size(self, store: TokenStore, split: str) -> DatasetSize: ...

    @abstractmethod
    def training(
        self, plan: Plan, model: Model[Any, Any], store: TokenStore, ranks: Ranks
    ) -> Training: ...

    def model_fields(self, settings: ModelSettings, found: dict[str, Any]) -> dict[str, Any]:
        """A base model's head may be of another objective."""
        return {
            "objective": self.settings.name,
            "labels": (),
            "problem_type": None,
            "pooling": None,
        }

    def fields_from_data(
        self, recipe: Recipe, fixed: dict[str, Any], store: TokenStore
    ) -> dict[str, Any]:
        """The model config's fields that follow from the data, given those already `fixed`."""
        return {}

    def check_data(self, recipe: Recipe, store: TokenStore) -> None:
        """Refuses data that it cannot train on."""

    def check_model(self, config: ModelConfig, store: TokenStore) -> None:
        """Refuses a model that it cannot train on this data."""

    def transform(self, plan: Plan, model: Model[Any, Any], store: TokenStore) -> None:
        """May change how a new model's modules are trained."""

    def end_ids(self, store: TokenStore) -> list[int]:
        """The tokens with which it teaches the model to stop, which a base may never have seen."""
        return []

    def describe_data(
        self, plan: Plan, config: ModelConfig, store: TokenStore, training: Training
    ) -> dict[str, str]:
        """Lines for the user before the run, by label. They go into the model card too."""
        train = store.splits["train"]
        density = f", {train.bytes / len(train):.2f} bytes a token" if train.bytes else ""
        return {"Data": f"{len(train):,} tokens in {train.documents:,} document(s){density}"}

    def source_epochs(self, plan: Plan, store: TokenStore, tokens: int) -> list[tuple[str, float]]:
        """For each weighted source: its size, and its epochs if it had all the `tokens`."""
        sizes = map(len, store.splits["train"].by_source())
        return [(f"{size:,} tokens", tokens / size) for size in sizes]

    def evaluate(self, loaded: LoadedModel, request: EvalRequest) -> dict[str, Any]:
        self._refuse()

    def generate(self, loaded: LoadedModel, prompt: str, sampling: Sampling) -> Generation:
        self._refuse()

    def rows_to_predict(self, loaded: LoadedModel, corpus: Corpus) -> Rows | None:
        """By default those of its schema, if that has an input and an output."""
        return None

    def predict(self, loaded: LoadedModel, rows: Rows, search: Search) -> Iterator[dict[str, Any]]:
        self._refuse()

    def recommend(
        self, loaded: LoadedModel, items: list[Any], search: Search
    ) -> list[dict[str, Any]]:
        raise UserError("Only a model that was trained on an event table recommends. Use predict.")

    def chat(
        self, loaded: LoadedModel, system: str | None, sampling: Sampling, context: int | None
    ) -> Chat:
        raise UserError("Only a decoder can chat. Use lmkiln predict or lmkiln eval.")

    def embedder(self, loaded: LoadedModel, extractor: "Extractor") -> "Embedder":
        raise UserError("This is no model of functions. Train one with --recipe similarity.")

    def _refuse(self) -> NoReturn:
        raise UserError(self.use)
