"""Takes over a tokenizer that another tool made. Its ids stay; what lmkiln needs comes after."""

import json
import os
import pickle
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as HfTokenizer

from lmkiln.errors import UserError
from lmkiln.terminal import warn
from lmkiln.tokenizer.configs import Configs, kept_settings
from lmkiln.tokenizer.fast import FastTokenizer, special_ids
from lmkiln.tokenizer.framing import MASKS
from lmkiln.tokenizer.lists import character_list, numbered
from lmkiln.tokenizer.tokenizer import EOS, UNKNOWN, Roles, Tokenizer

_USUAL_TOKENS = {
    "bos_token": ["<|begin_of_text|>", "<s>", "<bos>", "[CLS]"],
    "eos_token": [EOS, "<|end_of_text|>", "</s>", "[SEP]", "<eos>", "[EOS]"],
    "pad_token": ["<|pad|>", "[PAD]", "<pad>"],
    "unk_token": [UNKNOWN, "[UNK]", "<unk>"],
}

# Chinese and Japanese, with their punctuation, are written without spaces.
_CJK = r"[\p{Han}\x{3000}-\x{30ff}\x{ff00}-\x{ffef}]"
_NO_WORD = r"[\d\p{P}]"
_CJK_SPACE = f"(?<={_CJK}) (?={_CJK}|{_NO_WORD})|(?<={_NO_WORD}) (?={_CJK})"


def find_roles(tokens: Collection[str], config: Mapping[str, Any]) -> dict[str, str]:
    """By the tokenizer's config, or by the usual names. Padding is a token of its own, or none."""
    roles = {}
    for role, usual in _USUAL_TOKENS.items():
        named = config.get(role)
        if found := [t for t in (named, *usual) if isinstance(t, str) and t in tokens]:
            roles[role] = found[0]
    roles.setdefault("eos_token", EOS)
    if roles.get("unk_token") == roles["eos_token"]:  # GPT-2 names one, and never uses it.
        del roles["unk_token"]
    if list(roles.values()).count(roles.get("pad_token", "")) > 1:
        del roles["pad_token"]
    return roles


def adopt(hf_tokenizer: HfTokenizer, config: Mapping[str, Any]) -> FastTokenizer:
    model = json.loads(hf_tokenizer.to_str())["model"]
    number = model.get("unk_id")
    unknown = model.get("unk_token") if number is None else hf_tokenizer.id_to_token(number)
    tokens = hf_tokenizer.get_vocab()
    if not tokens or (unknown and unknown not in tokens):
        raise UserError(f"The vocabulary is empty, or lacks its own unknown token {unknown!r}.")
    # Where the tokenizer has special tokens, a piece such as "<s>" that is not one is text.
    special = special_ids(hf_tokenizer)
    named = [token for token in config.values() if isinstance(token, str) and token in tokens]
    candidates = {*special, *named, unknown or ""} if special else tokens
    roles = find_roles(candidates, {**config, "unk_token": unknown or config.get("unk_token")})
    hf_tokenizer.add_special_tokens([token for token in roles.values() if token not in special])
    if model.get("dropout"):
        hf_tokenizer.model.dropout = None
    if isinstance(hf_tokenizer.decoder, decoders.WordPiece):
        hf_tokenizer.decoder = _without_cjk_spaces(hf_tokenizer.decoder)
    return FastTokenizer(hf_tokenizer, "loaded", roles)


def with_settings(tokenizer: FastTokenizer, config: Mapping[str, Any]) -> FastTokenizer:
    """With what its own config says, so that `transformers` will use it as before."""
    settings = kept_settings(config, tokenizer.ids())
    if list(tokenizer.special) == [EOS] and not settings.get("eos_token"):
        # GPT-2's config leaves its tokens to the defaults of its class.
        settings = dict.fromkeys(("bos_token", "eos_token", "unk_token"), EOS) | settings
    if settings.get("eos_token"):  # It names its tokens, so a role that was guessed stays empty.
        settings = dict.fromkeys(tokenizer.roles) | {"split_special_tokens": False} | settings
    else:
        settings = {key: value for key, value in settings.items() if value is not None}
    return tokenizer.with_configs(Configs(settings))


def lowering_case(tokenizer: FastTokenizer) -> FastTokenizer:
    hf_tokenizer = tokenizer.hf_tokenizer()
    steps = filter(None, [normalizers.Lowercase(), hf_tokenizer.normalizer])
    hf_tokenizer.normalizer = normalizers.Sequence(list(steps))
    return tokenizer.with_hf_tokenizer(hf_tokenizer)


