"""Tells what the fields of rows hold: prose, commands, ids, or histories of items."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from lmkiln.readers.rows import Row
from lmkiln.tokenizer.fields import find_separator, words_of

SAMPLE_ROWS = 1000

_ID = re.compile(r"[\w.:/-]*\d[\w.:/-]*", re.ASCII)
_SENTENCE = re.compile(r"\w[.!?]\s*\Z|[，。！？]")
_NEARLY_ALL = 0.9
_FEWEST_GRAM_WORDS = 3
_TELLING_BITS, _SURE_BITS = 26, 60  # Of a run of items that two users seldom, and never, share.
_SMALL_LANGUAGE = 200  # Words in the first rows.
_MOST_COMMANDS, _FEWEST_USES = 2000, 3


@dataclass(frozen=True)
class RowShape:
    has_ids: bool = False  # Whether each word should be one token.
    is_prose: bool = True  # Otherwise rows that differ in a word are no near copies.
    # Not 0 where an input lists items and its output has the next. So many items in a row tell
    # one history from the others, and `fragment` of them nearly always do.
    history: int = 0
    fragment: int = 0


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
    if not (are_ids or are_items) and 2 * sum(map(_has_sentence, sample)) > len(sample):
        return RowShape()
    history, fragment = _history_grams(inputs, outputs, are_ids)
    # Numbers that never recur, with a label, are no words. They may be of accounts or cards.
    recur = 2 * len(set(given)) < len(given) or len(set(wanted)) > len(sample) // 50
    has_ids = are_items or (are_ids and recur)
    is_formal = are_ids or are_items or len({*given, *wanted}) <= _SMALL_LANGUAGE
    return RowShape(has_ids, not is_formal, history, fragment)


def _history_grams(
    inputs: Sequence[list[str]], outputs: Sequence[list[str]], are_ids: bool
) -> tuple[int, int]:
    """As in RowShape. An output of a history is short, and is drawn like the input's items."""
    given, wanted = (
        Counter(word for words in side for word in words) for side in (inputs, outputs)
    )
    bits, longest = _entropy(given), max(map(len, inputs))
    known = sum(count for word, count in wanted.items() if word in given) / wanted.total()
    is_short = statistics.median(map(len, outputs)) <= max(3, longest // 4)
    is_alike = (are_ids or known > 0.2) and _entropy(wanted) > 0.7 * bits
    if not (is_short and is_alike and longest > 1 and (longest + 1) * bits >= _TELLING_BITS):
        return 0, 0
    fragment = max(_FEWEST_GRAM_WORDS, math.ceil(_TELLING_BITS / bits))
    return max(fragment, min(longest, math.ceil(_SURE_BITS / bits))), fragment


def _entropy(counts: Counter[str]) -> float:
    """In bits a word."""
    total = counts.total()
    return -sum(count / total * math.log2(count / total) for count in counts.values())


def _has_sentence(row: Row) -> bool:
    return any(_SENTENCE.search(str(side)) for side in row[:2])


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
                self._sentences += _has_sentence(row)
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
    sentences = sum(bool(word.count(" ") > 7 or _SENTENCE.search(word)) for word in words)
    return 2 * sentences > len(words)
