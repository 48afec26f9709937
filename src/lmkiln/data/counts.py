"""One pass over a corpus, which finds its size and its faults."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from lmkiln.errors import UserError
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.passages import Passage
from lmkiln.readers.records import Faults, notices
from lmkiln.readers.rows import Field, Row, Rows


class NothingReadError(UserError):
    """Every record has been skipped."""


@dataclass
class Counts:
    documents: int = 0
    file_ends: list[int] = field(default_factory=list)  # Where each ends, counted in documents.
    characters: int = 0
    bytes: int = 0  # Of the text, as UTF-8.
    ids: int = 0  # In data that came as token ids.
    largest_id: int = -1
    largest_id_place: str = ""
    skipped: int = 0
    padding: dict[int, int] = field(default_factory=dict)  # How often each id was left out as that.
    notices: list[str] = field(default_factory=list)

    def count(self, corpus: Corpus) -> Iterator[Passage]:
        """Adds the passages of `corpus` as it yields them."""
        before = self.documents
        faults = []
        for source in corpus.files:
            documents = corpus.open(source)
            for passage in documents:
                content = passage.content
                if isinstance(content, str):
                    self.characters += len(content)
                    self.bytes += len(passage.to_bytes())
                else:
                    self.ids += len(content)
                    if (largest := int(content.max(initial=0))) > self.largest_id:
                        self.largest_id = largest
                        self.largest_id_place = documents.faults.place(documents.number)
                self.documents += passage.ends_document
                yield passage
            self.file_ends.append(self.documents)
            faults.append(documents.faults)
            self.padding = dict(Counter(self.padding) + documents.padding_ids)
        self._end_corpus(corpus, faults, before)

    def count_rows(self, rows: Rows) -> Iterator[Row]:
        before = self.documents
        for row in rows:
            given, wanted = _bytes_of(row.input), _bytes_of(row.output)
            self.documents += 1
            self.bytes += len(given) + len(wanted)
            self.characters += len(row.input) + len(row.output)
            yield row
        self._end_corpus(rows.corpus, rows.faults, before)

    def forget_sizes(self) -> None:
        """Of validation data, only the faults and the largest id count."""
        self.documents = self.characters = self.bytes = self.ids = 0
        self.file_ends.clear()

    def _end_corpus(self, corpus: Corpus, faults: list[Faults], before: int) -> None:
        """There were `before` documents when it began."""
        self.skipped += sum(file.skipped for file in faults)
        self.notices += notices(faults)
        if self.documents == before:
            raise nothing_read(corpus, faults)


def nothing_read(corpus: Corpus, faults: Sequence[Faults]) -> UserError:
    return NothingReadError(f"{corpus}: nothing is left to read. {notices(faults)[-1]}")


def _bytes_of(field: Field) -> bytes:
    return (field if isinstance(field, str) else repr(field)).encode()
