"""The fields of a record: their usual names, their values, and those as text or token ids."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from lmkiln.readers.decoding import BAD_BYTE, decode, not_valid
from lmkiln.readers.passages import Ids

ID_NAMES = {"ids", "input_ids", "token_ids"}
# Of a document's field, the likeliest first.
TEXT_NAMES = [
    {"text"},
    {"content", "contents", "body", "article", "document", "paragraphs", "raw_content"},
    ID_NAMES,
]
# Of a record's input and output, the likeliest first.
PAIR_NAMES = [
    *[("input", "output"), ("input", "target"), ("inputs", "targets"), ("source", "target")],
    *[("src", "tgt"), ("prompt", "completion"), ("prompt", "response"), ("question", "answer")],
    *[("instruction", "output"), ("instruction", "response"), ("query", "response")],
    *[("question", "response"), ("questions", "answers"), ("instruction", "answer")],
    *[("prompt", "output"), ("prompt", "answer"), ("question", "output"), ("query", "answer")],
]
LABEL_NAMES = "label", "labels", "category", "class", "intent"
# Of two texts that are compared.
TEXT_PAIR_NAMES = [
    *[
        (f"{name}{first}", f"{name}{second}")
        for name in ("sentence", "text", "question", "sent", "s")
        for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))
    ],
    *[("premise", "hypothesis"), ("text", "text_pair"), ("question", "sentence")],
    *[("anchor", "positive"), ("query", "positive"), ("query", "passage"), ("query", "document")],
]
PROMPT_PARTS = "instruction", "prompt", "question", "input", "context"  # As they are joined.
_PART_NAMES = "text", "content", "parts", "value"  # Where one part of a text has its own.
_BLOCK_TYPE = re.compile(r"(?i)paragraph|head|title|list|section|block$|^(p|li|h\d)$")

# As Python, NumPy, JSON and PostgreSQL print a list of whole numbers. NumPy shortens a long one.
PRINTED_IDS = re.compile(r"[\[({]\s*+(?:(?:-?\d++|\.\.\.),?\s*+)*+[\])}]", re.ASCII)
PRINTED_LIST = re.compile(r"(?s)\[(['\"{].*['\"}])?\]")
DECIMAL_IDS = re.compile(r"\s*+(?:\d++[,\s]*+)++", re.ASCII)


class FieldError(ValueError):
    """Its message is the reason for a bad record."""


@lru_cache(maxsize=2**16)
def plain(name: str) -> str:
    """Names that differ only in letter case, width or what stands between words are one name."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def is_usual_name(name: str) -> bool:
    return any(plain(name) in usual for usual in TEXT_NAMES)


def pair_in(
    names: Iterable[str], usual: Sequence[tuple[str, str]] = PAIR_NAMES
) -> tuple[str, str] | None:
    """The fields of an input and an output, as they are spelt."""
    spelt = {plain(name): name for name in names}
    pairs = ((spelt[a], spelt[b]) for a, b in usual if a in spelt and b in spelt)
    return next(pairs, None)


@lru_cache(maxsize=2**8)
def prompt_parts(prompt: str, reply: str | None, names: tuple[str, ...]) -> tuple[str, ...]:
    """The field `prompt`, among the others of `names` that belong to it: Alpaca has an instruction
    and an input, and Dolly and SQuAD have a context.
    """
    usual = PROMPT_PARTS if plain(prompt) in PROMPT_PARTS else (prompt, "context")
    found = (prompt if plain(x) == plain(prompt) else spelt_in(x, names) for x in usual)
    return tuple(x for x in found if x and (x == prompt or plain(x) != plain(reply or "")))


def prompt_values(record: Mapping[str, Any], prompt: str, reply: str | None) -> dict[str, Any]:
    """The parts of a record's prompt that are not blank, by their names."""
    values = {x: field_value(record, x) for x in prompt_parts(prompt, reply, tuple(record))}
    values = {name: value for name, value in values.items() if not is_blank(value)}
    if not (len(values) > 1 and (own := spelt_in("prompt", values))):
        return values
    # A "prompt" that quotes the question is a filled-in template, which may hold the reply too.
    quoted = [x for x in values if x != own and str(values[x]) in str(values[own])]
    if not any(plain(name) in ("instruction", "question") for name in quoted):
        return values
    repeats = quoted if own == prompt else [own]
    return {name: value for name, value in values.items() if name not in repeats}


