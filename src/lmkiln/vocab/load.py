"""Loads a vocabulary that another tool made. Its ids stay; what lmkiln needs more comes after."""

import glob
import json
import os
import pickle
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from lmkiln import hub
from lmkiln.errors import UserError, suggest
from lmkiln.files import read_json
from lmkiln.readers.paths import find_sources
from lmkiln.terminal import say, warn
from lmkiln.vocab.build import KINDS
from lmkiln.vocab.lists import character_list, numbered
from lmkiln.vocab.tokenized import TOKENIZER_CONFIG, Tokenized, read_tokenizer
from lmkiln.vocab.vocabulary import BOUNDARY, PADDING, UNKNOWN, Vocabulary
from lmkiln.vocab.word_files import (
    after_reserved,
    as_listed,
    read_lines,
    read_words,
    reserved_by_t5,
    warn_of_repeats,
)
from lmkiln.vocab.words import WORDS, WordList

# In a folder, the first of these that is there is the vocabulary.
_MAIN_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("merges.txt", "vocab.txt", WORDS),
)
_CONFIGS = "special_tokens_map.json", "tokenizer_config.json"
_USUAL_TOKENS = {
    "bos_token": ["<|begin_of_text|>", "<s>", "<bos>", "[CLS]"],
    "eos_token": [BOUNDARY, "<|end_of_text|>", "</s>", "[SEP]", "<eos>", "[EOS]"],
    "pad_token": ["<|pad|>", "[PAD]", "<pad>"],
    "unk_token": [UNKNOWN, "[UNK]", "<unk>"],
}
_MASKS = "[MASK]", "<mask>"
_LONGEST_LIST = 2**22  # Bytes. A longer one is of words.


@dataclass(frozen=True)
class Listing:
    """How to take a plain list of tokens."""

    separator: str | None = None
    reserved: Sequence[str] = ()  # Tokens to put before it, as the setting vocab.reserved.
    words_only: bool = False  # Even if each is one character.
    t5_rows: int | None = None  # Those of a T5 that came without a vocabulary.


def load_vocabulary(names: str | Sequence[str], listing: Listing | None = None) -> Vocabulary:
    """From a file, a model, run or store folder, the Hub, or files of words in the order given.

    It adds no token to a text.
    """
    names, listing = [names] if isinstance(names, str) else names, listing or Listing()
    name, path = names[0], Path(names[0]).expanduser()
    if hub.is_hub_name(name):
        path = fetch_vocabulary(name, "" if "/" in name else suggest(name, KINDS))
    if not path.exists() and glob.escape(name) == name:
        raise UserError(f"--vocab {name}: no such file or folder.")
    found = None
    if len(names) == 1:
        found = _from_file(path, listing) if path.is_file() else None
        found = found or find_vocabulary(path / "vocabulary") or find_vocabulary(path, listing)
    if found is None and ((path / "config.json").exists() or hub.is_hub_name(name)):
        raise UserError(f"--vocab {name}: holds none of {', '.join(_MAIN_FILES)}.")
    if not isinstance(found, Tokenized):
        return found or _from_words(word_files(names), " ".join(names), listing)
    tokenizer = found.tokenizer()
    tokenizer.post_processor = None
    return found.with_tokenizer(tokenizer)


def word_files(names: Sequence[str]) -> list[Path]:
    """In a folder that has part-* files, those alone."""
    found = []
    for name, paths in zip(names, find_sources(names), strict=True):
        parts = [path for path in paths if path.name.startswith("part-")]
        found += parts if parts and Path(name).expanduser().is_dir() else paths
    return found


def saved_vocabulary(folder: Path) -> Vocabulary:
    """One that lmkiln saved."""
    config = read_json(folder / TOKENIZER_CONFIG)
    try:
        return (WordList if config["lmkiln"]["kind"] == "words" else Tokenized).load(folder, config)
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder}: lmkiln did not write this vocabulary.") from error


def fetch_vocabulary(name: str, advice: str = "") -> Path:
    folder = hub.fetch(
        name, ["config.json", "tokenizer.json", "chat_template.jinja", *_CONFIGS], advice
    )
    if not (folder / "tokenizer.json").exists():
        hub.fetch(name, ["config.json", *_MAIN_FILES[1:], "vocab.json"])
    return folder


def find_vocabulary(folder: Path, listing: Listing | None = None) -> Vocabulary | None:
    """That of a model's folder, as the model uses it."""
    path = next((folder / name for name in _MAIN_FILES if (folder / name).is_file()), None)
    return _from_file(path, listing or Listing()) if path else None


