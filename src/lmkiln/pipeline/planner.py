"""Resolves every automatic setting of a recipe, once, before anything is trained."""

import math
from dataclasses import dataclass, replace
from typing import Any

from lmkiln.errors import UserError
from lmkiln.models.families import config_to_hf
from lmkiln.models.family import Lengths, ModelConfig
from lmkiln.models.t5 import T5Config
from lmkiln.ops import compilation, hardware
from lmkiln.pipeline import costs, rates, sizing
from lmkiln.pipeline.architecture import Architecture
from lmkiln.pipeline.extents import (
    Extent,
    FunctionExtent,
    PairExtent,
    TextExtent,
    corruption_of,
    epoch_steps,
    extent_of,
)
from lmkiln.pipeline.recipe import Recipe, with_settings
from lmkiln.pipeline.run_folder import Plan
from lmkiln.store.tokens import TokenStore
from lmkiln.terminal import warn
from lmkiln.train.backend import Backend
from lmkiln.train.clock import LEAST_TRAINING
from lmkiln.vocab.vocabulary import Vocabulary

_FEWEST_HELD_OUT = 16  # Tokens.
_USUAL_VALIDATIONS = 20
_MOST_VALIDATIONS = 200  # Up to these, one an epoch: a small corpus overfits early.


@dataclass(frozen=True)
class _Size:
    work: costs.Work
    rows: int
    steps: int
    tokens: float

    @property
    def config(self) -> ModelConfig:
        return self.work.config


