import math
import statistics

import numpy as np
import pytest

from lmkiln.evaluation.ranking import Means, ranked, ranked_among_sampled


def test_a_hit_counts_by_its_rank():
    means = Means()
    means.add(ranked(np.array([0, 2])))
    means.add(ranked(np.array([10, np.inf])))
    scores = means.result()
    assert scores["hit@10"] == 0.5
    assert scores["ndcg@10"] == pytest.approx((1 + 1 / math.log2(4)) / 4)
    assert scores["hit@10_stderr"] == pytest.approx(statistics.stdev([1, 1, 0, 0]) / 2)


@pytest.mark.parametrize("negatives", [4, 100])
def test_the_sampled_scores_are_the_mean_of_real_draws(negatives):
    fractions = np.array([0, 0.02, 0.1, 0.3, 1])
    draws = np.random.default_rng(0).random((20_000, 5, negatives))
    above = (draws < fractions[:, None]).sum(2)
    found = ranked_among_sampled(fractions, negatives)
    assert found["hit@10"] == pytest.approx((above < 10).mean(0), abs=0.01)
    assert found["ndcg@10"] == pytest.approx(((above < 10) / np.log2(above + 2)).mean(0), abs=0.01)
