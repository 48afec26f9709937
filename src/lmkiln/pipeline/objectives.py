"""Wires a model and a token store to the task that the recipe names."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from lmkiln.infer.beams import beam_search
from lmkiln.infer.config import Sampling
from lmkiln.infer.decoding import continuation
from lmkiln.models.bert import Bert
from lmkiln.models.causal import CausalModel
from lmkiln.models.family import TokenModel
from lmkiln.models.t5 import T5
from lmkiln.pipeline.costs import LONG_ROW
from lmkiln.pipeline.extents import PairExtent, corruption_of
from lmkiln.pipeline.predicting import barred_ids
from lmkiln.pipeline.run_folder import Plan
from lmkiln.store.pairs import Pairs
from lmkiln.store.tokens import TokenStore
from lmkiln.tasks.causal import CausalTask, isolating_id, training_windows
from lmkiln.tasks.documents import DocumentWindows
from lmkiln.tasks.function_rows import FunctionBatches, FunctionRows
from lmkiln.tasks.seq2seq import OrderedRows, PairBatches, Seq2SeqTask, ShuffledRows
from lmkiln.tasks.similarity import SimilarityTask
from lmkiln.tasks.span import CorruptedWindows
from lmkiln.train.batches import SeekableBatches
from lmkiln.train.ranks import Ranks
from lmkiln.train.task import Task
from lmkiln.vocab.vocabulary import Vocabulary

_WIDEST_SAMPLE = 10**6  # Each token of a sample takes a pass over the whole output layer.


@dataclass(frozen=True)
class Objective:
    task: Task[Any]
    batches: SeekableBatches[Any]
    held_task: Task[Any]
    held_batches: SeekableBatches[Any] | None
    write_sample: Callable[[int], str] | None = None  # Of at most so many new tokens.


def objective_of(plan: Plan, model: TokenModel, store: TokenStore, ranks: Ranks) -> Objective:
    objective, vocabulary = _wired(plan, model, store, ranks), store.vocabulary
    is_readable = vocabulary.kind != "numbers" and len(vocabulary) < _WIDEST_SAMPLE
    if ranks.is_first and is_readable and not plan.recipe.train.shards_over(ranks.size):
        return objective
    return replace(objective, write_sample=None)


def _wired(plan: Plan, model: TokenModel, store: TokenStore, ranks: Ranks) -> Objective:
    if isinstance(model, CausalModel):
        return _causal(plan, model, store, ranks)
    if isinstance(model, Bert):
        return _similarity(plan, model, store, ranks)
    assert isinstance(model, T5)
    wire = _span if plan.recipe.task.name == "span" else _pairs
    batches, held = wire(plan, model, store, ranks)
    task, vocabulary = Seq2SeqTask(model.config), store.vocabulary

    def write_sample(length: int) -> str:
        return _output_sample(model, vocabulary, (held or batches).examples.batch([0]), length)

    return Objective(task, batches, task, held, write_sample)


def _causal(plan: Plan, model: CausalModel, store: TokenStore, ranks: Ranks) -> Objective:
    train, vocabulary, context = plan.recipe.train, store.vocabulary, model.config.context
    tokens, held = store.parts["train"], store.parts.get("validation")
    isolating, rows = isolating_id(model.config, vocabulary), train.batch_size or 1
    opening = (held or tokens).ids[1:9].tolist()
    prompt = list(itertools.takewhile(lambda token: token != vocabulary.boundary_id, opening))

    def write_sample(length: int) -> str:
        new = continuation(model, vocabulary, prompt, Sampling(length, 0.8, seed=0))
        return vocabulary.decode([*prompt, *new])

    task = CausalTask(tokens, isolating)
    batches = SeekableBatches(training_windows(store, context, train.seed), rows, ranks)
    if not held:
        return Objective(task, batches, task, None, write_sample)
    windows = DocumentWindows(held, vocabulary, context, plan.validation_rows)
    held_task = CausalTask(held, bytes_a_target=windows.bytes_a_target())
    return Objective(task, batches, held_task, SeekableBatches(windows, rows, ranks), write_sample)


def _similarity(plan: Plan, model: Bert, store: TokenStore, ranks: Ranks) -> Objective:
    train, settings = plan.recipe.train, plan.recipe.task

    def batches(part: str, seed: int | None, limit: int = 0) -> FunctionBatches:
        tokens, layout = store.parts[part], (model.config.context, settings.generation)
        assert train.batch_size and tokens.groups is not None
        size = min(train.batch_size, 2 * len(tokens.groups))
        rows = FunctionRows(tokens, store.vocabulary, *layout, size, seed, limit)
        if seed is not None:
            rows = replace(rows, neighbours=settings.neighbours, thinning=settings.thinning)
        return FunctionBatches(rows, size, ranks)

    task = SimilarityTask(settings.spare_twins)
    held = None
    if "validation" in store.parts:
        held = batches("validation", None, plan.validation_rows)
    return Objective(task, batches("train", train.seed), task, held)


_Batches = tuple[SeekableBatches[Any], SeekableBatches[Any] | None]


def _pairs(plan: Plan, model: T5, store: TokenStore, ranks: Ranks) -> _Batches:
    train, config, pairs = plan.recipe.train, model.config, Pairs.of(store.parts, "train")
    rows, usual = train.batch_size or 1, LONG_ROW * PairExtent(pairs).row_tokens(config.context)
    shuffled = ShuffledRows(pairs, config, rows, train.seed, store.weights)
    batches = PairBatches(shuffled, rows, ranks, usual=usual)
    if "validation" not in store.parts:
        return batches, None
    held = OrderedRows(Pairs.of(store.parts, "validation"), config, rows, plan.validation_rows)
    return batches, PairBatches(held, rows, ranks, usual=usual)


def _span(plan: Plan, model: T5, store: TokenStore, ranks: Ranks) -> _Batches:
    train, context = plan.recipe.train, model.config.context
    corruption = corruption_of(plan.recipe.task)
    assert corruption

    def corrupted(windows: Any, seed: int | None) -> SeekableBatches[Any]:
        examples = CorruptedWindows(windows, corruption, store.vocabulary, seed)
        return SeekableBatches(examples, train.batch_size or 1, ranks)

    batches = corrupted(training_windows(store, context, train.seed), train.seed)
    if not (held := store.parts.get("validation")):
        return batches, None
    windows = DocumentWindows(held, store.vocabulary, context, plan.validation_rows, for_spans=True)
    return batches, corrupted(windows, None)


@torch.no_grad()
def _output_sample(model: T5, vocabulary: Vocabulary, batch: Any, length: int) -> str:
    assert vocabulary.boundary_id is not None
    barred = barred_ids(model, vocabulary)
    memory = model.encode(batch.inputs.to(barred.device), batch.real.to(barred.device))
    (output,) = beam_search(model, memory, 1, length, vocabulary.boundary_id, barred)
    shown = batch.inputs[0, :-1].tolist()
    more = " ..." * (len(shown) > 64)
    return f"{vocabulary.decode(shown[:64])}{more}\n→ {vocabulary.decode(output)}"
