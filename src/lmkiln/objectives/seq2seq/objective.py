"""Sequence to sequence: the loss is the mean of -log p(y[t] | y[<t], x) over output tokens."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from lmkiln.config.plan import Plan
from lmkiln.config.recipe import ModelSettings, Recipe
from lmkiln.data.split.seen import read_seen
from lmkiln.data.split.units import row_units
from lmkiln.data.store.index import read_index
from lmkiln.data.store.store import TokenStore
from lmkiln.infer.beams import Seq2SeqLM
from lmkiln.models.encoder_decoder import EncoderDecoderConfig
from lmkiln.models.family import Lengths, ModelConfig
from lmkiln.objectives.cross_entropy import CrossEntropy, check_targets_known
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel, Training
from lmkiln.objectives.questions.answers import pair_answer_scores
from lmkiln.objectives.questions.shots import SHOT_FLAGS
from lmkiln.objectives.seq2seq.batches import OrderedRows, PairBatches, ShuffledRows, TokenPairs
from lmkiln.objectives.seq2seq.encoder_decoder import (
    EncoderDecoderObjective,
    sample_writer,
)
from lmkiln.objectives.seq2seq.predictor import Predictor
from lmkiln.objectives.seq2seq.scoring import score_rows
from lmkiln.objectives.seq2seq.settings import PairSettings
from lmkiln.planning.dataset_size import DatasetSize
from lmkiln.readers.conversations import PairRows, with_fields_first
from lmkiln.train.distributed.ranks import Ranks

_LONGEST_CONTEXT = 4096  # Up to this, the context grows to fit the inputs and the outputs.
_SAMPLE_PAIRS = 2**16
_LONG_MICRO_BATCH = 1.5  # Over the mean. One that is longer is split.


class PairSize(DatasetSize):
    def __init__(self, pairs: TokenPairs) -> None:
        self._count = len(pairs)
        self._sample = pairs.lengths(np.arange(0, len(pairs), 1 + len(pairs) // _SAMPLE_PAIRS))

    def tokens(self, context: int | None = None) -> float:
        return self._count * float(self._sample.clip(max=context or 2**62).sum(0).mean())

    def sequences(self, context: int) -> int:
        return self._count

    def lengths(self, context: int) -> Lengths:
        return Lengths(*self._sample.clip(max=context).mean(1).tolist())

    def longest_output(self, context: int) -> int:
        return int(self._sample[1].max())


class Seq2Seq(EncoderDecoderObjective[PairSettings]):
    embedding_decay = 0.5
    eval_flags = SHOT_FLAGS

    def task_settings(self, recipe: Recipe, epochs: float, is_word_list: bool) -> dict[str, Any]:
        """Only a new model of text needs these, and only on data that it sees many times."""
        strength = min(1, max(0, math.log2(epochs / 2) / 3))  # From 2 epochs to 16.
        chosen = 0.0 if recipe.model.start or is_word_list else round(0.1 * strength, 2)
        return {"label_smoothing": chosen, "word_dropout": chosen}

    def transform(self, plan: Plan, model: Seq2SeqLM, store: TokenStore) -> None:
        model.head.output.softmax.label_smoothing = self.settings.label_smoothing or 0.0

    def size(self, store: TokenStore, split: str) -> PairSize:
        return PairSize(TokenPairs.of(store.splits[split]))

    def model_fields(self, settings: ModelSettings, found: dict[str, Any]) -> dict[str, Any]:
        """The context is a limit, and not a length: the pairs have their own."""
        is_own = found.get("objective") == self.settings.name
        context = found["context"] if is_own else EncoderDecoderConfig.context
        return super().model_fields(settings, found) | {"context": context}

    def fields_from_data(
        self, recipe: Recipe, fixed: dict[str, Any], store: TokenStore
    ) -> dict[str, Any]:
        """Unless they are set, the context fits the pairs, and a history keeps its end."""
        fields = super().fields_from_data(recipe, fixed, store)
        if recipe.model.context is None and self.settings.truncation is None:
            sides = (side for x in store.splits.values() for side in TokenPairs.of(x).sides())
            longest = max(side.longest() for side in sides)
            fitting = min(_LONGEST_CONTEXT, 2 ** math.ceil(math.log2(longest)))
            fields["context"] = max(fixed["context"], fitting)
        index = read_index(store.folder)
        named = {"input_field": index.input_field, "output_field": index.output_field}
        fields |= {key: name for key, name in named.items() if name}
        seen = read_seen(store.folder)
        if seen and seen.shape.history and not fixed.get("truncation"):
            fields["truncation"] = "keep_last"
        return fields

    def check_data(self, recipe: Recipe, store: TokenStore) -> None:
        check_targets_known(store)

    def training(self, plan: Plan, model: Seq2SeqLM, store: TokenStore, ranks: Ranks) -> Training:
        config = model.backbone.config
        size = plan.train.batch_size
        pairs = TokenPairs.of(store.splits["train"])
        usual = _LONG_MICRO_BATCH * PairSize(pairs).sequence_tokens(config.context)
        hidden = self.settings.word_dropout or 0.0
        shuffled = ShuffledRows(pairs, config, plan.train.seed, store.weights, hidden)
        batches = PairBatches(shuffled, size, ranks, usual=usual)
        validation = None
        if "validation" in store.splits:
            held = TokenPairs.of(store.splits["validation"])
            ordered = OrderedRows(held, config, plan.validation_rows)
            validation = PairBatches(ordered, size, ranks, usual=usual)
        write = sample_writer(model, store.tokenizer, (validation or batches).examples)
        is_tuned = plan.model.start is not None
        return Training(
            CrossEntropy(),
            batches,
            validation,
            write_sample=write,
            samples_before_and_after=is_tuned,
        )

    def describe_data(
        self, plan: Plan, config: ModelConfig, store: TokenStore, training: Training
    ) -> dict[str, str]:
        pairs = TokenPairs.of(store.splits["train"])
        lines = {"Data": f"{len(pairs):,} examples"}
        for name, side in zip(("Inputs", "Outputs"), pairs.sides(), strict=True):
            assert side.ends is not None
            truncated = (np.diff(side.ends, prepend=0) > config.context).mean()
            lines[name] = (
                f"{len(side) / len(pairs):.1f} tokens on average, "
                f"{side.unknown / max(1, len(side)):.2%} unknown, {truncated:.2%} truncated"
            )
        return lines

    def source_epochs(self, plan: Plan, store: TokenStore, tokens: int) -> list[tuple[str, float]]:
        sizes = np.diff(TokenPairs.of(store.splits["train"]).source_ends(), prepend=0).tolist()
        return [(f"{size:,} examples", plan.steps * plan.train.batch_size / size) for size in sizes]

    def evaluate(self, loaded: LoadedModel, request: EvalRequest) -> dict[str, Any]:
        request.refuse_pool_size()
        config, seen = loaded.model.config, request.seen
        pairs = PairRows(request.corpus("records"))
        rows = with_fields_first(pairs, config.input_field, config.output_field)
        if request.scoring.shots:
            return pair_answer_scores(loaded, request, rows)
        search = replace(request.search, exact=True)
        scores = score_rows(Predictor.of(loaded, search, request.context), rows, request.samples)
        return scores | {"trained_fraction": seen.fraction(row_units(rows, seen.shape))}
