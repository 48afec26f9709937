"""Resolves every automatic setting of a recipe, once, before anything is trained."""

import math
from dataclasses import dataclass, replace

from lmkiln.errors import UserError
from lmkiln.models.causal import CausalConfig
from lmkiln.models.families import config_to_hf
from lmkiln.ops import compilation, hardware
from lmkiln.pipeline import costs, sizing
from lmkiln.pipeline.architecture import Architecture
from lmkiln.pipeline.recipe import Recipe, with_settings
from lmkiln.pipeline.run_folder import Plan
from lmkiln.store.tokens import Tokens, TokenStore
from lmkiln.terminal import warn
from lmkiln.train.backend import Backend

_FEWEST_HELD_OUT = 16  # Tokens.
_VALIDATIONS = 20, 200  # At most one an epoch, within these: a small corpus overfits early.
_LEAST_TRAINING = 0.25  # The share of --minutes that goes to training, however slow the start was.


@dataclass(frozen=True)
class _Size:
    config: CausalConfig
    rows: int
    steps: int

    @property
    def tokens(self) -> int:
        return self.steps * self.rows * self.config.context


class Planner:
    """Only a budget in minutes lets the speed or the number of devices decide what is trained."""

    def __init__(self, recipe: Recipe, backend: Backend) -> None:
        self.recipe, self.backend = recipe, backend
        self.seconds = 60 * (recipe.budget.minutes or 0.0)  # Left for training.
        self.architecture = Architecture.from_settings(recipe.model)
        self.matmul_flops = (
            costs.measured_flops(backend) * backend.ranks.size
            if self.seconds
            else hardware.nominal_flops(backend.device, backend.precision)
        )

    def vocab_size(self, corpus_bytes: int) -> int:
        # A first pass finds the width, and a second allows for the output layer that it implies.
        size = 512
        for _ in range(2):
            width = self._size(corpus_bytes / sizing.BYTES_A_TOKEN, size).config.width
            size = sizing.vocab_size(width, corpus_bytes)
        return size

    def plan(self, store: TokenStore, spent: float = 0) -> Plan:
        """`spent` is the seconds that the command has taken so far."""
        whole_seconds = self._spend(spent)
        train, validation = store.parts["train"], store.parts.get("validation")
        if validation is not None and store.given_validation and not len(validation):
            raise UserError("--val: has no token to predict.")
        if (
            validation is not None
            and not store.given_validation
            and len(validation) < _FEWEST_HELD_OUT
        ):
            raise UserError(
                f"The corpus is too small to split: {len(validation)} tokens would be held out, "
                f"of {len(train) + len(validation):,}. Give more text, pass --val, or train "
                "without validation with --set data.held_out=0."
            )
        if not all(train.by_source() if store.weights else [train]):
            raise UserError("The data, or one of its sources, leaves no token to train on.")
        size = self._size_on(store)
        if train.ends is None and len(train) < size.config.context:
            raise UserError(
                f"The corpus is too small: its {len(train):,} training tokens do not fill one row "
                f"of {size.config.context:,}. Give more text, or a smaller --context."
            )
        costs.check_room(size.config, self.backend, self.recipe.train.shard)
        validations, validation_rows = self._validation(size, validation, size.tokens / len(train))
        rows_a_rank = math.ceil(size.rows / self.backend.ranks.size)
        micro_batch = costs.micro_batch(size.config, rows_a_rank, self.backend)
        chosen = {
            "model.config": config_to_hf(size.config),
            "train.batch_size": size.rows,
            "train.micro_batch": self.recipe.train.micro_batch or micro_batch,
            "train.validations": validations or None,
            "train.precision": self.backend.precision,
            "train.compile": self._compiles(size),
        }
        recipe = with_settings(self.recipe, chosen)
        recipe = sizing.with_rates(recipe, size.config.width, size.steps, size.tokens / len(train))
        return Plan(recipe, size.steps, whole_seconds, validation_rows)

    def lengthened(self, plan: Plan, store: TokenStore) -> Plan:
        """The same plan under this planner's budget."""
        size = self._size_on(store)
        return replace(plan, steps=size.steps, seconds=self.seconds)

    def _spend(self, seconds: float) -> float:
        """Takes start-up off the time for training, and returns the time for the whole run."""
        if not self.seconds:
            return 0.0
        whole = max(self.seconds, seconds + _LEAST_TRAINING * self.seconds)
        if whole > self.seconds:
            warn("Starting up took most of --minutes, so this run will be late.")
        self.seconds = whole - seconds
        return whole

    def _size_on(self, store: TokenStore) -> _Size:
        train = store.parts["train"]
        size = self._size(len(train), len(store.vocabulary))
        if epochs := self.recipe.budget.epochs:  # Documents that are not packed take more rows.
            size = replace(
                size, steps=math.ceil(epochs * train.rows(size.config.context) / size.rows)
            )
        return size

    def _size(self, corpus_tokens: float, vocab_size: int) -> _Size:
        """The rule gives a size for a number of tokens, but how many tokens the budget buys depends
        on the size. This finds the largest number whose size the budget can train on that many.
        """
        tokens = 1000.0
        size = self._size_for(tokens, corpus_tokens, vocab_size)
        while tokens < 1e13:
            tokens *= 1.05
            larger = self._size_for(tokens, corpus_tokens, vocab_size)
            if larger.tokens < tokens:
                break
            size = larger
        return size

    def _size_for(self, tokens: float, corpus_tokens: float, vocab_size: int) -> _Size:
        config = self.architecture.config(tokens, corpus_tokens, vocab_size)
        rows = self.recipe.train.batch_size or sizing.batch_size(
            tokens, corpus_tokens, config.context
        )
        budget = self.recipe.budget
        steps: float
        if budget.steps:
            steps = budget.steps
        elif budget.tokens:
            steps = budget.tokens / (rows * config.context)
        elif budget.epochs:
            steps = budget.epochs * math.ceil(corpus_tokens / config.context) / rows
        else:
            assert self.seconds
            steps = self.seconds / costs.step_seconds(config, rows, self.matmul_flops, self.backend)
        return _Size(config, rows, math.ceil(min(steps, 2**53)))

    def _validation(self, size: _Size, tokens: Tokens | None, epochs: float) -> tuple[int, int]:
        """How many validations, and the most rows in one. Each scores the same rows.

        Together they take about a tenth of the run. All rows are scored unless a single pass would
        take over a sixth of it, and, where there is no deadline to keep, over ten seconds.
        """
        if tokens is None:
            return 0, 0
        run_seconds = size.steps * self._step_seconds(size)
        row_seconds = self._step_seconds(size) / size.rows / 3  # No backward pass.
        longest = max(run_seconds / 6, 0 if self.seconds else 10)
        rows = min(tokens.rows(size.config.context), math.ceil(longest / row_seconds))
        affordable = int(max(run_seconds / 10, 0 if self.seconds else 0.5) / (rows * row_seconds))
        wanted = min(max(int(epochs), _VALIDATIONS[0]), _VALIDATIONS[1])
        passes = self.recipe.train.validations or max(1, min(affordable, wanted))
        return passes, rows

    def _step_seconds(self, size: _Size) -> float:
        return costs.step_seconds(size.config, size.rows, self.matmul_flops, self.backend)

    def _compiles(self, size: _Size) -> bool:
        wanted = self.recipe.train.compile
        if wanted is None:
            seconds = (
                self.seconds or size.steps * self._step_seconds(size) / self.backend.nominal_devices
            )
            wanted = self.backend.device.type != "mps" and costs.repays_compiling(
                seconds, self.backend
            )
        if wanted and (obstacle := compilation.obstacle(self.backend.device)):
            warn(f"Running uncompiled, which is slower: {obstacle}.")
            return False
        return wanted