def fields_of(record: Any) -> Mapping[str, Any] | None:
    """None for a record that is a value itself. The fields of an array are 0, 1 and so on."""
    if isinstance(record, dict):
        return record
    if isinstance(record, list) and not all(type(item) is int for item in record):
        return {str(n): item for n, item in enumerate(record)}
    return None


def spelt_in(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that `name` stands for."""
    alike = [own for own in names if plain(str(own)) == plain(name)]
    return name if name in alike else next(iter(alike), None)


def has_field(fields: Mapping[str, Any], name: str) -> bool:
    return bool(spelt_in(name, fields)) or field_value(fields, name) is not None


def field_value(fields: Mapping[str, Any], name: str) -> Any:
    """None if it is missing. A dotted name leads into nested objects, and into lists of them."""
    if name in fields:
        return fields[name]
    if own := spelt_in(name, fields):
        return fields[own]
    outer, _, inner = name.partition(".")
    value = field_value(fields, outer) if inner else None
    if isinstance(value, list):
        found = (field_value(item, inner) for item in value if isinstance(item, dict))
        return [item for item in found if item is not None] or None
    return field_value(value, inner) if isinstance(value, dict) else None


def is_null(value: Any) -> bool:
    """pandas has NaN for a missing text."""
    return value is None or (isinstance(value, float) and value != value)


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else is_null(value)


def content(value: Any, name: str | None, encoding: str) -> str | Ids:
    """Of a field, or of a record that has none. A null is a blank text."""
    if isinstance(value, bytes):
        value = decode(value, encoding)
    if isinstance(value, str):
        return value if value.isascii() else _valid_text(value, encoding)
    if is_null(value):
        return ""
    if name and type(value) in (int, float):  # A spreadsheet has made a number of "1984".
        return str(value)
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        return _ids(value, min(value), max(value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return _ids(value, value.min(initial=0), value.max(initial=0))
    if isinstance(value, list | dict) and (text := _joined(value, encoding)) is not None:
        return _valid_text(text, encoding)
    kinds = {dict: "an object", list: "a mixed list", np.ndarray: "floats"}
    what = kinds.get(type(value)) or repr(value)[:40]
    if name is None:
        raise FieldError(f"expected a string, or an object with a text field, not {what}.")
    raise FieldError(f'"{name}" holds {what}, which is neither text nor a list of ids.')


def _joined(value: Any, encoding: str) -> str | None:
    """Several strings are lines, and so are sections. Runs of a style or a type are not."""
    if isinstance(value, str | bytes):
        return decode(value, encoding) if isinstance(value, bytes) else value
    if isinstance(value, dict):
        if name := next((name for name in _PART_NAMES if name in value), None):
            return _joined(value[name] or "", encoding)
        return "" if "type" in value else None  # That is a picture, or the like.
    if not isinstance(value, list):
        return None
    items = [item for item in value if item is not None]
    parts = [part for item in items if (part := _joined(item, encoding)) is not None]
    if len(parts) < len(items):
        return None
    objects = [item for item in items if isinstance(item, dict)]
    types = [str(item["type"]) for item in objects if "type" in item]
    are_runs = (0 < len(objects) < len(items) or types) and not any(map(_BLOCK_TYPE.search, types))
    return ("" if are_runs else "\n").join(parts)


def parsed_ids(value: Any, name: str) -> Any:
    """Ids that were saved as text, as a list. Any other value stays as it is."""
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        value = " ".join(value)
    text = decode(value, "utf-8") if isinstance(value, bytes) else value
    if not isinstance(text, str) or not (text := text.strip()):
        return value
    if not (PRINTED_IDS.fullmatch(text) or DECIMAL_IDS.fullmatch(text)):
        raise FieldError(f'"{name}" holds {text[:40]!r}, where other records have token ids.')
    if "..." in text:
        raise FieldError(
            f'"{name}" holds an array that NumPy has cut short with "...". '
            "Save the ids as lists, or as Parquet."
        )
    return [int(number[:20]) for number in re.findall(r"-?\d+", text)]


def parsed_list(value: Any) -> Any:
    """A list of texts or of objects that was printed into a table's cell, as Python or as JSON.
    Any other value stays as it is.
    """
    if not (isinstance(value, str) and PRINTED_LIST.fullmatch(value)):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if not re.search(r"['\"}],\s", value):  # NumPy prints no commas.
        value = re.sub(r"(?<=['\"}])\s+(?=['\"{])", ", ", value)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(value)
    return value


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
