"""From a surveyed corpus and a vocabulary to a token store, cached under all that it depends on."""

import itertools
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec

from lmkiln.cache import cache_folder, fingerprint, writing
from lmkiln.errors import UserError
from lmkiln.files import atomic, write_json
from lmkiln.readers.paths import OUTPUT_MARKER, STORE_INDEX
from lmkiln.readers.rows import Rows
from lmkiln.store.pairs import routed_rows, write_pairs
from lmkiln.store.seen import Seen
from lmkiln.store.split import Route
from lmkiln.store.survey import Sources, Survey, check_ids
from lmkiln.store.tokens import FORMAT, StoreIndex, TokenStore, id_type, open_store
from lmkiln.store.writing import write_documents
from lmkiln.terminal import say, warn
from lmkiln.vocab.vocabulary import Vocabulary


def store_key(sources: Sources, found: Survey, vocabulary: Vocabulary) -> str:
    return fingerprint([FORMAT, found.key, vocabulary.digest(), sources.packed, sources.weights])


def tokenize(sources: Sources, found: Survey, vocabulary: Vocabulary) -> TokenStore:
    """The store in the cache."""
    folder = cache_folder(found.key) / f"tokens-{store_key(sources, found, vocabulary)[:16]}"
    return cached_store(folder, vocabulary, lambda: make_store(folder, sources, found, vocabulary))


def cached_store(folder: Path, vocabulary: Vocabulary, make: Callable[[], None]) -> TokenStore:
    if folder.exists():
        try:
            return open_store(folder, vocabulary)
        except UserError as error:
            warn(f"The cached tokens are damaged and will be made again. {error}")
            shutil.rmtree(folder)
    with writing(folder):
        make()
    return open_store(folder, vocabulary)


def finish_store(draft: Path, vocabulary: Vocabulary, index: StoreIndex, seen: Seen) -> None:
    """Adds all but the ids."""
    vocabulary.save(draft)
    seen.save(draft)
    (draft / OUTPUT_MARKER).touch()
    write_json(draft / STORE_INDEX, msgspec.to_builtins(index))


def make_store(folder: Path, sources: Sources, found: Survey, vocabulary: Vocabulary) -> None:
    """Creates `folder` in one move."""
    census, held, paired = found.census, sources.validation, sources.paired
    check_ids(census, len(vocabulary))
    amounts = {"Tokenizing {:,} characters.": census.characters, "Storing {:,} ids.": census.ids}
    amounts = {"Tokenizing {:,} rows.": census.documents} if paired else amounts
    say(" ".join(text.format(count) for text, count in amounts.items() if count))
    routed: list[Iterable[Any]] = list(
        routed_rows(sources, found) if paired else found.routed(sources)
    )
    if held:
        route = "validation" if paired else Route("validation")
        given = ((route, item) for item in (Rows(held) if paired else held))
        routed[-1] = itertools.chain(routed[-1], given)
    with atomic(folder) as draft:
        draft.mkdir()
        if paired:
            counts = write_pairs(draft, vocabulary, sources.parts, routed)
        else:
            counts = write_documents(draft, vocabulary, sources.parts, routed, sources.packed)
        extents = itertools.pairwise([0, *counts["train"].sources])
        for corpus, (start, end) in zip(sources.train, extents, strict=True):
            if start == end:
                raise UserError(f"{corpus}: all of it is a duplicate or in --val. Leave it out.")
        key, dtype = store_key(sources, found, vocabulary), id_type(len(vocabulary))
        layout = sources.packed and not paired, counts, sources.weights, held is not None, paired
        finish_store(draft, vocabulary, StoreIndex(FORMAT, key, dtype, *layout), found.split.seen)
