"""Masked language modelling: the mean of -log p(x[t] | the rest), over the masked tokens."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lmkiln.config.generation import Search
from lmkiln.config.plan import Plan
from lmkiln.config.recipe import Recipe
from lmkiln.data.store.store import Tokens, TokenStore
from lmkiln.errors import UserError
from lmkiln.evaluation.token_loss import perplexity
from lmkiln.models.encoder_heads import MaskedLMHead
from lmkiln.models.family import Lengths, ModelConfig
from lmkiln.models.model import Model
from lmkiln.objectives.cross_entropy import CrossEntropy, TokenBatch
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.mlm.filling import fill_masks
from lmkiln.objectives.mlm.masking import USUAL_MASKING, MaskedWindows, mask_id
from lmkiln.objectives.mlm.settings import MaskSettings
from lmkiln.objectives.objective import LoadedModel, Training
from lmkiln.objectives.text.documents import DocumentWindows
from lmkiln.objectives.text.objective import TextObjective
from lmkiln.objectives.text.windows import training_windows
from lmkiln.ops.shards import edited_whole
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.rows import Rows
from lmkiln.readers.text_rows import TextRows
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.train.backend import Backend
from lmkiln.train.batches import SeekableBatches
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.progress import Criterion
from lmkiln.train.task import Counts

_COUNTED_TOKENS, _COUNTED_RUN = 2**22, 2**14
_MARKS = 2  # Round a window.
_NEW_MODELS_MASKING = 0.3  # As in ModernBERT (Warner et al., 2024).


class MaskedTask(CrossEntropy):
    def counts(self, batch: TokenBatch) -> Counts:
        return {"targets": len(batch.targets), "tokens": len(batch.inputs.ids)}


def _start_at_frequencies(model: Model[Any, MaskedLMHead], tokens: Tokens, _: Backend) -> None:
    """The head's bias begins as the tokens' log-frequencies (Meister et al., 2023). Otherwise the
    first steps teach those to every layer, and undo the heads that attend to neighbours.
    """
    step = 1 + len(tokens.ids) // _COUNTED_TOKENS
    starts = range(0, len(tokens.ids), step * _COUNTED_RUN)
    sample = np.concatenate([tokens.ids[start : start + _COUNTED_RUN] for start in starts])
    log_counts = torch.from_numpy(np.log1p(np.bincount(sample, minlength=model.config.vocab_size)))
    with edited_whole([model.head.output.bias]) as (bias,):
        bias.copy_(log_counts - log_counts.mean())


class MaskedLM(TextObjective[MaskSettings]):
    head = MaskedLMHead
    use = "This model fills in masks. Use lmkiln predict or embed, or finetune it for a task."
    fills_context = False
    takes_sparse_embeddings = False
    is_regularised = True  # Each epoch masks other tokens.
    muon_lr = 0.01

    def lengths(self, window: int) -> Lengths:
        predicted = window * (self.settings.masking or USUAL_MASKING)
        return Lengths(window - predicted, predicted)

    def task_settings(self, recipe: Recipe, epochs: float, is_word_list: bool) -> dict[str, Any]:
        return {"masking": USUAL_MASKING if recipe.model.start else _NEW_MODELS_MASKING}

    def fields_from_data(
        self, recipe: Recipe, fixed: dict[str, Any], store: TokenStore
    ) -> dict[str, Any]:
        return {} if recipe.model.start or "init" in fixed else {"init": "local"}

    def check_model(self, config: ModelConfig, store: TokenStore) -> None:
        super().check_model(config, store)
        if config.context < 2 * _MARKS:
            raise UserError(f"A context of {config.context} has no room for a text. Raise it.")
        mask_id(store.tokenizer)
        config.check_padding(store.tokenizer.pad_id)

    def training(
        self, plan: Plan, model: Model[Any, Any], store: TokenStore, ranks: Ranks
    ) -> Training:
        config, tokenizer = model.config, store.tokenizer
        size, seed = plan.train.batch_size, plan.train.seed
        windows = training_windows(store, config.context - _MARKS, seed)
        examples = MaskedWindows(windows, tokenizer, self.settings.masking or 0.0, seed)
        validation = None
        if held := store.splits.get("validation"):
            scored = self.scored_windows(held, tokenizer, config.context, plan.validation_rows)
            validation = SeekableBatches(MaskedWindows(scored, tokenizer), size, ranks)
        # A grown corpus's old text would outweigh the new, and keep the starting weights.
        best = Criterion(None if store.is_grown and not store.given_validation else "loss")
        batches = SeekableBatches(examples, size, ranks)
        fit_head = functools.partial(_start_at_frequencies, model, store.splits["train"])
        return Training(MaskedTask(), batches, validation, criterion=best, fit_head=fit_head)

    def scored_windows(
        self, tokens: Tokens, tokenizer: Tokenizer, context: int, limit: int = 0
    ) -> DocumentWindows:
        return DocumentWindows(tokens, tokenizer, max(1, context - _MARKS), limit, for_spans=True)

    def scoring(
        self, windows: DocumentWindows, tokenizer: Tokenizer, config: Any
    ) -> tuple[MaskedTask, MaskedWindows]:
        return MaskedTask(), MaskedWindows(windows, tokenizer)

    def with_derived(self, scores: dict[str, Any]) -> dict[str, Any]:
        return {"loss": scores["loss"]} | perplexity(scores) | scores

    def evaluate(self, loaded: LoadedModel, request: EvalRequest) -> dict[str, Any]:
        request.check_context(loaded.model.backbone.config.positions)
        return super().evaluate(loaded, request)

    def rows_to_predict(self, loaded: LoadedModel, corpus: Corpus) -> Rows:
        return TextRows(corpus, counts=range(1, 2))

    def predict(self, loaded: LoadedModel, rows: Rows, search: Search) -> Iterator[dict[str, Any]]:
        if replace(search, top_k=None) != Search():
            raise UserError("Of the flags for decoding, an encoder takes only --top-k.")
        return fill_masks(loaded, rows, search.top_k)
