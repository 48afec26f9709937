"""A vocabulary: text to ids and back, stored as the files that `transformers` reads."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lmkiln.errors import UserError
from lmkiln.files import read_json, write_json, write_text
from lmkiln.readers.passages import WORD_ENDS, Ids

BOUNDARY = "<|endoftext|>"  # Stands between documents.
PADDING = "<|pad|>"  # For the batches of other tools. It is never a target.
UNKNOWN = "<|unk|>"

# "numbers" stands in where ids came without a vocabulary: its tokens are "0", "1" and so on.
Kind = Literal["bpe", "char", "unigram", "words", "numbers", "loaded"]
Roles = Mapping[str, str]  # Tokens by `transformers`' keys, such as "eos_token". Any may be absent.

_CODE_POINTS = 0x110000
_ROLES = "bos_token", "eos_token", "pad_token", "unk_token"


class Vocabulary:
    def __init__(
        self, tokenizer: Tokenizer, kind: Kind, roles: Roles, separator: str | None = None
    ) -> None:
        """`separator` stands between words, where white space does not."""
        tokenizer.encode_special_tokens = True  # "<|endoftext|>" in a user's text stays text.
        tokenizer.no_truncation()  # transformers saves these with the tokenizer.
        tokenizer.no_padding()
        self._tokenizer, self.kind, self.roles, self.separator = tokenizer, kind, roles, separator
        ids = {role: tokenizer.token_to_id(token) for role, token in roles.items()}
        self.boundary_id: int | None = ids.get("eos_token")
        self.padding_id: int | None = ids.get("pad_token")
        self.unknown_id: int | None = ids.get("unk_token")
        # What the tokenizer itself puts before a text, as Llama's does.
        added = tokenizer.encode("").ids
        self.opening_id: int | None = added[0] if added and added[0] != self.boundary_id else None
        self.first_id = self.boundary_id if self.opening_id is None else self.opening_id
        self._size = max(self.ids().values()) + 1

    def __reduce__(self) -> tuple[object, ...]:
        # A copied tokenizer loses what __init__ sets.
        return Vocabulary, (self._tokenizer, self.kind, self.roles, self.separator)

    def __len__(self) -> int:
        return self._size

    def ids(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    @cached_property
    def unsampled_ids(self) -> list[int]:
        """Ids that stand for no text, so that generation must not pick them."""
        added = self._tokenizer.get_added_tokens_decoder()
        return [n for n, token in added.items() if token.special and n != self.boundary_id]

    @property
    def word_ends(self) -> Sequence[re.Pattern[str]]:
        """Where a long text is best cut."""
        return word_ends(self.separator) if self.kind in ("words", "numbers") else WORD_ENDS

    def encode(self, text: str) -> list[int]:
        return [int(token) for token in self.encode_batch([text])[0]]

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        if self.kind == "char":
            return [self._character_ids[code_points(text)] for text in texts]
        if self.kind == "numbers" and not all(self._are_numbers(text) for text in texts):
            raise UserError(
                "The model has no vocabulary, so it takes token ids alone. "
                "Pass --vocab with the one that its ids came from."
            )
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.uint32) for encoding in encodings]

    def _are_numbers(self, text: str) -> bool:
        return all(self._tokenizer.token_to_id(word) is not None for word in text.split())

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def spelling(self, token: str) -> str:
        """What a token of this name would decode to."""
        decoder = self._tokenizer.decoder
        return token if decoder is None else str(decoder.decode([token]))

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields text as soon as it is whole; a character may span several tokens.

        `after` are the ids before, which decide whether a space or a separator comes first.
        """
        before, waiting = list(after[-8:]), []
        for token in ids:
            waiting.append(token)
            if not (text := self._added_text(before, waiting)).endswith("\ufffd"):
                yield text
                before, waiting = waiting if text.strip() else before + waiting, []
        if waiting:
            yield self._added_text(before, waiting)

    def _added_text(self, before: list[int], ids: list[int]) -> str:
        old, both = self.decode(before), self.decode(before + ids)
        # A stray byte spoils the bytes before it, which have already been shown.
        return both[len(old) :] if both.startswith(old) else self.decode(ids)

    def unknown_parts(self, text: str) -> list[str]:
        """The characters or words of `text` that become the unknown token."""
        if self.unknown_id is None:
            return []
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        return list(dict.fromkeys(text[a:b] for n, (a, b) in spans if n == self.unknown_id))

    @cached_property
    def _character_ids(self) -> Ids:
        """Ids by code point: far quicker than the tokenizer."""
        ids = {token: n for token, n in self.ids().items() if len(token) == 1}
        table = np.full(_CODE_POINTS, self.unknown_id, dtype=np.uint32)
        table[[ord(token) for token in ids]] = list(ids.values())
        return table

    def to_json(self) -> str:
        return str(self._tokenizer.to_str())

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        write_text(folder / "tokenizer.json", self.to_json())
        config = {
            # Without this, transformers picks a class by model type, which gives other ids.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            "lmkiln": {"kind": self.kind, "separator": self.separator},
        }
        write_json(folder / "tokenizer_config.json", config | dict(self.roles))

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        """One that `save` wrote."""
        config = read_json(folder / "tokenizer_config.json")
        if not isinstance(ours := config.get("lmkiln"), dict):
            raise UserError(f"{folder}: lmkiln did not write this vocabulary.")
        roles = {role: config[role] for role in _ROLES if config.get(role)}
        tokenizer = read_tokenizer(folder / "tokenizer.json")
        return cls(tokenizer, ours["kind"], roles, ours.get("separator"))


def read_tokenizer(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UserError(f"{path}: cannot read the vocabulary ({error}).") from error


def word_ends(separator: str | None) -> list[re.Pattern[str]]:
    return [re.compile(f"(?s).*(?=\\n|{re.escape(separator)})" if separator else r"(?s).*(?=\s)")]


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
