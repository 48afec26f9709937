"""Vocabularies that are a plain list of tokens, in the order of their ids."""

from collections.abc import Sequence

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from lmkiln.vocab.tokenized import Tokenized
from lmkiln.vocab.vocabulary import BOUNDARY, Roles, split_words


def character_list(tokens: Sequence[str], roles: Roles, special: Sequence[str]) -> Tokenized:
    tokenizer = Tokenizer(models.BPE(numbered(tokens), merges=[], unk_token=roles["unk_token"]))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(list(special))
    return Tokenized(tokenizer, "char", roles)


def word_tokenizer(
    tokens: Sequence[str], roles: Roles, special: Sequence[str], separator: str | None
) -> Tokenizer:
    """One that gives the ids of a `WordList`, for `transformers`."""
    unknown = roles["unk_token"]
    tokenizer = Tokenizer(models.WordLevel(numbered(tokens), unk_token=unknown))
    gap = f"\\n|{_literal(separator)}" if separator else r"\s"
    if spelt := "|".join(_literal(t) for t in special if split_words(t, separator) == [t]):
        tokenizer.normalizer = normalizers.Replace(
            Regex(f"(?:\\A|(?<={gap}))(?:{spelt})(?=\\z|{gap})"), unknown
        )
    if separator:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(gap), "removed")
        # A line end goes before each word, and all but the first become the separator.
        tokenizer.decoder = decoders.Sequence(
            [
                decoders.Replace(Regex(r"\A"), "\n"),
                decoders.Fuse(),
                decoders.Strip("\n", left=1),
                decoders.Replace("\n", separator),
            ]
        )
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def number_list(size: int, boundary: bool) -> Tokenized:
    """For ids that came without a vocabulary. Any boundary token comes after them."""
    special = [BOUNDARY] * boundary
    tokenizer = Tokenizer(models.WordLevel(numbered([*map(str, range(size)), *special])))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    return Tokenized(tokenizer, "numbers", {"eos_token": BOUNDARY} if boundary else {})


def numbered(tokens: Sequence[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _literal(text: str) -> str:
    """`text` as a pattern for the tokenizer's own regular expressions."""
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)
