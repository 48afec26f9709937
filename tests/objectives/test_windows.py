import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.data.store.store import Tokens
from lmkiln.models.packed import Packed
from lmkiln.objectives.causal import CausalTask
from lmkiln.objectives.cross_entropy import TokenBatch
from lmkiln.objectives.text.windows import ShuffledWindows
from lmkiln.ops.loss import IGNORED
from lmkiln.train.backend import Backend
from lmkiln.train.batches import MicroBatch, SeekableBatches
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.task import Tally


def counting(length):
    """0, 1, 2, ..., 0: a token says where it is."""
    return Tokens(np.arange(length + 1, dtype=np.uint16) % length, 1, length, 0)


@given(st.integers(20, 300), st.integers(1, 20), st.integers(0, 5), st.integers(0, 99))
def test_every_token_is_a_target_in_every_epoch(length, context, epoch, seed):
    windows = ShuffledWindows(counting(length), context, seed)
    ids, targets, _ = windows.batch(range(epoch * len(windows), (epoch + 1) * len(windows)))
    assert torch.equal(targets, (ids + 1) % length)
    assert set(targets.flatten().tolist()) == set(range(length))
    assert targets.numel() < length + context


def test_each_epoch_cuts_the_text_at_other_places():
    windows = ShuffledWindows(counting(6400), 64, seed=0)
    cuts = {windows.batch(range(100 * e, 100 * e + 1)).ids[0, 0].item() % 64 for e in range(10)}
    assert len(cuts) > 5


@given(st.integers(1, 12), st.integers(0, 10**9))
def test_a_step_has_the_same_rows_for_any_micro_batch(micro_batch, step):
    windows = ShuffledWindows(counting(500), 8, seed=0)
    (whole,) = SeekableBatches(windows, 12).at(step, 12)
    parts = SeekableBatches(windows, 12).at(step, micro_batch)
    assert torch.equal(torch.cat([part.batch.ids for part in parts]), whole.batch.ids)


@given(st.integers(20, 99), st.integers(1, 20), st.integers(0, 99))
def test_a_text_that_is_cut_is_given_no_ending(length, context, seed):
    """0 is the EOS, and the text has none after its last token."""
    windows = ShuffledWindows(Tokens(np.arange(length + 1), 1, length, 0), context, seed)
    ids, targets, _ = windows.batch(range(len(windows)))
    assert torch.equal(targets, ids + 1)
    assert set(targets.flatten().tolist()) == set(range(1, length + 1))


def test_a_window_of_a_longer_document_that_is_not_packed_has_no_ending():
    tokens = Tokens(np.array([0, 1, 2, 3, 4, 0, 0, 5, 0]), 2, 0, 0, np.array([6, 9]))
    targets = ShuffledWindows(tokens, 3, seed=0).batch(range(3)).targets.tolist()
    assert sorted(targets) == [[1, 2, 3], [4, 0, IGNORED], [5, 0, IGNORED]]


@pytest.mark.parametrize("sizes", [[6], [1, 5], [2, 2, 2]])
def test_accumulating_uneven_rows_gives_the_gradient_of_the_mean(random_model, logits, sizes):
    model = random_model()
    ids, targets = torch.randint(50, (2, 6, 16))
    targets[0], targets[1, 3:], targets[4, 9:] = IGNORED, IGNORED, IGNORED
    mean = torch.nn.functional.cross_entropy(logits(model, ids).mT, targets)
    expected = torch.autograd.grad(mean, list(model.parameters()))

    task = CausalTask(counting(9))
    batches = [
        TokenBatch(Packed.of_rows(own_ids), own_targets.flatten())
        for own_ids, own_targets in zip(ids.split(sizes), targets.split(sizes), strict=True)
    ]
    parts = [*map(MicroBatch, batches), MicroBatch(batches[-1], real=False)]
    replica, counts = Replica(model, Backend.choose("cpu", "fp32")), task.count(parts)
    totals = Tally(task.accumulate(replica, parts, counts, scale=1)).over(replica.ranks, counts)
    assert task.metrics(totals)["loss"] == pytest.approx(mean.item(), rel=1e-6)
    assert counts["tokens"] == 3 * 16 + 3 + 9
    torch.testing.assert_close([weight.grad for weight in model.parameters()], expected)
