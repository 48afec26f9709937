"""Finds the field of a record that holds its document, and turns its value into text or ids."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lmkiln.readers.decoding import BAD_BYTE, decode, not_valid
from lmkiln.readers.passages import Ids

# A field is plainly the one if it is the only one present from the first of these that has any.
_USUAL_NAMES = [
    {"text"},
    {"content", "contents", "body", "article", "document", "paragraphs", "raw_content"},
    {"ids", "input_ids", "token_ids"},
]
# Of a row's input and output, the likeliest first.
PAIR_NAMES = [
    *[("input", "output"), ("input", "target"), ("inputs", "targets"), ("source", "target")],
    *[("src", "tgt"), ("prompt", "completion"), ("prompt", "response"), ("question", "answer")],
    *[("instruction", "output"), ("instruction", "response"), ("query", "response")],
]
_PLAIN_FRACTION = 0.9  # Or if it has this fraction of all the text.
_NUMERIC = re.compile(r"[\d\W]*")  # In a table, numbers and dates are strings too.


class FieldError(ValueError):
    """Its message is the reason for a bad record."""


def fields_of(record: Any) -> Mapping[str, Any] | None:
    """None for a record that is a value itself. The fields of an array are 0, 1 and so on."""
    if isinstance(record, dict):
        return record
    if isinstance(record, list) and not all(type(item) is int for item in record):
        return {str(n): item for n, item in enumerate(record)}
    return None


def find_text_field(sample: Sequence[Mapping[str, Any]]) -> str | None:
    """None unless it is plain which one it is."""
    names = dict.fromkeys(name for record in sample for name in record)
    if len(names) == 1 and all(isinstance(x, str) for record in sample for x in record.values()):
        return next(iter(names))
    sizes = _text_sizes(sample)
    for usual in _USUAL_NAMES:
        found = [name for name in names if name.lower() in usual]
        if len(found) == 1 and (usual is _USUAL_NAMES[0] or not _outweighed(found[0], sizes)):
            return found[0]
    nested = _nested_sizes(sample)  # Or the "id" beside a list of messages would be the text.
    if sizes:
        ((largest, size),) = sizes.most_common(1)
        is_plain = size >= _PLAIN_FRACTION * sizes.total() and size >= max(
            nested.values(), default=0
        )
        return largest if is_plain else None
    rows = {name for record in sample for name, value in record.items() if _is_row_of_ids(value)}
    return rows.pop() if len(rows) == 1 and not _outweighed(min(rows), nested) else None


def is_usual_name(name: str | None) -> bool:
    return name is not None and any(name.lower() in usual for usual in _USUAL_NAMES)


def pair_in(names: Iterable[str]) -> tuple[str, str] | None:
    """The fields of an input and an output, as they are spelt."""
    spelt = {name.lower(): name for name in names}
    pairs = ((spelt[a], spelt[b]) for a, b in PAIR_NAMES if a in spelt and b in spelt)
    return next(pairs, None)


def _outweighed(name: str, sizes: Counter[str]) -> bool:
    return name in sizes and sizes[name] < max(sizes.values())


def _text_sizes(sample: Iterable[Mapping[str, Any]]) -> Counter[str]:
    sizes = Counter[str]()
    for record in sample:
        for name, value in record.items():
            text = decode(value, "utf-8") if isinstance(value, bytes) else value
            if isinstance(text, str) and not _NUMERIC.fullmatch(text):
                sizes[name] += len(text)
    return sizes


def _nested_sizes(sample: Iterable[Mapping[str, Any]]) -> Counter[str]:
    """The characters and ids within each field that is a list or an object."""
    sizes = Counter[str]()
    for record in sample:
        waiting = [item for item in record.items() if not isinstance(item[1], str | bytes)]
        while waiting:
            name, value = waiting.pop()
            if isinstance(value, str | bytes) or _is_row_of_ids(value):
                sizes[name] += len(value)
            elif isinstance(value, dict | list):
                waiting += [(name, x) for x in (value.values() if type(value) is dict else value)]
    return sizes


def _is_row_of_ids(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iu" and len(value) > 1
    return isinstance(value, list) and len(value) > 1 and all(type(x) is int for x in value)


def advice(sample: Sequence[Mapping[str, Any]], flag: str = "--text-field") -> str:
    """Ends a sentence about a field that is missing."""
    names = list(dict.fromkeys(name for record in sample for name in record))
    if not names:  # Spark leaves a null out, and no other field would mend that.
        return "in it."
    likely = max(names, key=lambda name: len(str(sample[0].get(name, ""))))
    shown = ", ".join(name[:40] for name in names[:20]) + (", ..." if names[20:] else "")
    return f"(found: {shown}). Pass {flag} {shlex.quote(likely[:40])}."


def has_field(fields: Mapping[str, Any], name: str) -> bool:
    return name in fields or isinstance(fields.get(name.partition(".")[0]), dict)


def field_value(fields: Mapping[str, Any], name: str, flag: str = "--text-field") -> Any:
    """A dotted name may lead into nested objects."""
    if name in fields:
        return fields[name]
    value: Any = fields
    for key in name.split("."):
        if not isinstance(value, dict) or key not in value:
            raise FieldError(f'no "{name}" field {advice([fields], flag)}')
        value = value[key]
    return value


def content(value: Any, name: str | None, encoding: str) -> str | Ids:
    """Several strings are the lines of one text."""
    if isinstance(value, bytes):
        value = decode(value, encoding)
    if isinstance(value, str):
        return value if value.isascii() else _valid_text(value, encoding)
    if isinstance(value, list) and all(isinstance(item, str | bytes) for item in value):
        return "\n".join(str(content(item, name, encoding)) for item in value)
    if isinstance(value, list) and all(type(item) is int for item in value):
        return _ids(value, min(value), max(value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return _ids(value, value.min(initial=0), value.max(initial=0))
    kinds = {type(None): "null", dict: "an object", list: "a mixed list", np.ndarray: "floats"}
    what = kinds.get(type(value)) or repr(value)[:40]
    if name is None:
        raise FieldError(f"expected a string, or an object with a text field, not {what}.")
    reason = f'"{name}" holds {what}, which is neither text nor a list of ids.'
    if isinstance(value, dict):
        reason += f" To name a field within it, write {name}.FIELD."
    raise FieldError(reason)


def _ids(values: Any, least: int, most: int) -> Ids:
    if least < 0 or most >= 2**32:
        raise FieldError(f"{least if least < 0 else most} is not a token id.")
    return np.asarray(values, dtype=np.uint32)


def _valid_text(text: str, encoding: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        if (half := text[error.start]) == BAD_BYTE:
            raise FieldError(not_valid(encoding)) from error
        raise FieldError(
            f"\\u{ord(half):04x} is half of a surrogate pair. Mend or remove it."
        ) from error
    return text
