import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from lmkiln.config.plan import OptimizerPlan
from lmkiln.config.values import encode
from lmkiln.data.schemas.functions import Functions
from lmkiln.data.store.store import Tokens
from lmkiln.objectives.recipes import read_recipe
from lmkiln.objectives.similarity.batches import FunctionBatches, FunctionRows, function_batch
from lmkiln.objectives.similarity.loss import SimilarityTask
from lmkiln.objectives.table import objective_of
from lmkiln.planning.learning_rates import with_rates
from lmkiln.run.saved_model import find_model
from lmkiln.tokenizer.instructions import instruction_list
from lmkiln.train.backend import Backend
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.optim.optimizers import build_optimizers
from lmkiln.train.task import Tally

CPU = Backend(torch.device("cpu"), "fp32")
TOKENIZER = instruction_list(map(str, range(400)))


def rows_of(sizes, batch_size, seed, generates=False):
    """Form f of group g is f + 2 times the id 10 + g."""
    forms = [[10 + group] * (form + 2) for group, size in enumerate(sizes) for form in range(size)]
    ends = np.cumsum(list(map(len, forms)))
    tokens = Tokens(np.concatenate(forms), len(forms), 0, 0, ends, groups=np.cumsum(sizes))
    return FunctionRows(tokens, TOKENIZER, 16, generates, batch_size, seed)


def accumulated(task, replica, parts):
    """The totals of a step. Its gradient is left in the model."""
    counts = task.count(parts)
    return Tally(task.accumulate(replica, parts, counts, 1)).over(replica.ranks, counts)


def test_the_recipe_takes_the_originals_five_steps(uniasm, shared_data):
    folder, expected = uniasm
    saved, wanted, task = find_model(folder), expected["training"], SimilarityTask(False)
    recipe = read_recipe("uniasm", {"lr": wanted["learning_rate"]}, {"data.held_out": 0})
    dataset = Functions().open(shared_data / "uniasm/train-86.tfrec", None, recipe)
    store = dataset.store(saved.tokenizer)
    rows = FunctionRows(store.splits["train"], saved.tokenizer, 256, True, 8, seed=None)
    first = rows.batch(range(8))
    lengths = first.inputs.lengths.tolist()
    for row, ids in enumerate(first.inputs.ids.split(lengths)):
        assert ids.tolist() == expected["batch"]["token_ids"][row][: len(ids)]
    for row, token_types in enumerate(first.inputs.token_types.split(lengths)):
        assert sum(expected["batch"]["segment_ids"][row]) == token_types.sum() + 1

    replica, found = Replica(saved.build(), CPU), []
    recipe = with_rates(recipe, 24, 5, 1, objective_of(recipe.task))
    optimizers = build_optimizers(replica, OptimizerPlan(**encode(recipe.optimizer)))
    for step in range(5):
        found.append(task.metrics(accumulated(task, replica, FunctionBatches(rows, 8).at(step, 8))))
        for optimizer in optimizers:
            optimizer.step(1, torch.ones(()))
        replica.clear_gradients()
    names = {"loss": "total", "seq2seq_loss": "generation", "similarity_loss": "similarity"}
    for ours, theirs in names.items():
        assert found[0][ours] == pytest.approx(expected["batch"][f"{theirs}_loss"], abs=3e-5)
        assert [x[ours] for x in found] == pytest.approx(wanted[f"{theirs}_loss"], abs=1e-4)


@pytest.mark.parametrize("neighbours", [1, 2, 4, 50])
def test_shuffling_keeps_pairs_together_and_reaches_every_pair_of_forms(neighbours):
    rows = replace(rows_of([2, 3, 4, 2, 2, 5, 2], 6, seed=3), neighbours=neighbours)
    seen, orders = set(), set()
    assert len(rows) == 12
    for epoch in range(150):
        batch = rows.batch(range(12 * epoch, 12 * epoch + 12)).inputs
        groups, lengths = batch.ids[batch.starts + 1].tolist(), batch.lengths.tolist()
        assert groups[::2] == groups[1::2]
        assert len(set(groups)) == 6
        assert neighbours == 1 or (groups[2] - groups[0]) % 7 == 1
        seen |= set(zip(groups[::2], lengths[::2], lengths[1::2], strict=True))
        orders.add(tuple(groups))
    assert all(first < second for _, first, second in seen)
    assert len(seen) == 4 * 1 + 3 + 6 + 10
    assert len(orders) > 100 if neighbours == 1 else len(orders) >= 7


@pytest.mark.parametrize("generates", [False, True])
def test_micro_batches_change_neither_the_loss_nor_the_gradient(random_model, generates):
    replica, task = Replica(random_model(family="bert"), CPU), SimilarityTask(True)
    batches, found = FunctionBatches(rows_of([2, 3, 4, 2, 5], 10, 0, generates), 10), []
    for micro_batch in (10, 3, 1):
        trained = accumulated(task, replica, batches.at(0, micro_batch))
        scored = task.evaluate(replica, batches.whole(micro_batch))
        gradients = [gradient.clone() for gradient in replica.gradients()]
        found.append([*map(dict, trained), *map(dict, scored), gradients])
        replica.clear_gradients()
    torch.testing.assert_close(found[1:], [found[0]] * 2, atol=1e-4, rtol=1e-4)


def test_with_dropout_the_gradient_is_that_of_the_logged_loss(random_model):
    """A micro-batch that drew other dropout the second time would give another slope."""
    replica, task = Replica(random_model(family="bert", dropout=0.3), CPU), SimilarityTask(True)
    parts = FunctionBatches(rows_of([2, 3, 4, 2], 8, 0), 8).at(0, 3)

    def loss():
        torch.manual_seed(1)
        return accumulated(task, replica, parts).losses["rows"] / 8

    weight, before = replica.model.head.pooler.weight, loss()
    gradient = weight.grad.clone()
    weight.data += 1e-3 * gradient / gradient.norm()
    assert (loss() - before) / 1e-3 == pytest.approx(gradient.norm().item(), rel=0.03)


def test_identical_functions_are_not_each_others_negatives():
    firsts = [np.array([n], np.uint32) for n in (20, 21, 20, 22, 23, 24)]

    def same_vector(inputs, targets):
        return torch.ones(len(inputs.ends), 4), None

    def outputs(masks_duplicates):
        batch = function_batch(TOKENIZER, firsts)
        return SimilarityTask(masks_duplicates).forward(same_vector, batch, CPU.device)

    assert outputs(False).losses["rows"] == pytest.approx(6 * math.log(5))
    assert outputs(True).losses["rows"] == pytest.approx(4 * math.log(4) + 2 * math.log(5))
    assert outputs(True).metrics["recall@1"] == 0
