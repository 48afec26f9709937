"""Documents travel as passages of bounded length, so that none has to fit in memory."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PASSAGE_CHARACTERS = 2**22

# Places where a word ends, best first. Byte-level BPE merges across neither, so the two sides
# of such a cut tokenize as the whole text does. The second serves scripts without spaces.
_WORD_ENDS = [re.compile(r"(?s).*\S(?=[ \n])"), re.compile(r"(?s).*[^\W_](?=[,.;，。；、])")]


class Passage(NamedTuple):
    text: str
    ends_document: bool


def passages(blocks: Iterable[str], limit: int = PASSAGE_CHARACTERS) -> Iterator[Passage]:
    """Regroups the blocks of one document into passages of at most `limit` characters.

    A document that is blank yields nothing.
    """
    text, start, began = "", 0, False
    for block in blocks:
        text, start = text[start:] + block, 0
        while len(text) - start > limit:
            end = word_end(text, start + limit // 2, start + limit)
            yield Passage(text[start:end], ends_document=False)
            start, began = end, True
    if began or text.strip():
        yield Passage(text[start:], ends_document=True)


def word_end(text: str, earliest: int, latest: int) -> int:
    """The last end of a word after `earliest` and up to `latest`; `latest` if there is none."""
    for pattern in _WORD_ENDS:
        if match := pattern.match(text, earliest, latest + 1):
            return match.end()
    return latest
