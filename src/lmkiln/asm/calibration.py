"""The cosine from which a nearest function counts as a match.

The more functions a query is compared with, the higher its best score by chance. So there is a
threshold for each pool size: the one that `FALSE_MATCH_RATE` of the queries reach in a pool of
unrelated functions.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

FALSE_MATCH_RATE = 0.05
FEWEST_FUNCTIONS = 12  # To calibrate on.

_SAME = 0.9999  # From this cosine on, two functions have the same tokens.
_TREND_DOUBLINGS = 4

Vectors = NDArray[np.float32]  # [N, W], each of length 1.


def calibrate(vectors: Vectors, groups: NDArray[np.int64]) -> list[float]:
    """The thresholds for pools of 1, 2, 4, … functions. Rows of one group are of one function.

    Rows that lie near each other are often of one project and one family, and so are not
    unrelated. A row's pools are therefore drawn from the half of the rows farthest from it.
    """
    count = len(vectors)
    rows = np.arange(count)[:, None]
    others = (rows + np.arange(count // 4 + 1, 3 * count // 4 + 1)) % count  # [N, N / 2]
    others = np.random.default_rng(0).permuted(others, axis=1)
    best = (vectors @ vectors.T)[rows, others]  # The best cosine in each pool, at first of 1.
    best[(groups[others] == groups[rows]) | (best >= _SAME)] = -1
    thresholds = []
    while pools := best.shape[1]:
        thresholds.append(float(np.quantile(best, 1 - FALSE_MATCH_RATE, method="higher")))
        best = np.maximum(best[:, : pools // 2], best[:, pools // 2 : pools // 2 * 2])
    return [round(float(x), 5) for x in np.maximum.accumulate(thresholds).clip(min=0)]


def threshold_for(thresholds: Sequence[float], pool_size: int) -> float:
    """Past the largest pool that was measured, the distance to the nearest unrelated function goes
    on falling by the same power of the pool size.
    """
    log_distances = np.log(1 - np.minimum(thresholds, _SAME))
    doublings, last = math.log2(max(1, pool_size)), len(thresholds) - 1
    log_distance = np.interp(doublings, range(len(thresholds)), log_distances)
    if doublings > last > 0:
        span = min(last, _TREND_DOUBLINGS)
        log_distance += (doublings - last) * (log_distances[-1] - log_distances[-1 - span]) / span
    return min(_SAME, round(1 - math.exp(log_distance), 5))
