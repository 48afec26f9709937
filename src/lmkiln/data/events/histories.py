"""Each user's items in order of time. The sorted events are cached, and read a few at a time."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray
from pyarrow import compute, parquet

from lmkiln.cache import cache_folder, fingerprint, writing
from lmkiln.config.values import encode
from lmkiln.data.corpus_stats import file_identities
from lmkiln.data.counts import nothing_read
from lmkiln.data.events.sorting import BATCH_ROWS, EVENTS, FORMAT, ITEMS, sort_events
from lmkiln.data.split.fingerprints import Hashes, mixed
from lmkiln.errors import UserError
from lmkiln.files import atomic, read_json, write_json
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.events import Events, event_fields
from lmkiln.readers.records import notices
from lmkiln.terminal import say, warn
from lmkiln.tokenizer.word_index import arrow_text, with_line_ends
from lmkiln.tokenizer.words import WordList

Numbers = NDArray[np.int64]

_FINDINGS = "findings.json"


@dataclass(frozen=True)
class Histories:
    """Those of some users, end to end."""

    events: Any  # An Arrow table, as `sorting` describes.
    ends: Numbers  # [U]

    @property
    def lengths(self) -> Numbers:
        return np.diff(self.ends, prepend=0)

    @property
    def users(self) -> list[str | int]:
        """As the table has them: a number in Parquet or JSON stays one."""
        lasts = self.events.select(["user", "is_number"]).take(self.ends - 1).to_pydict()
        return [int(x) if is_number else x for x, is_number in zip(*lasts.values(), strict=True)]

    def column(self, name: str) -> NDArray[Any]:
        return np.asarray(self.events[name].to_numpy())

    def ids(self, items: WordList) -> Numbers:
        return items.find(self.events["item"].to_pylist()).astype(np.int64)

    def fingerprints(self, ids: Numbers) -> Hashes:
        """Of each event: a hash of its user, its item and its time, which a later export keeps even
        if it drops old events. Without times, how many came before it stands in.
        """
        hashes = [xxhash.xxh3_64_intdigest(str(user).encode()) for user in self.users]
        users = np.repeat(np.array(hashes, dtype=np.uint64), self.lengths)
        positions = np.arange(len(ids)) - np.repeat(self.ends - self.lengths, self.lengths)
        times = np.where(self.column("is_timed"), self.column("time").round(3), positions)
        return mixed(mixed(users ^ mixed(ids.astype(np.uint64))) ^ times.view(np.uint64))


@dataclass(frozen=True)
class _Findings:
    skipped: int
    notices: list[str]


@dataclass(frozen=True)
class EventLog:
    corpus: Corpus
    given: Corpus | None = None  # That of --val.

    @cached_property
    def key(self) -> str:
        corpora = filter(None, [self.corpus, self.given])
        files = [[identity for _, identity in file_identities(x)] for x in corpora]
        return fingerprint(["events", FORMAT, files, encode(self.corpus.reading)])

    @property
    def skipped(self) -> int:
        return self._findings.skipped

    def announce(self) -> None:
        for notice in self._findings.notices:
            warn(notice)

    def items(self) -> bytes:
        """One on each line, the most popular first."""
        columns = (batch["item"].cast(pa.large_string()) for batch in self._batches(ITEMS))
        return b"".join(arrow_text(with_line_ends(column)) for column in columns)

    def __iter__(self) -> Iterator[Histories]:
        """A batch ends with the last user who is whole in it."""
        unfinished: list[Any] = []
        for batch in self._batches(EVENTS):
            unfinished.append(batch)
            if batch["user"][-1] != unfinished[0]["user"][0]:
                whole = _histories(unfinished)
                yield Histories(whole.events[: whole.ends[-2]], whole.ends[:-1])
                unfinished = whole.events[whole.ends[-2] :].to_batches()
        yield _histories(unfinished)

    def _batches(self, name: str) -> Iterator[Any]:
        path = self._folder / name
        try:
            file = parquet.ParquetFile(path, page_checksum_verification=True, pre_buffer=False)
            yield from filter(len, file.iter_batches(BATCH_ROWS))
        except (pa.ArrowException, OSError) as error:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise UserError(
                f"{path}: the cached events are damaged. Run it again to remake them."
            ) from error

    @cached_property
    def _findings(self) -> _Findings:
        found: Mapping[str, Any] = read_json(self._folder / _FINDINGS)
        return msgspec.convert(found, _Findings)

    @cached_property
    def _folder(self) -> Path:
        folder = cache_folder(self.key) / "events"
        if not (folder / _FINDINGS).is_file():
            shutil.rmtree(folder, ignore_errors=True)
            with writing(folder), atomic(folder) as draft:
                draft.mkdir()
                self._sort(draft)
        return folder

    def _sort(self, folder: Path) -> None:
        first = self.corpus.examine(self.corpus.files[0])
        say(f"Sorting the events of {self.corpus}: {event_fields(first, self.corpus.reading)}.")
        events, given = Events(self.corpus), self.given and Events(self.given)
        sort_events(events, given or (), folder, str(self.corpus))
        faults = [*events.faults, *(given.faults if given else ())]
        if not parquet.read_metadata(folder / EVENTS).num_rows:
            raise nothing_read(self.corpus, faults)
        findings = _Findings(sum(file.skipped for file in faults), notices(faults))
        write_json(folder / _FINDINGS, msgspec.to_builtins(findings))


def _histories(batches: list[Any]) -> Histories:
    events = pa.Table.from_batches(batches).combine_chunks()
    ends = compute.run_end_encode(events["user"].chunk(0), pa.int64()).run_ends
    return Histories(events, ends.to_numpy())
