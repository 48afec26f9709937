"""Builds a vocabulary from the training part of a surveyed corpus, or finds it in the cache."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from lmkiln.cache import cache_folder, fingerprint, writing
from lmkiln.errors import UserError
from lmkiln.readers.passages import WORD_ENDS, Cutter, Passage
from lmkiln.readers.rows import Field
from lmkiln.store.encoding import PIECE_CHARACTERS
from lmkiln.store.pairs import routed_rows, row_batches
from lmkiln.store.survey import Sources, Survey
from lmkiln.terminal import say
from lmkiln.vocab import build
from lmkiln.vocab.fields import words_of
from lmkiln.vocab.load import saved_vocabulary
from lmkiln.vocab.tokenized import TOKENIZER_CONFIG
from lmkiln.vocab.vocabulary import Vocabulary, split_words, word_ends

# BPE and unigram learn from this many characters for each token. More adds only time.
_SAMPLE_A_TOKEN = 1000
_LARGEST_SAMPLE = 2**25
_JOINED_CHARACTERS = 2**18


def build_vocabulary(
    sources: Sources,
    found: Survey,
    kind: str,
    size: int | None,
    separator: str | None = None,
    reserved: Sequence[str] = (),
) -> Vocabulary:
    """One of `kind` and at most `size` tokens. Characters are those of the held-out part too, so
    that all of the corpus can be spelt.
    """
    folder = cache_folder(found.key) / f"{kind}-{fingerprint([size, separator, *reserved])[:16]}"
    with suppress(UserError):
        return saved_vocabulary(folder)
    if kind == "words":
        vocabulary = build.build_words(_words(sources, found, separator), size, separator, reserved)
    elif kind == "char":
        text = (str(content) for content, _ in _text(sources, found, held_out_too=True))
        vocabulary = build.build_characters(_joined(text, ""), size)
    else:
        assert size is not None
        say(f"Learning a vocabulary of up to {size:,} tokens.")
        share = min(size * _SAMPLE_A_TOKEN, _LARGEST_SAMPLE) / max(1, found.census.characters)
        sample = _sample(_cut(_text(sources, found), Cutter(PIECE_CHARACTERS, WORD_ENDS)), share)
        vocabulary = (build.build_bpe if kind == "bpe" else build.build_unigram)(sample, size)
    with writing(folder / TOKENIZER_CONFIG):
        vocabulary.save(folder)
    return vocabulary


def _fields(sources: Sources, found: Survey, held_out_too: bool = False) -> Iterator[list[Field]]:
    for batch in row_batches(itertools.chain.from_iterable(routed_rows(sources, found))):
        yield [field for part, row in batch if held_out_too or part == "train" for field in row[:2]]


def _text(sources: Sources, found: Survey, held_out_too: bool = False) -> Iterator[Passage]:
    if not sources.paired:
        yield from found.passages(sources, held_out_too)
        return
    for field in itertools.chain.from_iterable(_fields(sources, found, held_out_too)):
        if field and all(isinstance(item, int) for item in field):
            raise UserError(
                f"{sources.train[0]}: holds lists of numbers. Pass --vocab words if they are item "
                "ids, or the vocabulary that they came from if they are token ids."
            )
        yield Passage(field if isinstance(field, str) else " ".join(map(str, field)), True)


def _words(sources: Sources, found: Survey, separator: str | None) -> Iterator[list[str]]:
    if sources.paired:
        batches = _fields(sources, found)
        return ([word for x in batch for word in words_of(x, separator)] for batch in batches)
    pieces = _cut(found.passages(sources), Cutter(2**20, word_ends(separator)))
    return (split_words(text, separator) for text in _joined(pieces, "\n"))


def _cut(text: Iterable[Passage], cutter: Cutter) -> Iterator[str]:
    return (piece for content, last in text for piece, _ in cutter.feed(str(content), last))


def _joined(texts: Iterable[str], between: str) -> Iterator[str]:
    """Short documents are counted many at a time."""
    group, length = [], 0
    for text in texts:
        group.append(text)
        length += len(text)
        if length >= _JOINED_CHARACTERS:
            yield between.join(group)
            group, length = [], 0
    yield between.join(group)


def _sample(pieces: Iterable[str], share: float) -> Iterator[str]:
    """Pieces from all through the text, which add up to `share` of it."""
    owed = 0.0
    for piece in pieces:
        owed += share * len(piece)
        if owed > 0:
            owed -= len(piece)
            yield piece
