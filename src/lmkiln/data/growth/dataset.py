"""A corpus of which an earlier run has seen a part. Its store has two sources: old and new.

Replaying some old data limits forgetting (Ibrahim et al., 2024).
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from lmkiln.cache import cache_folder, content_hashes, fingerprint
from lmkiln.data.corpus_stats import file_identities
from lmkiln.data.dataset import Dataset, TokenizerRequest
from lmkiln.data.growth.novelty import FileNovelty, novelty, trimmed
from lmkiln.data.schemas.documents import DocumentDataset
from lmkiln.data.split.seen import Seen
from lmkiln.data.split.selection import TEXT
from lmkiln.data.store import ledger
from lmkiln.data.store.cache import cached_store, finish_store
from lmkiln.data.store.documents import write_documents
from lmkiln.data.store.index import StoreIndex
from lmkiln.data.store.parts import joined
from lmkiln.data.store.store import Tokens, TokenStore
from lmkiln.data.store.writer import store_writer
from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.sources.source import Source
from lmkiln.tokenizer.tokenizer import Tokenizer

_LEAST_SPLIT = 2000  # Characters or ids. Of fewer new ones, none are held out.
_ENOUGH_HELD_OUT = 10_000  # To score the new text by, where the whole corpus's fraction is less.


@dataclass(frozen=True)
class GrownDataset(Dataset):
    whole: DocumentDataset
    base: Path  # The earlier run's ledger.
    seen: Seen  # What it was trained on.
    replay: float
    repeats: bool = False  # Whether every document counts as new. What is held out still stays so.

    @property
    def reads_files(self) -> bool:
        return True

    @property
    def identity(self) -> Mapping[str, str]:
        return self.whole.identity

    @property
    def paths(self) -> list[Path]:
        return [*self.whole.paths, self.base / ledger.HELD_OUT]

    @property
    def skipped(self) -> int:
        return self._new.skipped if self._new else 0

    @property
    def has_old(self) -> bool:
        return bool(self._known) or any(x.seen.any() for x in self._novelty.values())

    @property
    def new_documents(self) -> int:
        """0 too where all of them are copies of held-out text."""
        if self._new is None or not _has_training_text(self._new):
            return 0
        return sum(int(x.is_new.sum()) for x in self._novelty.values())

    def tokenizer(self, request: TokenizerRequest) -> Tokenizer:
        return (self._new or self.whole).tokenizer(request)

    def store(self, tokenizer: Tokenizer) -> TokenStore:
        assert self._new
        new = self._new.store(tokenizer)
        splits = {"train": new.splits["train"]}
        if new.given_validation:
            splits["validation"] = new.splits["validation"]
        elif self.whole.sources.held_out != 0 and len(held := self._held_out(new)):
            splits["validation"] = held
        store = replace(new, splits=splits, is_grown=True)
        if not (old_stores := [x for _, stores in self._old(tokenizer) for x in stores]):
            return store
        old = joined([x.splits["train"] for x in old_stores], tokenizer)
        both = joined([old, splits["train"]], tokenizer)
        splits["train"] = replace(both, sources=[len(old.ids), len(both.ids)])
        return replace(store, weights=(self.replay, 1 - self.replay))

    def keep_ledger(self, store: TokenStore, own: Path, of_base: Path) -> None:
        """That of the base too, which the run needs to resume, and may then be gone."""
        ledger.write_ledger(of_base, [self.base], [self.base], ledger.read_ledger(self.base))
        self.seen.save(of_base)
        groups = self._old(store.tokenizer)
        changed = {file: None for file, found in self._novelty.items() if found.new_length}
        # The stores of a file's old and new text serve only together.
        own_stores = [x for files, stores in groups if files[0] in changed for x in stores]
        groups = [
            *(x for x in groups if x[0][0] not in changed),
            ([*changed], [*own_stores, store]),
        ]
        cached = [
            self.whole.cached_files([self._identities[file] for file in files], stores)
            for files, stores in groups
            if stores
        ]
        entries = [x.entries[x.is_new].tobytes() for x in self._novelty.values()]
        index = ledger.LedgerIndex(cached if self.replay else self._known)
        ledger.write_ledger(own, [self.base, *entries], [self.base, store.folder], index)

    @property
    def _corpus(self) -> Corpus:
        return self.whole.sources.train[0]

    @cached_property
    def _identities(self) -> dict[Source, str]:
        return dict(file_identities(self._corpus))

    @cached_property
    def _known(self) -> list[ledger.CachedFiles]:
        """Those whose files are all still in the data. Text that has left it is never replayed."""
        present, reading = set(self._identities.values()), self.whole.reading_key
        groups = [] if self.repeats else ledger.read_ledger(self.base).cached
        return [x for x in groups if x.reading == reading and present.issuperset(x.files)]

    @cached_property
    def _novelty(self) -> dict[Source, FileNovelty]:
        """Of the files that must be read to tell."""
        known = {file for group in self._known for file in group.files}
        files = [file for file, identity in self._identities.items() if identity not in known]
        return novelty(self._corpus, files, None if self.repeats else self.base)

    @cached_property
    def _new(self) -> DocumentDataset | None:
        files = [file for file, found in self._novelty.items() if found.new_length]
        if not files:
            return None
        part = self._part(files, keeps_new=True)
        new = sum(self._novelty[file].new_length for file in files)
        old = sum(int(block["length"].sum()) for block in ledger.entry_blocks(self.base))
        fraction = self.whole.sources.held_out
        if fraction is None:  # By its own size, each day's would add a tenth of itself for good.
            enough = min(TEXT.fraction(new), _ENOUGH_HELD_OUT / new)
            fraction = max(TEXT.fraction(old + new), enough)
        return replace(
            part, sources=replace(part.sources, held_out=fraction * (new >= _LEAST_SPLIT))
        )

    def _old(self, tokenizer: Tokenizer) -> list[tuple[list[Source], list[TokenStore]]]:
        """Groups of files, with the stores of their old text. Those that the cache lacks are made:
        apart for files that have changed, which are likely to change again.
        """
        if not self.replay:
            return []
        groups, by_identity = [], {x: file for file, x in self._identities.items()}
        for group in self._known:
            with suppress(UserError):  # It has been pruned.
                if group.tokenizer == tokenizer.digest():
                    stores = [_from_cache(*place, tokenizer) for place in group.stores]
                    groups.append(([by_identity[x] for x in group.files], stores))
        found = {self._identities[file] for files, _ in groups for file in files}
        left = [file for file, identity in self._identities.items() if identity not in found]
        steady = [x for x in left if x not in self._novelty or not self._novelty[x].new_length]
        for files in filter(None, [steady, list(self._mixed)]):
            part = self._part(files, keeps_new=False)
            part = replace(part, sources=replace(part.sources, validation=None, held_out=0.0))
            groups.append((files, [part.store(tokenizer)] if _has_training_text(part) else []))
        return groups

    @property
    def _mixed(self) -> dict[Source, FileNovelty]:
        """The files with both old and new text."""
        return {file: x for file, x in self._novelty.items() if x.seen.any() and x.new_length}

    def _part(self, files: Sequence[Source], keeps_new: bool) -> DocumentDataset:
        """The new or the old text of those files, without what the base holds out."""
        trims = {
            file: functools.partial(trimmed, found.seen, keeps_new)
            for file, found in self._mixed.items()
        }
        corpus = replace(self._corpus, files=tuple(files), trims=trims)
        ledger_files = [self.base / ledger.DOCUMENTS, self.base / ledger.HELD_OUT]
        selection = fingerprint([keeps_new, self.repeats, *content_hashes(ledger_files)])
        sources = self.whole.sources
        sources = replace(
            sources,
            train=(corpus,),
            inputs=sources.inputs if sources.validation else (),
            excluded=self.base,
            trained_on=self.seen,
            selection=selection,
        )
        return replace(self.whole, sources=sources)

    def _held_out(self, new: TokenStore) -> Tokens:
        """As one stream, which is then the next run's old one, token for token."""
        tokenizer, ledgers = new.tokenizer, [self.base, new.folder]
        packed = self.whole.sources.packed
        texts = content_hashes([folder / ledger.HELD_OUT for folder in ledgers])
        key = fingerprint([*texts, tokenizer.digest(), packed])
        folder = cache_folder(key) / "tokens"

        def write() -> None:
            pieces = itertools.chain(*map(ledger.held_out, ledgers, itertools.count()))
            with atomic(folder) as draft:
                draft.mkdir()
                with store_writer(draft, tokenizer) as writer:
                    write_documents(writer, ["validation"], [pieces], packed)
                index = StoreIndex(key, self.whole.schema.name, writer.splits)
                finish_store(draft, tokenizer, index, Seen())

        return cached_store(folder, tokenizer, write).splits["validation"]


def _has_training_text(dataset: DocumentDataset) -> bool:
    split = dataset.stats.split
    return split.held + split.dropped < split.size


def _from_cache(entry: str, name: str, tokenizer: Tokenizer) -> TokenStore:
    def refuse() -> None:
        raise UserError(f"{name} is no longer in the cache.")

    return cached_store(cache_folder(entry) / Path(name).name, tokenizer, refuse)
