"""All that is decided before a new run's first step: its tokenizer, its tokens and its plan."""

import math
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lmkiln.config.plan import Plan
from lmkiln.config.recipe import Recipe, with_settings
from lmkiln.config.values import none_exempt
from lmkiln.data.dataset import Dataset, TokenizerRequest
from lmkiln.data.store.store import TokenStore
from lmkiln.errors import UserError
from lmkiln.files import nearest_existing
from lmkiln.models.encoder_decoder import EncoderDecoderConfig
from lmkiln.models.family import ModelConfig
from lmkiln.models.model import Model
from lmkiln.models.narrow import hold_matrices_in
from lmkiln.models.table import build_model, check_buildable, config_from_hf, fields_from_hf
from lmkiln.objectives.general import with_general_text
from lmkiln.objectives.objective import Objective, Training
from lmkiln.objectives.table import OBJECTIVES, objective_of, objectives_for
from lmkiln.ops.softmax import Sampler
from lmkiln.planning.architecture import Architecture
from lmkiln.planning.costs import SequenceCost
from lmkiln.planning.dataset_size import TokenizedSize
from lmkiln.planning.layout import Layout
from lmkiln.planning.planner import Planner
from lmkiln.planning.resources import Resources
from lmkiln.planning.tuning import RANK
from lmkiln.run.folder import RunFolder
from lmkiln.run.invocation import Invocation
from lmkiln.run.network_code import NetworkCode, with_network
from lmkiln.run.saved_model import SavedModel, find_model
from lmkiln.terminal import say, warn
from lmkiln.train.backend import Backend
from lmkiln.train.checkpoint.saver import saves_by_clock
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.distributed.sharding import shard
from lmkiln.train.optim.sparse import make_sparse
from lmkiln.train.seeding import reseed

_MAX_SAMPLED_VOCAB = 10**6  # Each token of a sample needs a matmul with the whole LM head.


