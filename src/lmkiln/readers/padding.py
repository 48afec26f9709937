"""Finds the id that fills the start or the end of rows of ids."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lmkiln.readers.passages import Ids

_BATCH_ROWS = 1024
_FEWEST_REPEATS, _PLENTY_OF_REPEATS = 3, 10_000


class Padding(NamedTuple):
    token: int
    leads: bool = False  # Otherwise it trails.

    def strip(self, ids: Ids) -> Ids:
        real = np.flatnonzero(ids != self.token)
        if not len(real):
            return ids[:0]
        return ids[real[0] :] if self.leads else ids[: real[-1] + 1]


def find_padding(rows: Iterable[Ids]) -> Padding | None:
    """Padding follows itself at one edge of the rows far more often than anywhere else.

    So a lone 0 at the end of a row is a token. Rows of many lengths are not read to their end.
    """
    at_edges, anywhere, reading = Counter[Padding](), Counter[int](), iter(rows)
    while batch := list(itertools.islice(reading, _BATCH_ROWS)):
        ids, ends = np.concatenate(batch), np.cumsum([len(row) for row in batch])
        begins_run = np.append(True, ids[1:] != ids[:-1])
        begins_run[ends[:-1]] = True
        starts = np.flatnonzero(begins_run)
        stops = np.append(starts[1:], len(ids))
        starts, stops = starts[stops - starts > 1], stops[stops - starts > 1]
        runs = ids[starts], stops - starts - 1, np.isin(stops, ends), np.isin(starts, [0, *ends])
        for token, repeats, trails, leads in zip(*(x.tolist() for x in runs), strict=True):
            anywhere[token] += repeats
            if trails != leads:
                at_edges[Padding(token, leads)] += repeats
        if at_edges.total() >= _PLENTY_OF_REPEATS or len({len(row) for row in batch}) > 64:
            break
    for padding, repeats in at_edges.most_common(1):
        is_its_own = 2 * repeats > at_edges.total() and 3 * repeats > 2 * anywhere[padding.token]
        if is_its_own and repeats >= _FEWEST_REPEATS:
            return padding
    return None
