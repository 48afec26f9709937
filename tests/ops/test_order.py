import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.ops.order import _mix, shuffled

seeds = st.integers(0, 2**63 - 1)


@given(st.integers(1, 700), seeds, st.integers(0, 10**6))
def test_every_epoch_holds_every_example_once(size, seed, epoch):
    epochs, examples = shuffled(range(epoch * size, (epoch + 1) * size), size, seed)
    assert set(epochs) == {epoch}
    assert sorted(examples) == list(range(size))


@given(st.integers(1, 50), seeds, st.integers(0, 120))
def test_a_position_gives_the_same_example_however_it_is_reached(size, seed, start):
    whole = shuffled(range(130), size, seed)[1]
    assert list(shuffled(range(start, 130), size, seed)[1]) == list(whole[start:])


def test_epochs_and_seeds_give_unrelated_orders():
    size = 5000
    orders = [shuffled(range(e * size, (e + 1) * size), size, s)[1] for e in (0, 1) for s in (0, 1)]
    correlations = np.corrcoef([np.arange(size), np.roll(orders[0], 1), *orders])
    assert np.abs(correlations - np.eye(6)).max() < 4 / np.sqrt(size)


def test_a_far_position_of_a_huge_corpus_needs_no_table():
    examples = shuffled(range(10**15, 10**15 + 100), 10**13, seed=0)[1]
    assert len(set(examples)) == 100
    assert 0 <= examples.min() < 10**12 < 9 * 10**12 < examples.max() < 10**13


def test_the_hash_gives_the_first_output_of_splitmix64():
    assert _mix(np.zeros(1, dtype=np.uint64))[0] == 0xE220A8397B1DCDAF