@dataclass(frozen=True)
class Setup:
    plan: Plan
    store: TokenStore
    backend: Backend
    given: Recipe
    base: SavedModel | None = None  # The model of --from, where it has been opened.
    code: NetworkCode | None = None  # That of --model.
    chosen_vocab_size: int | None = None  # If the sizing rule was asked for one.

    @cached_property
    def objective(self) -> Objective[Any]:
        return objective_of(self.plan.task)

    @cached_property
    def config(self) -> ModelConfig:
        return config_from_hf(self.plan.model.config, "config.toml")

    @cached_property
    def size(self) -> TokenizedSize:
        return _tokenized_size(self.objective, self.store)

    @cached_property
    def cost(self) -> SequenceCost:
        lengths = self.size.train.lengths(self.config.context)
        samples = self.plan.tables.samples or None
        repeats = self.objective.repeats_micro_batches
        lora, hardware = self.plan.lora, self.backend.hardware()
        base_type = lora.base_type or "fp32"
        train = self.plan.train
        layout = Layout(train.shards(hardware.ranks), float(train.activation_checkpointing))
        return SequenceCost(
            self.config, lengths, hardware, samples, repeats, lora.rank, base_type, layout
        )

    @property
    def resources(self) -> Resources:
        return Resources(self.cost, self.plan.as_recipe(), _architecture(self.given))

    @property
    def epochs(self) -> float:
        epoch_steps = self.size.train.epoch_steps(self.config.context, self.plan.train.batch_size)
        return self.plan.steps / epoch_steps

    @property
    def tokens(self) -> int:
        train, context = self.size.train, self.config.context
        sequences = self.plan.steps * self.plan.train.batch_size
        if self.store.splits["train"].ends is None:  # Every sequence is full.
            return sequences * context
        return round(sequences / train.sequences(context) * train.tokens(context))

    @property
    def validations(self) -> int:
        count = self.plan.train.validations
        by_epoch = count and self.plan.checkpoint.every_epoch
        return min(self.plan.steps, math.ceil(self.epochs) if by_epoch else count)

    @property
    def samples_validation(self) -> bool:
        held, limit = self.size.validation, self.plan.validation_rows
        return held is not None and 0 < limit < held.sequences(self.config.context)

    @property
    def validation_tokens(self) -> float:
        """How many tokens one validation scores."""
        if (held := self.size.validation) is None:
            return 0
        if self.samples_validation:
            return self.plan.validation_rows * held.sequence_tokens(self.config.context)
        return held.tokens(self.config.context)

    @property
    def builds_sharded(self) -> bool:
        """Whether no process ever holds all of the model. An adapter's base is not sharded."""
        return self.cost.layout.shards > 1 and not self.plan.lora.rank and self.config.is_stock

    def plain_model(self) -> Model[Any, Any]:
        if not self.code:
            return build_model(self.config, self.objective.head)
        reseed(self.plan.train.seed, "network")  # It draws its weights as it is built.
        return build_model(self.config, factory=self.code.factory)

    def model(self) -> Model[Any, Any]:
        """Its weights are yet to be drawn or loaded. Its transforms are applied in this order:
        sparse embeddings, the objective's, sharding, and later LoRA, compiling and recomputing.
        """
        with torch.device("meta") if self.builds_sharded else nullcontext():
            model = self.plain_model()
        if self.plan.lora.rank and self.plan.lora.base_type != "fp32":
            hold_matrices_in(model, torch.bfloat16)
        if samples := self.plan.tables.samples:
            make_sparse(model, _sampler(self.store, self.config.vocab_size, samples))
        self.objective.transform(self.plan, model, self.store)
        if self.builds_sharded:
            shard(model, self.backend, self.cost.layout.shards)
        return model

    def training(self, model: Model[Any, Any], ranks: Ranks) -> Training:
        training = self.objective.training(self.plan, model, self.store, ranks)
        if general := self.store.general:
            length, context = self.cost.lengths.outputs, self.config.context
            training = with_general_text(training, self.plan, general, length, context, ranks)
        tokenizer = self.store.tokenizer
        is_readable = tokenizer.kind != "numbers" and len(tokenizer) < _MAX_SAMPLED_VOCAB
        if ranks.is_first and is_readable and self.plan.train.shards(ranks.size) == 1:
            return training
        return replace(training, write_sample=None)

    def saves(self, seconds: float, write_seconds: float = 0.0) -> int:
        """The number of saves in so many seconds, if each validation is the best so far."""
        steps, checkpoint = self.plan.steps, self.plan.checkpoint
        by_epoch = int(self.epochs) if checkpoint.every_epoch else 0
        every = checkpoint.every
        regular = steps // every if every else saves_by_clock(seconds, write_seconds)
        count = max(1, self.validations, regular, by_epoch) + (self.plan.schedule.name == "wsd")
        return min(steps, count)

    def check_room(self, folder: Path) -> None:
        self.resources.check_memory()
        self.check_disk(folder)

    def check_disk(self, folder: Path) -> None:
        plan = self.plan
        seconds = plan.steps * self.cost.nominal_seconds(plan.train.batch_size)
        seconds = plan.seconds if plan.seconds and not plan.ends_early else seconds
        held = sum(path.stat().st_size for path in RunFolder(folder).checkpoints.glob("*/*"))
        free = shutil.disk_usage(nearest_existing(folder)).free
        self.resources.check_disk(folder, held, free, self.saves(seconds), self.epochs)


