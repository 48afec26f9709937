"""Describes a tokenizer in GGUF, for llama.cpp, which can run only its own implementations."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from lmkiln.errors import UserError
from lmkiln.terminal import warn
from lmkiln.tokenizer.chat import ChatTemplate
from lmkiln.tokenizer.fast import FastTokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6  # GGUF's types of token.
_SPACE = "▁"  # What SentencePiece makes of one.
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
)
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_TEKKEN = _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
# llama.cpp's name for each sequence of splits, with whether a word in the vocabulary skips merging.
_PRE_TOKENIZERS = {
    (("GPT-2's",), False): "gpt-2",
    (("digits", "GPT-2's"), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((_QWEN2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}


@dataclass(frozen=True)
class GgufTokens:
    tokenizer: Tokenizer
    model: str  # llama.cpp's name for byte-level BPE, SentencePiece's BPE or unigram.
    texts: list[str]
    types: list[int]
    merges: list[str] | None = None
    pre_tokenizer: str = "default"
    scores: list[float] | None = None
    adds_space: bool = False

    @cached_property
    def stop_ids(self) -> list[int]:
        """The EOS comes first, since a template's `eos_token` is taken from it."""
        tokenizer = self.tokenizer
        ids = [tokenizer.special.get(tokenizer.template_tokens.get("eos_token", ""))]
        with suppress(UserError):  # It has no template, or one that does not work.
            ids += ChatTemplate(tokenizer).reply_end_ids
        return [token for token in dict.fromkeys([*ids, *tokenizer.stop_ids]) if token is not None]

    def write(self, writer: Any) -> None:
        writer.add_tokenizer_model(self.model)
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(self.texts)
        writer.add_token_types(self.types)
        if self.merges:
            writer.add_token_merges(self.merges)
        else:
            writer.add_token_scores(self.scores)
            writer.add_add_space_prefix(self.adds_space)
            writer.add_remove_extra_whitespaces(False)
        self._write_special_ids(writer)
        if self.tokenizer.chat_template:
            writer.add_chat_template(self.tokenizer.chat_template)

    def _write_special_ids(self, writer: Any) -> None:
        tokenizer = self.tokenizer
        bos_id = tokenizer.first_id
        if tokenizer.chat_template and tokenizer.bos_id is None:
            bos_id = tokenizer.special.get(tokenizer.template_tokens.get("bos_token", ""), bos_id)
        writer.add_bos_token_id(bos_id)
        writer.add_add_bos_token(tokenizer.bos_id is not None)
        writer.add_add_eos_token(False)
        if tokenizer.pad_id is not None:
            writer.add_pad_token_id(tokenizer.pad_id)
        if tokenizer.unk_id is not None:
            writer.add_unk_token_id(tokenizer.unk_id)
        keys = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        stop_ids = self.stop_ids
        for add, token in zip(keys, stop_ids, strict=False):
            add(token)
        if others := [self.texts[token] for token in stop_ids[len(keys) :]]:
            warn(
                f"GGUF holds three stop tokens, so llama.cpp may not stop at {', '.join(others)}. "
                "Give it those with --reverse-prompt."
            )


def gguf_tokens(tokenizer: Tokenizer) -> GgufTokens:
    if tokenizer.kind == "numbers":
        _refuse("the model has none. Pass --vocab")
    if not isinstance(tokenizer, FastTokenizer):
        _refuse("llama.cpp has no tokenizer that looks up whole words")
    described = json.loads(tokenizer.hf_tokenizer().to_str())
    ids = {text: token for text, token in tokenizer.ids().items() if token < len(tokenizer)}
    if len(ids) != len(tokenizer) or tokenizer.eos_id is None:
        _refuse("it needs a token for every id, and an EOS")
    texts = sorted(ids, key=ids.__getitem__)
    added = [token for token in described["added_tokens"] if token["content"] in ids]
    types = [_NORMAL] * len(texts)
    for token in added:
        types[token["id"]] = _CONTROL if token["special"] else _USER_DEFINED
    if tokenizer.kind == "char":
        return _characters(tokenizer, texts, types)
    model = described["model"]
    if model["type"] != "BPE":
        _refuse(f"llama.cpp's {model['type']} tokenizer would give other ids")
    if not model["merges"] or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        _refuse("llama.cpp takes no BPE without merges, or with marks on parts of words")
    if any(x["lstrip"] or x["rstrip"] or x["single_word"] for x in added if not x["special"]):
        _refuse("one of its added tokens depends on the spaces around it")
    convert = _sentence_pieces if model["byte_fallback"] else _byte_level
    return convert(tokenizer, texts, types, described)


