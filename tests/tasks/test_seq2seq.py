import math

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.ops.loss import IGNORED
from lmkiln.store.pairs import Pairs
from lmkiln.store.tokens import Tokens
from lmkiln.tasks.scores import OutputScores, RankScores
from lmkiln.tasks.seq2seq import PairBatches, ShuffledRows, padded
from lmkiln.tasks.span import Corruption


def side(lengths):
    """Each row holds its own number."""
    ids = np.repeat(np.arange(len(lengths)), lengths)
    return Tokens(ids, len(lengths), 0, 0, np.cumsum(lengths))


@pytest.mark.parametrize(
    ("truncation", "kept"), [("keep_first", [0, 1, 2, 5]), ("keep_last", [2, 3, 4, 5])]
)
def test_a_truncated_row_keeps_its_end_token(random_model, truncation, kept):
    config = random_model(family="t5", context=4).config
    config = type(config)(**vars(config) | {"truncation": truncation})
    ids, real = padded(Tokens(np.arange(8), 2, 0, 0, np.array([6, 8])), np.arange(2), config)
    assert [row[mask].tolist() for row, mask in zip(ids, real, strict=True)] == [kept, [6, 7]]


@pytest.mark.parametrize("size", [8, 64])
def test_an_epoch_has_each_row_once_with_little_padding(random_model, size):
    count, config = 12_800, random_model(family="t5", context=512).config
    lengths = np.random.default_rng(0).lognormal([[3.5], [2]], 0.7, (2, count)).astype(int) + 1
    pairs = Pairs(*map(side, lengths))
    batches, seen = PairBatches(ShuffledRows(pairs, config, size, 0), size, usual=110), []
    real = places = 0
    for step in range(count // size):
        for batch, _ in batches.at(step, size):
            assert batch.inputs[:, 0].equal(batch.targets[:, 0])
            seen += batch.inputs[:, 0].tolist()
            real += batch.real.sum() + (batch.targets != IGNORED).sum()
            places += batch.inputs.numel() + batch.targets.numel()
    assert sorted(seen) == list(range(count))
    assert batches.padding_share(size) == pytest.approx(1 - real.item() / places)
    assert 1 - real / places < 0.1
    fresh = ShuffledRows(pairs, config, size, 0)
    assert fresh.rows_at(range(77 * size, 78 * size)).tolist() == seen[77 * size : 78 * size]
    assert fresh.rows_at(range(count, count + size)).tolist() != seen[:size]


@given(st.integers(1, 3000), st.floats(0, 0.9), st.floats(0.5, 9), st.integers(0, 2**64 - 1))
def test_input_and_target_rebuild_the_original(length, share, mean, seed):
    corruption, sentinels = Corruption(share, mean), list(range(-1, -101, -1))
    inputs, target = corruption.apply(np.arange(length), seed, sentinels, 9999)
    assert (len(inputs), len(target)) == corruption.lengths(length)
    assert inputs[-1] == target[-1] == 9999
    spans = {part[0]: part[1:] for part in np.split(target[:-1], np.flatnonzero(target < 0))[1:]}
    assert list(spans) == sentinels[: len(spans)]
    assert all(map(len, spans.values()))
    assert [n for x in inputs[:-1] for n in spans.get(x, [x])] == list(range(length))


def test_spans_are_those_of_the_paper():
    assert Corruption(0.15, 3).lengths(568) == (512, 114)


sentences = st.lists(st.sampled_from("abc"), max_size=12)


@given(st.lists(st.tuples(sentences, sentences), min_size=1, max_size=9))
def test_bleu_is_that_of_sacrebleu(rows):
    scores = OutputScores()
    for row in rows:
        scores.add(*row)
    ours, wanted = (list(map(" ".join, column)) for column in zip(*rows, strict=True))
    bleu = sacrebleu.corpus_bleu(ours, [wanted], tokenize="none", smooth_method="none").score
    exact = np.mean([a == b for a, b in rows])
    assert scores.result() == pytest.approx({"bleu": bleu, "exact_match": exact})


def test_a_hit_counts_by_its_rank():
    scores = RankScores()
    for wanted in (0, 2, 10, 99):
        scores.add(list(range(11)), wanted)
    assert scores.result() == {"hit@10": 0.5, "ndcg@10": (1 + 1 / math.log2(4)) / 4}
