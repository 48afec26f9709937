"""Events: {"user": "007", "item": "6393", "time": "2024-01-31 13:45"}

In a store, each example is BOS and a user's items, in order of time. In the validation split, the
last item is the one that is held out.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmkiln.cache import cache_folder, fingerprint
from lmkiln.config.recipe import DataSettings, Recipe
from lmkiln.data.corpus_stats import Sources
from lmkiln.data.dataset import RawDataset, Schema, TokenizerRequest
from lmkiln.data.events.histories import EventLog, Histories, Numbers
from lmkiln.data.schemas.records import sources_of
from lmkiln.data.split.seen import Sampler, Seen
from lmkiln.data.store.cache import cached_store, finish_store
from lmkiln.data.store.index import FORMAT, StoreIndex
from lmkiln.data.store.store import TokenStore
from lmkiln.data.store.writer import StoreWriter, store_writer
from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.readers.sources.inputs import Data
from lmkiln.terminal import say
from lmkiln.tokenizer.build import KINDS
from lmkiln.tokenizer.load import Listing, load_tokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.tokenizer.word_files import after_reserved
from lmkiln.tokenizer.words import WordList

_SEPARATOR = "\n"  # An id may hold anything else.
_HELD_FRACTION, _MOST_HELD = 0.1, 5000  # Of the users.

Mask = NDArray[np.bool_]


class EventTables(Schema):
    name = "events"

    def check(self, settings: DataSettings) -> None:
        if settings.input_field or settings.output_field or settings.text_field:
            raise UserError("Name an event's fields with --user-field, --item-field, --time-field.")
        if settings.weights:
            raise UserError("--weights is not for events: a user's history may span all files.")

    def open(self, data: Data, val: Data | None, recipe: Recipe) -> "EventDataset":
        sources = sources_of(data, val, recipe, "records")
        return EventDataset(sources, EventLog(sources.train[0], sources.validation))


@dataclass(frozen=True)
class EventDataset(RawDataset):
    sources: Sources
    log: EventLog

    @property
    def identity(self) -> Mapping[str, str]:
        return self.sources.files

    @property
    def paths(self) -> list[Path]:
        return self.sources.paths

    @property
    def skipped(self) -> int:
        return self.log.skipped

    def tokenizer(self, request: TokenizerRequest) -> Tokenizer:
        """The items of --from keep their ids. After them come those of --vocab or of the events."""
        settings, old = request.settings, request.inherited
        if old is not None and not isinstance(old, WordList):
            raise UserError("--from: that model reads text, not items. Train a new one instead.")
        if settings.kind in KINDS and settings.kind not in ("words", "auto"):
            raise UserError(f"--vocab {settings.kind}: a token is an item. Leave it out.")
        self.log.announce()
        if settings.kind in KINDS:
            listed: Tokenizer = after_reserved(self.log.items(), (), _SEPARATOR)
        else:
            listed = load_tokenizer(settings.kind, Listing(_SEPARATOR, words_only=True))
        if not isinstance(listed, WordList):
            raise UserError("--vocab: expected a list with one item on each line.")
        if old is None and settings.size is None:
            return listed
        items = (old or after_reserved(b"", (), _SEPARATOR)).with_words(listed, settings.size)
        if old and len(items) > len(old):
            say(f"{len(items) - len(old):,} new item(s) come after the model's own.")
        return items

    def store_key(self, tokenizer: Tokenizer) -> str:
        held_out = self.sources.held_out_fraction
        return fingerprint([FORMAT, self.log.key, held_out, tokenizer.digest()])

    def store(self, tokenizer: Tokenizer) -> TokenStore:
        folder = cache_folder(self.log.key) / f"tokens-{self.store_key(tokenizer)[:16]}"
        return cached_store(folder, tokenizer, lambda: self.write_store(folder, tokenizer))

    def write_store(self, folder: Path, tokenizer: Tokenizer) -> None:
        assert isinstance(tokenizer, WordList)
        sampler = Sampler()
        with atomic(folder) as draft:
            draft.mkdir()
            with store_writer(draft, tokenizer) as writer:
                for histories, is_held in self._split():
                    ids = histories.ids(tokenizer)
                    is_known = ids != tokenizer.unk_id
                    _append(writer, "train", histories, ids, is_known & ~is_held)
                    is_scored = (is_known & is_held)[histories.ends - 1]
                    kept = is_known & is_scored.repeat(histories.lengths)
                    _append(writer, "validation", histories, ids, kept)
                    trained = histories.fingerprints(ids)[is_known & ~is_held]
                    sampler.add(trained, np.zeros(len(trained), dtype=np.int64))
                writer.end_source()
            self._check_splits(writer)
            index = StoreIndex(self.store_key(tokenizer), EventTables.name, writer.splits)
            index.given_validation = self.log.given is not None
            hashes = sampler.settle()[0].astype("<u8").tobytes()
            finish_store(draft, tokenizer, index, Seen(hashes, sampler.density))

    def summary(self, store: TokenStore) -> dict[str, Any]:
        return {"users": store.splits["train"].documents, "skipped": self.skipped}

    def _split(self) -> Iterator[tuple[Histories, Mask]]:
        """With the events that are held out: those of --val, or else the newest, one a user."""
        if self.log.given:
            yield from ((histories, histories.column("is_given")) for histories in self.log)
            return
        held_users = self._latest_users()
        for histories in self.log:
            own, held_users = np.split(held_users, [len(histories.ends)])
            is_held = np.zeros(histories.ends[-1], dtype=bool)
            is_held[histories.ends[own] - 1] = True
            yield histories, is_held

    def _latest_users(self) -> Mask:
        """Of those with a history, the ones who came last. So once the table has grown, what is
        held out is new to a model that was trained on it before.
        """
        parts = (np.where(x.lengths > 1, x.column("time")[x.ends - 1], -np.inf) for x in self.log)
        times = np.concatenate(list(parts))
        eligible = int(np.isfinite(times).sum())
        if not eligible:
            raise UserError(
                f"{self.log.corpus}: no user has two events, so there is nothing to learn. "
                "Check --user-field."
            )
        given = self.sources.held_out
        count = min(_MOST_HELD, _HELD_FRACTION * eligible) if given is None else given * eligible
        is_held = np.zeros(len(times), dtype=bool)
        is_held[(-times).argsort(kind="stable")[: int(np.ceil(count))]] = True
        return is_held

    def _check_splits(self, writer: StoreWriter) -> None:
        if "train" not in writer.splits:
            raise UserError(f"{self.log.corpus}: none of its items is in the list of --vocab.")
        if self.log.given and "validation" not in writer.splits:
            raise UserError(
                f"--val {self.log.given}: no user's last event is in it alone, so there is nothing "
                "to validate on. It should hold events that come after the training data."
            )


def with_first_id(ids: Numbers, lengths: Numbers, items: Tokenizer) -> tuple[Numbers, Numbers]:
    """The ids and the ends of histories, once each begins with BOS."""
    assert items.first_id is not None
    return np.insert(ids, lengths.cumsum() - lengths, items.first_id), (lengths + 1).cumsum()


def _append(store: StoreWriter, split: str, users: Histories, ids: Numbers, kept: Mask) -> None:
    if kept.any():
        lengths = np.diff(kept.cumsum()[users.ends - 1], prepend=0)
        store.column(split).append(*with_first_id(ids[kept], lengths[lengths > 0], store.tokenizer))
