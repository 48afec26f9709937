"""What every tokenizer does: text to ids and back."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from lmkiln.files import write_json
from lmkiln.readers.passages import WORD_ENDS, Ids
from lmkiln.tokenizer.configs import GENERATION_CONFIG, SENTENCE_CONFIG, TOKENIZER_CONFIG, Configs
from lmkiln.tokenizer.framing import Framing, Processor, Template, processor_for

EOS = "<|endoftext|>"  # Stands between documents, and ends an input or an output.
PADDING = "<|pad|>"  # It is never a target.
UNKNOWN = "<|unk|>"
SENTINELS = [f"<extra_id_{n}>" for n in range(100)]  # Each stands for a span that was cut out.

# "numbers" stands in where ids came without a tokenizer: its tokens are "0", "1" and so on.
Kind = Literal["bpe", "char", "unigram", "words", "numbers", "loaded"]
Roles = Mapping[str, str]  # Tokens by `transformers`' keys, such as "eos_token". Any may be absent.


class Tokenizer(ABC):
    kind: Kind
    separator: str | None = None  # What stands between words, where white space does not.
    special: Mapping[str, int]  # Tokens that no text spells.
    roles: Roles
    bos_id: int | None = None  # What the tokenizer itself puts before a text, as Llama's does.
    _pad_is_text = False
    configs: Configs = Configs()  # Those of the checkpoint that it came with.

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
    def post_processor(self) -> Processor | None:
        """What it would itself put round a text."""
        return None

    def template(self, framing: Framing) -> Template:
        eos = self.roles.get("eos_token")
        return Template.of(processor_for(framing, self.post_processor, self.special, eos))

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
    def filler_id(self) -> int | None:
        """The pad id, unless it is a real token too: one that text spells, a BOS or a stop id."""
        pad = self.pad_id
        if pad in (None, self.bos_id, self.configs.generation.get("bos_token_id"), *self.stop_ids):
            return None
        return None if self._pad_is_text else pad

    @property
    def stop_ids(self) -> list[int]:
        """Every id that ends generation: the checkpoint's EOS ids, and the tokenizer's."""
        ids = [*self.configs.eos_ids, self.eos_id]
        return [number for number in dict.fromkeys(ids) if number is not None]

    @property
    def chat_template(self) -> str | None:
        """Of several named templates, the default."""
        return self.configs.chat_template

    @property
    def template_tokens(self) -> dict[str, str]:
        """The special tokens by role, as the checkpoint named them and its template expects.

        Unlike in `roles`, one token may have several.
        """
        named = {**self.roles, **self.configs.named_tokens}
        return {role: token for role, token in named.items() if token}

    def with_configs(self, configs: Configs) -> Self:
        changed = copy.copy(self)
        changed.configs = configs
        return changed

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Those of tokenizer_config.json."""
        merged = {**self.configs.tokenizer, **settings}
        return self.with_configs(replace(self.configs, tokenizer=merged))

    def with_chat_template(self, text: str) -> Self:
        return self.with_configs(self.configs.with_chat_template(text))

    def with_stop_ids(self, ids: Iterable[int]) -> Self:
        """They come after those that it has."""
        added = list(dict.fromkeys([*self.stop_ids, *map(int, ids)]))
        return self.with_configs(self.configs.with_eos_ids(added))

    def _describe_chat(self) -> str:
        """For the digest: what decides the ids of a conversation. Stored digests must not change,
        so what follows from the roles is left out.
        """
        if not (templates := self.configs.tokenizer.get("chat_template")):
            return ""
        described = repr(templates)
        if self.template_tokens != self.roles:
            described += repr(sorted(self.template_tokens.items()))
        if others := set(self.stop_ids) - {self.eos_id}:
            described += repr(sorted(others))
        return described

    def _save_configs(self, folder: Path, config: Mapping[str, Any]) -> None:
        """`config` is the tokenizer's, with all that it keeps of the checkpoint's."""
        if config.get("chat_template"):  # A template writes special tokens as text.
            config = {**config, "split_special_tokens": False}
        write_json(folder / TOKENIZER_CONFIG, config)
        if self.configs.generation:
            write_json(folder / GENERATION_CONFIG, self.configs.generation)
        if self.configs.sentence:
            write_json(folder / SENTENCE_CONFIG, self.configs.sentence)

    @property
    def sentinel_ids(self) -> list[int]:
        return [self.special[token] for token in SENTINELS if token in self.special]

    @property
    def unsampled_ids(self) -> list[int]:
        """Ids that stand for no text, so that generation must not pick them."""
        spelt = self.pad_id if self._pad_is_text else None
        return sorted(set(self.special.values()) - {spelt, *self.stop_ids})

    @property
    def word_ends(self) -> Sequence[re.Pattern[str]]:
        """Where a long text is best cut."""
        return word_ends(self.separator) if self.kind in ("words", "numbers") else WORD_ENDS

    @property
    def has_own_kernels(self) -> bool:
        """Whether lmkiln's kernels now encode for it."""
        return False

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
