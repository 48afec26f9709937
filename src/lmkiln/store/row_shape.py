"""Tells what the fields of rows hold: prose, commands, ids, or histories of items."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from lmkiln.readers.rows import Row
from lmkiln.vocab.fields import find_separator, words_of

SAMPLE_ROWS = 1000

_ID = re.compile(r"[\w.:/-]*\d[\w.:/-]*", re.ASCII)
_SENTENCE = re.compile(r"\w[.!?]\s*\Z|[，。！？]")
_NEARLY_ALL = 0.9
_LONGEST_GRAM = 6  # Two users seldom have so many items in a row in common.
_MOST_COMMANDS, _FEWEST_USES = 2000, 3


@dataclass(frozen=True)
class RowShape:
    has_ids: bool = False
    # Not 0 where an input lists items and its output is the next. So many items in a row tell
    # one history from the others.
    history: int = 0


def separator_of(sample: Sequence[Row]) -> str | None:
    inputs, outputs = ([str(row[n]) for row in sample if isinstance(row[n], str)] for n in (0, 1))
    return find_separator(inputs) or find_separator(inputs + outputs)


def shape_of(sample: Sequence[Row], separator: str | None = None) -> RowShape:
    """Of the first rows. `separator` is the one that the user has given."""
    separator = separator or separator_of(sample)
    inputs = [words_of(row.input, separator) for row in sample]
    outputs = [words_of(row.output, separator) for row in sample]
    given, wanted = ([word for words in side for word in words] for side in (inputs, outputs))
    if not (given and wanted):
        return RowShape()
    are_ids = all(_mostly(map(_ID.fullmatch, side)) for side in (given, wanted))
    are_items = separator is not None and not _are_sentences(wanted)
    known, longest = set(given), max(map(len, inputs))
    recur = 2 * sum(word in known for word in wanted) > len(wanted)
    is_next = statistics.median(map(len, outputs)) == 1 and longest > 1
    is_history = is_next and (are_ids or (are_items and recur))
    return RowShape(are_ids or are_items, min(longest, _LONGEST_GRAM) if is_history else 0)


@dataclass
class Commands:
    """Finds whether rows are written in a small language, of which no word is rare."""

    _counts: Counter[str] = field(default_factory=Counter)
    _rows: int = 0
    _sentences: int = 0

    def watch(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if len(self._counts) <= _MOST_COMMANDS:
                self._counts.update({*words_of(row.input, None), *words_of(row.output, None)})
            if self._rows < SAMPLE_ROWS:
                self._rows += 1
                self._sentences += any(_SENTENCE.search(str(side)) for side in row[:2])
            yield row

    @property
    def found(self) -> bool:
        is_small = 0 < len(self._counts) <= _MOST_COMMANDS
        is_prose = 2 * self._sentences > self._rows
        return is_small and not is_prose and min(self._counts.values()) >= _FEWEST_USES


def _mostly(tests: Iterable[object]) -> bool:
    return statistics.fmean(map(bool, tests)) >= _NEARLY_ALL


def _are_sentences(words: Sequence[str]) -> bool:
    """An item's name may have a few spaces."""
    return 2 * sum(bool(word.count(" ") > 7 or _SENTENCE.search(word)) for word in words) > len(
        words
    )
