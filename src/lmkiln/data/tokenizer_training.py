"""Trains a tokenizer on the training split of a corpus, or finds it in the cache."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import ClassVar, Protocol

from lmkiln.cache import cache_folder, fingerprint, writing
from lmkiln.data.corpus_stats import CorpusStats
from lmkiln.data.encoding import PIECE_CHARACTERS
from lmkiln.errors import UserError
from lmkiln.ops.machine.native_text import WORTHWHILE
from lmkiln.readers.passages import WORD_ENDS, Cutter, Passage
from lmkiln.terminal import say
from lmkiln.tokenizer import build
from lmkiln.tokenizer.configs import TOKENIZER_CONFIG
from lmkiln.tokenizer.load import saved_tokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer

# BPE and unigram learn from this many characters for each token. More adds only time.
_SAMPLE_A_TOKEN = 1000
_LARGEST_SAMPLE = 2**25
_JOINED_CHARACTERS = 2**18
_BASE_TOKENS, _MOST_SUBWORDS = 1024, 2**23


class TrainingText(Protocol):
    """What a tokenizer needs of a dataset."""

    lists_are_words: ClassVar[bool]  # Even a --vocab list of single characters.

    @property
    def stats(self) -> CorpusStats: ...

    def passages(self, held_out_too: bool = False) -> Iterator[Passage]: ...

    def words(self, separator: str | None) -> Iterator[list[str]]: ...

    def separator(self, given: str | None) -> str | None:
        """Between words. None is white space."""


def train_tokenizer(
    text: TrainingText,
    kind: str,
    size: int | None,
    separator: str | None = None,
    reserved: Sequence[str] = (),
) -> Tokenizer:
    """A tokenizer of at most `size` tokens. Characters come from the held-out split too, so
    that all of the corpus can be spelt.
    """
    stats = text.stats
    folder = cache_folder(stats.key) / f"{kind}-{fingerprint([size, separator, *reserved])[:16]}"
    with suppress(UserError):
        return saved_tokenizer(folder)
    if kind == "words":
        tokenizer = build.build_words(text.words(separator), size, separator, reserved)
    elif kind == "char":
        texts = (str(content) for content, _ in text.passages(held_out_too=True))
        tokenizer = build.build_characters(joined(texts, ""), size)
    else:
        assert size is not None
        # The trainers allocate for `size` at once. A text has no more merges than bytes.
        size = min(size, stats.counts.bytes + _BASE_TOKENS, _MOST_SUBWORDS)
        say(f"Learning a vocabulary of up to {size:,} tokens.")
        fraction = min(size * _SAMPLE_A_TOKEN, _LARGEST_SAMPLE) / max(1, stats.counts.characters)
        sample = _sample(cut(text.passages(), Cutter(PIECE_CHARACTERS, WORD_ENDS)), fraction)
        if kind == "bpe":
            tokenizer = build.build_bpe(sample, size, stats.counts.bytes >= WORTHWHILE)
        else:
            tokenizer = build.build_unigram(sample, size)
    with writing(folder / TOKENIZER_CONFIG):
        tokenizer.save(folder)
    return tokenizer


def cut(text: Iterable[Passage], cutter: Cutter) -> Iterator[str]:
    return (piece for content, last in text for piece, _ in cutter.feed(str(content), last))


def joined(texts: Iterable[str], between: str) -> Iterator[str]:
    """Short documents are counted many at a time."""
    group, length = [], 0
    for text in texts:
        group.append(text)
        length += len(text)
        if length >= _JOINED_CHARACTERS:
            yield between.join(group)
            group, length = [], 0
    yield between.join(group)


def _sample(pieces: Iterable[str], fraction: float) -> Iterator[str]:
    """Pieces from all through the text, which add up to `fraction` of it."""
    owed = 0.0
    for piece in pieces:
        owed += fraction * len(piece)
        if owed > 0:
            owed -= len(piece)
            yield piece
