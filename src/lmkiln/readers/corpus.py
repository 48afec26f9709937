"""A list of files as one stream of documents, whatever their formats."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lmkiln.errors import UserError
from lmkiln.readers.decoding import open_text
from lmkiln.readers.jsonl import read_jsonl
from lmkiln.readers.passages import Passage
from lmkiln.readers.text import read_text

_JSONL = {".jsonl", ".ndjson", ".json"}
# Reading these as text would teach a model the format's syntax, and no error would tell.
_UNREAD = {".csv", ".tsv", ".parquet", ".gz", ".zst", ".bz2", ".xz", ".zip", ".pdf"}
_PROBE_CHARACTERS = 2**20


@dataclass(frozen=True)
class Corpus:
    """Can be read any number of times, always in the same order."""

    files: tuple[Path, ...]
    text_field: str = "text"

    def __iter__(self) -> Iterator[Passage]:
        for path in self.files:
            yield from read_jsonl(path, self.text_field) if _is_jsonl(path) else read_text(path)

    def __str__(self) -> str:
        more = len(self.files) - 1
        return f"{self.files[0]} and {more} more" if more else str(self.files[0])

    def digests(self) -> dict[Path, str]:
        """Each changes with a file's content and with how it is read, but not with its place."""
        digests = {}
        for path in self.files:
            reading = f"jsonl {self.text_field}" if _is_jsonl(path) else "text"
            with path.open("rb") as stream:
                digests[path] = f"{hashlib.file_digest(stream, 'sha256').hexdigest()} {reading}"
        return digests


def fingerprint(parts: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(list(parts)).encode()).hexdigest()


def _is_jsonl(path: Path) -> bool:
    """By the suffix, or else by a first line that is a JSON object or an array of records."""
    suffix = path.suffix.lower()
    if suffix in _UNREAD:
        raise UserError(f"{path}: lmkiln reads plain text and JSON Lines, not {suffix} files.")
    if suffix in _JSONL:
        return True
    with open_text(path) as stream:
        line = stream.readline(_PROBE_CHARACTERS)
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return False
    if isinstance(record, list):
        return bool(record) and isinstance(record[0], str | dict)
    return isinstance(record, dict) and bool(record)
