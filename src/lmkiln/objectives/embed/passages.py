"""Cuts documents into passages that an encoder can read whole."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lmkiln.readers.passages import word_end
from lmkiln.tokenizer.tokenizer import Tokenizer

_PARAGRAPH_END = re.compile(r"\n\s*\n")
_SENTENCE_END = re.compile(r"""\n\s*\n|[.!?]["'”’)]*\s+|[。！？]+[”」]?|\n(?=[ \t]*[-*#|\d])""")
_ENDS = {"lines": re.compile("\n"), "paragraphs": _PARAGRAPH_END}


class TextPassage(NamedTuple):
    file: str
    line: int  # Where it begins; or in a file of records, the number of its own.
    text: str
    key: str | None = None

    def place(self) -> dict[str, Any]:
        return self._asdict()


@dataclass(frozen=True)
class Chunker:
    """A passage is whole sentences. It ends with a paragraph, once it has a quarter of its room."""

    tokenizer: Tokenizer
    room: int  # In tokens.

    def of_text(self, text: str, documents: str) -> Iterator[tuple[int, str]]:
        """Each passage, after the number of line ends before it. `documents` is that setting."""
        lines = 0
        for document in _cut_after(_ENDS[documents], text) if documents in _ENDS else [text]:
            for passage in self._passages(document):
                if stripped := passage.strip():
                    yield lines + passage.count("\n", 0, passage.index(stripped)), stripped
                lines += passage.count("\n")

    def of_records(self, texts: Sequence[str]) -> Iterator[list[str]]:
        """A record that fits is one passage."""
        for text, ids in zip(texts, self.tokenizer.encode_batch(texts), strict=True):
            parts = [text] if len(ids) <= self.room else self._passages(text)
            yield list(filter(None, map(str.strip, parts)))

    def _passages(self, text: str) -> Iterator[str]:
        """Together they are the whole text."""
        passage, length = "", 0
        for sentence, tokens in self._fitting(_cut_after(_SENTENCE_END, text)):
            if length + tokens > self.room:
                yield passage
                passage, length = "", 0
            passage, length = passage + sentence, length + tokens
            if 4 * length >= self.room and _PARAGRAPH_END.search(sentence):
                yield passage
                passage, length = "", 0
        yield passage

    def _fitting(self, sentences: Sequence[str]) -> Iterator[tuple[str, int]]:
        """With their lengths. One that is too long is cut into equal parts, between words."""
        for sentence, ids in zip(sentences, self.tokenizer.encode_batch(sentences), strict=True):
            if len(ids) <= self.room or len(sentence) < 2:
                yield sentence, len(ids)
                continue
            size, start, parts = max(1, len(sentence) // (1 + len(ids) // self.room)), 0, []
            while start < len(sentence):
                end = start + size
                end = word_end(sentence, start + size // 2, end) if end < len(sentence) else end
                parts.append(sentence[start:end])
                start = end
            yield from self._fitting(parts)


def _cut_after(pattern: re.Pattern[str], text: str) -> list[str]:
    ends = [0, *(match.end() for match in pattern.finditer(text)), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(ends) if end > start]
