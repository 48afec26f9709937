"""What `classify` and `embed` share: rows of a few texts, their context and their batches."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic

import numpy as np

from lmkiln.config.plan import Plan
from lmkiln.config.recipe import Recipe
from lmkiln.data.counts import Counts
from lmkiln.data.schemas.texts import LABELS, TEXTS, LabelledTexts
from lmkiln.data.store.index import read_index
from lmkiln.data.store.store import Tokens, TokenStore
from lmkiln.errors import UserError
from lmkiln.models.family import ModelConfig
from lmkiln.models.model import Model
from lmkiln.models.table import allowed_context
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel, Objective, Settings
from lmkiln.objectives.ordered import (
    Numbers,
    RaggedBatches,
    Stored,
    StoredSize,
    ragged_batches,
)
from lmkiln.readers.passages import Ids
from lmkiln.readers.rows import Row
from lmkiln.readers.text_rows import TextRows
from lmkiln.terminal import warn
from lmkiln.tokenizer.framing import Template
from lmkiln.train.batches import Batch
from lmkiln.train.distributed.ranks import Ranks

_LONGEST_CONTEXT = 512  # That is chosen for the data's sake.
_DESCRIBED = 2**16  # Examples whose lengths are told.


@dataclass(frozen=True)
class StoredTexts(Stored[Batch]):
    template: Template
    filler: int  # As in `input_of`.

    @property
    def columns(self) -> list[Tokens]:
        return [self.split, *(self.split.columns[x] for x in TEXTS if x in self.split.columns)]

    def texts(self, numbers: Numbers) -> list[tuple[Ids, ...]]:
        """Those of each example, without the EOS that they are stored with."""
        columns = ([ids[:-1] for ids in column.sequences(numbers)] for column in self.columns)
        return list(zip(*columns, strict=True))

    def text_lengths(self, numbers: Numbers) -> Numbers:
        """[texts, N]"""
        spans = (column.spans(numbers) for column in self.columns)
        return np.array([ends - starts - 1 for starts, ends in spans])

    @property
    def values(self) -> Tokens | None:
        """The examples' labels or scores, if they have any."""
        return self.split.columns.get(LABELS)


class SentenceObjective(Objective[Settings], Generic[Settings, Batch]):
    schema: ClassVar[LabelledTexts]
    muon_lr = 0.003

    @abstractmethod
    def stored(
        self, store: TokenStore, split: str, config: ModelConfig | None
    ) -> StoredTexts[Batch]:
        """Without a `config`, it serves only for sizes."""

    def size(self, store: TokenStore, split: str) -> StoredSize:
        return StoredSize(self.stored(store, split, None))

    def dropout(self, epochs: float) -> float:
        return 0.1 * (epochs > 1)

    def fields_from_data(
        self, recipe: Recipe, fixed: dict[str, Any], store: TokenStore
    ) -> dict[str, Any]:
        """The context is a limit, and not a length: it costs nothing where texts are short."""
        index = read_index(store.folder)
        fields: dict[str, Any] = {"input_field": index.input_field}
        fields["output_field"] = index.output_field
        if recipe.model.context is None and not (fixed.get("pooling") and recipe.model.start):
            longest = self.size(store, "train").longest_output(_LONGEST_CONTEXT // 2)
            wanted = max(2 ** math.ceil(math.log2(2 * longest)), fixed.get("context", 0))
            fields["context"] = allowed_context(wanted, recipe.model.config)
        return fields

    def check_model(self, config: ModelConfig, store: TokenStore) -> None:
        stored = self.stored(store, "train", config)
        if config.context < stored.template.marks(2) + 2:
            raise UserError(f"A context of {config.context} has no room for a text. Raise it.")
        config.check_padding(store.tokenizer.pad_id)

    def transform(self, plan: Plan, model: Model[Any, Any], store: TokenStore) -> None:
        """Tuning gains nothing from the embeddings, which are often most of a small encoder."""
        is_same = plan.vocab.kind in ("bpe", "auto") and not plan.vocab.add
        if plan.model.start and is_same and self.settings.frozen_embeddings:  # type: ignore[attr-defined]
            model.backbone.embedding.requires_grad_(False)

    def batches(
        self, plan: Plan, store: TokenStore, config: ModelConfig, ranks: Ranks
    ) -> tuple[RaggedBatches[Batch], RaggedBatches[Batch] | None]:
        """For training, and for validation."""
        return ragged_batches(
            plan, store, lambda x: self.stored(store, x, config), config.context, ranks
        )

    def described(self, store: TokenStore, config: ModelConfig, what: str) -> dict[str, str]:
        stored = self.stored(store, "train", config)
        lengths = stored.lengths(stored.spaced(_DESCRIBED))
        truncated = (lengths.max(0) > config.context).mean()
        mean = lengths.clip(max=config.context).sum(0).mean()
        fields = " → ".join(filter(None, [config.input_field, config.output_field]))
        cut = f"{truncated:.1%} of them, to the context of {config.context:,} tokens"
        return {
            "Data": f"{len(stored):,} {what} of {mean:.1f} tokens on average",
            "Fields": fields.replace(",", ", "),
            "Truncated": cut if truncated else "",
        }

    def source_epochs(self, plan: Plan, store: TokenStore, tokens: int) -> list[tuple[str, float]]:
        return self.stored(store, "train", None).source_epochs(plan)

    def scored_rows(self, loaded: LoadedModel, request: EvalRequest) -> TextRows:
        request.refuse_search()
        request.refuse_pool_size()
        request.check_context(vars(loaded.model.config)["positions"])
        rows = self.schema.rows(request.corpus("records"))
        return replace(rows, remembered=request.trained_fields)


def told(rows: TextRows) -> Iterator[Row]:
    """At their end, the user is told of any that were skipped."""
    counts = Counts()
    yield from counts.count_rows(rows)
    for notice in counts.notices:
        warn(notice)
