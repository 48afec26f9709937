"""Documents travel as passages of bounded length, so that none has to fit in memory."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PASSAGE_LENGTH = 2**22  # Characters or ids.

Ids = NDArray[np.uint32]

# Places where a word ends, best first: tokenizers seldom merge across them.
WORD_ENDS = [
    re.compile(f"(?s).*{end}")
    for end in (r"[^\W_](?=[ \n])", r"\S(?= )", r"[^\W_](?=[,.;，。；、])", r"\S(?=\n)")
]


class Passage(NamedTuple):
    content: str | Ids
    ends_document: bool

    def to_bytes(self) -> bytes:
        return self.content.encode() if isinstance(self.content, str) else self.content.tobytes()


class Cutter:
    """Cuts text anew, at word ends, into passages of at most `limit` characters."""

    def __init__(self, limit: int, ends: Sequence[re.Pattern[str]] = WORD_ENDS) -> None:
        self._limit, self._ends, self._rest = limit, ends, ""

    def feed(self, text: str, ends_document: bool) -> Iterator[tuple[str, bool]]:
        text, start, limit = self._rest + text, 0, self._limit
        while len(text) - start > limit:
            end = word_end(text, start + limit // 2, start + limit, self._ends)
            yield text[start:end], False
            start = end
        self._rest = "" if ends_document else text[start:]
        if ends_document:
            yield text[start:], True


def passages(blocks: Iterable[str], limit: int = PASSAGE_LENGTH) -> Iterator[Passage]:
    """Regroups the blocks of one document. A document that is blank yields nothing."""
    cutter, began, waiting, length = Cutter(limit), False, [], 0
    for block in blocks:
        waiting.append(block)
        if (length := length + len(block)) > limit:  # Feeding copies all that the cutter holds.
            for text, _ in cutter.feed("".join(waiting), ends_document=False):
                yield Passage(text, False)
                began = True
            waiting, length = [], 0
    *more, (text, _) = cutter.feed("".join(waiting), ends_document=True)
    yield from (Passage(part, False) for part, _ in more)
    if began or text.strip():
        yield Passage(text, True)


def passages_of(document: str | Ids) -> Iterable[Passage]:
    if isinstance(document, str):
        if len(document) > PASSAGE_LENGTH:
            return passages([document])
        return (Passage(document, True),) if document and not document.isspace() else ()
    return (
        Passage(document[start : start + PASSAGE_LENGTH], start + PASSAGE_LENGTH >= len(document))
        for start in range(0, len(document), PASSAGE_LENGTH)
    )


def word_end(
    text: str, earliest: int, latest: int, ends: Sequence[re.Pattern[str]] = WORD_ENDS
) -> int:
    """The last end of a word after `earliest` and up to `latest`; `latest` if there is none."""
    for pattern in ends:
        if match := pattern.match(text, earliest, latest + 1):
            return match.end()
    return latest
