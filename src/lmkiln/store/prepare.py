"""From files to a token store, in three stages that are cached under a hash of all they depend on.

The survey comes first, because the size of the corpus has a say in the size of the vocabulary.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from lmkiln.errors import UserError
from lmkiln.files import atomic, write_text
from lmkiln.readers.corpus import Corpus, fingerprint
from lmkiln.readers.passages import Passage
from lmkiln.store.split import Split, choose_split, take_census
from lmkiln.store.tokens import FORMAT, TokenStore, open_store, pieces, write_store
from lmkiln.terminal import say, warn
from lmkiln.vocab.build import build_bpe, build_characters
from lmkiln.vocab.vocabulary import Vocabulary

# BPE learns from this many characters for each token of its size. More adds only time.
_SAMPLE_A_TOKEN = 1000
_LARGEST_SAMPLE = 2**25


@dataclass(frozen=True)
class Sources:
    train: Corpus
    validation: Corpus | None = None
    held_out: float | None = None  # The share of `train` to validate on, where there is no other.

    @cached_property
    def files(self) -> dict[str, str]:
        """What identifies each file and its part."""
        held = self.validation.digests() if self.validation else {}
        files = {str(path): digest for path, digest in self.train.digests().items()}
        return files | {f"--val {path}": f"{digest} held out" for path, digest in held.items()}


@dataclass(frozen=True)
class Survey:
    key: str
    characters: int
    bytes: int
    split: Split


def survey(sources: Sources) -> Survey:
    """Reads every record, so that a bad one is found before any work is done."""
    share = 0.0 if sources.validation else sources.held_out
    key = fingerprint([*sources.files.values(), share])
    path = _folder(key) / "survey.json"
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Survey)
    census = take_census(sources.train)
    if sources.validation:
        take_census(sources.validation)
    found = Survey(key, census.characters, census.bytes, choose_split(census, share))
    with _writing(path):
        write_text(path, msgspec.json.encode(found).decode())
    return found


def build_vocabulary(sources: Sources, found: Survey, kind: str, size: int | None) -> Vocabulary:
    """A vocabulary of `kind` and at most `size` tokens, from the training part."""
    folder = _folder(found.key) / f"{kind}-{size or 'all'}"
    with suppress(UserError):
        return Vocabulary.load(folder)
    text = found.split.read(sources.train, "train")
    if kind == "char":
        vocabulary = build_characters((passage.text for passage in text), size)
    else:
        assert size is not None
        say(f"Learning a vocabulary of up to {size:,} tokens.")
        share = min(size * _SAMPLE_A_TOKEN, _LARGEST_SAMPLE) / found.characters
        vocabulary = build_bpe(_sample(text, share), size)
    with _writing(folder / "tokenizer.json"):
        vocabulary.save(folder)
    return vocabulary


def tokenize(sources: Sources, found: Survey, vocabulary: Vocabulary) -> TokenStore:
    folder = _folder(found.key) / f"tokens-{fingerprint([vocabulary.to_json()])[:16]}"
    if folder.exists():
        try:
            return open_store(folder)
        except UserError as error:
            warn(f"The cached tokens are damaged and will be made again. {error}")
            shutil.rmtree(folder)
    say(f"Tokenizing {found.characters:,} characters.")
    parts: dict[str, Iterable[Passage]] = {"train": found.split.read(sources.train, "train")}
    if sources.validation:
        parts["validation"] = sources.validation
    elif sources.held_out != 0:
        parts["validation"] = found.split.read(sources.train, "validation")
    with _writing(folder), atomic(folder) as draft:
        draft.mkdir()
        write_store(draft, vocabulary, parts)
    return open_store(folder)


def _folder(key: str) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.environ.get("LMKILN_CACHE") or shared / "lmkiln")
    return cache / f"stores-{FORMAT}" / key[:32]


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        if not os.path.exists(path):  # Otherwise another process has just written the same thing.
            raise UserError(
                f"{path.parent}: cannot write the token store ({error.strerror}). "
                "Set LMKILN_CACHE to a folder with room for it."
            ) from error


def _sample(text: Iterable[Passage], share: float) -> Iterator[str]:
    """Pieces from all through the text, which add up to `share` of it."""
    owed = 0.0
    for piece in pieces(text):
        owed += share * len(piece.text)
        if owed > 0:
            owed -= len(piece.text)
            yield piece.text
