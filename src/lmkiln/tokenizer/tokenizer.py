"""What every tokenizer does: text to ids and back."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from lmkiln.readers.passages import WORD_ENDS, Ids

EOS = "<|endoftext|>"  # Stands between documents, and ends an input or an output.
PADDING = "<|pad|>"  # It is never a target.
UNKNOWN = "<|unk|>"
SENTINELS = [f"<extra_id_{n}>" for n in range(100)]  # Each stands for a span that was cut out.

# "numbers" stands in where ids came without a tokenizer: its tokens are "0", "1" and so on.
Kind = Literal["bpe", "char", "unigram", "words", "numbers", "loaded"]
# What `transformers` puts round a text: for T5 the EOS, and for BERT [CLS] and [SEP].
Framing = Literal["end", "pair"] | None
Roles = Mapping[str, str]  # Tokens by `transformers`' keys, such as "eos_token". Any may be absent.


class Tokenizer(ABC):
    kind: Kind
    separator: str | None = None  # What stands between words, where white space does not.
    special: Mapping[str, int]  # Tokens that no text spells.
    roles: Roles
    bos_id: int | None = None  # What the tokenizer itself puts before a text, as Llama's does.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[Ids]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def unknown_parts(self, text: str) -> list[str]:
        """The characters or words of `text` that become the unknown token."""

    @abstractmethod
    def digest(self) -> str:
        """A hash of all that decides the ids, a chat template included."""

    @abstractmethod
    def begins_with(self, other: "Tokenizer") -> bool:
        """Whether every token of `other` has the same id here."""

    @abstractmethod
    def with_special(self, tokens: Sequence[str]) -> "Tokenizer":
        """Those that are not special tokens yet come after the last id."""

    @abstractmethod
    def save(self, folder: Path, framing: Framing = None) -> None: ...

    @property
    def eos_id(self) -> int | None:
        return self.special.get(self.roles.get("eos_token", ""))

    @property
    def pad_id(self) -> int | None:
        return self.special.get(self.roles.get("pad_token", ""))

    @property
    def unk_id(self) -> int | None:
        return self.special.get(self.roles.get("unk_token", ""))

    @property
    def first_id(self) -> int | None:
        """What comes before a document: the BOS, or else the EOS."""
        return self.eos_id if self.bos_id is None else self.bos_id

    @property
    def sentinel_ids(self) -> list[int]:
        return [self.special[token] for token in SENTINELS if token in self.special]

    @property
    def unsampled_ids(self) -> list[int]:
        """Ids that stand for no text, so that generation must not pick them."""
        return sorted(set(self.special.values()) - {self.eos_id})

    @property
    def word_ends(self) -> Sequence[re.Pattern[str]]:
        """Where a long text is best cut."""
        return word_ends(self.separator) if self.kind in ("words", "numbers") else WORD_ENDS

    @property
    def is_lossless(self) -> bool:
        """Whether ids surely give back their text, apart from the unknown token."""
        return self.kind in ("bpe", "unigram", "char")

    def lost_bytes(self, text: str, ids: Ids) -> int:
        """How many of the text's bytes its ids do not give back: those of unknown tokens, and any
        case or spacing that the tokenizer drops.
        """
        known = ids if self.unk_id is None else ids[ids != self.unk_id]
        if self.is_lossless and len(known) == len(ids):
            return 0
        whole, kept = (
            np.bincount(np.frombuffer(x.encode(), np.uint8), minlength=256)
            for x in (text, self.decode(known.tolist()))
        )
        return int((whole - kept).clip(min=0).sum())

    def encode(self, text: str) -> list[int]:
        return [int(token) for token in self.encode_batch([text])[0]]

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


def word_ends(separator: str | None) -> list[re.Pattern[str]]:
    return [re.compile(f"(?s).*(?=\\n|{re.escape(separator)})" if separator else r"(?s).*(?=\s)")]


def split_words(text: str, separator: str | None) -> list[str]:
    """A line end separates words too."""
    if not separator:
        return text.split()
    words = text.replace("\n", separator).split(separator)
    return [word for word in words if word] if "" in words else words
