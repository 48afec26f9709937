"""Finds the field of a file's records that holds their documents."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.detection import DataFile
from lmkiln.readers.formats.headers import is_number_or_date
from lmkiln.readers.passages import Ids

Sample = Sequence[Mapping[str, Any]]

_PLAIN_FRACTION = 0.9  # A field that has this fraction of all the text is plainly the one.
_DEEPEST, _MOST_FIELDS = 4, 1000  # Of those that are looked at.
_LABEL_NAME = re.compile(
    r"(.*[_.])?(ids?|uu?id|guid|idx|index|key|hash|sku|asin|ur[il]|link|e_?mail|date|time|timestamp"
    r"|datetime|at|mask|labels?)|(.*\.)?(unnamed.*|no|row|user(_?name)?|(user|item|movie)id|item"
    r"|customer|session|author|speaker|sender|who|from|role|category|class|type|kind|tags?|source|lang(uage)?|event|action|)"
)
_IDENTIFIER = re.compile(
    r"\w+://\S+|\S+@\S+\.\w+|(?=.*\d)([\w.:#/-]{1,40}|[0-9a-f-]+)|\w+ #?\d+", re.ASCII
)
_WORDS = re.compile(r"\S\s+\S|[\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af]{2}|\S{32}")


class TextField(NamedTuple):
    name: str
    has_printed_ids: bool = False  # Whether its strings are token ids, written in decimal.
    has_printed_lists: bool = False  # Whether they are lists of texts, as a table has them.

    def document(self, record: Mapping[str, Any], encoding: str) -> str | Ids:
        value = fields.field_value(record, self.name)
        if self.has_printed_ids:
            value = fields.parsed_ids(value, self.name)
        elif self.has_printed_lists:
            value = fields.parsed_list(value)
        return fields.content(value, self.name, encoding)


def find_text_field(file: DataFile, reading: Reading) -> TextField | None:
    """None where the first records have no fields."""
    numbered = file.sample(wanted=reading.text_field)
    if not (sample := list(numbered.values())):
        return TextField(reading.text_field) if reading.text_field else None
    place = file.faults(False).place(min(numbered))
    if given := reading.text_field:
        name = fields.spelt_in(given, names_in(sample)) or given
        if not reading.skip_bad:
            _check_named(name, sample, place)
        return _typed(name, sample, in_table=bool(file.header))
    guess = guess_text_field(sample)
    if not (guess and fields.is_usual_name(guess)) and (pair := fields.pair_in(sample[0])):
        raise UserError(
            f'{place}: has "{pair[0]}" and "{pair[1]}". To learn to write the one from the other, '
            "pass --recipe seq2seq, or sft for a decoder. To take one of them as text, "
            f"pass --text-field {shlex.quote(pair[1])}."
        )
    if file.header and file.header.is_doubtful:
        named = f"; otherwise pass --text-field {shlex.quote(guess)}" if guess else ""
        raise UserError(
            f"{file.source}: it is ambiguous whether its first row is data or names the columns. "
            f"If it has no header, pass --no-header{named}."
        )
    if guess is None and sample[0].keys() == {"id", "seg"}:
        raise UserError(f"{place}: a pair of functions. Train on these with --recipe uniasm.")
    if guess is None:
        raise UserError(f"{place}: it is not plain which field is the text {_advice(sample)}")
    return _typed(guess, sample, in_table=bool(file.header))


def names_in(sample: Sample) -> list[str]:
    return list(dict.fromkeys(name for record in sample for name in record))


def listed(sample: Sample) -> str:
    names = names_in(sample)
    return f"(found: {', '.join(name[:40] for name in names[:20])}{', ...' * bool(names[20:])})"


def _check_named(name: str, sample: Sample, place: str) -> None:
    if not any(fields.has_field(record, name) for record in sample):
        raise UserError(f'{place}: no "{name}" field {_advice(sample)}')
    values = _values(name, sample)
    if values and not _documents(name, sample):
        raise UserError(f'{place}: "{name}" holds neither text nor token ids {_advice(sample)}')


def _advice(sample: Sample) -> str:
    """Ends a sentence. It names only a field that can be read, and that holds text or ids."""
    sizes = _sizes(sample, list(_paths(sample)))
    if not sizes:
        return f"{listed(sample)}. None of them holds text: only numbers, ids, labels or dates."
    return f"{listed(sample)}. Pass --text-field {shlex.quote(sizes.most_common(1)[0][0])}."


def guess_text_field(sample: Sample) -> str | None:
    """None unless it is plain which one it is."""
    names = names_in(sample)
    first, *others = ([x for x in names if fields.plain(x) in usual] for usual in fields.TEXT_NAMES)
    if first and (not _values(first[0], sample) or _documents(first[0], sample)):
        return first[0]
    usual = [name for found in others for name in found]
    sizes = _sizes(sample, list(dict.fromkeys([*usual, *names[:_MOST_FIELDS]])))
    flat = Counter({name: size for name, size in sizes.items() if _is_string(name, sample)})
    for found in others:
        if len(set(map(fields.plain, found))) == 1 and (name := found[0]) in sizes:
            is_outweighed = name in flat and flat[name] < max(flat.values())
            if not is_outweighed:
                return name
    if not sizes:
        return None
    nested = _sizes(sample, [path for path in _paths(sample) if path not in flat])
    if flat:
        ((largest, size),) = flat.most_common(1)
        is_plain = size >= _PLAIN_FRACTION * flat.total() and size >= max([0, *nested.values()])
        has_words = any(_WORDS.search(str(text)) for text in _documents(largest, sample))
        return largest if is_plain and (has_words or len(names) <= 2) else None
    ((largest, _),) = nested.most_common(1)
    holds_ids = not isinstance(_documents(largest, sample)[0], str)
    return largest if len(nested) == 1 and largest in names and holds_ids else None


def text_fields(sample: Sample) -> list[str]:
    """Those that hold more than ids, labels or dates."""
    return list(_sizes(sample, names_in(sample)[:_MOST_FIELDS]))


def _sizes(sample: Sample, names: Sequence[str]) -> Counter[str]:
    """The characters or ids in each of the fields that could be the text."""
    sizes = Counter[str]()
    for name in names:
        documents = _documents(name, sample)
        if documents and not _are_labels(name, documents, alone=len(names_in(sample[:1])) == 1):
            sizes[name] = sum(map(len, documents))
    return sizes


def _are_labels(name: str, documents: Sequence[str | Ids], alone: bool) -> bool:
    """Whether they are row numbers, ids, dates or classes, by their name or by their looks."""
    if fields.is_usual_name(name):
        return False
    texts = [text.strip() for text in documents if isinstance(text, str)]
    if not texts:
        return max(map(len, documents)) < 2 or fields.plain(name).endswith("mask")
    is_long_text = any(len(text) > 200 and " " in text for text in texts)
    if _LABEL_NAME.fullmatch(fields.plain(name)) and not is_long_text:
        return True
    marks = sum(bool(is_number_or_date(text) or _IDENTIFIER.fullmatch(text)) for text in texts)
    has_classes = len(set(texts)) <= len(texts) / 2 and not any(map(_WORDS.search, texts))
    return marks > len(texts) / 2 or (has_classes and not alone)


def _paths(sample: Sample) -> Iterator[str]:
    """The names of the fields, and the dotted names of those within them."""
    level = [("", record) for record in sample]
    seen: set[str] = set()
    for _ in range(_DEEPEST):
        deeper: list[tuple[str, Mapping[str, Any]]] = []
        for prefix, record in level:
            for name, value in record.items():
                if (path := f"{prefix}{name}") not in seen and len(seen) < _MOST_FIELDS:
                    seen.add(path)
                    yield path
                items = value[:3] if isinstance(value, list) else [value]
                deeper += [(f"{path}.", item) for item in items if isinstance(item, dict)]
        level = deeper


def _having(name: str, sample: Sample) -> list[Mapping[str, Any]]:
    outer = name.partition(".")[0]
    return [record for record in sample if name in record or outer in record]


def _values(name: str, sample: Sample) -> list[Any]:
    values = (fields.field_value(record, name) for record in _having(name, sample))
    present = (value for value in values if not fields.is_null(value))
    return [value for value in present if not isinstance(value, str | bytes | list) or len(value)]


def _is_string(name: str, sample: Sample) -> bool:
    is_text = any(isinstance(value, str | bytes) for value in _values(name, sample))
    return is_text and not _typed(name, sample).has_printed_ids


def _documents(name: str, sample: Sample) -> list[str | Ids]:
    """What the field gives, blanks apart. Nothing, if it has only numbers or is mostly bad."""
    values, field = _values(name, sample), _typed(name, sample)
    documents = []
    for record in _having(name, sample) if not all(type(x) in (int, float) for x in values) else ():
        with suppress(fields.FieldError):
            document = field.document(record, "latin-1")
            if len(document) and not (isinstance(document, str) and "\0" in document):  # A picture.
                documents.append(document)
    return documents if 2 * len(documents) >= len(values) else []


def _typed(name: str, sample: Sample, in_table: bool = False) -> TextField:
    texts = []
    for value in _values(name, sample):
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = " ".join(value)
        if isinstance(value, str | bytes):
            texts.append((value.decode("latin-1") if isinstance(value, bytes) else value).strip())
    is_for_ids = fields.plain(name) in fields.ID_NAMES
    printed = sum(
        bool(fields.PRINTED_IDS.fullmatch(x) or (is_for_ids and fields.DECIMAL_IDS.fullmatch(x)))
        for x in texts
    )
    lists = sum(in_table and isinstance(fields.parsed_list(text), list) for text in texts)
    return TextField(name, printed > 0.9 * len(texts), lists > 0.9 * len(texts))
