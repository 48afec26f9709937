"""The ledger of a token store or a run: the documents that it has read, and those it holds out.

documents.bin   For each document, three little-endian uint64: the XXH3 of its first 1,024
                    characters or ids, its length, and the XXH3 of it all.
held-out.jsonl  The validation text, as [content, ends its passages, begins and ends a document].
ledger.json     The format, and where the cache had the tokens of the files.
"""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from lmkiln.data.split.selection import Route
from lmkiln.errors import UserError
from lmkiln.files import read_record, write_json
from lmkiln.readers.passages import Passage

FORMAT = 1
DOCUMENTS, HELD_OUT, INDEX = "documents.bin", "held-out.jsonl", "ledger.json"
ENTRY = np.dtype([("head", "<u8"), ("length", "<u8"), ("hash", "<u8")])
HEAD = 1024


@dataclass(frozen=True)
class CachedFiles:
    """Stores that together hold all the training text of some files."""

    files: list[str]  # Their fingerprints.
    reading: str  # A fingerprint of how they were read.
    tokenizer: str
    stores: list[tuple[str, str]]  # Each is an entry of the cache, and a folder in it.


@dataclass(frozen=True)
class LedgerIndex:
    cached: list[CachedFiles] = field(default_factory=list)
    format: int = FORMAT


def has_ledger(folder: Path) -> bool:
    return (folder / INDEX).is_file()


def read_ledger(folder: Path) -> LedgerIndex:
    return read_record(folder / INDEX, LedgerIndex, FORMAT)


def write_ledger(
    folder: Path, documents: Sequence[Path | bytes], held_out: Sequence[Path], index: LedgerIndex
) -> None:
    """From the ledgers in other folders, and entries of its own."""
    folder.mkdir(exist_ok=True)
    for name, parts in {DOCUMENTS: documents, HELD_OUT: held_out}.items():
        with (folder / name).open("wb") as joined:
            for part in parts:
                if isinstance(part, bytes):
                    joined.write(part)
                    continue
                with (part / name).open("rb") as stream:
                    shutil.copyfileobj(stream, joined)
    write_index(folder, index)


def write_index(folder: Path, index: LedgerIndex) -> None:
    write_json(folder / INDEX, msgspec.to_builtins(index))


def entered(passages: Iterable[Passage], stream: BinaryIO) -> Iterator[Passage]:
    """Writes each document's entry as it yields its passages."""
    whole, head, length = xxh3_64(), 0, 0
    for passage in passages:
        content, ends = passage
        if not length:
            head = xxh3_64_intdigest(Passage(content[:HEAD], ends).to_bytes())
        whole.update(passage.to_bytes())
        length += len(content)
        if ends:
            stream.write(
                b"".join(x.to_bytes(8, "little") for x in (head, length, whole.intdigest()))
            )
            whole.reset()
            length = 0
        yield passage


def entry_blocks(folder: Path) -> Iterator[np.ndarray]:
    with (folder / DOCUMENTS).open("rb") as stream:
        while len(block := np.fromfile(stream, ENTRY, 2**20)):
            yield block


def held_out_line(route: Route, passage: Passage) -> bytes:
    content = passage.content if isinstance(passage.content, str) else passage.content.tolist()
    line = json.dumps(
        [content, passage.ends_document, route.begins, route.ends], ensure_ascii=False
    )
    return f"{line}\n".encode()


def held_out(folder: Path, source: int = 0) -> Iterator[tuple[Route, Passage]]:
    with (path := folder / HELD_OUT).open("rb") as stream:
        for number, line in enumerate(stream, start=1):
            try:
                content, is_last, begins, ends = json.loads(line)
            except (ValueError, TypeError) as error:
                raise UserError(f"{path}, line {number}: damaged. Restore that file.") from error
            content = content if isinstance(content, str) else np.array(content, dtype=np.uint32)
            yield Route("validation", begins, ends, source), Passage(content, is_last)
