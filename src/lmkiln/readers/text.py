"""Plain text: a file is one document."""

from collections.abc import Iterator
from pathlib import Path

from lmkiln.readers.decoding import open_text
from lmkiln.readers.passages import PASSAGE_CHARACTERS, Passage, passages


def read_text(path: Path) -> Iterator[Passage]:
    with open_text(path) as stream:
        yield from passages(iter(lambda: stream.read(PASSAGE_CHARACTERS), ""))
