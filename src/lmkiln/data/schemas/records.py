"""What the schemas of records in files share: sources, statistics, a tokenizer and a store."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar

from lmkiln.cache import cache_folder, fingerprint
from lmkiln.config.recipe import Recipe
from lmkiln.config.values import encode
from lmkiln.data.corpus_stats import CorpusStats, Sources, cached_record, check_ids
from lmkiln.data.dataset import RawDataset, Schema, TokenizerRequest, tokenizer_files
from lmkiln.data.decimal_ids import with_decimal_ids
from lmkiln.data.store.cache import cached_store, finish_store
from lmkiln.data.store.index import FORMAT, MAIN, StoreIndex
from lmkiln.data.store.store import TokenStore
from lmkiln.data.store.writer import StoreWriter, store_writer
from lmkiln.data.tokenizer_choice import choose_tokenizer
from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.passages import Passage
from lmkiln.readers.sources.discovery import find_groups, without, without_files
from lmkiln.readers.sources.folders import Wanted
from lmkiln.readers.sources.inputs import Data, inputs_of, name_of
from lmkiln.readers.sources.named_splits import named_splits, tell_splits
from lmkiln.readers.sources.parallel_files import direction_of, paired
from lmkiln.readers.sources.paths import names_of
from lmkiln.terminal import say, warn
from lmkiln.tokenizer.build import KINDS
from lmkiln.tokenizer.load import check_exists, load_tokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer

_MOST_SCORED_APART = 8  # More inputs are the files of a glob that the shell has expanded.


@dataclass(frozen=True)
class RecordDataset(RawDataset):
    lists_are_words: ClassVar[bool] = False

    schema: Schema
    sources: Sources

    @property
    def identity(self) -> dict[str, str]:
        return self.sources.files

    @property
    def skipped(self) -> int:
        return self.stats.counts.skipped

    @property
    def paths(self) -> list[Path]:
        return self.sources.paths

    @cached_property
    def stats(self) -> CorpusStats:
        """It reads every record, so that a bad one is found before any work is done."""
        sources = self.sources
        reading = encode(replace(sources.train[0].reading, encoding=()))
        options = sources.held_out_fraction, sources.deduplicate, bool(sources.weights)
        others = sources.separator, sources.selection, self.schema.name
        key = fingerprint([*sources.files.values(), reading, *options, *others])
        return cached_record(
            cache_folder(key) / "stats.msgpack",
            CorpusStats,
            lambda: self.scan(key),
            is_sound=lambda stats: stats.duplicates.is_intact,
        )

    def tokenizer(self, request: TokenizerRequest) -> Tokenizer:
        if request.settings.kind not in KINDS:
            # First, since the files that it was meant to name may be read as data, and be blamed.
            check_exists(names_of(request.settings.kind))
        self._announce()
        return choose_tokenizer(self, request, self.sources.packed)

    def store_key(self, tokenizer: Tokenizer) -> str:
        layout = self.sources.packed, self.sources.weights, self.sources.input_numbers
        labels = filter(None, direction_of(self.sources.train[0].files[0]))
        return fingerprint([FORMAT, self.stats.key, tokenizer.digest(), *layout, *labels])

    def store(self, tokenizer: Tokenizer) -> TokenStore:
        folder = cache_folder(self.stats.key) / f"tokens-{self.store_key(tokenizer)[:16]}"
        return cached_store(folder, tokenizer, lambda: self.write_store(folder, tokenizer))

    def write_store(self, folder: Path, tokenizer: Tokenizer) -> None:
        sources = self.sources
        check_ids(self.stats.counts, len(tokenizer))
        with atomic(folder) as draft:
            draft.mkdir()
            with store_writer(draft, tokenizer) as writer:
                self.write_columns(writer)
            ranges = itertools.pairwise([0, *writer.splits["train"][MAIN].sources])
            for corpus, (start, end) in zip(sources.train, ranges, strict=True):
                if start == end:
                    raise UserError(
                        f"{corpus}: all of it is a duplicate or in --val. Leave it out."
                    )
            reading = sources.train[0].reading
            input_label, output_label = direction_of(sources.train[0].files[0])
            index = StoreIndex(
                key=self.store_key(tokenizer),
                schema=self.schema.name,
                splits=writer.splits,
                weights=sources.weights,
                given_validation=sources.validation is not None,
                input_field=reading.input_field or input_label,
                output_field=reading.output_field or output_label,
            )
            finish_store(draft, tokenizer, self.completed(index), self.stats.split.seen)

    def completed(self, index: StoreIndex) -> StoreIndex:
        """With whatever else the schema records."""
        return index

    def restricted_to(self, fingerprints: Sequence[str]) -> "RecordDataset":
        return replace(self, sources=self.sources.restricted_to(fingerprints))

    def summary(self, store: TokenStore) -> dict[str, Any]:
        counts = self.stats.counts
        return {
            "documents": counts.documents,
            "skipped": counts.skipped,
            "duplicates": self.stats.duplicates.count,
        }

    def separator(self, given: str | None) -> str | None:
        return None if given == " " else given

    @property
    @abstractmethod
    def unit(self) -> str:
        """What the held-out split's sizes count."""

    @abstractmethod
    def scan(self, key: str) -> CorpusStats:
        """Counts the records, and chooses what is held out."""

    @abstractmethod
    def passages(self, held_out_too: bool = False) -> Iterator[Passage]:
        """The text that a tokenizer is trained on."""

    @abstractmethod
    def words(self, separator: str | None) -> Iterator[list[str]]:
        """The same as words, in batches."""

    @abstractmethod
    def write_columns(self, store: StoreWriter) -> None: ...

    def _announce(self) -> None:
        stats = self.stats
        if stats.text_fields not in ([], ["text"]):
            say(f"The documents are in the field(s) {', '.join(stats.text_fields)}.")
        for notice in stats.counts.notices:
            warn(notice)
        if self.sources.train[0].reading.padding == "auto":
            for token, count in stats.counts.padding.items():
                say(
                    f"The id {token} is padding, and is left out {count:,} times. "
                    "--set data.padding=none keeps it."
                )
        if count := stats.duplicates.count:
            say(f"{count:,} duplicate or near-duplicate document(s) are left out.")
        if dropped := stats.split.dropped:
            say(
                f"{dropped:,} {self.unit}(s), {dropped / stats.split.size:.1%} of the data, "
                "are left out of training, because they overlap the validation data."
            )


