"""Documents, as text or as token ids: {"text": "It was a dark night."}"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from lmkiln.cache import fingerprint
from lmkiln.config.recipe import Recipe
from lmkiln.config.values import encode
from lmkiln.data.corpus_stats import CorpusStats, check_split, file_identities
from lmkiln.data.counts import Counts
from lmkiln.data.dataset import Schema
from lmkiln.data.dedup.duplicates import duplicate_documents
from lmkiln.data.schemas.records import RecordDataset, sources_of
from lmkiln.data.split.selection import TEXT, Route, Router, choose_split
from lmkiln.data.split.units import BLOCK, text_chunks, text_units
from lmkiln.data.split.workers import Chunks
from lmkiln.data.store import ledger
from lmkiln.data.store.documents import Routed, write_documents
from lmkiln.data.store.store import TokenStore
from lmkiln.data.store.writer import StoreWriter
from lmkiln.data.tokenizer_training import cut, joined
from lmkiln.errors import UserError
from lmkiln.ops.machine import host, native_text
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.passages import Cutter, Passage
from lmkiln.readers.sources.inputs import Data
from lmkiln.terminal import say
from lmkiln.tokenizer.tokenizer import split_words, word_ends

_BLOCKS = BLOCK, BLOCK // 8, BLOCK // 64  # Smaller ones are for a corpus of very few units.
_FEWEST_UNITS = 4
_SMALL_CORPUS = 2**21
_BYTES_A_WORKER, _MOST_WORKERS = 2**23, 8  # More would wait for the one process that reads.
_MOST_KEPT = 2**24  # Characters or ids.


class Documents(Schema):
    name = "documents"

    def open(self, data: Data, val: Data | None, recipe: Recipe) -> "DocumentDataset":
        return DocumentDataset(self, sources_of(data, val, recipe, "documents"))


@dataclass(frozen=True)
class DocumentDataset(RecordDataset):
    inherited: Path | None = None  # The ledger of a run on other data, which its own carries on.

    @property
    def unit(self) -> str:
        return "id" if self.stats.counts.ids else "character"

    @property
    def reading_key(self) -> str:
        return fingerprint([encode(self.sources.train[0].reading), self.sources.packed])

    def cached_files(self, files: list[str], stores: Sequence[TokenStore]) -> ledger.CachedFiles:
        places = [(store.folder.parent.name, store.folder.name) for store in stores]
        return ledger.CachedFiles(files, self.reading_key, stores[0].tokenizer.digest(), places)

    def keep_ledger(self, store: TokenStore, own: Path, of_base: Path) -> None:
        files = [x for corpus in self.sources.train for _, x in file_identities(corpus)]
        earlier = [self.inherited] if self.inherited else []
        cached = [x for folder in earlier for x in ledger.read_ledger(folder).cached]
        index = ledger.LedgerIndex([*cached, self.cached_files(files, [store])])
        ledger.write_ledger(own, [*earlier, store.folder], [*earlier, store.folder], index)

    def scan(self, key: str) -> CorpusStats:
        stats = self._scan_alone(key)
        if not (earlier := self.sources.excluded):
            return stats
        block = stats.split.seen.block
        held = (passage for _, passage in ledger.held_out(earlier))
        given = text_units(held, block, exact=True, both_ways=True)
        overlap = choose_split(lambda: self._chunks(self._all(), block, True), given, TEXT, 0)
        split = stats.split.without(overlap)
        if split.held and (seen := self.sources.trained_on):
            split = split.holding_only_unseen(text_units(self._all(), block), seen)
        return replace(stats, split=split)

    def _scan_alone(self, key: str) -> CorpusStats:
        fraction = self.sources.held_out_fraction
        if self._file_bytes >= 4 * native_text.WORTHWHILE:
            native_text.begin()
        for block in _BLOCKS:
            stats = self._scan_in_blocks(key, block)
            split = stats.split
            holds_none = fraction != 0 and not split.held
            may_share_a_header = holds_none and split.size < _SMALL_CORPUS
            if split.units >= _FEWEST_UNITS and not may_share_a_header:
                break
        check_split(self.sources, split)
        if self.sources.deduplicate:
            stats = replace(stats, duplicates=duplicate_documents(key, self._all()))
        if not holds_none:
            return stats
        if split.size < 2:
            raise UserError(f"{self.sources.train[0]}: too small to split. Give more text.")
        stats.counts.notices.append(
            "The corpus only repeats one text, so the validation loss cannot show overfitting."
        )
        return replace(stats, split=split.with_end_held(fraction or TEXT.fraction(split.size)))

    def passages(self, held_out_too: bool = False) -> Iterator[Passage]:
        routed = itertools.chain.from_iterable(self._routed())
        return (passage for route, passage in routed if held_out_too or route.part == "train")

    def words(self, separator: str | None) -> Iterator[list[str]]:
        pieces = cut(self.passages(), Cutter(2**20, word_ends(separator)))
        return (split_words(text, separator) for text in joined(pieces, "\n"))

    def write_columns(self, store: StoreWriter) -> None:
        counts, sources = self.stats.counts, self.sources
        amounts = {
            "Tokenizing {:,} characters.": counts.characters,
            "Storing {:,} ids.": counts.ids,
        }
        say(" ".join(text.format(count) for text, count in amounts.items() if count))
        with (
            (store.folder / ledger.DOCUMENTS).open("wb") as entries,
            (store.folder / ledger.HELD_OUT).open("wb") as held_out,
        ):
            routed: list[Routed] = [_keeping_held_out(x, held_out) for x in self._routed(entries)]
            if given := sources.validation:
                files = zip(given.files, sources.input_numbers, strict=True)
                held = ((Route("validation", source=n), x) for f, n in files for x in given.open(f))
                # An earlier run's ledger has the text that it was given already.
                kept = held if sources.excluded else _keeping_held_out(held, held_out)
                routed[-1] = itertools.chain(routed[-1], kept)
            write_documents(store, sources.splits, routed, sources.packed)
        ledger.write_index(store.folder, ledger.LedgerIndex())
        self._memo.forget()

    @property
    def _file_bytes(self) -> int:
        return sum(source.size for corpus in self.sources.train for source in corpus.files)

    @cached_property
    def _memo(self) -> "_Memo":
        return _Memo()

    def _scan_in_blocks(self, key: str, block: int) -> CorpusStats:
        sources, counts = self.sources, Counts()
        starts: list[int] = []  # Of the sources that have been counted.
        given = None
        if sources.validation:
            given = text_units(counts.count(sources.validation), block, exact=True, both_ways=True)

        def counted() -> Iterator[Passage]:
            counts.forget_sizes()
            for corpus in sources.train:
                starts.append(counts.characters + counts.ids)
                yield from self._memo.keeping(corpus, counts.count(corpus))

        def units() -> Chunks:
            return self._chunks(self._all() if starts else counted(), block, given is not None)

        kept = starts if sources.weights else ()
        split = choose_split(units, given, TEXT, sources.held_out_fraction, kept)
        split = replace(split, seen=replace(split.seen, block=block))
        fields = sorted({name for corpus in sources.train for name in corpus.text_fields()})
        return CorpusStats(key, counts, split, text_fields=fields)

    def _all(self) -> Iterator[Passage]:
        return itertools.chain(*map(self._memo.read, self.sources.train))

    def _chunks(self, passages: Iterable[Passage], block: int, exact: bool) -> Chunks:
        workers = min(host.threads(), _MOST_WORKERS, self._file_bytes // _BYTES_A_WORKER)
        if workers > 1:
            native_text.is_available()  # Or each would compile them.
        return Chunks(text_chunks(passages, block, exact), workers if workers > 1 else 0)

    def _routed(self, entries: BinaryIO | None = None) -> Iterator[Iterator[tuple[Route, Passage]]]:
        """For each source in turn, its passages with their splits. `entries` is for the ledger."""
        router, copying = Router(self.stats.split), self.stats.duplicates.flags()
        file_ends, documents = self.stats.counts.file_ends, 0

        def routed(corpus: Corpus) -> Iterator[tuple[Route, Passage]]:
            nonlocal documents
            begins, is_copy = True, False
            passages = self._memo.read(corpus)
            for passage in ledger.entered(passages, entries) if entries else passages:
                is_copy = next(copying) if begins else is_copy
                begins = passage.ends_document
                for route, piece in router.route(passage):
                    if route.part == "validation":
                        file = bisect.bisect_right(file_ends, documents)
                        route = route._replace(source=self.sources.input_numbers[file])
                    if not is_copy:
                        yield route, piece
                documents += passage.ends_document

        return map(routed, self.sources.train)


def _keeping_held_out(routed: Routed, stream: BinaryIO) -> Iterator[tuple[Route, Passage]]:
    for route, passage in routed:
        if route.part == "validation":
            stream.write(ledger.held_out_line(route, passage))
        yield route, passage


class _Memo:
    """The passages of a small corpus, which is then parsed once and not for each pass over it."""

    def __init__(self) -> None:
        self._passages: dict[int, list[Passage]] = {}  # By the corpus's `id`.
        self._room = _MOST_KEPT

    def keeping(self, corpus: Corpus, passages: Iterable[Passage]) -> Iterator[Passage]:
        kept: list[Passage] = []
        for passage in passages:
            self._room -= len(passage.content) + 128
            if self._room > 0:
                kept.append(passage)
            else:
                kept.clear()
            yield passage
        if self._room > 0:
            self._passages[id(corpus)] = kept

    def read(self, corpus: Corpus) -> Iterable[Passage]:
        return self._passages.get(id(corpus), corpus)

    def forget(self) -> None:
        self._passages.clear()
