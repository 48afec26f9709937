"""Byte-level BPE by lmkiln's own kernels, with the merges and the ids that `tokenizers` gives.

That library keeps every token's offsets and text, and so encodes a few megabytes a second.
"""

import json
import re
import struct
import threading
import unicodedata
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from more_itertools import chunked
from numpy.typing import NDArray
from tokenizers import Regex, normalizers, pre_tokenizers
from tokenizers import Tokenizer as HfTokenizer

from lmkiln.ops.machine.native_text import call, is_available
from lmkiln.readers.passages import Ids

# GPT-2's is: 's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MOST_DIGITS = {_LLAMA_3: 3, _LLAMA_3.replace("{1,3}", ""): 1}  # The second is Qwen's.
_OTHER, _IS_DIGIT = 1, 8
_CLASSES = {r"\p{L}": 2, r"\p{N}": 3, r"\s": 4}
_BLOCK = 2048  # Code points that are classified at a time. The surrogates are one such block.
_MEMORY_BITS, _ENTRY_BYTES = 16, 64
_COUNTED_TEXTS = 128  # In a call.
_PADDING = 16  # The kernels read and write past a word's end.

_classes = np.zeros(0x110000, dtype=np.uint8)
# The character that stands for each byte: itself if it is visible, and else the next after 255.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_CHARACTERS = [chr(x if x in _VISIBLE else 256 + _HIDDEN.index(x)) for x in range(256)]
_TO_BYTES = {ord(character): byte for byte, character in enumerate(_CHARACTERS)}


def _classify(data: bytes) -> None:
    """The library says what its characters are, since it has its own version of Unicode."""
    while (point := call("first_unknown", _classes, data, len(data))) >= 0:
        first = point - point % _BLOCK
        text = "".join(map(chr, range(first, first + _BLOCK)))
        classes = np.full(_BLOCK, _OTHER, dtype=np.uint8)
        for expression, kind in _CLASSES.items():
            found = normalizers.Replace(Regex(f"[^{expression}]+"), "").normalize_str(text)
            classes[[ord(character) - first for character in found]] = kind
        parts = pre_tokenizers.Digits(True).pre_tokenize_str(f"ab{'ab'.join(text)}ab")
        classes[[ord(part) - first for part, _ in parts if len(part) == 1]] |= _IS_DIGIT
        _classes[first : first + _BLOCK] = classes


def _laid_out(texts: Sequence[str]) -> tuple[bytes, NDArray[np.int64]]:
    """End to end in UTF-8, and where each ends."""
    parts = [text.encode() for text in texts]
    _classify(data := b"".join([*parts, bytes(_PADDING)]))
    return data, np.cumsum(list(map(len, parts)), dtype=np.int64)


def _pattern(splits_digits: bool = False, most_digits: int = 0) -> bytes:
    return struct.pack("3q", _classes.ctypes.data, splits_digits, most_digits)


def learn(
    texts: Iterable[str], special: Sequence[str], size: int, fewest_uses: int
) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """The vocabulary and the merges of `trainers.BpeTrainer`, with GPT-2's words."""
    tokens = [*special, *sorted(_CHARACTERS)]
    byte_ids = np.array(list(map(tokens.index, _CHARACTERS)), dtype=np.int32)
    pairs = np.empty((size - len(tokens), 2), dtype=np.int32)
    with ExitStack() as stack:
        words = call("new_words")
        stack.callback(call, "free_words", words)
        for batch in chunked(texts, _COUNTED_TEXTS):
            call("count_words", words, _pattern(), *_laid_out(batch), len(batch))
        count = call("learn_merges", words, byte_ids, len(tokens), len(pairs), fewest_uses, pairs)
    merges = []
    for left, right in pairs[:count].tolist():
        merges.append((tokens[left], tokens[right]))
        tokens.append(tokens[left] + tokens[right])
    return {token: number for number, token in enumerate(tokens)}, merges


class Encoder:
    """Several threads may use it at once."""

    @classmethod
    def of(cls, hf_tokenizer: HfTokenizer) -> "Encoder | None":
        """None for a tokenizer of another kind."""
        config = json.loads(hf_tokenizer.to_str())
        model, pattern = config["model"], _pattern_of(config["pre_tokenizer"])
        extras = "dropout", "continuing_subword_prefix", "end_of_word_suffix"
        if model["type"] != "BPE" or any(map(model.get, extras)) or not pattern:
            return None
        lacks_bytes = not all(character in model["vocab"] for character in _CHARACTERS)
        if lacks_bytes and (model.get("unk_token") or model.get("byte_fallback")):
            return None
        if config["normalizer"] not in (None, {"type": "NFC"}) or not is_available():
            return None
        return cls(config, pattern)

    def __init__(self, config: dict[str, Any], pattern: bytes) -> None:
        vocab, merges = config["model"]["vocab"], config["model"]["merges"]
        self._pattern = pattern
        self._is_normalised = bool(config["normalizer"])
        added = [token["content"] for token in config["added_tokens"] if not token["special"]]
        spellings = {x for token in added for x in (token, unicodedata.normalize("NFC", token))}
        self._added = re.compile("|".join(map(re.escape, spellings))) if added else None
        self._memories = threading.local()
        self._byte_ids = np.array([vocab.get(x, -1) for x in _CHARACTERS], dtype=np.int32)
        bits = (4 * len(merges) + 1).bit_length()
        self._merges = np.full((2**bits, 4), -1, dtype=np.int32)
        whole = self._whole_words(vocab) if config["model"].get("ignore_merges") else 0
        tables = self._byte_ids.ctypes.data, self._merges.ctypes.data
        self._model = struct.pack("4q", *tables, bits, whole)
        rows = [(vocab[a], vocab[b], rank, vocab[a + b]) for rank, (a, b) in enumerate(merges)]
        call("set_merges", self._model, np.array(rows, dtype=np.int32), len(rows))

    def _whole_words(self, vocab: dict[str, int]) -> int:
        words, alphabet = call("new_words"), set(_CHARACTERS)
        weakref.finalize(self, call, "free_words", words).atexit = False
        for token, number in vocab.items():
            if alphabet.issuperset(token):
                data = token.translate(_TO_BYTES).encode("latin-1")
                call("set_word", words, data, len(data), number)
        return words

    def takes(self, text: str) -> bool:
        """Not one with an added token, or that would first be normalised."""
        if self._added and self._added.search(text):
            return False
        return not self._is_normalised or unicodedata.is_normalized("NFC", text)

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        data, ends = _laid_out(texts)
        if not hasattr(self._memories, "table"):
            self._memories.table = np.zeros(_ENTRY_BYTES << _MEMORY_BITS, dtype=np.uint8)
        ids = np.empty(len(data), dtype=np.uint32)
        memory = self._memories.table, _MEMORY_BITS
        call("encode", self._model, self._pattern, *memory, data, ends, len(ends), ids)
        stops = ends.tolist()
        ids = ids[: stops[-1] if stops else 0].copy()
        return [ids[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def _pattern_of(pre_tokenizer: dict[str, Any] | None) -> bytes | None:
    match (pre_tokenizer or {}).get("pretokenizers", [pre_tokenizer]):
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return _pattern()
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        ]:
            return _pattern(splits_digits=True)
        case [
            {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ] if words in _MOST_DIGITS:
            return _pattern(most_digits=_MOST_DIGITS[words])
    return None