def sources_of(data: Data, val: Data | None, recipe: Recipe, wanted: Wanted) -> Sources:
    settings, inputs = recipe.data, inputs_of(data)
    reading = settings.reading
    load = cache(lambda: _existing_tokenizer(recipe) if wanted == "documents" else None)
    validation = None
    sources = without_files(find_groups(inputs, reading, wanted), tokenizer_files(recipe.vocab))
    sources = [with_decimal_ids(files, reading, load) for files in sources]
    names = list(map(name_of, inputs))
    if wanted == "records":  # Two parallel files are one source, with one weight.
        joined = paired(sources, reading)
        kept = [n for n, files in enumerate(joined) if files or not sources[n]]
        names, sources = [names[n] for n in kept], [joined[n] for n in kept]
    splits = named_splits([x for files in sources for x in files]) if settings.named_splits else {}
    scored = sources
    if val is not None:
        scored = [with_decimal_ids(x, reading, load) for x in find_groups(val, reading, wanted)]
        if wanted == "records":
            scored = paired(scored, reading, direction_of(next(itertools.chain(*sources))))
        given = [path for files in scored for path in files]
        validation = Corpus(tuple(given), reading)
        sources = without(sources, given, "--val")
        splits = {path: splits[path] for files in sources for path in files if path in splits}
    if splits:
        held = tuple(path for path in splits if splits[path] == "validation")
        validates = bool(held) and val is None and not settings.held_out
        validation = Corpus(held, reading) if validates else validation
        sources = [[path for path in files if path not in splits] for files in sources]
        tell_splits(splits, validates)
    if not any(sources):
        raise UserError("--val has every training file, so none is left to train on.")
    if not settings.weights:
        sources = [[path for source in sources for path in source]]
    elif len(settings.weights) != len(sources):
        raise UserError(
            f"--weights: {len(settings.weights)} weight(s) for {len(sources)} source(s). "
            "Give one for each, and put a glob in quotes so that it counts as one."
        )
    elif empty := [name for name, files in zip(names, sources, strict=True) if not files]:
        raise UserError(f"{empty[0]}: has a weight, but no training file of its own.")
    train = tuple(Corpus(tuple(files), reading) for files in sources)
    return Sources(
        train=train,
        validation=validation,
        held_out=settings.held_out,
        deduplicate=settings.deduplicate,
        weights=settings.weights,
        packed=settings.pack,
        separator=None if recipe.vocab.separator == " " else recipe.vocab.separator,
        inputs=tuple(map(tuple, scored)) if len(scored) <= _MOST_SCORED_APART else (),
    )


def _existing_tokenizer(recipe: Recipe) -> Tokenizer | None:
    """That of --vocab or --from. If it cannot be loaded, that is reported when it is needed."""
    name = recipe.model.start if recipe.vocab.kind in KINDS else recipe.vocab.kind
    with suppress(UserError):
        return load_tokenizer(name) if name else None
    return None
