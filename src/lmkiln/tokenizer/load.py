"""Finds the tokenizer that a path or a Hub name stands for, and loads it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmkiln import hub
from lmkiln.errors import UserError, suggest
from lmkiln.files import read_json
from lmkiln.readers.sources.paths import expand_glob, find_file_groups
from lmkiln.terminal import say
from lmkiln.tokenizer import foreign
from lmkiln.tokenizer.build import KINDS
from lmkiln.tokenizer.configs import (
    CONFIG_FILES,
    TOKENIZER_CONFIG,
    Configs,
    lowers_case,
    read_generation_config,
    read_model_config,
    read_sentence_config,
    read_tokenizer_config,
)
from lmkiln.tokenizer.extend import with_tokens
from lmkiln.tokenizer.fast import FastTokenizer, read_hf_tokenizer
from lmkiln.tokenizer.framing import MASKS
from lmkiln.tokenizer.tokenizer import PADDING, UNKNOWN, Tokenizer
from lmkiln.tokenizer.word_files import (
    after_reserved,
    as_listed,
    read_lines,
    read_words,
    reserved_by_t5,
    warn_of_repeats,
)
from lmkiln.tokenizer.words import WORDS, WordList

# In a folder, the first of these that is there is the tokenizer.
_MAIN_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("merges.txt", "vocab.txt", WORDS),
)
_LONGEST_LIST = 2**22  # Bytes. A longer one is of words.
_CHARACTERS_PER_LONGER = 10  # A list of characters has more than this for each longer entry.


@dataclass(frozen=True)
class Listing:
    """How to take a plain list of tokens."""

    separator: str | None = None
    reserved: Sequence[str] = ()  # Tokens to put before it, as the setting vocab.reserved.
    words_only: bool = False  # Even if each is one character.
    t5_rows: int | None = None  # Those of a T5 that came without a tokenizer.
    may_grow: bool = True  # False for a trained model, which has no row for another token.


def load_tokenizer(names: str | Sequence[str], listing: Listing | None = None) -> Tokenizer:
    """From a file, a model, run or store folder, the Hub, or files of words in the order given.

    A decoder's BOS is kept. What an encoder's tokenizer puts round a text is not.
    """
    names, listing = [names] if isinstance(names, str) else names, listing or Listing()
    name, path = names[0], Path(names[0]).expanduser()
    if hub.is_hub_name(name):
        if names[1:]:
            raise UserError(f"--vocab {name}: no such file. Only lists of words can be joined.")
        path = fetch_tokenizer(hub.Repository(name, say))
    check_exists(names)
    found = None
    if len(names) == 1:
        found = _from_file(path, listing) if path.is_file() else None
        found = found or find_tokenizer(path / "vocabulary") or find_tokenizer(path, listing)
    if found is None and ((path / "config.json").exists() or hub.is_hub_name(name)):
        raise UserError(f"--vocab {name}: holds none of {', '.join(_MAIN_FILES)}.")
    if not isinstance(found, FastTokenizer):
        return found or _from_words(word_files(names), " ".join(names), listing)
    # The model that is trained with it never sees a spelt special token as that token.
    settings = {**found.configs.tokenizer}
    settings.pop("split_special_tokens", None)
    found = found.with_configs(replace(found.configs, tokenizer=settings))
    hf_tokenizer = found.hf_tokenizer()
    around = hf_tokenizer.encode("").ids
    opens_with_eos = hf_tokenizer.encode("a").special_tokens_mask[:2] == [1, 0]
    if (found.bos_id is not None or opens_with_eos) and (len(around) == 1 or _is_decoder(path)):
        return found
    hf_tokenizer.post_processor = None
    return found.with_hf_tokenizer(hf_tokenizer)


def _is_decoder(folder: Path) -> bool:
    classes = read_model_config(folder).get("architectures")
    return bool(re.search("ForCausalLM|LMHeadModel", str(classes)))


def check_exists(names: Sequence[str]) -> None:
    """Refuses a name after --vocab that matches nothing here, unless it is the Hub's."""
    for name in names:
        path = Path(name).expanduser()
        if path.exists() or hub.is_hub_name(name) or expand_glob(str(path)):
            continue
        kinds = suggest(name, KINDS) if name.isalpha() else ""
        parts = f"--vocab {name}: no such file or folder.", kinds, hub.prefix_advice(name)
        raise UserError(" ".join(filter(None, parts)))


def word_files(names: Sequence[str]) -> list[Path]:
    """In a folder that has part-* files, those alone."""
    found = []
    for name, paths in zip(names, find_file_groups(names), strict=True):
        parts = [path for path in paths if path.name.startswith("part-")]
        found += parts if parts and Path(name).expanduser().is_dir() else paths
    return found


