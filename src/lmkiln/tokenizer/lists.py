"""Tokenizers whose vocabulary is a plain list of tokens, in the order of their ids."""

from collections.abc import Sequence

from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as HfTokenizer

from lmkiln.tokenizer.fast import FastTokenizer
from lmkiln.tokenizer.tokenizer import EOS, Roles, split_words


def character_list(tokens: Sequence[str], roles: Roles, special: Sequence[str]) -> FastTokenizer:
    hf_tokenizer = HfTokenizer(
        models.BPE(numbered(tokens), merges=[], unk_token=roles["unk_token"])
    )
    hf_tokenizer.decoder = decoders.Fuse()
    hf_tokenizer.add_special_tokens(list(special))
    return FastTokenizer(hf_tokenizer, "char", roles)


def word_tokenizer(
    tokens: Sequence[str], roles: Roles, special: Sequence[str], separator: str | None
) -> HfTokenizer:
    """One that gives the ids of a `WordList`, for `transformers`."""
    unknown = roles["unk_token"]
    hf_tokenizer = HfTokenizer(models.WordLevel(numbered(tokens), unk_token=unknown))
    gap = f"\\n|{_literal(separator)}" if separator else r"\s"
    if spelt := "|".join(_literal(t) for t in special if split_words(t, separator) == [t]):
        hf_tokenizer.normalizer = normalizers.Replace(
            Regex(f"(?:\\A|(?<={gap}))(?:{spelt})(?=\\z|{gap})"), unknown
        )
    if separator:
        hf_tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(gap), "removed")
        # A line end goes before each word, and all but the first become the separator.
        hf_tokenizer.decoder = decoders.Sequence(
            [
                decoders.Replace(Regex(r"\A"), "\n"),
                decoders.Fuse(),
                decoders.Strip("\n", left=1),
                decoders.Replace("\n", separator),
            ]
        )
    else:
        hf_tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    hf_tokenizer.add_special_tokens(list(special))
    return hf_tokenizer


def number_list(size: int, boundary: bool) -> FastTokenizer:
    """For ids that came without a tokenizer. With `boundary`, an EOS comes after them."""
    special = [EOS] if boundary else []
    hf_tokenizer = HfTokenizer(models.WordLevel(numbered([*map(str, range(size)), *special])))
    hf_tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    hf_tokenizer.add_special_tokens(special)
    return FastTokenizer(hf_tokenizer, "numbers", {"eos_token": EOS} if boundary else {})


def numbered(tokens: Sequence[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _literal(text: str) -> str:
    """`text` as a pattern for the tokenizer's own regular expressions."""
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)