class Planner:
    """Only a budget in minutes lets the speed or the number of devices decide what is trained."""

    def __init__(self, recipe: Recipe, backend: Backend) -> None:
        self.recipe, self.backend = rates.for_ranks(recipe, backend.ranks.size), backend
        self.seconds = 60 * (recipe.budget.minutes or 0.0)  # Left for training.
        self.architecture = Architecture.from_settings(recipe.model, recipe.task)
        self.matmul_flops = (
            costs.measured_flops(backend) * backend.ranks.size
            if self.seconds
            else hardware.nominal_flops(backend.device, backend.precision)
        )

    def vocab_size(self, corpus_bytes: int) -> int:
        # A first pass finds the width, and a second allows for the output layer that it implies.
        text = TextExtent(corpus_bytes / sizing.BYTES_A_TOKEN + 1, corruption_of(self.recipe.task))
        count = 512
        for _ in range(2):
            size = self._size(text, count, False)
            halved = size.config.copies and size.tokens < sizing.SHORT_RUN
            count = sizing.vocab_size(size.config.width, corpus_bytes, halved)
        return count

    def least_work(self, vocabulary: Vocabulary) -> costs.Work:
        """That of the smallest model that the settings allow, whatever the corpus."""
        text = TextExtent(1, corruption_of(self.recipe.task))
        size = self._size_for(1, 1, text, len(vocabulary), self._is_sparse(vocabulary))
        fills_context = self.recipe.task.name in ("causal", "span")
        return size.work if fills_context else replace(size.work, row=Lengths(0, 1))

    def plan(self, store: TokenStore, spent: float = 0) -> Plan:
        """`spent` is the seconds that the command has taken so far."""
        whole_seconds, task = self._spend(spent), self.recipe.task
        if task.name in ("causal", "span"):
            _check_text(store)
        elif task.name == "similarity":
            _check_pairs(self.recipe.train.batch_size, store)
        _check_known(store)
        train, size = self._size_on(store)
        config, tokens = size.config, store.parts["train"]
        if tokens.ends is None and len(tokens) < config.context:
            raise UserError(
                f"The corpus is too small: its {len(tokens):,} training tokens do not fill one row "
                f"of {config.context:,}. Give more text, or a smaller --context."
            )
        epochs = size.steps / epoch_steps(train, config.context, size.rows)
        validations, rows, steps = self._validation(
            size, extent_of(store, "validation", task), epochs
        )
        micro_batch = size.work.micro_batch(math.ceil(size.rows / self.backend.ranks.size))
        chosen = {
            "model.config": config_to_hf(self._completed(config, train, store)),
            "model.adaptive_dropout": self._adapts_dropout(validations),
            "tables.sparse": bool(size.work.samples),
            "tables.samples": size.work.samples,
            "train.batch_size": size.rows,
            "train.micro_batch": self.recipe.train.micro_batch or micro_batch,
            "train.validations": validations or None,
            "train.precision": self.backend.precision,
            "train.compile": self._compiles(size),
        }
        recipe = with_settings(self.recipe, chosen)
        recipe = rates.with_rates(recipe, config.width, size.steps, epochs)
        if size.work.samples:
            recipe = rates.with_sparse_rates(
                recipe, config.vocab_size, config.width, size.steps, epochs
            )
        return Plan(recipe, size.steps, whole_seconds, rows, validation_steps=steps)

    def lengthened(self, plan: Plan, store: TokenStore) -> Plan:
        """The same plan under this planner's budget."""
        return replace(plan, steps=self._size_on(store)[1].steps, seconds=self.seconds)

    def with_new_split(self, plan: Plan, store: TokenStore) -> Plan:
        """The same plan, with validations of a size that suits the data's present split."""
        train, size = self._size_on(store)
        size = replace(size, steps=plan.steps)
        epochs = size.steps / epoch_steps(train, size.config.context, size.rows)
        held = extent_of(store, "validation", self.recipe.task)
        validations, rows, steps = self._validation(size, held, epochs)
        recipe = with_settings(plan.recipe, {"train.validations": validations or None})
        return replace(plan, recipe=recipe, validation_rows=rows, validation_steps=steps)

    def _spend(self, seconds: float) -> float:
        """Takes start-up off the time for training, and returns the time for the whole run."""
        if not self.seconds:
            return 0.0
        whole = max(self.seconds, seconds + LEAST_TRAINING * self.seconds)
        if whole > self.seconds:
            warn("Starting up took most of --minutes, so this run will be late.")
        self.seconds = whole - seconds
        return whole

    def _completed(self, config: ModelConfig, train: Extent, store: TokenStore) -> ModelConfig:
        """With what a T5 must remember of its data."""
        if not isinstance(config, T5Config):
            return config
        vocabulary, context = store.vocabulary, config.context
        longest = train.sample[1].max() if isinstance(train, PairExtent) else train.row(context)[1]
        fields: dict[str, Any] = {"longest_output": min(context, int(longest))}
        if not self.recipe.model.start:
            padding = vocabulary.padding_id
            fields["start_id"] = vocabulary.boundary_id if padding is None else padding
        return replace(config, **fields)

    def _size_on(self, store: TokenStore) -> tuple[Extent, _Size]:
        train, vocabulary = extent_of(store, "train", self.recipe.task), store.vocabulary
        assert train
        return train, self._size(train, len(vocabulary), self._is_sparse(vocabulary))

    def _is_sparse(self, vocabulary: Vocabulary) -> bool:
        sparse, is_encoder = self.recipe.tables.sparse, self.recipe.task.name == "similarity"
        if sparse and is_encoder:
            raise UserError("tables.sparse: a BERT has no sparse tables. Leave it unset.")
        is_large = vocabulary.kind == "words" and len(vocabulary) >= sizing.SPARSE_WORDS
        return is_large and not is_encoder if sparse is None else sparse

    def _size(self, train: Extent, vocab_size: int, sparse: bool) -> _Size:
        """The rule gives a size for a number of tokens, but how many tokens the budget buys depends
        on the size. This finds the largest number whose size the budget can train on that many.
        """
        tokens, corpus = 1000.0, train.tokens(self.architecture.fixed.get("context"))
        size = self._size_for(tokens, corpus, train, vocab_size, sparse)
        while tokens < 1e13:
            tokens *= 1.05
            larger = self._size_for(tokens, corpus, train, vocab_size, sparse)
            if larger.tokens < tokens:
                break
            size = larger
        return size

    def _size_for(
        self, tokens: float, corpus: float, train: Extent, vocab_size: int, sparse: bool
    ) -> _Size:
        config, tables = self.architecture.config(tokens, corpus, vocab_size), self.recipe.tables
        table_type = tables.type or sizing.table_type(config.vocab_size, config.width)
        config = replace(config, table_type=table_type if sparse else None)
        samples = min(tables.samples or sizing.samples(vocab_size), config.vocab_size)
        work = costs.Work(
            config, train.row(config.context), self.backend, samples if sparse else None
        )
        row_tokens, budget = train.row_tokens(config.context), self.recipe.budget
        given_rows = self.recipe.train.batch_size
        if isinstance(train, FunctionExtent):
            rows = min(given_rows or sizing.function_rows(tokens), train.rows(config.context))
        else:
            doubled = config.copies and vocab_size >= sizing.MANY_TOKENS
            rows = given_rows or sizing.batch_size(tokens, corpus, row_tokens, doubled)
        steps: float
        if budget.steps:
            steps = budget.steps
        elif budget.tokens:
            steps = budget.tokens / (rows * row_tokens)
        elif budget.epochs:
            steps = round(budget.epochs * epoch_steps(train, config.context, rows), 6)
        else:
            assert self.seconds
            steps = self.seconds / self._step_seconds(work, rows)
        steps = max(1, math.ceil(min(steps, 2**53)))
        return _Size(work, rows, steps, steps * rows * row_tokens)

    def _validation(
        self, size: _Size, held: Extent | None, epochs: float
    ) -> tuple[int, int, float]:
        """How many validations, the most rows in one, and its cost in steps.

        Together they take about a tenth of the run. All rows are scored unless a single pass would
        take over a sixth of it (with sparse tables, a twentieth), and, where there is no deadline
        to keep, over ten seconds.
        """
        work, step_seconds = size.work, self._step_seconds(size.work, size.rows)
        if held is None:
            return 0, 0, work.saving_seconds / step_seconds
        run_seconds = size.steps * step_seconds
        row_seconds = work.scoring_seconds(size.rows, self.matmul_flops) / size.rows
        longest = max(run_seconds / (20 if work.samples else 6), 0 if self.seconds else 10)
        if self.seconds and self.recipe.model.start:  # Its starting weights are scored too.
            longest /= 2
        rows = min(held.rows(size.config.context), math.ceil(longest / row_seconds))
        seconds = rows * row_seconds + work.saving_seconds  # The best so far is saved.
        affordable = int(max(run_seconds / 10, 0 if self.seconds else 0.5) / seconds)
        usual = min(_USUAL_VALIDATIONS, size.steps // 10)
        wanted = min(max(int(epochs), usual), _MOST_VALIDATIONS)
        wanted = 1 if self.recipe.checkpoint.every_epoch else wanted
        passes = self.recipe.train.validations or max(1, min(affordable, wanted))
        return passes, rows, seconds / step_seconds

    def _adapts_dropout(self, validations: int) -> bool | None:
        """Where the rule chose it, and there are validations enough to go by."""
        if (given := self.recipe.model.adaptive_dropout) is not None:
            return given
        is_t5, fixed = self.architecture.family is T5Config, self.architecture.fixed
        return (is_t5 and "dropout" not in fixed and validations >= 10) or None

    def _step_seconds(self, work: costs.Work, rows: int) -> float:
        """A model that is continued may be far larger than its budget would choose. Its batch is
        then so small that Muon's update takes most of the step.
        """
        seconds = work.step_seconds(rows, self.matmul_flops)
        if self.seconds and self.recipe.model.start and self.recipe.optimizer.name == "muon":
            seconds += work.muon_seconds(self.matmul_flops)
        return seconds

    def _compiles(self, size: _Size) -> bool:
        wanted = self.recipe.train.compile
        if wanted is None:
            seconds = self.seconds or size.steps * size.work.nominal_seconds(size.rows)
            # Rows of any length take minutes to compile for, and gain about a tenth.
            has_one_shape = self.recipe.task.name in ("causal", "span")
            suits = has_one_shape and self.backend.device.type != "mps"
            suits = suits and not self.backend.has_kernels
            wanted = suits and costs.repays_compiling(seconds, self.backend)
        if wanted and (obstacle := compilation.obstacle(self.backend.device)):
            warn(f"Running uncompiled, which is slower: {obstacle}.")
            return False
        return wanted


def _check_known(store: TokenStore) -> None:
    targets, vocabulary = store.parts["train"], store.vocabulary
    if targets.unknown > 0.9 * max(1, len(targets) - targets.documents * (targets.ends is None)):
        raise UserError(
            f"Nearly all that there is to predict is unknown to the vocabulary, whose tokens look "
            f"like {vocabulary.decode([len(vocabulary) // 2])!r}. Check --vocab and --separator."
        )


def _check_pairs(batch_size: int | None, store: TokenStore) -> None:
    groups = store.parts["train"].groups
    assert groups is not None
    if batch_size and (batch_size % 2 or batch_size < 4):
        raise UserError(
            f"--batch-size {batch_size}: rows come in pairs, and a pair needs others to be told "
            "from. Give an even number of 4 or more."
        )
    if batch_size and batch_size > 2 * len(groups):
        warn(f"There are only {len(groups)} pairs, so a step has {2 * len(groups)} rows.")


def _check_text(store: TokenStore) -> None:
    train, validation = store.parts["train"], store.parts.get("validation")
    if validation is not None and store.given_validation and not len(validation):
        raise UserError("--val: has no token to predict.")
    if validation is not None and not store.given_validation and len(validation) < _FEWEST_HELD_OUT:
        raise UserError(
            f"The corpus is too small to split: {len(validation)} tokens would be held out, "
            f"of {len(train) + len(validation):,}. Give more text, pass --val, or train "
            "without validation with --set data.held_out=0."
        )
    if not all(train.by_source() if store.weights else [train]):
        raise UserError("The data, or one of its sources, leaves no token to train on.")
