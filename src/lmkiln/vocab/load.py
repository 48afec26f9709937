"""Loads a vocabulary that another tool made. Its ids stay; what lmkiln needs more comes after."""

import json
import os
import pickle
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from lmkiln import hub
from lmkiln.errors import UserError, suggest
from lmkiln.files import read_json
from lmkiln.readers.config import Reading
from lmkiln.readers.formats import examine
from lmkiln.readers.text import read_text
from lmkiln.terminal import warn
from lmkiln.vocab.build import KINDS
from lmkiln.vocab.lists import character_list, numbered, word_list
from lmkiln.vocab.vocabulary import BOUNDARY, UNKNOWN, Vocabulary, read_tokenizer

# In a folder, the first of these that is there is the vocabulary.
_MAIN_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("merges.txt", "vocab.txt"),
)
_CONFIGS = "special_tokens_map.json", "tokenizer_config.json"
_USUAL_TOKENS = {
    "bos_token": ["<|begin_of_text|>", "<s>", "<bos>", "[CLS]"],
    "eos_token": [BOUNDARY, "<|end_of_text|>", "</s>", "[SEP]", "<eos>", "[EOS]"],
    "pad_token": ["<|pad|>", "[PAD]", "<pad>"],
    "unk_token": [UNKNOWN, "[UNK]", "<unk>"],
}
_MASKS = "[MASK]", "<mask>"


def load_vocabulary(name: str, separator: str | None = None) -> Vocabulary:
    """From a file, a model, run or store folder, or the Hub. It adds no token to a text."""
    path = Path(name).expanduser()
    if hub.is_hub_name(name):
        path = fetch_vocabulary(name, "" if "/" in name else suggest(name, KINDS))
    if not path.exists():
        raise UserError(f"--vocab {name}: no such file or folder.")
    found = _from_file(path, separator) if path.is_file() else None
    found = found or find_vocabulary(path / "vocabulary") or find_vocabulary(path, separator)
    if found is None:
        raise UserError(f"--vocab {name}: holds none of {', '.join(_MAIN_FILES)}.")
    tokenizer = Tokenizer.from_str(found.to_json())
    tokenizer.post_processor = None
    return Vocabulary(tokenizer, found.kind, found.roles, found.separator)


def fetch_vocabulary(name: str, advice: str = "") -> Path:
    folder = hub.fetch(name, ["config.json", "tokenizer.json", *_CONFIGS], advice)
    if not (folder / "tokenizer.json").exists():
        hub.fetch(name, ["config.json", *_MAIN_FILES[1:], "vocab.json"])
    return folder


def find_vocabulary(folder: Path, separator: str | None = None) -> Vocabulary | None:
    """That of a model's folder, as the model uses it."""
    path = next((folder / name for name in _MAIN_FILES if (folder / name).is_file()), None)
    return _from_file(path, separator) if path else None


def _from_file(path: Path, separator: str | None) -> Vocabulary:
    config: dict[str, Any] = {}
    for name in _CONFIGS if path.name in _MAIN_FILES else ():
        config |= read_json(path.parent / name) if (path.parent / name).is_file() else {}
    if path.name == "tokenizer.json" and "lmkiln" in config:
        return Vocabulary.load(path.parent)
    if path.name in ("merges.txt", "vocab.json") and (path.parent / "merges.txt").is_file():
        return _adopt(_byte_pairs(path.parent), config)
    match path.suffix.lower():
        case ".json":
            return _adopt(_guarded(read_tokenizer(path)), config)
        case ".model" | ".spm":
            return _sentence_pieces(path)
        case ".vocab" if path.with_suffix(".model").exists():
            raise UserError(f"{path}: only a listing. Pass --vocab {path.with_suffix('.model')}.")
        case ".pkl":
            return _from_list(_nano_gpt_characters(path), {}, None)
    return _from_list(_lines(path), config, separator)


def _roles(tokens: Collection[str], config: Mapping[str, Any]) -> dict[str, str]:
    """By the tokenizer's config, or by the usual names. Padding is a token of its own, or none."""
    roles = {}
    for role, usual in _USUAL_TOKENS.items():
        named = config.get(role)
        named = named.get("content") if isinstance(named, dict) else named
        if found := [t for t in (named, *usual) if isinstance(t, str) and t in tokens]:
            roles[role] = found[0]
    roles.setdefault("eos_token", BOUNDARY)
    if roles.get("unk_token") == roles["eos_token"]:  # GPT-2 names one, and never uses it.
        del roles["unk_token"]
    if list(roles.values()).count(roles.get("pad_token", "")) > 1:
        del roles["pad_token"]
    return roles


