"""A tokenizer that the `tokenizers` library applies, stored as `transformers` reads it."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken
from tokenizers import Tokenizer as HfTokenizer

from lmkiln.errors import UserError
from lmkiln.files import write_text
from lmkiln.ops.machine.native_text import WORTHWHILE
from lmkiln.readers.passages import Ids
from lmkiln.tokenizer.configs import Configs, kept_settings
from lmkiln.tokenizer.fast_bpe import Encoder
from lmkiln.tokenizer.framing import (
    MASKS,
    Framing,
    Processor,
    Template,
    marks_in,
    mask_in,
    processor_for,
)
from lmkiln.tokenizer.tokenizer import SENTINELS, Kind, Roles, Tokenizer

TOKENIZER = "tokenizer.json"

_CODE_POINTS = 0x110000


class FastTokenizer(Tokenizer):
    _encoded = 0  # Characters, so far.

    def __init__(
        self,
        hf_tokenizer: HfTokenizer,
        kind: Kind,
        roles: Roles,
        configs: Configs | None = None,
        rows: int | None = None,
    ) -> None:
        """`rows` are those of its model's embedding matrix. Special tokens beyond them are saved
        again, and otherwise ignored: Gemma 3's text models have one for images.
        """
        hf_tokenizer.encode_special_tokens = True  # "<|endoftext|>" in a user's text stays text.
        hf_tokenizer.no_truncation()  # transformers saves these with the tokenizer.
        hf_tokenizer.no_padding()
        self._hf_tokenizer, self.kind, self.roles = hf_tokenizer, kind, roles
        self.configs = configs or Configs()
        self.special = special_ids(hf_tokenizer)
        around = hf_tokenizer.encode("").ids
        self.bos_id = around[0] if around and around[0] != self.eos_id else None
        if kind == "loaded" and self.pad_id is not None:  # Some name a token such as "!".
            self._pad_is_text = self.encode(roles["pad_token"]) == [self.pad_id]
        self._size = self._listed = max(self.ids().values()) + 1
        beyond = [number for number in self.special.values() if rows and number >= rows]
        has_role = {self.special.get(token) for token in roles.values()} & {*beyond}
        if rows and len(beyond) == self._listed - rows and not has_role:
            self._size = rows
            self.special = {token: n for token, n in self.special.items() if n < rows}

    def __len__(self) -> int:
        return self._size

    def __getstate__(self) -> dict[str, Any]:
        """The encoder holds addresses. A copy makes its own."""
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    def ids(self) -> dict[str, int]:
        return dict(self._hf_tokenizer.get_vocab())

    @property
    def post_processor(self) -> Processor | None:
        processor: Processor | None = self._hf_tokenizer.post_processor
        return processor

    def hf_tokenizer(self) -> HfTokenizer:
        """A copy, to change and pass to `with_hf_tokenizer`."""
        return HfTokenizer.from_str(self._hf_tokenizer.to_str())

    def with_hf_tokenizer(self, hf_tokenizer: HfTokenizer) -> "FastTokenizer":
        has_grown = hf_tokenizer.get_vocab_size() > self._hf_tokenizer.get_vocab_size()
        rows = None if has_grown else self._size
        return FastTokenizer(hf_tokenizer, self.kind, self.roles, self.configs, rows)

    def within(self, rows: int) -> "FastTokenizer":
        """For a model whose embedding matrix has so many rows."""
        if rows >= len(self):
            return self
        return FastTokenizer(self._hf_tokenizer, self.kind, self.roles, self.configs, rows)

    def with_special(self, tokens: Sequence[str]) -> "FastTokenizer":
        hf_tokenizer = self.hf_tokenizer()
        new = [token for token in tokens if token not in self.special]
        # A mask stands for a word with the space before it.
        added = [AddedToken(x, lstrip=x in MASKS, special=True, normalized=False) for x in new]
        hf_tokenizer.add_special_tokens(added)
        return self.with_hf_tokenizer(hf_tokenizer)

    def begins_with(self, other: Tokenizer) -> bool:
        return isinstance(other, FastTokenizer) and other.ids().items() <= self.ids().items()

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        if self.kind == "char":
            return [self._character_ids[code_points(text)] for text in texts]
        if self.kind == "numbers" and not all(self._are_numbers(text) for text in texts):
            raise UserError(
                "The model has no tokenizer, so it takes token ids alone. "
                "Pass --vocab with the file that its ids came from."
            )
        self._encoded += sum(map(len, texts))
        if not (self.has_own_kernels and (encoder := self._encoder)):
            return self._by_library(texts)
        taken = list(map(encoder.takes, texts))
        own = iter(encoder.encode_batch(list(itertools.compress(texts, taken))))
        others = iter(self._by_library([x for x, y in zip(texts, taken, strict=True) if not y]))
        return [next(own if is_taken else others) for is_taken in taken]

    def _by_library(self, texts: Sequence[str]) -> list[Ids]:
        encodings = self._hf_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.uint32) for encoding in encodings]

    @property
    def has_own_kernels(self) -> bool:
        return self._encoded >= WORTHWHILE and bool(self._encoder)

    @cached_property
    def _encoder(self) -> Encoder | None:
        return Encoder.of(self._hf_tokenizer)

    def _are_numbers(self, text: str) -> bool:
        return all(self._hf_tokenizer.token_to_id(word) is not None for word in text.split())

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._hf_tokenizer.decode(ids, skip_special_tokens=False))

    def unknown_parts(self, text: str) -> list[str]:
        if (unknown := self.unk_id) is None:
            return []
        encoding = self._hf_tokenizer.encode(text, add_special_tokens=False)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        return list(dict.fromkeys(text[a:b] for n, (a, b) in spans if n == unknown))

    @cached_property
    def _character_ids(self) -> Ids:
        """Ids by code point: far quicker than the tokenizer."""
        ids = {token: n for token, n in self.ids().items() if len(token) == 1}
        table = np.full(_CODE_POINTS, self.unk_id, dtype=np.uint32)
        table[[ord(token) for token in ids]] = list(ids.values())
        return table

    def digest(self) -> str:
        described = self._hf_tokenizer.to_str() + repr(sorted(self.roles.items()))
        described += self._describe_chat()
        if any(self.configs.prompts.values()):
            described += repr([self.configs.prompt_for(x) for x in ("query", "document", None)])
        return hashlib.sha256(described.encode()).hexdigest()

    def save(self, folder: Path, framing: Framing = None) -> None:
        folder.mkdir(exist_ok=True)
        hf_tokenizer = self.hf_tokenizer()
        config = write_hf_tokenizer(folder, hf_tokenizer, self.roles, framing)
        config |= self.configs.tokenizer
        around = hf_tokenizer.encode("").ids
        switches = {
            "add_bos_token": self.bos_id in around[:1],
            "add_eos_token": self.eos_id in around[-1:],
        }
        config |= {key: value for key, value in switches.items() if key in config}
        ours: dict[str, Any] = {"kind": self.kind}
        if roles_in(config) != self.roles:
            ours["roles"] = self.roles
        if self._size < self._listed:
            ours["rows"] = self._size
        self._save_configs(folder, config | {"lmkiln": ours})

    @classmethod
    def load(cls, folder: Path, config: Mapping[str, Any]) -> "FastTokenizer":
        hf_tokenizer, ours = read_hf_tokenizer(folder / TOKENIZER), config["lmkiln"]
        settings = kept_settings(config, hf_tokenizer.get_vocab())
        if settings.get("split_special_tokens"):  # That is decided anew each time it is saved.
            del settings["split_special_tokens"]
        roles = roles_in(ours.get("roles", config))
        return cls(hf_tokenizer, ours["kind"], roles, Configs(settings), ours.get("rows"))


def write_hf_tokenizer(
    folder: Path, hf_tokenizer: HfTokenizer, roles: Roles, framing: Framing
) -> dict[str, Any]:
    """Returns the config that `transformers` needs beside it."""
    special = special_ids(hf_tokenizer)
    own, eos = hf_tokenizer.post_processor, roles.get("eos_token")
    hf_tokenizer.post_processor = processor_for(framing, own, special, eos)
    inputs = ["input_ids", "attention_mask"]
    if framing == "pair" and (marks := marks_in(special)):
        named = zip(
            ("cls_token", "sep_token", "mask_token"), (*marks, mask_in(special)), strict=True
        )
        roles = {**roles, **{role: token for role, token in named if token}}
        if Template.of(hf_tokenizer.post_processor).second_type:
            inputs.insert(1, "token_type_ids")
    # A text must be able to spell sentinels. Special tokens such as "sep" would then split words.
    is_marked = all(token.startswith(("<", "[")) for token in roles.values())
    takes_sentinels = (
        framing == "end" and is_marked and hf_tokenizer.token_to_id(SENTINELS[0]) is not None
    )
    write_text(folder / TOKENIZER, hf_tokenizer.to_str())
    return {
        # Without this, transformers picks a class by model type, which gives other ids.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "split_special_tokens": not takes_sentinels,
        "clean_up_tokenization_spaces": False,
        "model_input_names": inputs,
        **roles,
    }


def special_ids(hf_tokenizer: HfTokenizer) -> dict[str, int]:
    added = hf_tokenizer.get_added_tokens_decoder()
    return {token.content: number for number, token in added.items() if token.special}


def roles_in(config: Mapping[str, Any]) -> dict[str, str]:
    names = "bos_token", "eos_token", "pad_token", "unk_token"
    return {role: config[role] for role in names if config.get(role)}


def read_hf_tokenizer(path: Path) -> HfTokenizer:
    try:
        return HfTokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UserError(f"{path}: cannot read the tokenizer ({error}).") from error


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
