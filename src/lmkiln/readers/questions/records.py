"""A benchmark's records as questions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lmkiln.config.generation import Scoring
from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.questions.gold import Marked, gold_indices
from lmkiln.readers.questions.layout import Layout, layout_of, listed_value
from lmkiln.readers.records import Faults, notices
from lmkiln.readers.sources.discovery import find_sources
from lmkiln.readers.sources.inputs import Inputs
from lmkiln.readers.sources.named_splits import files_to_score
from lmkiln.readers.sources.source import Source
from lmkiln.terminal import warn

Record = Mapping[str, Any]

_LOOKED_AT = 8  # Files, to tell whether the data is questions.


class Question(NamedTuple):
    place: str  # Its file and line.
    query: str
    answers: tuple[str, ...]  # Those that are right. A shot shows the first.
    choices: tuple[str, ...] = ()
    gold: int = 0  # Among the choices.
    turns: Sequence[dict[str, Any]] = ()  # Where the query is a conversation.


def find_layouts(inputs: Inputs, reading: Reading, scoring: Scoring) -> list[Layout]:
    """Of the files that `eval` would score, if they hold questions."""
    try:
        sources = find_sources(inputs, reading, "documents", quiet=True)
    except UserError:  # They may be of another kind, whose own reader says what is wrong.
        return []
    if not any(
        layout_of(source, reading, scoring.choices_field) for source in sources[:_LOOKED_AT]
    ):
        return []
    return layouts_of(files_to_score(sources), reading, scoring)


def layouts_of(sources: Sequence[Source], reading: Reading, scoring: Scoring) -> list[Layout]:
    """All must hold questions of one kind, or none of them any."""
    found = [layout_of(source, reading, scoring.choices_field) for source in sources]
    layouts = [layout for layout in found if layout]
    for source, layout in zip(sources, found, strict=True) if layouts else ():
        if not layout or layout.kind != layouts[0].kind:
            raise UserError(
                f"{layouts[0].file.source} holds questions with {layouts[0].kind}, and {source} "
                "does not. Give files of one kind."
            )
    return layouts


def read_questions(layouts: Sequence[Layout], reading: Reading, scoring: Scoring) -> list[Question]:
    faults = [layout.file.faults(reading.skip_bad) for layout in layouts]
    questions: list[Question] = []
    for layout, own in zip(layouts, faults, strict=True):
        questions += _questions(layout, scoring.gold, own)
    for notice in notices(faults):
        warn(notice)
    if not questions:
        raise UserError(f"{faults[0].name}: has no question that can be scored.")
    return questions


def _questions(layout: Layout, way: str, faults: Faults) -> Iterator[Question]:
    encoding = layout.file.encoding or "utf-8"
    queries, marked = [], []
    for number, record in layout.file.records(faults):
        try:
            if (named := fields.fields_of(record)) is None:
                raise fields.FieldError("expected an object, with a question.")
            if all(map(fields.is_blank, named.values())):
                faults.empty_record(number)
                continue
            query = _query(named, layout, encoding)
            if layout.kind != "choices":
                yield Question(faults.place(number), query, _answers(named, layout, encoding))
                continue
            choices, labels = _choices(named, layout.choices, encoding)
            marked.append(Marked(number, _value(named, layout.answers[0]), choices, labels))
            queries.append(query)
        except fields.FieldError as error:
            faults.bad_record(number, str(error))
    golds = gold_indices(marked, layout.answers[0], way, faults)
    for query, (number, _, texts, _), gold in zip(queries, marked, golds, strict=True):
        if gold is not None:
            yield Question(faults.place(number), query, (texts[gold],), tuple(texts), gold)


def _query(record: Record, layout: Layout, encoding: str) -> str:
    """A question that is answered freely has the prompt that `finetune` would give it."""
    parts = {layout.query: _value(record, layout.query)}
    if layout.kind == "answers":
        parts = fields.prompt_values(record, layout.query, layout.answers[0])
    elif layout.passage and not fields.is_blank(fields.field_value(record, layout.passage)):
        parts = {layout.passage: _value(record, layout.passage)} | parts
    return "\n\n".join(_text(value, name, encoding) for name, value in parts.items())


def _answers(record: Record, layout: Layout, encoding: str) -> tuple[str, ...]:
    first = layout.answers[0]
    if layout.kind == "continuations":
        return (_text(_value(record, first), first, encoding),)
    found = []
    for name in layout.answers:
        value = listed_value(fields.field_value(record, name))
        if isinstance(value, dict):  # TriviaQA's.
            value = [value.get("value"), *listed_value(value.get("aliases", []))]
        items = value if isinstance(value, list) else [value]
        found += [_text(item, name, encoding) for item in items if not fields.is_blank(item)]
    if not found:
        raise fields.FieldError(f'"{first}" has no answer.')
    return tuple(found)


def _choices(record: Record, names: Sequence[str], encoding: str) -> tuple[list[str], list[str]]:
    """Their texts, and their labels if they have any."""
    name, labels = names[0], []
    if names[1:]:
        values = [fields.field_value(record, own) for own in names]
        while values and fields.is_blank(values[-1]):  # Other questions have more.
            values.pop()
    elif isinstance(values := listed_value(_value(record, name)), dict):
        by_field = values if "text" in values else {"text": [*values.values()], "label": [*values]}
        values, labels = (listed_value(by_field.get(key, [])) for key in ("text", "label"))
    if not isinstance(values, list) or not values[1:]:
        raise fields.FieldError(f'expected two or more choices in "{name}".')
    if all(isinstance(value, dict) for value in values):
        labels = [value["label"] for value in values if "label" in value]
        values = [value.get("text") for value in values]
    if blank := [number for number, x in enumerate(values, start=1) if fields.is_blank(x)]:
        raise fields.FieldError(f"its choice number {blank[0]} is blank.")
    has_labels = isinstance(labels, list) and len(labels) == len(values)
    return [_text(x, name, encoding) for x in values], list(map(str, labels)) if has_labels else []


def _value(record: Record, name: str) -> Any:
    if fields.is_blank(value := fields.field_value(record, name)):
        raise fields.FieldError(f'"{name}" is missing or blank.')
    return value


def _text(value: Any, name: str, encoding: str) -> str:
    if type(value) is float and value.is_integer():  # A workbook has no other kind of number.
        return str(int(value))
    if isinstance(value, int | float):
        return str(value)
    if not isinstance(value, str | bytes):
        raise fields.FieldError(f'"{name}" holds {repr(value)[:40]}, where text is expected.')
    return str(fields.content(value, name, encoding))