def _adopt(tokenizer: Tokenizer, config: Mapping[str, Any]) -> Vocabulary:
    model = json.loads(tokenizer.to_str())["model"]
    number = model.get("unk_id")
    unknown = model.get("unk_token") if number is None else tokenizer.id_to_token(number)
    tokens = tokenizer.get_vocab()
    if not tokens or (unknown and unknown not in tokens):
        raise UserError(f"The vocabulary is empty, or lacks its own unknown token {unknown!r}.")
    # Where the tokenizer has special tokens, a piece such as "<s>" that is not one is text.
    special = [t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special]
    named = [token for token in config.values() if isinstance(token, str) and token in tokens]
    candidates = {*special, *named, unknown or ""} if special else tokens
    roles = _roles(candidates, {**config, "unk_token": unknown or config.get("unk_token")})
    tokenizer.add_special_tokens([token for token in roles.values() if token not in special])
    if model.get("dropout"):
        tokenizer.model.dropout = None
    return Vocabulary(tokenizer, "loaded", roles)


def _guarded(tokenizer: Tokenizer) -> Tokenizer:
    """A unigram or word model finds special tokens in plain text, unless they are cut apart."""
    special = [t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special]
    marked = [token for token in special if len(token) > 1 and not token[0].isalnum()]
    if marked and isinstance(tokenizer.model, models.Unigram | models.WordLevel):
        pattern = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in marked)
        steps = [
            tokenizer.pre_tokenizer,
            pre_tokenizers.Split(Regex(pattern), "merged_with_previous"),
        ]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])
    return tokenizer


def _sentence_pieces(path: Path) -> Vocabulary:
    from lmkiln.vocab.sentence_pieces import convert

    try:
        return _adopt(*convert(path.read_bytes()))
    except ValueError as error:
        raise UserError(f"{path}: {str(error).removesuffix('.')}.") from error


def _byte_pairs(folder: Path) -> Tokenizer:
    try:
        model = models.BPE.from_file(*(os.fspath(folder / n) for n in ("vocab.json", "merges.txt")))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UserError(f"{folder}: cannot read vocab.json and merges.txt ({error}).") from error
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _lines(path: Path) -> list[str]:
    """A token a line. A line that is empty or repeated keeps its id, under a name of its own."""
    file = examine(path, Reading(format="text"))
    if file.format is None:
        raise UserError(
            f"{path}: not a tokenizer.json, a SentencePiece .model or a list of tokens."
        )
    with file.text() as stream:
        text = "".join(str(part.content) for part in read_text(stream, file.faults(False), "file"))
    if not text:
        raise UserError(f"{path}: holds no tokens.")
    tokens = [line.strip(" \t") or line for line in text.removesuffix("\n").split("\n")]
    ids = numbered(tokens)
    if repeats := [n for n, token in enumerate(tokens) if token and ids[token] != n]:
        warn(
            f"{path}: {len(repeats):,} token(s) are listed again, first {tokens[repeats[0]]!r} of "
            f"line {repeats[0] + 1}. Each takes the id of its last line."
        )
    return [
        token if token and ids[token] == n else f"<unused {n}>" for n, token in enumerate(tokens)
    ]


def _from_list(tokens: list[str], config: Mapping[str, Any], separator: str | None) -> Vocabulary:
    """WordPiece if it has BERT's ## pieces, characters if all are single, and otherwise words."""
    listed = set(tokens)
    roles = {"unk_token": UNKNOWN} | _roles(listed, config)
    special = list(dict.fromkeys([*roles.values(), *(mask for mask in _MASKS if mask in listed)]))
    plain = [token for token in tokens if token not in special and not token.startswith("<unused")]
    tokens = tokens + [token for token in special if token not in listed]
    if separator is None and all(len(token) == 1 for token in plain):
        return character_list(tokens, roles, special)
    if separator or "[UNK]" not in listed or not any(re.match(r"##\w", t) for t in plain):
        return word_list(tokens, roles, special, separator)
    tokenizer = Tokenizer(models.WordPiece(numbered(tokens), unk_token="[UNK]"))
    has_capitals = any(re.fullmatch("[A-Z][a-z]*", token) for token in plain)
    lower = bool(config.get("do_lower_case", not has_capitals))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lower)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(special)
    return Vocabulary(tokenizer, "loaded", roles)


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it holds more than plain data")


def _nano_gpt_characters(path: Path) -> list[str]:
    """Of its meta.pkl, which is read as data alone and can run nothing."""
    try:
        with path.open("rb") as stream:
            by_id = _PlainData(stream).load()["itos"]
        return [str(by_id[n]) for n in range(len(by_id))]
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{path}: not the meta.pkl of nanoGPT ({error}).") from error
