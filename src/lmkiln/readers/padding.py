"""Finds the id that fills the start or the end of rows of ids."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from more_itertools import chunked

from lmkiln.readers.passages import Ids

_BATCH_ROWS = 1024
_FEWEST_REPEATS, _PLENTY_OF_REPEATS = 3, 10_000
_COMMON = 0.05  # Of the other ids. So common an id that leads is a digit, as in 0042.
_LONG_RUN, _NARROWEST_ROW = 4, 8


class Padding(NamedTuple):
    token: int
    leads: bool = False  # Otherwise it trails.
    width: int = 0  # Of the rows, where they lie end to end in a flat array.

    def strip(self, ids: Ids, start: int = 0) -> Ids:
        """`start` is where the ids begin in a flat array."""
        if self.width:
            places = np.arange(start, start + len(ids))
            real = np.where(ids == self.token, 2**62, places)
            next_real = np.minimum.accumulate(real[::-1])[::-1]
            return ids.compress(next_real // self.width == places // self.width)
        real = np.flatnonzero(ids != self.token)
        if not len(real):
            return ids[:0]
        return ids[real[0] :] if self.leads else ids[: real[-1] + 1]


def find_padding(rows: Iterable[Ids]) -> Padding | None:
    """Padding follows itself at one edge of the rows far more often than anywhere else.

    So a lone 0 at the end of a row is a token. Rows of many lengths are not read to their end.
    """
    at_edges, anywhere = Counter[Padding](), Counter[int]()
    inner = Counter[int]()  # Of the first rows' ids, those after any run that leads.
    for batch in chunked(rows, _BATCH_ROWS):
        ids, ends = np.concatenate(batch), np.cumsum([len(row) for row in batch])
        if not inner:
            rests = [row[:1024][np.argmax(row != row[0]) :] for row in batch if len(row)]
            inner.update(np.concatenate([ids[:0], *rests]).tolist())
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
        is_digit = padding.leads and inner[padding.token] > _COMMON * inner.total()
        if is_its_own and repeats >= _FEWEST_REPEATS and not is_digit:
            return padding
    return None


def find_flat_padding(ids: Ids) -> Padding | None:
    """Padded rows that lie end to end have long runs of one id, which all end where a row does."""
    stops = np.append(np.flatnonzero(ids[1:] != ids[:-1]) + 1, len(ids))
    lengths = np.diff(stops, prepend=0)[:-1]
    stops, lengths = stops[:-1][lengths >= _LONG_RUN], lengths[lengths >= _LONG_RUN]
    if len(stops) < _FEWEST_REPEATS:
        return None
    token = ids[stops[lengths.argmax()] - 1]
    stops = stops[ids[stops - 1] == token]
    # A row that begins with the id moves a run's end, so the commonest distance is taken.
    distances, counts = np.unique(np.diff(stops, prepend=0), return_counts=True)
    width = int(distances[counts.argmax()])
    is_aligned = len(stops) >= _FEWEST_REPEATS and (stops % width == 0).mean() > 0.8
    return Padding(int(token), width=width) if is_aligned and width >= _NARROWEST_ROW else None
