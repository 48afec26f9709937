"""Counts the labels of a corpus: for a stratified split, and to tell what is odd about them."""

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lmkiln.data.labels import Labels
from lmkiln.readers.rows import Row

_RARE = 5  # A label with fewer examples is hardly learnt, and never validated.
_LISTED = 5
_QUANTILES = 10  # The strata of a number.


class LabelCounts:
    """It keeps 16 bytes a row."""

    def __init__(self, labels: Labels | None) -> None:
        self._labels = labels
        self._has_classes = bool(labels and labels.kind != "number")
        self._keys = array("Q")  # Of each row's texts.
        self._values = array("d")  # Its number, or that of its set of labels.
        self._sets: dict[Any, int] = {}

    def add(self, rows: Sequence[Row]) -> None:
        for texts, output, _ in rows:
            if self._has_classes:
                plain = "\0".join(" ".join(str(text).casefold().split()) for text in texts)
                self._keys.append(xxh3_64_intdigest(plain.encode()))
                self._values.append(self._sets.setdefault(output, len(self._sets)))
            else:
                self._values.append(float(output[0]) if output else 0.0)

    def strata(self) -> NDArray[np.int64]:
        """Of each row: its rarest label, or the quantile of its number."""
        values = np.array(self._values)
        if not self._has_classes:
            count = min(_QUANTILES, len(values) // 10)  # A smaller one would have none held out.
            return np.searchsorted(np.quantile(values, np.arange(1, count) / max(1, count)), values)
        counts = self._counts()
        rarest = [min(ids, key=counts.__getitem__, default=len(counts)) for ids in self._sets]
        return np.array(rarest, dtype=np.int64)[values.astype(np.int64)]

    def notices(self, rows: Callable[[], Iterator[Row]]) -> list[str]:
        """`rows` are those that were added."""
        if not (self._labels and self._has_classes):
            return []
        names, counts, told = self._labels.names, self._counts(), []
        if len(rare := np.flatnonzero(counts < _RARE)):
            listed = [f"{names[n]} ({counts[n]})" for n in rare[counts[rare].argsort()][:_LISTED]]
            told.append(
                f"{len(rare):,} rare label(s) have under {_RARE} examples: {', '.join(listed)}"
                f"{', ...' * (len(rare) > _LISTED)}. Check their spelling, or add examples."
            )
        keys, values = np.array(self._keys), np.array(self._values)
        order = np.lexsort((values, keys))
        differs = (np.diff(keys[order]) == 0) & (np.diff(values[order]) != 0)
        if len(conflicts := np.unique(keys[order][1:][differs])):
            is_first = keys == keys[np.isin(keys, conflicts).argmax()]
            own = list(itertools.compress(rows(), is_first.tolist()))
            sets = dict.fromkeys("+".join(names[int(n)] for n in x.output) or "none" for x in own)
            told.append(
                f"{len(conflicts):,} text(s) come again with different labels, and are trained on "
                f"with each. The first: {str(own[0].input[0])[:80]!r} is {' and '.join(sets)}."
            )
        return told

    def _counts(self) -> NDArray[np.int64]:
        assert self._labels
        counts = np.zeros(len(self._labels.names), dtype=np.int64)
        rows = np.bincount(np.array(self._values, dtype=np.int64))
        for ids, count in zip(self._sets, rows, strict=True):
            counts[list(ids)] += count
        return counts
