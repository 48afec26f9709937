"""The planning choices that an objective may override, with their defaults."""

import math
from typing import Any

from lmkiln.config.recipe import ModelSettings, Recipe
from lmkiln.models.family import ModelConfig
from lmkiln.planning import sizing
from lmkiln.planning.dataset_size import DatasetSize, EstimatedSize


class PlanningDefaults:
    fills_context = False  # Whether all sequences have one length, which compiles quickly.
    takes_sparse_embeddings = False
    repeats_micro_batches = False  # Whether all but the first of a step are computed twice.
    adapts_dropout = False  # Whether the dropout that `dropout` gives is only a ceiling.
    is_regularised = False  # Whether many epochs are safe without dropout.
    feed_forward_ratio: int | None = None  # To a new model's width. By default the family's.
    muon_lr = 0.02
    tuning_lr = 0.06  # AdamW's times the width, where all of a trained model's weights are tuned.
    head_lr_ratio = 0.4  # To Muon's, at a width of 96.
    embedding_decay = 0.0  # Of a new model under Muon: by what factor of e an epoch shrinks them.
    hastens_short_runs = False  # Whether a new model's learning rate rises as its steps get fewer.

    def task_settings(self, recipe: Recipe, epochs: float, is_word_list: bool) -> dict[str, Any]:
        """For those of the objective's own settings that the user leaves unset."""
        return {}

    def shape(self, tokens: float, corpus_tokens: float) -> tuple[int, int]:
        """Layers and width, for a run over `tokens`."""
        return sizing.shape(tokens, corpus_tokens)

    def context(self, tokens: float, corpus_tokens: float, has_induction_heads: bool) -> int:
        return sizing.context(tokens, corpus_tokens, has_induction_heads)

    def dropout(self, epochs: float) -> float:
        return 0.0

    def sparse_rates(self, epochs: float) -> tuple[float, float]:
        """Of sparse embeddings: the learning rate, and the weight decay summed over the run.

        Under Adagrad (Duchi et al., 2011) an embedding moves by the square root of its number of
        updates. So these regularise alike at any number of epochs.
        """
        return 0.6 / math.sqrt(max(1, epochs)), 3 * min(1, epochs)

    def batch_size(
        self,
        given: int | None,
        tokens: float,
        corpus_tokens: float,
        train: DatasetSize,
        config: ModelConfig,
    ) -> int:
        doubled = config.has_induction_heads and config.vocab_size >= sizing.MANY_TOKENS
        sequence_tokens = train.sequence_tokens(config.context)
        return given or sizing.batch_size(tokens, corpus_tokens, sequence_tokens, doubled)

    def fewest_in_a_step(self, train: DatasetSize, context: int) -> int:
        """Examples, unless the user gives a batch size."""
        return 1

    def estimated_size(self, tokens: float) -> DatasetSize:
        """The dataset's size, estimated before there is a tokenizer."""
        return EstimatedSize(tokens)

    def model_fields(self, settings: ModelSettings, found: dict[str, Any]) -> dict[str, Any]:
        """The config fields that the objective decides, given those `found` in a config.json."""
        return {}

    def completed(self, config: ModelConfig, train: DatasetSize) -> ModelConfig:
        """Adds the config fields that record facts about the training data."""
        return config
