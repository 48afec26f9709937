"""The ids of a pair's input or output, and the separator that its words have."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lmkiln.errors import UserError
from lmkiln.readers.passages import Ids
from lmkiln.readers.rows import Field
from lmkiln.tokenizer.tokenizer import Tokenizer, split_words
from lmkiln.tokenizer.words import WordList

_MARKS, _PUNCTUATION = (" | ", "|", "#"), (", ", ",", ";")
_NEARLY_ALL = 0.8
_SENTINEL = re.compile(r"(<extra_id_\d+>)")


def find_separator(texts: Sequence[str]) -> str | None:
    """None is white space. Prose has commas and hashtags too, but more spaces than either."""
    several = [text for text in texts if re.search(r"[\s|#,;]", text.strip())]
    whole = "\0".join(text.strip() for text in several)
    for mark in (*_MARKS, *_PUNCTUATION):
        count = len(re.findall(rf"(?<=\S){re.escape(mark)}(?=\S)", whole))
        spaces = whole.count(" ") - count * mark.count(" ")
        is_usual = sum(mark in text for text in several) >= _NEARLY_ALL * len(several)
        if is_usual and count > spaces / (8 if mark in _MARKS else 1):
            return mark
    return None


def words_of(field: Field, separator: str | None) -> list[str]:
    return split_words(field, separator) if isinstance(field, str) else list(map(str, field))


def text_of(field: Field, tokenizer: Tokenizer) -> str:
    """Of a field, as a model with this tokenizer would write it."""
    if isinstance(tokenizer, WordList):
        return (tokenizer.separator or " ").join(words_of(field, tokenizer.separator))
    if isinstance(field, str):
        return field
    if _are_ids(field):
        return tokenizer.decode(_token_ids(field, tokenizer).tolist())
    return " ".join(map(str, field))


def encode_fields(
    tokenizer: Tokenizer, fields: Sequence[Field], sentinels: bool = False
) -> tuple[Ids, NDArray[np.int64]]:
    """All their ids, with an EOS after each field, and where each field ends.

    A list of numbers is a list of words, or for any other tokenizer its own token ids.
    With `sentinels`, a text may spell them.
    """
    if sentinels and tokenizer.sentinel_ids:
        rows = [_with_sentinels(tokenizer, field) for field in fields]
    elif isinstance(tokenizer, WordList):
        words = [words_of(field, tokenizer.separator) for field in fields]
        flat = tokenizer.find(list(itertools.chain.from_iterable(words)))
        return _ended(flat, list(map(len, words)), tokenizer)
    else:
        texts = [text_of(field, tokenizer) for field in fields if not _are_ids(field)]
        encoded = iter(tokenizer.encode_batch(texts))
        rows = [_token_ids(x, tokenizer) if _are_ids(x) else next(encoded) for x in fields]
    return _ended(np.concatenate([np.empty(0, np.uint32), *rows]), list(map(len, rows)), tokenizer)


def _ended(ids: Ids, lengths: list[int], tokenizer: Tokenizer) -> tuple[Ids, NDArray[np.int64]]:
    if tokenizer.eos_id is None:
        raise UserError("The model has no tokenizer. Pass --vocab with one, or with its words.")
    ends = np.cumsum(lengths, dtype=np.int64)
    return np.insert(ids, ends, tokenizer.eos_id), ends + np.arange(1, len(ends) + 1)


def _with_sentinels(tokenizer: Tokenizer, field: Field) -> Ids:
    if not isinstance(field, str):
        return encode_fields(tokenizer, [field])[0][:-1]
    ids = []
    for part in _SENTINEL.split(field):
        is_sentinel = part in tokenizer.special and _SENTINEL.fullmatch(part)
        # The cut spans took their leading spaces with them.
        ids += [tokenizer.special[part]] if is_sentinel else tokenizer.encode(part.rstrip(" "))
    return np.array(ids, dtype=np.uint32)


def _are_ids(field: Field) -> bool:
    return not isinstance(field, str) and all(isinstance(item, int) for item in field)


def _token_ids(field: Field, tokenizer: Tokenizer) -> Ids:
    """Without the EOS and the padding that the ids may have come with."""
    ids = [int(item) for item in field]
    if bad := [number for number in ids if not 0 <= number < len(tokenizer)]:
        raise UserError(
            f"A record holds the id {bad[0]}, and the vocabulary has {len(tokenizer):,} tokens. "
            "If these are item ids rather than token ids, pass --vocab words."
        )
    while ids and ids[-1] in (tokenizer.eos_id, tokenizer.pad_id):
        ids.pop()
    return np.array(ids, dtype=np.uint32)
