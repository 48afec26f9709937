"""UniASM (Gu et al., 2022): a contrastive loss over in-batch negatives, and optionally generation.

loss = -log softmax(scale · cos(v[i], v[j]))[partner of i] - log p(partner's tokens | function)
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmkiln.asm.extraction import Extractor
from lmkiln.asm.traits import traits
from lmkiln.config.plan import Plan
from lmkiln.config.recipe import ModelSettings, Recipe
from lmkiln.data.schemas.functions import reads_features
from lmkiln.data.store.store import Tokens, TokenStore
from lmkiln.errors import UserError
from lmkiln.models.encoder_heads import PreTrainingHead
from lmkiln.models.family import Lengths, ModelConfig
from lmkiln.models.model import Model
from lmkiln.objectives.cross_entropy import check_targets_known
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel, Objective, Training
from lmkiln.objectives.similarity.batches import FunctionBatches, FunctionRows, longest_function
from lmkiln.objectives.similarity.calibration import calibration_on
from lmkiln.objectives.similarity.embedder import Embedder
from lmkiln.objectives.similarity.loss import SimilarityTask
from lmkiln.objectives.similarity.scoring import score_functions
from lmkiln.objectives.similarity.settings import SimilaritySettings
from lmkiln.ops.mixing import Mixing
from lmkiln.planning import sizing
from lmkiln.planning.dataset_size import DatasetSize
from lmkiln.terminal import warn
from lmkiln.tokenizer.instructions import checked
from lmkiln.train.distributed.ranks import Ranks

_CONTEXT = 512
# Layers and width, for up to so many tokens. Width counts for more than depth.
_SHAPES = {5e5: (2, 128), 1.5e7: (2, 256), 2e8: (3, 256), 2e9: (4, 512), math.inf: (6, 768)}
_USEFUL_EPOCHS = 64
_SAMPLE_FORMS = 2**16


@dataclass(frozen=True)
class FunctionSize(DatasetSize):
    functions: Tokens
    generates: bool
    token_dropout: float = 0.0

    def tokens(self, context: int | None = None) -> float:
        return self.sequences(_CONTEXT) * self.sequence_tokens(context or _CONTEXT)

    def sequences(self, context: int) -> int:
        assert self.functions.groups is not None
        return 2 * len(self.functions.groups)

    def lengths(self, context: int) -> Lengths:
        mean = float(self.sample.clip(max=longest_function(context, self.generates)).mean())
        return Lengths(mean * (1 - self.token_dropout) + 2, mean * self.generates)

    def epoch_steps(self, context: int, batch_size: int) -> float:
        """An epoch ends with its last full step."""
        return self.sequences(context) // batch_size

    @cached_property
    def sample(self) -> NDArray[np.int64]:
        """The lengths of some forms."""
        count = self.functions.documents
        starts, ends = self.functions.spans(np.arange(0, count, 1 + count // _SAMPLE_FORMS))
        return ends - starts


class Similarity(Objective[SimilaritySettings]):
    head = PreTrainingHead
    use = "This model gives vectors of functions. Use lmkiln asm embed."
    is_regularised = True
    repeats_micro_batches = True
    feed_forward_ratio = 1
    muon_lr = 0.001
    head_lr_ratio = 2.0

    def __init__(self, settings: SimilaritySettings) -> None:
        super().__init__(settings)
        self.trains_spare_ids = settings.generation

    def model_fields(self, settings: ModelSettings, found: dict[str, Any]) -> dict[str, Any]:
        """The thresholds of a base model do not hold for other weights."""
        return super().model_fields(settings, found) | {"match_thresholds": ()}

    def fields_from_data(
        self, recipe: Recipe, fixed: dict[str, Any], store: TokenStore
    ) -> dict[str, Any]:
        """Features are a set, and one layer of attention that weighs them does as well as more."""
        if recipe.model.start or not reads_features(store.tokenizer):
            return {}
        return {name: x for name, x in {"layers": 1, "init": "mean"}.items() if name not in fixed}

    def shape(self, tokens: float, corpus_tokens: float) -> tuple[int, int]:
        useful = min(tokens, _USEFUL_EPOCHS * corpus_tokens)
        return next(size for most, size in _SHAPES.items() if useful < most)

    def context(self, tokens: float, corpus_tokens: float, has_induction_heads: bool) -> int:
        return _CONTEXT

    def batch_size(
        self,
        given: int | None,
        tokens: float,
        corpus_tokens: float,
        train: DatasetSize,
        config: ModelConfig,
    ) -> int:
        """A batch's functions are each other's negatives, so few would teach little."""
        usual = min(1024, max(32, sizing.power_of_two(128 * (tokens / 5e6) ** (1 / 4))))
        return min(given or usual, train.sequences(config.context))

    def size(self, store: TokenStore, split: str) -> FunctionSize:
        token_dropout = self.settings.thinning if split == "train" else 0.0
        return FunctionSize(store.splits[split], self.settings.generation, token_dropout)

    def check_data(self, recipe: Recipe, store: TokenStore) -> None:
        given, most = recipe.train.batch_size, self.size(store, "train").sequences(_CONTEXT)
        if given and (given % 2 or given < 4):
            raise UserError(
                f"--batch-size {given}: examples come in pairs, and each pair needs others as "
                "negatives. Give an even number of 4 or more."
            )
        if given and given > most:
            warn(f"There are only {most // 2} pairs, so the batch size is {most}.")
        check_targets_known(store)

    def check_model(self, config: ModelConfig, store: TokenStore) -> None:
        if config.context < 5:
            raise UserError(f"A context of {config.context} has no room for two functions.")

    def transform(self, plan: Plan, model: Model[Any, Any], store: TokenStore) -> None:
        if not self.settings.generation:
            used = {*model.backbone.parameters(), *model.head.pooler.parameters()}
            model.idle_parameters = [x for x in model.parameters() if x not in used]
        has_parts = store.tokenizer.kind != "numbers" and not reads_features(store.tokenizer)
        if plan.tables.traits and has_parts:
            tokens = [store.tokenizer.decode([n]) for n in range(len(store.tokenizer))]
            spare = (f"<row {n}>" for n in range(len(tokens), model.config.vocab_size))
            model.backbone.embedding.mixing = Mixing(map(traits, [*tokens, *spare]))

    def training(
        self, plan: Plan, model: Model[Any, Any], store: TokenStore, ranks: Ranks
    ) -> Training:
        settings, context = self.settings, model.config.context

        def batches(split: str, seed: int | None, limit: int = 0) -> FunctionBatches:
            size = min(plan.train.batch_size, self.size(store, split).sequences(context))
            rows = FunctionRows(
                store.splits[split],
                store.tokenizer,
                context,
                settings.generation,
                size,
                seed,
                limit,
            )
            if seed is not None:
                rows = replace(
                    rows,
                    neighbours=settings.neighbours,
                    token_dropout=settings.thinning,
                    link_dropout=settings.link_dropout,
                )
            return FunctionBatches(rows, size, ranks)

        validation = calibration = None
        if "validation" in store.splits:
            validation = batches("validation", None, plan.validation_rows)
            calibration = calibration_on(store.splits["validation"], plan)
        task = SimilarityTask(settings.spare_twins, settings.scale)
        trained = batches("train", plan.train.seed)
        return Training(task, trained, validation, calibration=calibration)

    def describe_data(
        self, plan: Plan, config: ModelConfig, store: TokenStore, training: Training
    ) -> dict[str, str]:
        size = self.size(store, "train")
        truncated = (size.sample > longest_function(config.context, size.generates)).mean()
        forms = f"{size.functions.documents:,} forms, of which {truncated:.0%} are truncated"
        return {"Data": f"{size.sequences(config.context) // 2:,} functions in {forms}"}

    def evaluate(self, loaded: LoadedModel, request: EvalRequest) -> dict[str, Any]:
        request.refuse_search()
        if request.context:
            raise UserError("--context does not apply to functions. Leave it out.")
        return score_functions(loaded, request, self.settings)

    def embedder(self, loaded: LoadedModel, extractor: Extractor) -> Embedder:
        return Embedder(loaded.model, checked(loaded.tokenizer), extractor)
