"""From a surveyed corpus to a vocabulary and a token store, each cached under all it depends on."""

import itertools
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.readers.passages import WORD_ENDS, Cutter, Passage
from lmkiln.store.cache import cache_folder, fingerprint, writing
from lmkiln.store.encoding import PIECE_CHARACTERS
from lmkiln.store.survey import Sources, Survey, check_ids
from lmkiln.store.tokens import TokenStore, open_store
from lmkiln.store.writing import Routed, write_store
from lmkiln.terminal import say, warn
from lmkiln.vocab import build
from lmkiln.vocab.vocabulary import Vocabulary, word_ends

# BPE and unigram learn from this many characters for each token. More adds only time.
_SAMPLE_A_TOKEN = 1000
_LARGEST_SAMPLE = 2**25
_JOINED_CHARACTERS = 2**16


def build_vocabulary(
    sources: Sources, found: Survey, kind: str, size: int | None, separator: str | None = None
) -> Vocabulary:
    """A vocabulary of `kind` and at most `size` tokens, from the training part."""
    suffix = f"-{separator.encode().hex()[:64]}" if separator else ""
    folder = cache_folder(found.key) / f"{kind}-{size or 'all'}{suffix}"
    with suppress(UserError):
        return Vocabulary.load(folder)
    text = found.training_passages(sources)
    if kind == "char":
        vocabulary = build.build_characters(_joined(text), size)
    elif kind == "words":
        vocabulary = build.build_words(
            _pieces(text, Cutter(2**20, word_ends(separator))), size, separator
        )
    else:
        assert size is not None
        say(f"Learning a vocabulary of up to {size:,} tokens.")
        share = min(size * _SAMPLE_A_TOKEN, _LARGEST_SAMPLE) / found.census.characters
        sample = _sample(_pieces(text, Cutter(PIECE_CHARACTERS, WORD_ENDS)), share)
        vocabulary = (build.build_bpe if kind == "bpe" else build.build_unigram)(sample, size)
    with writing(folder / "tokenizer_config.json"):
        vocabulary.save(folder)
    return vocabulary


def store_key(sources: Sources, found: Survey, vocabulary: Vocabulary) -> str:
    layout = [sources.packed, sources.weights]
    return fingerprint([found.key, vocabulary.to_json(), dict(vocabulary.roles), *layout])


def tokenize(sources: Sources, found: Survey, vocabulary: Vocabulary) -> TokenStore:
    """The store in the cache."""
    folder = cache_folder(found.key) / f"tokens-{store_key(sources, found, vocabulary)[:16]}"
    if folder.exists():
        try:
            return open_store(folder)
        except UserError as error:
            warn(f"The cached tokens are damaged and will be made again. {error}")
            shutil.rmtree(folder)
    with writing(folder):
        make_store(folder, sources, found, vocabulary)
    return open_store(folder)


def make_store(folder: Path, sources: Sources, found: Survey, vocabulary: Vocabulary) -> None:
    """Creates `folder` in one move."""
    census = found.census
    check_ids(census, len(vocabulary))
    amounts = {"Tokenizing {:,} characters.": census.characters, "Storing {:,} ids.": census.ids}
    say(" ".join(text.format(count) for text, count in amounts.items() if count))
    routed: list[Routed] = list(found.routed(sources))
    if sources.validation:
        held = (("validation", passage) for passage in sources.validation)
        routed[-1] = itertools.chain(routed[-1], held)
    with atomic(folder) as draft:
        write_store(
            draft,
            vocabulary,
            sources.parts,
            routed,
            packed=sources.packed,
            key=store_key(sources, found, vocabulary),
            weights=sources.weights,
            given_validation=sources.validation is not None,
        )


def _pieces(text: Iterable[Passage], cutter: Cutter) -> Iterator[str]:
    return (piece for content, last in text for piece, _ in cutter.feed(str(content), last))


def _joined(text: Iterable[Passage]) -> Iterator[str]:
    """Short documents are counted many at a time."""
    group, length = [], 0
    for content, _ in text:
        group.append(str(content))
        length += len(content)
        if length >= _JOINED_CHARACTERS:
            yield "".join(group)
            group, length = [], 0
    yield "".join(group)


def _sample(pieces: Iterable[str], share: float) -> Iterator[str]:
    """Pieces from all through the text, which add up to `share` of it."""
    owed = 0.0
    for piece in pieces:
        owed += share * len(piece)
        if owed > 0:
            owed -= len(piece)
            yield piece
