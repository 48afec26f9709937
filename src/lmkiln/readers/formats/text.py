"""Plain text: a document is the file, each line, or each paragraph between blank lines."""

import io
import itertools
import re
from collections.abc import Iterator
from typing import TextIO

import numpy as np

from lmkiln.readers.compression import READ_ERRORS, unreadable
from lmkiln.readers.decoding import BAD_BYTE, not_valid
from lmkiln.readers.formats.markers import marked_documents
from lmkiln.readers.passages import Passage, passages, passages_of
from lmkiln.readers.records import Faults

_BLOCK = 2**13  # Characters. Damage to a compressed file costs the block that it is in.
_LONGEST_WHOLE_LINE = 2**20
_AROUND_IDS = str.maketrans(",[]", "   ")
_NOT_AN_ID = re.compile(r"[^\s\d]\S*|\d{10,}", re.ASCII)


def read_text(
    stream: TextIO, faults: Faults, documents: str, has_markers: bool = False
) -> Iterator[Passage]:
    """With `has_markers`, one such as <|endoftext|> also ends a document."""
    blocks = _blocks(stream, faults)
    for part in marked_documents(blocks) if has_markers else [blocks]:
        yield from _split(part, documents)


def decimal_ids(head: str) -> list[int]:
    """Those that a text begins with. None, unless it has several and nothing else."""
    spaced = head.translate(_AROUND_IDS)
    numbers = [] if _NOT_AN_ID.search(spaced) else spaced.split()
    return list(map(int, numbers)) if numbers[1:] else []


def read_decimal_ids(stream: TextIO, faults: Faults, documents: str) -> Iterator[Passage]:
    """Token ids with white space or commas between them."""
    for text, ends_document in read_text(stream, faults, documents):
        spaced = str(text).translate(_AROUND_IDS)
        if odd := _NOT_AN_ID.search(spaced):
            reason = f"{odd[0][:40]!r} is not a token id. If the file is text, pass --format text."
            faults.damage(0, reason)
            spaced, ends_document = spaced[: odd.start()], True
        yield Passage(np.array(spaced.split(), np.uint32), ends_document)
        if odd:
            return


def _split(blocks: Iterator[str], documents: str) -> Iterator[Passage]:
    if documents == "file":
        yield from passages(blocks)
        return
    lines = _lines(blocks)
    for line in lines:
        if line.endswith("\n") and (documents == "lines" or line.isspace()):
            yield from passages_of(line[:-1])
            continue
        for text, last in passages(_document(line, lines, documents)):
            assert isinstance(text, str)
            yield Passage(text.removesuffix("\n") if last else text, last)


def _lines(blocks: Iterator[str]) -> Iterator[str]:
    """A long line comes in parts. Only the last has the line end, or can be blank."""
    indent = ""
    for block in blocks:
        for part in io.StringIO(indent + block, newline="\n"):
            indent = part if part.isspace() and not part.endswith("\n") else ""
            if not indent:
                yield part
    if indent:
        yield indent


def _document(first: str, lines: Iterator[str], documents: str) -> Iterator[str]:
    line_ended = False
    for line in itertools.chain([first], lines):
        if line_ended and line.isspace():
            return
        yield line
        line_ended = line.endswith("\n")
        if line_ended and documents == "lines":
            return


def _blocks(stream: TextIO, faults: Faults) -> Iterator[str]:
    """Without the lines that are bad."""
    number = 1
    try:
        while block := stream.read(_BLOCK) + stream.readline(_LONGEST_WHOLE_LINE):
            if BAD_BYTE not in block and "\0" not in block:
                yield block
            else:
                for place, line in enumerate(io.StringIO(block, newline="\n"), start=number):
                    if BAD_BYTE in line:
                        faults.bad_record(place, not_valid(stream.encoding))
                    elif "\0" in line:
                        faults.bad_record(place, "it holds a zero byte, which is not text.")
                    else:
                        yield line
            number += block.count("\n")
    except READ_ERRORS as error:
        faults.damage(number, unreadable(error))