def set_up(
    recipe: Recipe,
    dataset: Dataset,
    backend: Backend,
    spent: Callable[[], float],
    trains: bool = True,
    code: NetworkCode | None = None,
    invocation: Invocation | None = None,
) -> Setup:
    """If it `trains`, a model that is plainly too large is refused before any tokenizing.
    Otherwise the weights of --from are not needed.

    `spent` tells how many seconds of --minutes have gone.
    """
    invocation = invocation or Invocation()
    if recipe.lora.rank and not recipe.model.start:
        raise UserError("--lora adapts a trained model. Name one with --from, or use finetune.")
    if recipe.model.config:
        fields_from_hf(recipe.model.config, "--model-config", strict=True, exempt=none_exempt)
    base = None
    if recipe.model.start:
        base = find_model(recipe.model.start, recipe.model.config, needs_weights=trains)
    if base and base.is_checkpoint:
        say(
            f"--from {recipe.model.start}: only the weights are taken. "
            "The step count, the learning-rate schedule and the optimizer's state start afresh."
        )
    if base:
        check_buildable(base.config, code.factory if code else None)
        _check_backbone(type(base.config), recipe, base.objectives[0])
        recipe = with_settings(recipe, {"model.config": base.continued_config(recipe.model.config)})
    if code:
        recipe = with_network(recipe, code, base.config if base else None)
    objective = objective_of(recipe.task)
    planner = planner_for(recipe, backend, timed=not invocation.flops)
    flops = invocation.flops or planner.hardware.measured_flops
    hardware = replace(planner.hardware, measured_flops=flops)
    planner = replace(planner, hardware=hardware, scores_all=invocation.scores_all)
    architecture = planner.architecture
    chosen_vocab_size = None

    def size_for(corpus_bytes: int) -> int:
        nonlocal chosen_vocab_size
        chosen_vocab_size = invocation.vocab_size or planner.vocab_size(corpus_bytes)
        return chosen_vocab_size

    request = TokenizerRequest(
        settings=recipe.vocab,
        size_for=size_for,
        model_size=architecture.fixed.get("vocab_size"),
        inherited=base.tokenizer if base and not base.is_only_config else None,
        needs_sentinels=OBJECTIVES[recipe.task.name].needs_sentinels,
        needs_marks=OBJECTIVES[recipe.task.name].needs_marks,
        has_reserved_ids=issubclass(architecture.family, EncoderDecoderConfig),
    )
    tokenizer = dataset.tokenizer(request)
    if trains:
        least = planner.least_cost(len(tokenizer), tokenizer.kind == "words")
        Resources(least, recipe, architecture).check_memory()
    store = dataset.store(tokenizer)
    objective.check_data(recipe, store)
    decided = objective.fields_from_data(recipe, architecture.fixed, store)
    planner = replace(planner, architecture=replace(architecture, decided=decided), spent=spent())
    size = _tokenized_size(objective, store)
    planner, reason = planner.with_lora_chosen(size)
    if reason and planner.recipe.lora.rank:
        say(f"Tuning with LoRA, since {reason}. --lora 0 tunes all weights.")
    elif reason:
        say(f"Tuning all weights, since {reason}. --lora {RANK} trains an adapter instead.")
    plan, warnings = planner.plan(size)
    setup = Setup(plan, store, backend, recipe, base, code, chosen_vocab_size)
    objective.check_model(setup.config, store)
    if base:
        base.check_fits(setup.config)
    for warning in warnings:
        warn(warning)
    return setup


def planner_for(recipe: Recipe, backend: Backend, timed: bool = True) -> Planner:
    hardware = backend.hardware(measured=timed and bool(recipe.budget.minutes))
    return Planner(recipe, _architecture(recipe), hardware)


def _architecture(recipe: Recipe) -> Architecture:
    entry = OBJECTIVES[recipe.task.name]
    architecture = Architecture(recipe.model, entry.family, objective_of(recipe.task))
    _check_backbone(architecture.family, recipe)
    return architecture


def _check_backbone(family: type[ModelConfig], recipe: Recipe, own: str = "") -> None:
    """A trained model's `own` objective is advised first."""
    if recipe.task.name not in (names := objectives_for(family.kind)):
        recipes = " or ".join(sorted(names, key=lambda name: name != own))
        raise UserError(f"The model is a {family.model_type}, so it needs --recipe {recipes}.")


def _tokenized_size(objective: Objective[Any], store: TokenStore) -> TokenizedSize:
    return TokenizedSize(
        train=objective.size(store, "train"),
        validation=objective.size(store, "validation") if "validation" in store.splits else None,
        vocab_size=len(store.tokenizer),
        is_word_list=store.tokenizer.kind == "words",
    )


def _sampler(store: TokenStore, vocab_size: int, samples: int) -> Sampler:
    """For the sampled softmax: it draws ids by how often each is a target."""
    counts = store.splits["train"].counts(vocab_size)
    counts[store.tokenizer.sentinel_ids] = counts.max()  # The store has none of them.
    return Sampler(counts, samples)
