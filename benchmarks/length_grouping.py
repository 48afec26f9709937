"""Length bucketing: groups examples of like lengths, so that little of a batch is padding."""

import numpy as np
from numpy.typing import NDArray


def grouped(lengths: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """An order for [2, N] lengths, in which each `size` examples in turn are alike in both.

    The examples are halved again and again, each time by the length that is the more spread out.
    """
    order = np.arange(lengths.shape[1])
    waiting = [(0, len(order))]
    while waiting:
        start, stop = waiting.pop()
        own = lengths[:, order[start:stop]]
        spread = own.std(axis=1) / own.mean(axis=1) ** 0.5
        order[start:stop] = order[start:stop][own[spread.argmax()].argsort(kind="stable")]
        if (groups := -(-(stop - start) // size)) > 1:
            middle = start + groups // 2 * size
            waiting += [(start, middle), (middle, stop)]
    return order
