import numpy as np
import pytest

from lmkiln.asm.calibration import calibrate, threshold_for


def directions(count, seed):
    vectors = np.random.default_rng(seed).standard_normal((count, 16), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("pool_size", [1, 50, 500, 8000])
def test_one_unrelated_query_in_twenty_matches_in_a_pool_of_any_size(pool_size):
    thresholds = calibrate(directions(1024, 0), np.arange(1024))
    best = (directions(2000, 1) @ directions(pool_size, 2).T).max(1)
    assert 0.025 < (best >= threshold_for(thresholds, pool_size)).mean() < 0.1


def test_a_family_of_functions_that_lie_together_does_not_raise_the_threshold():
    vectors = directions(256, 0)
    family = vectors[:1] + 0.05 * vectors[:40]
    vectors[:40] = family / np.linalg.norm(family, axis=1, keepdims=True)
    assert (vectors[:20] @ vectors[20:40].T).min() > 0.99
    assert calibrate(vectors, np.arange(256))[-1] < 0.85
