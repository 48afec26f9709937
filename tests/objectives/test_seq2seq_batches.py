from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.data.store.store import Tokens
from lmkiln.objectives.seq2seq.batches import OrderedRows, PairBatches, ShuffledRows, TokenPairs
from lmkiln.objectives.span.corruption import Corruption


def side(lengths):
    """Each row holds its own number."""
    ids = np.repeat(np.arange(len(lengths)), lengths)
    return Tokens(ids, len(lengths), 0, 0, np.cumsum(lengths))


def sequences(ids, packed):
    return sorted(x.tolist() for x in ids.split(packed.lengths.tolist()))


@pytest.mark.parametrize(
    ("truncation", "kept"), [("keep_first", [0, 1, 2, 5]), ("keep_last", [2, 3, 4, 5])]
)
def test_a_cut_input_keeps_its_eos_and_a_cut_output_gets_none(random_model, truncation, kept):
    config = replace(random_model(family="t5", context=4).config, truncation=truncation)
    fields = Tokens(np.arange(12), 3, 0, 0, np.array([6, 8, 12]))  # 5, 7 and 11 stand for the EOS.
    rows = OrderedRows(TokenPairs(fields, fields), config)
    decoded, targets = rows.batch(range(3))
    whole = [[6, 7], [8, 9, 10, 11]]
    assert sequences(decoded.source.ids, decoded.source) == [kept, *whole]
    assert sequences(targets, decoded) == [[0, 1, 2, 3], *whole]
    assert sequences(decoded.ids, decoded) == [[0, 0, 1, 2], [0, 6], [0, 8, 9, 10]]


@pytest.mark.parametrize("size", [8, 64])
def test_an_epoch_has_each_row_once_in_steps_of_mixed_lengths(random_model, size):
    count, config = 6400, random_model(family="t5", context=512).config
    lengths = np.random.default_rng(0).lognormal([[3.5], [2]], 0.7, (2, count)).astype(int) + 1
    pairs = TokenPairs(*map(side, lengths))
    batches, seen = PairBatches(ShuffledRows(pairs, config, 0), size, usual=60), []
    for step in range(count // size):
        for (decoded, targets), _ in batches.at(step, size):
            encoded = decoded.source
            assert encoded.ids[encoded.starts].equal(targets[decoded.starts])
            seen += encoded.ids[encoded.starts].tolist()
            assert len(encoded.ids) + len(targets) <= 60 * size or len(encoded.ends) == 1
    assert sorted(seen) == list(range(count))
    step_means = lengths[1, seen].reshape(-1, size).mean(1)
    assert step_means.std() == pytest.approx(lengths[1].std() / size**0.5, rel=0.2)
    fresh = ShuffledRows(pairs, config, 0)
    assert fresh.rows_at(range(77 * size, 78 * size)).tolist() == seen[77 * size : 78 * size]
    assert fresh.rows_at(range(count, count + size)).tolist() != seen[:size]


def test_word_dropout_hides_other_tokens_in_each_epoch_however_a_step_is_divided(random_model):
    config = replace(random_model(family="t5", context=512).config, start_id=-1)
    pairs = TokenPairs(*[side([500] * 8)] * 2)
    rows = ShuffledRows(pairs, config, 0, word_dropout=0.1)
    (first, targets), (second, _), (half, _) = map(rows.batch, [range(8), range(8, 16), range(4)])
    hidden = [x.ids < 0 for x in (first, first.source, second)]
    assert [x.float().mean().item() for x in hidden] == pytest.approx([0.1] * 3, abs=0.02)
    assert all((hidden[0] & x).float().mean() < 0.02 for x in hidden[1:])
    assert half.source.ids.equal(first.source.ids[:2000])
    assert targets.min() == 0


@given(st.integers(1, 3000), st.floats(0, 0.9), st.floats(0.5, 9), st.integers(0, 2**64 - 1))
def test_input_and_target_rebuild_the_original(length, fraction, mean, seed):
    corruption, sentinels = Corruption(fraction, mean), list(range(-1, -101, -1))
    inputs, target = corruption.apply(np.arange(length), seed, sentinels, 9999)
    assert (len(inputs), len(target)) == corruption.lengths(length)
    assert inputs[-1] == target[-1] == 9999
    spans = {part[0]: part[1:] for part in np.split(target[:-1], np.flatnonzero(target < 0))[1:]}
    assert list(spans) == sentinels[: len(spans)]
    assert all(map(len, spans.values()))
    assert [n for x in inputs[:-1] for n in spans.get(x, [x])] == list(range(length))


def test_spans_are_those_of_the_paper():
    assert Corruption(0.15, 3).lengths(568) == (512, 114)
