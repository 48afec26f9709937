"""All that is decided before a new run's first step: its vocabulary, its tokens and its plan."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.asm.traits import traits
from lmkiln.models.families import build_model, config_from_hf, config_to_hf
from lmkiln.models.family import ModelConfig, TokenModel
from lmkiln.ops.mixing import Mixing
from lmkiln.ops.softmax import Sampler
from lmkiln.pipeline import sizing
from lmkiln.pipeline.architecture import Architecture
from lmkiln.pipeline.choosing import Wanted
from lmkiln.pipeline.costs import Work
from lmkiln.pipeline.data import Source
from lmkiln.pipeline.extents import Extent, epoch_steps, extent_of
from lmkiln.pipeline.footprint import Footprint
from lmkiln.pipeline.origin import Origin, find_model
from lmkiln.pipeline.planner import Planner
from lmkiln.pipeline.recipe import Recipe, with_settings
from lmkiln.pipeline.run_folder import Plan
from lmkiln.store.seen import read_seen
from lmkiln.store.tokens import TokenStore
from lmkiln.train.backend import Backend
from lmkiln.train.saving import saves_by_clock
from lmkiln.train.sparse import make_sparse
from lmkiln.vocab.vocabulary import Vocabulary


@dataclass(frozen=True)
class Beginning:
    plan: Plan
    store: TokenStore
    backend: Backend
    given: Recipe
    origin: Origin | None = None

    @cached_property
    def config(self) -> ModelConfig:
        return _config(self.plan)

    @cached_property
    def extent(self) -> Extent:
        extent = extent_of(self.store, "train", self.plan.recipe.task)
        assert extent
        return extent

    @property
    def work(self) -> Work:
        tables, row = self.plan.recipe.tables, self.extent.row(self.config.context)
        return Work(self.config, row, self.backend, tables.samples)

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.work, self.plan.recipe, self.given.model)

    @property
    def rows(self) -> int:
        return self.plan.recipe.train.batch_size or 1

    @property
    def epochs(self) -> float:
        return self.plan.steps / epoch_steps(self.extent, self.config.context, self.rows)

    @property
    def tokens(self) -> int:
        context, rows = self.config.context, self.plan.steps * self.rows
        if self.store.parts["train"].ends is None:  # Every row is full.
            return rows * context
        return round(rows / self.extent.rows(context) * self.extent.tokens(context))

    @property
    def validations(self) -> int:
        count = self.plan.recipe.train.validations or 0
        by_epoch = count and self.plan.recipe.checkpoint.every_epoch
        return min(self.plan.steps, math.ceil(self.epochs) if by_epoch else count)

    def saves(self, seconds: float, write_seconds: float = 0.0) -> int:
        """In so many seconds of steps, if each validation is the best so far."""
        recipe, steps = self.plan.recipe, self.plan.steps
        every, by_epoch = recipe.checkpoint.every, recipe.checkpoint.every_epoch * int(self.epochs)
        regular = steps // every if every else saves_by_clock(seconds, write_seconds)
        count = max(1, self.validations, regular, by_epoch) + (recipe.schedule.name == "wsd")
        return min(steps, count)

    def check_room(self, folder: Path) -> None:
        self.footprint.check_memory()
        self.check_disk(folder)

    def check_disk(self, folder: Path) -> None:
        seconds = self.plan.seconds or self.plan.steps * self.work.nominal_seconds(self.rows)
        self.footprint.check_disk(folder, self.saves(seconds), self.epochs)


def decide(
    recipe: Recipe, data: Source, backend: Backend, spent: Callable[[], float], checks: bool = True
) -> Beginning:
    """With `checks`, a model that is plainly too large is refused before any tokenizing.

    `spent` tells how many seconds of --minutes have gone.
    """
    origin = find_model(recipe.model.start, recipe.model.config) if recipe.model.start else None
    if origin and recipe.model.config is None:
        recipe = with_settings(recipe, {"model.config": config_to_hf(origin.config)})
    planner = Planner(recipe, backend)
    rows = planner.architecture.fixed.get("vocab_size")
    inherited = origin.vocabulary if origin else None
    wanted = Wanted(recipe.vocab, planner.vocab_size, rows, inherited, recipe.task.name)
    vocabulary = data.vocabulary(wanted)
    if checks:
        Footprint(planner.least_work(vocabulary), recipe, recipe.model).check_memory()
    store = data.store(vocabulary)
    if recipe.task.name == "seq2seq":
        planner.architecture.fixed.update(_fitted_to_rows(recipe, planner.architecture, store))
    plan = planner.plan(store, spent())
    if origin:
        origin.check_fits(_config(plan))
    return Beginning(plan, store, backend, recipe, origin)


def _fitted_to_rows(recipe: Recipe, model: Architecture, store: TokenStore) -> dict[str, Any]:
    """Unless they are set, the context fits the rows, and a history keeps its end."""
    fields: dict[str, Any] = {}
    if recipe.model.context is None and recipe.task.truncation is None:
        longest = max(part.longest() for part in store.parts.values())
        fitting = min(sizing.LONGEST_ROW, 2 ** math.ceil(math.log2(longest)))
        fields["context"] = max(model.fixed["context"], fitting)
    seen = read_seen(store.folder)
    if seen and seen.shape.history and not model.fixed.get("truncation"):
        fields["truncation"] = "keep_last"
    return fields


def model_for(plan: Plan, store: TokenStore) -> TokenModel:
    """Its weights are yet to be drawn or loaded."""
    model, tables = build_model(_config(plan)), plan.recipe.tables
    if tables.sparse and tables.samples:
        make_sparse(model, _sampler(store, model.config.vocab_size, tables.samples))
    if tables.traits:
        model.embedding.mixing = _mixing(store.vocabulary, model.config.vocab_size)
    return model


def _config(plan: Plan) -> ModelConfig:
    return config_from_hf(plan.recipe.model.config or {}, "config.toml")


def _sampler(store: TokenStore, rows: int, samples: int) -> Sampler:
    """By how often each of the model's `rows` is a target."""
    counts, ids = np.zeros(rows, dtype=np.int64), store.parts["train"].ids
    for start in range(0, len(ids), 2**22):
        np.add.at(counts, ids[start : start + 2**22], 1)
    counts[store.vocabulary.sentinel_ids] = counts.max()  # The store has none of them.
    return Sampler(counts, samples)


def _mixing(vocabulary: Vocabulary, rows: int) -> Mixing:
    tokens = [vocabulary.decode([number]) for number in range(len(vocabulary))]
    return Mixing(map(traits, [*tokens, *(f"<row {n}>" for n in range(len(tokens), rows))]))
