"""Resolves every automatic setting of a recipe, once, before anything is trained.

`Planner.vocab_size` comes before tokenizing, and `Planner.plan` after. Both are pure.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from lmkiln.config.plan import Hardware, Plan
from lmkiln.config.recipe import Recipe, with_settings
from lmkiln.config.training import LEAST_TRAINING
from lmkiln.errors import UserError
from lmkiln.models.family import Lengths, ModelConfig
from lmkiln.models.table import config_to_hf
from lmkiln.planning import learning_rates, sizing, tuning
from lmkiln.planning.architecture import Architecture
from lmkiln.planning.costs import SequenceCost, repays_compiling
from lmkiln.planning.dataset_size import DatasetSize, TokenizedSize
from lmkiln.planning.resources import Resources

_NOT_OVERLAPPED = 1 / 3  # Of communication: the part that computing does not hide.
_USUAL_VALIDATIONS = 20
_MOST_VALIDATIONS = 200  # Up to these, one an epoch: a small corpus overfits early.
_USUAL_START_SECONDS = 10


@dataclass(frozen=True)
class _Size:
    cost: SequenceCost
    batch_size: int
    steps: int
    tokens: float
    most_steps: int  # 0 unless the budget is in minutes.

    @property
    def config(self) -> ModelConfig:
        return self.cost.config


@dataclass(frozen=True)
class _Validations:
    count: int
    sequences: int  # The most in one.
    steps: float  # What one costs, with a save.


@dataclass(frozen=True)
class Planner:
    """Only a budget in minutes lets the speed or the number of devices decide what is trained."""

    recipe: Recipe
    architecture: Architecture
    hardware: Hardware
    spent: float = 0.0  # The seconds that the command has taken so far.
    scores_all: bool = False  # Whether no validation is of a sample, however long it takes.

    def vocab_size(self, corpus_bytes: int) -> int:
        # A first round finds the width, and a second allows for the LM head that it implies.
        text = self.architecture.defaults.estimated_size(corpus_bytes / sizing.BYTES_A_TOKEN + 1)
        count = 512
        for _ in range(2):
            size = self._size(text, count, sparse=False)
            halved = size.config.has_induction_heads and size.tokens < sizing.SHORT_RUN
            count = sizing.vocab_size(size.config.width, corpus_bytes, halved)
        return count

    def least_cost(self, vocab_size: int, is_word_list: bool) -> SequenceCost:
        """The cost of the smallest model that the settings allow, whatever the corpus."""
        defaults = self.architecture.defaults
        sparse = self._is_sparse(vocab_size, is_word_list)
        cost = self._size_for(1, 1, defaults.estimated_size(1), vocab_size, sparse).cost
        if not defaults.fills_context:
            cost = replace(cost, lengths=Lengths(0, 1))
        return self._resources(cost).laid_out().cost

    def plan(self, data: TokenizedSize) -> tuple[Plan, list[str]]:
        """Returns the plan, and warnings for the user."""
        defaults = self.architecture.defaults
        ranks = self.hardware.ranks
        size = self._size_on(data)
        size = replace(size, cost=self._laid_out(size.cost, size.batch_size))
        config = size.config
        samples = size.cost.samples
        epochs = size.steps / data.train.epoch_steps(config.context, size.batch_size)
        validations = self._validations(size, data.validation, epochs)
        compiles = self._wants_compiling(size)
        obstacle = self.hardware.compiler_obstacle
        chosen = {
            "model.config": config_to_hf(defaults.completed(config, data.train)),
            "model.adaptive_dropout": self._adapts_dropout(validations.count),
            "tables.sparse": bool(samples),
            "tables.samples": samples,
            "train.batch_size": size.batch_size,
            "train.micro_batch": self._micro_batch(size.cost, size.batch_size),
            **size.cost.layout.settings(ranks),
            "train.validations": validations.count or None,
            "train.precision": self.hardware.precision,
            "train.compile": compiles and not obstacle,
        }
        for name, value in defaults.task_settings(self.recipe, epochs, data.is_word_list).items():
            if getattr(self.recipe.task, name) is None:
                chosen[f"task.{name}"] = value
        recipe = with_settings(learning_rates.for_ranks(self.recipe, ranks), chosen)
        recipe = learning_rates.with_rates(recipe, config.width, size.steps, epochs, defaults)
        if samples:
            recipe = learning_rates.with_sparse_rates(recipe, config, size.steps, epochs, defaults)
        plan = Plan.of(
            recipe,
            steps=size.steps,
            seconds=self._whole_seconds,
            most_steps=size.most_steps,
            validation_rows=validations.sequences,
            validation_steps=validations.steps,
        )
        warnings = []
        if self._whole_seconds > self._budget_seconds:
            warnings.append("Starting up took most of --minutes, so this run will be late.")
        if compiles and obstacle:
            warnings.append(f"Running uncompiled, which is slower: {obstacle}.")
        return plan, warnings

    def with_lora_chosen(self, data: TokenizedSize) -> tuple["Planner", str]:
        """With the adapter's rank and its base's type settled, and the reason for `auto`'s rank."""
        lora, reason = self.recipe.lora, ""
        if lora.rank == "auto":
            uses_lora, reason = self._suits_lora(data)
            lora = replace(lora, rank=tuning.RANK if uses_lora else 0)
        planner = replace(self, recipe=replace(self.recipe, lora=lora))
        if not lora.rank or lora.base_type:
            return planner, reason
        kinds = ["fp32", "bf16", "int8"][self.architecture.fixed.get("weight_type") == "bf16" :]
        options = [planner._with({"lora.base_type": kind}) for kind in kinds]
        return next((x for x in options if x._fits(data)), options[-1]), reason

    def _suits_lora(self, data: TokenizedSize) -> tuple[bool, str]:
        whole = self._with({"lora.rank": 0})
        size = whole._size_on(data)
        seen = min(size.tokens, data.train.tokens(size.config.context))
        if size.cost.samples:
            return False, "its embeddings are trained sparsely"
        smallest = self._with({"lora.rank": tuning.RANK, "lora.base_type": "int8"})
        if not smallest._fits(data) and whole._memory(data) < smallest._memory(data):
            return False, "they can be sharded, and an adapter's base cannot"
        if not whole._fits(data):
            return True, "tuning all weights would not fit in memory"
        if size.config.hidden_weights < tuning.SMALL_MODEL:
            return False, "the model is small"
        if seen > tuning.adapter_weights(size.config, tuning.RANK):
            return False, f"{seen:,.0f} tokens are more than an adapter can learn"
        return True, f"an adapter can learn {seen:,.0f} tokens, and is quicker"

    def _with(self, settings: dict[str, Any]) -> "Planner":
        return replace(self, recipe=with_settings(self.recipe, settings))

    def _fits(self, data: TokenizedSize) -> bool:
        return self._resources(self._size_on(data).cost).laid_out().fits

    def _memory(self, data: TokenizedSize) -> int:
        return self._resources(self._size_on(data).cost).laid_out().total

    def _resources(self, cost: SequenceCost, batch_size: int | None = None) -> Resources:
        train = replace(self.recipe.train, batch_size=batch_size or self.recipe.train.batch_size)
        return Resources(cost, replace(self.recipe, train=train), self.architecture)

    def _laid_out(self, cost: SequenceCost, batch_size: int) -> SequenceCost:
        return self._resources(cost, batch_size).laid_out().cost

    def _micro_batch(self, cost: SequenceCost, batch_size: int) -> int:
        own = math.ceil(batch_size / self.hardware.ranks)
        return self.recipe.train.micro_batch or self._resources(cost, batch_size).micro_batch(own)

    def with_new_layout(self, plan: Plan, cost: SequenceCost) -> Plan:
        """For a run that resumes, perhaps on other hardware. The recipe is as the user gave it."""
        recipe = replace(plan.as_recipe(), train=self.recipe.train)
        layout = replace(self, recipe=recipe)._laid_out(cost, plan.train.batch_size).layout
        return plan.with_settings(layout.settings(self.hardware.ranks))

    def estimated_seconds(self, plan: Plan, cost: SequenceCost) -> float:
        """Of its steps and validations, by arithmetic."""
        flops = self.hardware.measured_flops * (1 if self.hardware.is_cpu else self.hardware.ranks)
        step = self._step_seconds(cost, plan.train.batch_size, flops)
        return step * (plan.steps + plan.train.validations * plan.validation_steps)

    def lengthened(self, plan: Plan, data: TokenizedSize) -> Plan:
        """The same plan under this planner's budget."""
        size = self._size_on(data)
        seconds = self._whole_seconds
        return replace(plan, steps=size.steps, seconds=seconds, most_steps=size.most_steps)

    def with_new_split(self, plan: Plan, data: TokenizedSize) -> Plan:
        """The same plan, with validations of a size that suits the data's present split."""
        size = replace(self._size_on(data), steps=plan.steps)
        epochs = size.steps / data.train.epoch_steps(size.config.context, size.batch_size)
        validations = self._validations(size, data.validation, epochs)
        return replace(
            plan,
            train=replace(plan.train, validations=validations.count),
            validation_rows=validations.sequences,
            validation_steps=validations.steps,
        )

    @property
    def _tunes(self) -> bool:
        """Muon's update costs too much for the small batches that suit a trained model."""
        return bool(self.recipe.model.start) and self.recipe.optimizer.name != "muon"

    @property
    def _budget_seconds(self) -> float:
        return 60 * (self.recipe.budget.minutes or 0.0)

    @property
    def _whole_seconds(self) -> float:
        """For the whole command; 0 if the budget is not a time."""
        budget = self._budget_seconds
        return budget and max(budget, self.spent + LEAST_TRAINING * budget)

    @property
    def _seconds(self) -> float:
        """Left for training. Any usual start counts alike, so `plan` and `train` agree."""
        start = max(self.spent, min(_USUAL_START_SECONDS, self._budget_seconds / 10))
        return self._budget_seconds and self._whole_seconds - start

    @property
    def _matmul_flops(self) -> float:
        hardware = self.hardware
        if self._seconds:
            return hardware.measured_flops * hardware.ranks
        return hardware.nominal_flops * (1 if hardware.is_cpu else hardware.ranks)

    def _size_on(self, data: TokenizedSize) -> _Size:
        sparse = self._is_sparse(data.vocab_size, data.is_word_list)
        return self._size(data.train, data.vocab_size, sparse)

    def _is_sparse(self, vocab_size: int, is_word_list: bool) -> bool:
        given = self.recipe.tables.sparse
        is_allowed = self.architecture.defaults.takes_sparse_embeddings
        if given and not is_allowed:
            raise UserError(
                f"tables.sparse: {self.recipe.task.name} has no sparse embeddings. Leave it unset."
            )
        has_lora = self.recipe.lora.rank not in (0, "auto")
        if given and has_lora:
            raise UserError("tables.sparse: LoRA freezes the embeddings. Leave one of them out.")
        is_large = is_word_list and vocab_size >= sizing.SPARSE_WORDS and not has_lora
        return is_large and is_allowed if given is None else given

    def _size(self, train: DatasetSize, vocab_size: int, sparse: bool) -> _Size:
        """The rule gives a size for a number of tokens, but how many tokens the budget buys depends
        on the size. This finds the largest number whose size the budget can train on that many.
        """
        corpus = train.tokens(self.architecture.fixed.get("context"))
        tokens = 1000.0
        size = self._size_for(tokens, corpus, train, vocab_size, sparse)
        while tokens < 1e13:
            tokens *= 1.05
            larger = self._size_for(tokens, corpus, train, vocab_size, sparse)
            if larger.tokens < tokens:
                break
            size = larger
        return size

    def _size_for(
        self, tokens: float, corpus: float, train: DatasetSize, vocab_size: int, sparse: bool
    ) -> _Size:
        defaults = self.architecture.defaults
        embeddings = self.recipe.tables
        budget = self.recipe.budget
        config = self.architecture.config(tokens, corpus, vocab_size)
        if self._tunes and defaults.fills_context and not self.recipe.model.context:
            config = replace(config, context=tuning.context(tokens, config.context))
        embedding_type = embeddings.type or sizing.embedding_type(config.vocab_size, config.width)
        config = replace(config, embedding_type=embedding_type if sparse else None)
        samples = min(embeddings.samples or sizing.samples(vocab_size), config.vocab_size)
        cost = SequenceCost(
            config,
            train.lengths(config.context),
            self.hardware,
            samples if sparse else None,
            defaults.repeats_micro_batches,
            tuning.RANK if self.recipe.lora.rank == "auto" else self.recipe.lora.rank,
            self.recipe.lora.base_type or "int8",
        )
        chosen = given = learning_rates.given_batch_size(self.recipe, self.hardware.ranks)
        if self._tunes and not given:
            chosen = tuning.batch_size(tokens, corpus, train.sequence_tokens(config.context))
        batch_size = defaults.batch_size(chosen, tokens, corpus, train, config)
        if not given:
            batch_size = max(batch_size, defaults.fewest_in_a_step(train, config.context))
        step_tokens = batch_size * train.sequence_tokens(config.context)
        if not self.hardware.is_cpu:  # Its time depends on the layout.
            cost = self._laid_out(cost, batch_size)
        steps: float
        most_steps = 0
        if budget.steps:
            steps = budget.steps
        elif budget.tokens:
            steps = budget.tokens / step_tokens
        elif budget.epochs:
            steps = round(budget.epochs * train.epoch_steps(config.context, batch_size), 6)
        else:
            is_trained = self.recipe.model.start is not None
            handling = cost.handling_seconds if is_trained else 0
            seconds = max(self._seconds - handling, LEAST_TRAINING * self._budget_seconds)
            has_dropout = bool(config.most_dropout) and not is_trained
            most_steps = sizing.most_steps(
                train.epoch_steps(config.context, batch_size),
                defaults.is_regularised or defaults.adapts_dropout or has_dropout,
                is_trained,
            )
            steps = min(most_steps, seconds / self._step_seconds(cost, batch_size))
        steps = max(1, math.ceil(min(steps, 2**53)))
        return _Size(cost, batch_size, steps, steps * step_tokens, most_steps)

    def _validations(self, size: _Size, held: DatasetSize | None, epochs: float) -> _Validations:
        """Together they take about a tenth of the run. All sequences are scored unless that would
        take over a sixth of it (with sparse embeddings, a twentieth), and, where there is no
        deadline to keep, over ten seconds.
        """
        cost, batch_size = size.cost, size.batch_size
        step_seconds = self._step_seconds(cost, batch_size)
        if held is None:
            return _Validations(0, 0, cost.saving_seconds / step_seconds)
        run_seconds = size.steps * step_seconds
        if size.steps == size.most_steps:  # It has time to spare.
            run_seconds = max(run_seconds, self._seconds / 2)
        targets = held.lengths(size.config.context).outputs
        batch_seconds = cost.scoring_seconds(batch_size, targets, self._matmul_flops)
        sequence_seconds = batch_seconds / batch_size
        longest = max(run_seconds / (20 if cost.samples else 6), 0 if self._seconds else 10)
        if self._seconds and self.recipe.model.start:
            # Its starting weights are scored too. Within one epoch, scores only show progress.
            longest /= 2 if epochs > 1 else 6
        sequences = held.sequences(size.config.context)
        if not self.scores_all:
            sequences = min(sequences, math.ceil(longest / sequence_seconds))
        seconds = sequences * sequence_seconds + cost.saving_seconds  # The best so far is saved.
        if self._seconds and self.recipe.model.start and self.hardware.is_cpu:
            seconds += cost.handling_seconds / 3  # In the background, but on the same cores.
        affordable = int(max(run_seconds / 10, 0 if self._seconds else 0.5) / seconds)
        affordable -= bool(self._seconds and self.recipe.model.start)  # That of the start.
        usual = min(_USUAL_VALIDATIONS, size.steps // 10)
        wanted = min(max(int(epochs), usual), _MOST_VALIDATIONS)
        wanted = 1 if self.recipe.checkpoint.every_epoch else wanted
        count = self.recipe.train.validations or max(1, min(affordable, wanted))
        return _Validations(count, sequences, seconds / step_seconds)

    def _adapts_dropout(self, validations: int) -> bool:
        """By default only if the user gave no dropout, and there are enough validations."""
        if (given := self.recipe.model.adaptive_dropout) is not None:
            return given
        architecture = self.architecture
        is_ceiling = architecture.defaults.adapts_dropout and architecture.chooses_dropout
        return is_ceiling and validations >= 10

    def _step_seconds(self, cost: SequenceCost, batch_size: int, flops: float = 0) -> float:
        """A model that is continued may be far larger than its budget would choose. Its batch is
        then so small that reading its weights, or Muon's update, takes much of the step.
        """
        flops = flops or self._matmul_flops
        hardware, has_muon = self.hardware, self.recipe.optimizer.name == "muon"
        if hardware.is_cpu:
            seconds = cost.step_seconds(batch_size, flops)
            if self._seconds and self.recipe.model.start:
                seconds += cost.traffic_seconds + has_muon * cost.muon_seconds(flops)
            return seconds
        own = math.ceil(batch_size / hardware.ranks)  # The step waits for the ranks that have most.
        computing = cost.step_seconds(own * hardware.ranks, flops)
        exchanging = cost.exchange_seconds(math.ceil(own / self._micro_batch(cost, batch_size)))
        copies = hardware.ranks // cost.layout.shards if cost.layout.shards > 1 else 1
        updating = has_muon * copies * cost.muon_seconds(flops)
        return max(computing, exchanging) + _NOT_OVERLAPPED * min(computing, exchanging) + updating

    def _wants_compiling(self, size: _Size) -> bool:
        """Sequences of any length take minutes to compile for, and gain about a tenth."""
        if (given := self.recipe.train.compile) is not None:
            return given
        hardware = self.hardware
        suits = self.architecture.defaults.fills_context and hardware.device != "mps"
        seconds = size.steps * size.cost.nominal_seconds(size.batch_size)
        seconds = self._seconds if size.steps < size.most_steps else seconds
        return suits and not hardware.has_kernels and repays_compiling(seconds, hardware)
