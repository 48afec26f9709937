"""Recommendation: the loss is the mean of -log p(item[t] | item[<t]) over each user's history.

As in SASRec (Kang and McAuley, 2018), a decoder with tied embeddings predicts every item of a
history in one pass. The loss is a softmax, as in Klenitskiy and Vasilev (2023).
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lmkiln.config.generation import Search
from lmkiln.config.plan import Plan
from lmkiln.config.recipe import ModelSettings, Recipe, TaskSettings, with_settings
from lmkiln.data.events.histories import EventLog
from lmkiln.data.store.store import TokenStore
from lmkiln.errors import UserError
from lmkiln.evaluation.ranking import NEGATIVES, RANKS
from lmkiln.infer.reading import DecoderLM
from lmkiln.models.family import ModelConfig
from lmkiln.objectives.cross_entropy import CrossEntropy
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel, Objective, Training
from lmkiln.objectives.recommend.batches import (
    HistorySize,
    LastItems,
    LastItemSize,
    ShuffledWindows,
)
from lmkiln.objectives.recommend.recommender import Recommender, barred_ids
from lmkiln.objectives.recommend.scoring import EventScorer
from lmkiln.objectives.recommend.validation import RankingHead, RankingTask
from lmkiln.planning.dataset_size import DatasetSize
from lmkiln.readers.events import item_id, with_trained_fields
from lmkiln.readers.fields import plain
from lmkiln.readers.rows import Rows
from lmkiln.train.batches import SeekableBatches
from lmkiln.train.distributed.ranks import Ranks

_CONTEXTS = 16, 256


class Recommend(Objective[TaskSettings]):
    head = RankingHead
    use = "This model recommends items. Use lmkiln predict or lmkiln eval, on an event table."
    usual_top_k = RANKS
    takes_sparse_embeddings = True
    is_regularised = True
    embedding_decay = 1.5

    def dropout(self, epochs: float) -> float:
        """Each doubling of the epochs adds 0.1, up to SASRec's value for sparse data."""
        return round(min(0.5, max(0.0, 0.1 * math.log2(epochs))), 2)

    def sparse_rates(self, epochs: float) -> tuple[float, float]:
        """Most items are rare. What one epoch memorises of them should fade by the next."""
        return 1.2, self.embedding_decay * epochs

    def size(self, store: TokenStore, split: str) -> DatasetSize:
        histories = store.splits[split]
        return HistorySize(histories) if split == "train" else LastItemSize(histories.documents)

    def model_fields(self, settings: ModelSettings, found: dict[str, Any]) -> dict[str, Any]:
        is_described = settings.config is not None
        return super().model_fields(settings, found) | ({} if is_described else {"tied": True})

    def fields_from_data(
        self, recipe: Recipe, fixed: dict[str, Any], store: TokenStore
    ) -> dict[str, Any]:
        """Unless it is set, the context holds the whole history of nearly all users."""
        if "context" in fixed:
            return {}
        ends = store.splits["train"].ends
        assert ends is not None
        usual = np.quantile(np.diff(ends, prepend=0), 0.99)
        return {"context": int(np.clip(2 ** math.ceil(math.log2(usual)), *_CONTEXTS))}

    def training(self, plan: Plan, model: DecoderLM, store: TokenStore, ranks: Ranks) -> Training:
        config, size = model.config, plan.train.batch_size
        train, held = store.splits["train"], store.splits.get("validation")
        windows = ShuffledWindows(train, config.context, plan.train.seed)
        batches = SeekableBatches(windows, size, ranks)
        if held is None:
            return Training(CrossEntropy(), batches, None)
        lasts = LastItems(held, config.context, plan.validation_rows)
        ranking = RankingTask(train, config.vocab_size, barred_ids(config, store.tokenizer))
        return Training(CrossEntropy(), batches, SeekableBatches(lasts, size, ranks), ranking)

    def describe_data(
        self, plan: Plan, config: ModelConfig, store: TokenStore, training: Training
    ) -> dict[str, str]:
        train, held = store.splits["train"], store.splits.get("validation")
        lines = {"Data": f"{len(train):,} events of {train.documents:,} users"}
        if held is not None:
            who = "in --val" if store.given_validation else "who came last"
            lines["Held out"] = f"the last event of the {held.documents:,} user(s) {who}"
        return lines

    def predict(self, loaded: LoadedModel, rows: Rows, search: Search) -> Iterator[dict[str, Any]]:
        if rows.key_field and plain(rows.key_field) != "user":
            raise UserError("--key-field: each result has its user. Name that with --user-field.")
        recommender = Recommender(loaded, loaded.model.config.context)
        return recommender.for_each_user(EventLog(rows.corpus), search)

    def recommend(
        self, loaded: LoadedModel, items: list[Any], search: Search
    ) -> list[dict[str, Any]]:
        recommender = Recommender(loaded, loaded.model.config.context)
        ids = recommender.items.find([item_id(item) for item in items]).astype(np.int64)
        (top,) = recommender.tops(recommender.known(ids, np.array([len(ids)])), search)
        recommender.tell_unknown()
        return top

    def evaluate(self, loaded: LoadedModel, request: EvalRequest) -> dict[str, Any]:
        if replace(request.search, exclude_input=False) != Search():
            raise UserError("--beams and --max-tokens are not for a model of items.")
        request.check_context(loaded.model.backbone.config.positions)
        # A train.csv beside a test.csv has the histories.
        request = replace(
            request, recipe=with_settings(request.recipe, {"data.named_splits": False})
        )
        scorer = EventScorer(
            Recommender(loaded, request.context or loaded.model.config.context),
            EventLog(with_trained_fields(request.corpus("records"), request.trained_reading)),
            request.seen,
            excludes_own=request.search.exclude_input,
            negatives=request.pool_size - 1 if request.pool_size else NEGATIVES,
        )
        return scorer.scores()
