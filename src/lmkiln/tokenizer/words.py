"""A tokenizer of whole words, of any number. Line n of words.txt is the word of id n."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.cache import fingerprint
from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.readers.passages import Ids
from lmkiln.tokenizer.configs import Configs
from lmkiln.tokenizer.fast import (
    TOKENIZER,
    read_hf_tokenizer,
    roles_in,
    write_hf_tokenizer,
)
from lmkiln.tokenizer.framing import Framing
from lmkiln.tokenizer.lists import word_tokenizer
from lmkiln.tokenizer.tokenizer import Roles, Tokenizer, split_words
from lmkiln.tokenizer.word_index import Lines, WordIndex, joined

WORDS = "words.txt"
HUGE = 100_000  # From this many words on, a list is saved without a tokenizer.json.


class WordList(Tokenizer):
    """A word that spells a special token is unknown, unless a later line lists it as a word."""

    def __init__(
        self, text: bytes, special: Mapping[str, int], roles: Roles, separator: str | None
    ) -> None:
        self.kind, self.special, self.roles, self.separator = "words", special, roles, separator
        self._index = WordIndex(text)
        self.lines = self._index.lines

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def repeated_ids(self) -> list[int]:
        """They keep their rows, and are never used: a word has the id of its last line."""
        ids = np.setdiff1d(self._index.repeated, list(self.special.values()))
        return list(ids[np.diff(self.lines.offsets[[ids, ids + 1]], axis=0)[0] > 1].tolist())

    @cached_property
    def _unused_ids(self) -> set[int]:
        blank = self._index.find(Lines.split(b"\n")).tolist()
        return {*self._index.repeated.tolist(), *blank} - {-1}

    @property
    def unsampled_ids(self) -> list[int]:
        return sorted({*super().unsampled_ids, *self._unused_ids} - set(self.stop_ids))

    def find(self, words: Sequence[str]) -> Ids:
        ids = self._index.find(Lines.split(joined(words)))
        is_unknown = (ids < 0) | np.isin(ids, list(self.special.values()))
        ids[is_unknown] = self.special[self.roles["unk_token"]]
        return ids.astype(np.uint32)

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        rows = [split_words(text, self.separator) for text in texts]
        ids = self.find(list(itertools.chain.from_iterable(rows)))
        return np.split(ids, np.cumsum([len(row) for row in rows], dtype=np.int64))[:-1]

    def decode(self, ids: Sequence[int]) -> str:
        return (self.separator or " ").join(map(self.lines.word, ids))

    def unknown_parts(self, text: str) -> list[str]:
        words = list(dict.fromkeys(split_words(text, self.separator)))
        return list(itertools.compress(words, self.find(words) == self.unk_id))

    def digest(self) -> str:
        parts = [self._index.digest, self.special, self.roles, self.separator]
        return fingerprint([*parts, chat] if (chat := self._describe_chat()) else parts)

    def begins_with(self, other: Tokenizer) -> bool:
        return isinstance(other, WordList) and self.lines.text.startswith(other.lines.text)

    def with_special(self, tokens: Sequence[str]) -> "WordList":
        new = [token for token in tokens if token not in self.special]
        special = {**self.special, **{token: len(self) + n for n, token in enumerate(new)}}
        grown = WordList(self.lines.text + joined(new), special, self.roles, self.separator)
        return grown.with_configs(self.configs)

    def with_words(self, given: "WordList | Sequence[str]", size: int | None) -> "WordList":
        """Those that are not here yet come after the last id, while there are under `size`."""
        if isinstance(given, WordList):
            words, unused = given.lines, [*given.unsampled_ids, *given.special.values()]
        else:
            words, unused = Lines.split(joined(dict.fromkeys(given))), []
        is_new = self._index.find(words) < 0
        is_new[unused] = False
        new = np.flatnonzero(is_new)[: None if size is None else max(0, size - len(self))]
        text = self.lines.text + words.take(new).text
        return WordList(text, self.special, self.roles, self.separator).with_configs(self.configs)

    def save(self, folder: Path, framing: Framing = None) -> None:
        """A huge list gets no tokenizer.json, which would take gigabytes to load."""
        folder.mkdir(exist_ok=True)
        with atomic(folder / WORDS) as draft:
            draft.write_bytes(self.lines.text)
        config: dict[str, Any] = dict(self.roles)
        if len(self) < HUGE:
            tokens = self.lines.text.decode().split("\n")[:-1]
            for number in self.unsampled_ids:
                tokens[number] = f"<unused {number}>"
            # There, a special token needs a name that no word has.
            spelt = zip(self.special, self.find(list(self.special)) != self.unk_id, strict=True)
            names = {token: f"<special {token}>" if is_word else token for token, is_word in spelt}
            for token, number in self.special.items():
                tokens[number] = names[token]
            roles = {role: names[token] for role, token in self.roles.items()}
            hf_tokenizer = word_tokenizer(tokens, roles, list(names.values()), self.separator)
            config = write_hf_tokenizer(folder, hf_tokenizer, roles, framing)
        ours: dict[str, Any] = {
            "kind": self.kind,
            "separator": self.separator,
            "special": self.special,
            "roles": self.roles,
            "xxh3": self._index.digest,
        }
        self._save_configs(folder, {**config, **self.configs.tokenizer, "lmkiln": ours})

    @classmethod
    def load(cls, folder: Path, config: Mapping[str, Any]) -> "WordList":
        ours, path = config["lmkiln"], folder / WORDS
        if path.is_file():
            text = path.read_bytes()
        elif (folder / TOKENIZER).is_file():
            text = _resaved_words(folder / TOKENIZER, ours["special"])
        else:
            raise UserError(f"{path}: missing, so the tokenizer cannot be read.")
        words = cls(text, ours["special"], roles_in(ours["roles"]), ours["separator"])
        if templates := config.get("chat_template"):
            words.configs = Configs({"chat_template": templates})
        if path.is_file() and words._index.digest != ours["xxh3"]:
            raise UserError(f"{path}: has changed since it was saved, so its ids may have too.")
        return words


def _resaved_words(path: Path, special: Mapping[str, int]) -> bytes:
    """When `transformers` saves a word list again, it keeps tokenizer.json and drops words.txt."""
    ids = read_hf_tokenizer(path).get_vocab()
    # A blank line keeps its id, and is never used.
    words = {n: "" if word == f"<unused {n}>" else word for word, n in ids.items()}
    words |= {number: token for token, number in special.items()}
    return joined([words.get(number, "") for number in range(len(words))])
