"""Which fields of a file hold its questions, by the names that benchmarks give them."""

import itertools
import re
import string
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.detection import DataFile, examine
from lmkiln.readers.messages import holds_messages
from lmkiln.readers.rows import sample_of
from lmkiln.readers.sources.source import Source
from lmkiln.readers.text_field import Sample, listed, names_in

Kind = Literal["choices", "continuations", "answers"]

# The likeliest first.
_QUERIES = [
    *("query", "question.stem", "question", "prompt", "goal", "ctx", "input", "instruction"),
    *("context", "stem"),
]
_PASSAGES = "passage", "context", "article", "paragraph"
_CHOICES = ["choices", "options", "question.choices", "endings", "answer_choices", "candidates"]
_GOLDS = [
    *("gold", "answerKey", "answer_key", "answer_index", "answer_idx", "gold_index", "label"),
    *("correct", "correct_answer", "correct_option", "correct_choice", "answer", "target"),
]
_COLUMN = re.compile(r"(?:(?:option|choice|answer|ending|sol|op)_?)([a-z]|\d\d?)|([a-z])")


class Layout(NamedTuple):
    file: DataFile
    kind: Kind
    query: str
    answers: Sequence[str]  # The gold's field, the continuation's, or those of accepted answers.
    choices: Sequence[str] = ()  # A field that lists them, or a field for each.
    passage: str | None = None  # It comes before the query.


def layout_of(source: Source, reading: Reading, choices: Sequence[str] = ()) -> Layout | None:
    """None if it holds no questions. `choices` are the fields that the user has named."""
    file = examine(source, reading)
    if reading.text_field or not (sample := sample_of(file)):
        return None
    query = reading.input_field or _first_of(_QUERIES, sample)
    found = _with_choices(file, reading, sample, choices) or _without_header(file, reading, sample)
    if found or reading.output_field or not query:
        return found
    if continuation := _first_of(["continuation"], sample):
        return Layout(file, "continuations", query, [continuation])
    answer = _first_of(["answers.text", "answers", "answer"], sample)
    aliases = _first_of(["aliases"], sample)
    if answer and (aliases or _has_lists(answer, sample)):
        return Layout(file, "answers", query, [answer, *filter(None, [aliases])])
    return None


def listed_value(value: Any) -> Any:
    """A list as a list, though it came as an array or was printed into a table's cell."""
    if isinstance(value, str) and value.startswith("[") and fields.PRINTED_IDS.fullmatch(value):
        return re.findall(r"-?\d+", value)
    return value.tolist() if isinstance(value, np.ndarray) else fields.parsed_list(value)


def _with_choices(
    file: DataFile, reading: Reading, sample: Sample, named: Sequence[str]
) -> Layout | None:
    query = reading.input_field or _first_of([*_QUERIES, "sentence", "text"], sample)
    usual_gold = _first_of(_GOLDS, sample)
    gold = reading.output_field or usual_gold
    has_index = usual_gold not in (None, *_spelt(["answer"], sample))
    lists = _spelt([*_CHOICES, *["answers"] * has_index], sample)
    columns = _columns(sample, fewest=2 if query and gold else 3)
    choices = named or [x for x in lists if _has_lists(x, sample)][:1] or columns
    if gold:  # The user may have named another output, such as an explanation.
        is_other_data = bool(usual_gold) and not fields.spelt_in(gold, _GOLDS)
    else:
        is_other_data = (
            not query or fields.is_usual_name(query) or bool(fields.pair_in(names_in(sample)))
        )
    if not named and (is_other_data or not choices):
        return None
    wanted = [("--input-field", query or "query"), ("--output-field", gold or "gold")]
    for flag, name in [*wanted, *(("--choices-field", name) for name in choices)]:
        if not _first_of([name], sample):
            raise UserError(
                f'{file.source}: questions with choices, but no "{name}" field {listed(sample)}. '
                f"Name it with {flag}."
            )
    assert query and gold
    passage = next((name for name in _spelt(_PASSAGES, sample) if name != query), None)
    return Layout(file, "choices", query, [gold], choices, passage)


def _columns(sample: Sample, fewest: int) -> list[str]:
    """Those that are lettered or numbered in turn, as A to D or option1 and option2."""
    by_mark = {}
    for name in names_in(sample):
        if match := _COLUMN.fullmatch(fields.plain(name)):
            by_mark[match[1] or match[2]] = name
    for marks in (string.ascii_lowercase, map(str, range(100)), map(str, range(1, 100))):
        if len(found := list(itertools.takewhile(by_mark.__contains__, marks))) >= fewest:
            return [by_mark[mark] for mark in found]
    return []


def _without_header(file: DataFile, reading: Reading, sample: Sample) -> Layout | None:
    """MMLU's own files: a question, its choices and a letter on each row, from the first on."""
    names = names_in(sample)
    letters = set(string.ascii_uppercase[: max(0, len(names) - 2)])
    is_table = file.header and len(letters) > 1 and not _first_of(_QUERIES, sample)
    lasts = (str(record.get(names[-1])).strip() for record in sample)
    if not (is_table and 2 * sum(last in letters for last in lasts) > len(sample)):
        return None
    numbers = list(map(str, range(len(names))))
    if names[-1].strip() in letters:
        file = examine(file.source, replace(reading, header=False))
    elif names != numbers:
        return None
    return Layout(file, "choices", numbers[0], numbers[-1:], numbers[1:-1])


def _has_lists(name: str, sample: Sample) -> bool:
    values = (listed_value(fields.field_value(record, name)) for record in sample)
    return any(isinstance(value, list | dict) and not holds_messages(value) for value in values)


def _spelt(usual: Iterable[str], sample: Sample) -> list[str]:
    """Those that the records have, as they spell them."""
    names = names_in(sample)
    present = (name for name in usual if any(fields.has_field(x, name) for x in sample[:20]))
    return [fields.spelt_in(name, names) or name for name in present]


def _first_of(usual: Iterable[str], sample: Sample) -> str | None:
    return next(iter(_spelt(usual, sample)), None)
