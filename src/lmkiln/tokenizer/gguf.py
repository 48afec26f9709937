"""Describes a tokenizer in GGUF, for llama.cpp, which can run only its own implementations."""

import json
from dataclasses import dataclass
from typing import Any, NoReturn

from lmkiln.errors import UserError
from lmkiln.tokenizer.fast import FastTokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # GGUF's types of token.
_SPACE = "▁"  # What its unigram tokenizer makes of one.
_GPT2_PATTERN = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


@dataclass(frozen=True)
class GgufTokens:
    tokenizer: Tokenizer
    texts: list[str]
    types: list[int]
    merges: list[str] | None  # None is for characters: a unigram model in which none is longer.

    def write(self, writer: Any) -> None:
        tokenizer = self.tokenizer
        writer.add_tokenizer_model("t5" if self.merges is None else "gpt2")
        writer.add_token_list(self.texts)
        writer.add_token_types(self.types)
        if self.merges is None:
            writer.add_token_scores([0.0] * len(self.texts))
            writer.add_add_space_prefix(False)
            writer.add_remove_extra_whitespaces(False)
        else:
            writer.add_tokenizer_pre("gpt-2")
            writer.add_token_merges(self.merges)
        writer.add_bos_token_id(tokenizer.first_id)
        writer.add_eos_token_id(tokenizer.eos_id)
        writer.add_add_bos_token(tokenizer.bos_id is not None)
        writer.add_add_eos_token(False)
        if tokenizer.pad_id is not None:
            writer.add_pad_token_id(tokenizer.pad_id)
        if tokenizer.unk_id is not None:
            writer.add_unk_token_id(tokenizer.unk_id)


def gguf_tokens(tokenizer: Tokenizer) -> GgufTokens:
    if tokenizer.kind == "numbers":
        _refuse("the model has none. Pass --vocab")
    if not isinstance(tokenizer, FastTokenizer):
        _refuse("llama.cpp has no tokenizer that looks up whole words")
    described, ids = json.loads(tokenizer.hf_tokenizer().to_str()), tokenizer.ids()
    if len(ids) != len(tokenizer) or tokenizer.eos_id is None:
        _refuse("it needs a token for every id, and an EOS")
    texts, added = sorted(ids, key=ids.__getitem__), described["added_tokens"]
    types = [_NORMAL] * len(texts)
    for token in added:
        types[token["id"]] = _CONTROL if token["special"] else _USER_DEFINED
    if tokenizer.kind != "char":
        _check_byte_pairs(described)
        merges = [" ".join(pair) for pair in described["model"]["merges"]]
        return GgufTokens(tokenizer, texts, types, merges)
    if _SPACE in ids or "\0" in ids:
        _refuse(f"llama.cpp keeps the characters {_SPACE} and NUL for itself")
    assert tokenizer.unk_id is not None
    types[tokenizer.unk_id] = _UNKNOWN
    return GgufTokens(tokenizer, [text.replace(" ", _SPACE) for text in texts], types, None)


def _check_byte_pairs(described: dict[str, Any]) -> None:
    model, splitter = described["model"], described["pre_tokenizer"] or {}
    if model["type"] != "BPE":
        _refuse(f"llama.cpp's {model['type']} tokenizer would give other ids")
    if described["normalizer"] or model["ignore_merges"] or splitter | _GPT2_PATTERN != splitter:
        _refuse("it changes or splits text in another way than GPT-2's byte-level BPE")
    if not model["merges"]:
        _refuse("llama.cpp takes no BPE without merges")
    if any(x["lstrip"] or x["rstrip"] or x["single_word"] for x in described["added_tokens"]):
        _refuse("one of its added tokens depends on the spaces around it")


def _refuse(reason: str) -> NoReturn:
    raise UserError(
        f"GGUF cannot hold this tokenizer: {reason}. It holds those of --vocab bpe and char, and "
        "GPT-2's. --format hf holds any."
    )