def _characters(tokenizer: Tokenizer, texts: list[str], types: list[int]) -> GgufTokens:
    """As a unigram model in which no piece is longer."""
    if _SPACE in texts or "\0" in texts:
        _refuse(f"llama.cpp keeps the characters {_SPACE} and NUL for itself")
    assert tokenizer.unk_id is not None
    types[tokenizer.unk_id] = _UNKNOWN
    texts = [text.replace(" ", _SPACE) for text in texts]
    return GgufTokens(tokenizer, "t5", texts, types, scores=[0.0] * len(texts))


def _byte_level(
    tokenizer: Tokenizer, texts: list[str], types: list[int], described: dict[str, Any]
) -> GgufTokens:
    """llama.cpp leaves out NFC, which changes only text that has decomposed letters."""
    steps = _steps(described["pre_tokenizer"], "pretokenizers")
    splits = tuple(filter(None, map(_split_name, steps)))
    name = _PRE_TOKENIZERS.get((splits, described["model"]["ignore_merges"]))
    normalizers = {step["type"] for step in _steps(described["normalizer"], "normalizers")}
    if not name or steps[-1]["type"] != "ByteLevel" or normalizers - {"NFC"}:
        _refuse("it changes or splits text in a way that llama.cpp has no name for")
    merges = [" ".join(pair) for pair in described["model"]["merges"]]
    return GgufTokens(tokenizer, "gpt2", texts, types, merges, name)


def _split_name(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "GPT-2's" if step["use_regex"] else None
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False}:
            return str(step["pattern"].get("Regex"))
    return "unknown"


def _sentence_pieces(
    tokenizer: Tokenizer, texts: list[str], types: list[int], described: dict[str, Any]
) -> GgufTokens:
    """SentencePiece merges the pair whose result scores best, so a score is a merge's rank."""
    vocab, merges = described["model"]["vocab"], described["model"]["merges"]
    if not all(byte in vocab for byte in _BYTES):
        _refuse("llama.cpp needs a token for each of the 256 bytes")
    scores = [-float(len(merges))] * len(texts)
    for rank in reversed(range(len(merges))):
        scores[vocab["".join(merges[rank])]] = -float(rank)
    for byte in _BYTES:
        types[vocab[byte]] = _BYTE
    for token, text in enumerate(texts):
        # Gemma's runs of spaces are added tokens too, but it is merges that lead to them.
        if types[token] == _USER_DEFINED and _SPACE in text and text in vocab:
            types[token] = _NORMAL
    if tokenizer.unk_id is not None:
        types[tokenizer.unk_id] = _UNKNOWN
    adds_space = _adds_space(described)
    steps = _steps(described["pre_tokenizer"], "pretokenizers")
    if tokenizer.chat_template and any(step.get("prepend_scheme") == "first" for step in steps):
        warn(
            "llama.cpp puts a space after each special token of a chat, and this tokenizer does "
            "not, so replies there may differ a little."
        )
    return GgufTokens(tokenizer, "llama", texts, types, scores=scores, adds_space=adds_space)


def _adds_space(described: dict[str, Any]) -> bool:
    """Whether a space goes before a text. It refuses all else but writing spaces as `_SPACE`."""
    normalizers = _steps(described["normalizer"], "normalizers")
    adds = replaces = False
    for step in normalizers + _steps(described["pre_tokenizer"], "pretokenizers"):
        match step:
            case {"type": "Prepend", "prepend": "▁" | " "}:
                adds = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                replaces = True
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                adds |= step["prepend_scheme"] != "never"
                replaces = True
            case {"type": "Split", "pattern": {"String": " "}} if replaces:
                pass  # No space is left to split at.
            case _:
                _refuse(f"llama.cpp's SentencePiece tokenizer has no such {step['type']} step")
    if not replaces:
        _refuse(f"llama.cpp's SentencePiece tokenizer writes spaces as {_SPACE}")
    return adds


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Of a normalizer or a pre-tokenizer, whose sequences list them under `key`."""
    if part and part["type"] == "Sequence":
        return [step for inner in part[key] for step in _steps(inner, key)]
    return [part] if part else []


def _refuse(reason: str) -> NoReturn:
    raise UserError(
        f"GGUF cannot hold this tokenizer: {reason}. It holds those of --vocab bpe and char, and "
        "those of GPT-2, Llama, SmolLM2, Qwen, Mistral and Gemma 3. --format hf holds any."
    )