def saved_tokenizer(folder: Path) -> Tokenizer:
    """Loads a tokenizer that lmkiln saved."""
    config = read_json(folder / TOKENIZER_CONFIG) | read_tokenizer_config(folder)
    try:
        kind = WordList if config["lmkiln"]["kind"] == "words" else FastTokenizer
        tokenizer = kind.load(folder, config)
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder}: lmkiln did not write this tokenizer.") from error
    return with_generation_config(tokenizer, folder)


def with_generation_config(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    generation = read_generation_config(folder, len(tokenizer))
    sentence = read_sentence_config(folder)
    return tokenizer.with_configs(Configs(tokenizer.configs.tokenizer, generation, sentence))


def fetch_tokenizer(model: hub.Repository) -> Path:
    folder = model.fetch(["config.json", "tokenizer.json", *CONFIG_FILES])
    if not (folder / "tokenizer.json").exists():
        model.fetch(["config.json", *_MAIN_FILES[1:], "vocab.json"])
    return folder


def find_tokenizer(folder: Path, listing: Listing | None = None) -> Tokenizer | None:
    """The tokenizer in a model's folder, as the model uses it."""
    path = next((folder / name for name in _MAIN_FILES if (folder / name).is_file()), None)
    return _from_file(path, listing or Listing(may_grow=False)) if path else None


def _from_file(path: Path, listing: Listing) -> Tokenizer:
    if path.name not in _MAIN_FILES:
        return _converted(path, {}, listing)
    config = read_tokenizer_config(path.parent)
    if path.name in ("tokenizer.json", WORDS) and "lmkiln" in config:
        return saved_tokenizer(path.parent)
    tokenizer = _converted(path, config, listing)
    if not isinstance(tokenizer, FastTokenizer):
        return tokenizer
    if type(rows := read_model_config(path.parent).get("vocab_size")) is int:
        tokenizer = tokenizer.within(rows)
    if lowers_case(path.parent):
        tokenizer = foreign.lowering_case(tokenizer)
    return with_generation_config(foreign.with_settings(tokenizer, config), path.parent)


def _converted(path: Path, config: Mapping[str, Any], listing: Listing) -> Tokenizer:
    if path.name in ("merges.txt", "vocab.json") and (path.parent / "merges.txt").is_file():
        return foreign.adopt(foreign.byte_pairs(path.parent), config)
    match path.suffix.lower():
        case ".json":
            return foreign.adopt(foreign.guarded(read_hf_tokenizer(path)), config)
        case ".model" | ".spm":
            return foreign.from_sentence_pieces(path, config)
        case ".vocab" if path.with_suffix(".model").exists():
            raise UserError(f"{path}: only a listing. Pass --vocab {path.with_suffix('.model')}.")
        case ".pkl":
            return foreign.from_characters(foreign.nano_gpt_characters(path), {})
    if listing.separator or listing.reserved or path.stat().st_size > _LONGEST_LIST:
        return _from_words([path], str(path), listing)
    return _from_list(path, config, listing)


def _from_list(path: Path, config: Mapping[str, Any], listing: Listing) -> Tokenizer:
    """A token a line: word pieces, characters or words."""
    tokens = [line.strip(" \t") or line for line in read_lines(path).decode().split("\n")[:-1]]
    plain = [token for token in tokens if not re.fullmatch(r"\[\w+\]|<.+>", token)]
    if "[UNK]" in tokens and any(re.match(r"##\w", token) for token in plain):
        return foreign.from_word_pieces(foreign.distinct(tokens, path), config)
    longer = [token for token in plain if len(token) > 1]
    if listing.words_only or len(plain) - len(longer) <= _CHARACTERS_PER_LONGER * len(longer):
        return _from_words([path], str(path), listing)
    characters = foreign.from_characters(foreign.distinct(tokens, path), config, longer)
    # No such file can list a line end.
    return with_tokens(characters, ["\n"]) if listing.may_grow else characters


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
        roles = {"unk_token": UNKNOWN} | foreign.find_roles(ids, {})
        roles.setdefault("pad_token", PADDING)
        if listing.t5_rows and roles["eos_token"] not in ids:
            raise UserError(
                f"{source}: its {count:,} words do not fit the model's {listing.t5_rows:,} rows. "
                "Give the files that it was trained with, and any new words in a file after them."
            )
        listed = {token: ids[token] for token in (*roles.values(), *MASKS) if token in ids}
        words = as_listed(text, listed, roles, separator)
    warn_of_repeats(words, counts, len(reserved))
    return words
