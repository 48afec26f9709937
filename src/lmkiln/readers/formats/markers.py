"""Splits a text file at the marks that other tools put between its documents."""

import itertools
import re
from collections.abc import Iterable, Iterator

_END_OF_TEXT = re.compile(r"<\|(?:endoftext|startoftext)\|>")
_WIKIEXTRACTOR = re.compile(r'<doc id="[^\n]*>$|</doc>$', re.MULTILINE)
_WIKIEXTRACTOR_START = '<doc id="'
_QUOTES = "\"'`“”‘’"
_HELD = 1024  # Characters that wait for the next block, since a mark may begin among them.


def marked_documents(blocks: Iterable[str]) -> Iterator[Iterator[str]]:
    """The blocks of each document."""
    numbered = itertools.groupby(_numbered(blocks), key=lambda piece: piece[0])
    return ((text for _, text in pieces) for _, pieces in numbered)


def _numbered(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each piece with the number of its document. The line ends around a mark go with it."""
    number, marks = 0, None
    text, start = "\n", 1  # What stands before `start` has been dealt with.
    for block in itertools.chain(blocks, [None]):
        text += block or ""
        end = len(text) if block is None else len(text) - _HELD
        if end <= start:
            continue
        marks = marks or (
            _WIKIEXTRACTOR if text[1:].startswith(_WIKIEXTRACTOR_START) else _END_OF_TEXT
        )
        for mark in marks.finditer(text, start):
            if not _is_between_documents(text, *mark.span()):
                continue
            last = text[start : mark.start()].rstrip("\n")
            if mark.end() > end:
                end = min(end, start + len(last))
                break
            yield number, last
            number += 1
            after = text[mark.end() : mark.end() + _HELD]
            start = mark.end() + len(after) - len(after.lstrip("\n"))
        if end > start:
            is_last_of_several = block is None and number
            yield number, text[start:end].rstrip("\n") if is_last_of_several else text[start:end]
            start = end
        text, start = text[start - 1 :], 1


def _is_between_documents(text: str, start: int, end: int) -> bool:
    """Otherwise the text speaks of it: between spaces in a line, or between quotes."""
    before, after = text[start - 1], text[end : end + 1] or "\n"
    is_mentioned = (before == " " and after in " .,") or (before in _QUOTES and after in _QUOTES)
    return not is_mentioned