def _without_cjk_spaces(word_pieces: decoders.WordPiece) -> decoders.Decoder:
    """BERT takes each Chinese character for a word, so its decoder puts a space after each."""
    steps = [word_pieces, decoders.Fuse(), decoders.Replace(Regex(_CJK_SPACE), "")]
    return decoders.Sequence(steps)


def guarded(hf_tokenizer: HfTokenizer) -> HfTokenizer:
    """A unigram or word model finds special tokens in plain text, unless they are cut apart."""
    marked = [
        token for token in special_ids(hf_tokenizer) if len(token) > 1 and not token[0].isalnum()
    ]
    if marked and isinstance(hf_tokenizer.model, models.Unigram | models.WordLevel):
        pattern = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in marked)
        steps = [
            hf_tokenizer.pre_tokenizer,
            pre_tokenizers.Split(Regex(pattern), "merged_with_previous"),
        ]
        hf_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])
    return hf_tokenizer


def from_sentence_pieces(path: Path, config: Mapping[str, Any]) -> FastTokenizer:
    from lmkiln.tokenizer.sentence_pieces import convert

    try:
        hf_tokenizer, roles = convert(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: {str(error).removesuffix('.')}.") from error
    config = {**roles, **{key: value for key, value in config.items() if value is not None}}
    bos = config.get("bos_token", "")
    if config.get("add_bos_token") and (bos_id := hf_tokenizer.token_to_id(bos)) is not None:
        hf_tokenizer.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], pair=[bos, "$A", bos, "$B"], special_tokens=[(bos, bos_id)]
        )
    return adopt(hf_tokenizer, config)


def byte_pairs(folder: Path) -> HfTokenizer:
    try:
        model = models.BPE.from_file(*(os.fspath(folder / n) for n in ("vocab.json", "merges.txt")))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UserError(f"{folder}: cannot read vocab.json and merges.txt ({error}).") from error
    hf_tokenizer = HfTokenizer(model)
    hf_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    hf_tokenizer.decoder = decoders.ByteLevel()
    return hf_tokenizer


def distinct(tokens: list[str], path: Path) -> list[str]:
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


def from_characters(
    tokens: list[str], config: Mapping[str, Any], longer: Sequence[str] = ()
) -> Tokenizer:
    """Each of `longer`, which are among the tokens, is one token wherever the text has it."""
    tokens, roles, special = _with_special(tokens, config)
    characters = character_list(tokens, roles, special)
    if not (longer := [token for token in longer if token not in special]):
        return characters
    hf_tokenizer = characters.hf_tokenizer()
    hf_tokenizer.add_tokens([AddedToken(token, normalized=False) for token in longer])
    return FastTokenizer(hf_tokenizer, "loaded", roles)


def from_word_pieces(tokens: list[str], config: Mapping[str, Any]) -> Tokenizer:
    tokens, roles, special = _with_special(tokens, config)
    hf_tokenizer = HfTokenizer(models.WordPiece(numbered(tokens), unk_token="[UNK]"))
    has_capitals = any(re.fullmatch("[A-Z][a-z]*", token) for token in tokens)
    lower = bool(config.get("do_lower_case", not has_capitals))
    hf_tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lower)
    hf_tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    hf_tokenizer.decoder = _without_cjk_spaces(decoders.WordPiece())
    hf_tokenizer.add_special_tokens(special)
    return FastTokenizer(hf_tokenizer, "loaded", roles)


def _with_special(
    tokens: list[str], config: Mapping[str, Any]
) -> tuple[list[str], Roles, list[str]]:
    """Returns the tokens and then the special ones that they lack; the roles; all special ones."""
    listed = set(tokens)
    roles = {"unk_token": UNKNOWN} | find_roles(listed, config)
    special = list(dict.fromkeys([*roles.values(), *(mask for mask in MASKS if mask in listed)]))
    return tokens + [token for token in special if token not in listed], roles, special


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it holds more than plain data")


def nano_gpt_characters(path: Path) -> list[str]:
    """Of its meta.pkl, which is read as data alone and can run nothing."""
    try:
        with path.open("rb") as stream:
            by_id = _PlainData(stream).load()["itos"]
        return [str(by_id[n]) for n in range(len(by_id))]
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{path}: not the meta.pkl of nanoGPT ({error}).") from error