def _from_file(path: Path, listing: Listing) -> Vocabulary:
    config: dict[str, Any] = {}
    for name in _CONFIGS if path.name in _MAIN_FILES else ():
        config |= read_json(path.parent / name) if (path.parent / name).is_file() else {}
    if path.name in ("tokenizer.json", WORDS) and "lmkiln" in config:
        return saved_vocabulary(path.parent)
    if config and (template := path.with_name("chat_template.jinja")).is_file():
        config["chat_template"] = template.read_text(encoding="utf-8", errors="replace")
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
            return _from_tokens(_nano_gpt_characters(path), {}, pieces=False)
    if not (listing.separator or listing.reserved or path.stat().st_size > _LONGEST_LIST):
        tokens = [line.strip(" \t") or line for line in read_lines(path).decode().split("\n")[:-1]]
        plain = [token for token in tokens if not re.fullmatch(r"\[\w+\]|<.+>", token)]
        pieces = "[UNK]" in tokens and any(re.match(r"##\w", token) for token in plain)
        if pieces or (plain and not listing.words_only and all(len(token) <= 1 for token in plain)):
            return _from_tokens(_distinct(tokens, path), config, pieces)
    return _from_words([path], str(path), listing)


def _from_words(paths: Sequence[Path], source: str, listing: Listing) -> WordList:
    texts = {path: read_words(path) for path in paths}
    counts = {path: text.count(b"\n") for path, text in texts.items()}
    text, count = b"".join(texts.pop(path) for path in counts), sum(counts.values())
    if not text or text.isspace():
        raise UserError(f"{source}: holds no tokens.")
    reserved, separator = listing.reserved, listing.separator
    if listing.t5_rows and (reserved := reserved_by_t5(listing.t5_rows, counts.values(), reserved)):
        say(f"The model's first ids are taken to be {', '.join(reserved)}. The words follow.")
        separator = separator or "#"
    if reserved:
        words = after_reserved(text, reserved, separator)
    else:  # Any special tokens of its own are near one end.
        first = text[: _LONGEST_LIST // 16].split(b"\n")[:-1]
        last = text[-_LONGEST_LIST // 16 :].split(b"\n")[1:-1]
        ends = [*enumerate(first), *enumerate(last, start=count - len(last))]
        ids = {word.decode(): number for number, word in ends if word.startswith((b"<", b"["))}
        roles = {"unk_token": UNKNOWN} | _roles(ids, {})
        roles.setdefault("pad_token", PADDING)
        if listing.t5_rows and roles["eos_token"] not in ids:
            raise UserError(
                f"{source}: its {count:,} words do not fit the model's {listing.t5_rows:,} rows. "
                "Give the files that it was trained with, and any new words in a file after them."
            )
        listed = {token: ids[token] for token in (*roles.values(), *_MASKS) if token in ids}
        words = as_listed(text, listed, roles, separator)
    warn_of_repeats(words, counts, len(reserved))
    return words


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
    return Tokenized(tokenizer, "loaded", roles, config.get("chat_template"))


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


def _distinct(tokens: list[str], path: Path) -> list[str]:
    """A line that is empty or repeated keeps its id, under a name of its own."""
    ids = numbered(tokens)
    if repeats := [n for n, token in enumerate(tokens) if token and ids[token] != n]:
        warn(
            f"{path}: {len(repeats):,} token(s) are listed again, first {tokens[repeats[0]]!r} of "
            f"line {repeats[0] + 1}. Each takes the id of its last line."
        )
    return [
        token if token and ids[token] == n else f"<unused {n}>" for n, token in enumerate(tokens)
    ]


def _from_tokens(tokens: list[str], config: Mapping[str, Any], pieces: bool) -> Vocabulary:
    """BERT's word pieces, or else characters."""
    listed = set(tokens)
    roles = {"unk_token": UNKNOWN} | _roles(listed, config)
    special = list(dict.fromkeys([*roles.values(), *(mask for mask in _MASKS if mask in listed)]))
    tokens = tokens + [token for token in special if token not in listed]
    if not pieces:
        return character_list(tokens, roles, special)
    tokenizer = Tokenizer(models.WordPiece(numbered(tokens), unk_token="[UNK]"))
    has_capitals = any(re.fullmatch("[A-Z][a-z]*", token) for token in tokens)
    lower = bool(config.get("do_lower_case", not has_capitals))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lower)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(special)
    return Tokenized(tokenizer, "loaded", roles)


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
