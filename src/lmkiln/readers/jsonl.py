"""JSON Lines: a line is one document, as a string or as an object with a text field."""

import json
from collections.abc import Iterator
from pathlib import Path

from lmkiln.errors import UserError
from lmkiln.readers.decoding import open_text
from lmkiln.readers.passages import Passage, passages


def read_jsonl(path: Path, text_field: str) -> Iterator[Passage]:
    with open_text(path) as stream:
        for number, line in enumerate(stream, start=1):
            if line.isspace():
                continue
            try:
                text = _text(line, text_field)
            except UserError as error:
                raise UserError(f"{path}, line {number}: {error}") from error
            yield from passages([text])


def _text(line: str, field: str) -> str:
    if line.lstrip().startswith("["):
        raise UserError("a JSON array. Write JSON Lines instead: a string or an object a line.")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(
            f"not valid JSON ({error.msg}: column {error.pos + 1}). Write one record on each line."
        ) from error
    except (RecursionError, ValueError) as error:
        raise UserError(
            "the record is nested too deeply, or a number in it is too long."
        ) from error
    if isinstance(record, dict):
        if field not in record:
            likely = max(record, key=lambda key: len(str(record[key])), default="NAME")
            raise UserError(
                f'no "{field}" field (found: {", ".join(record) or "none"}). '
                f"Pass --text-field {likely}."
            )
        record = record[field]
        if not isinstance(record, str):
            raise UserError(f'"{field}" holds {json.dumps(record)[:40]}, which is not a string.')
    elif not isinstance(record, str):
        raise UserError(f'expected a string, or an object with a "{field}" field.')
    try:
        record.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"\\u{ord(record[error.start]):04x} is half of a surrogate pair. Mend or remove it."
        ) from error
    return record
