"""Adds tokens to a tokenizer, after its last id."""

import json
from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken
from tokenizers import Tokenizer as HfTokenizer

from lmkiln.errors import UserError
from lmkiln.terminal import warn
from lmkiln.tokenizer.fast import FastTokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer, split_words
from lmkiln.tokenizer.words import WordList


def with_tokens(tokenizer: Tokenizer, texts: Iterable[str]) -> Tokenizer:
    """Each of `texts` that is not one token yet becomes one."""
    grown, refused = _extended(tokenizer, texts, None)
    if refused:
        raise UserError(f"--add-tokens {refused[0]!r}: {_REASONS.get(tokenizer.kind, _GARBLED)}")
    return grown


def with_tokens_of(tokenizer: Tokenizer, other: Tokenizer, size: int | None) -> Tokenizer:
    """The same for the tokens of `other`, while there are under `size`."""
    if isinstance(tokenizer, WordList) and isinstance(other, WordList):
        return tokenizer.with_words(other, size)
    special = {*other.unsampled_ids, *other.stop_ids}
    texts = (other.decode([n]) for n in range(len(other)) if n not in special)
    whole = [text for text in texts if "\ufffd" not in text and not text.startswith("<unused ")]
    grown, refused = _extended(tokenizer, whole, size)
    if refused:
        reason = _REASONS.get(tokenizer.kind, _GARBLED)
        warn(f"{len(refused):,} token(s) are not added, first {refused[0]!r}: {reason}")
    return grown


_GARBLED = "this tokenizer would not give it back as it was."
_REASONS = {
    "char": "each token of this tokenizer is one character.",
    "words": "each token of this tokenizer is one word.",
}


def _extended(
    tokenizer: Tokenizer, texts: Iterable[str], size: int | None
) -> tuple[Tokenizer, list[str]]:
    """Returns the extended tokenizer, and the texts that cannot be tokens."""
    texts = [text for text in dict.fromkeys(texts) if text]
    if isinstance(tokenizer, WordList):
        words = {text for text in texts if split_words(text, tokenizer.separator) == [text]}
        grown = tokenizer.with_words([text for text in texts if text in words], size)
        return grown, [text for text in texts if text not in words]
    assert isinstance(tokenizer, FastTokenizer)
    hf_tokenizer, taken = tokenizer.hf_tokenizer(), tokenizer.ids()
    state = json.loads(hf_tokenizer.to_str())
    spellings, refused = dict[str, None](), []
    for text in (text for text in texts if text not in taken and not _is_known(tokenizer, text)):
        if (spelling := _spelling(hf_tokenizer, state["model"], tokenizer.kind, text)) is None:
            refused.append(text)
        elif spelling not in taken:
            spellings[spelling] = None
    new = list(spellings)[: None if size is None else max(0, size - len(tokenizer))]
    return tokenizer.with_hf_tokenizer(_appended(state, taken, new, tokenizer.kind)), refused


def _is_known(tokenizer: Tokenizer, text: str) -> bool:
    """A character may come with a mark for the beginning of a word."""
    ids = tokenizer.encode(text)
    whole = len(text) == 1 and not any("\ufffd" in tokenizer.decode([n]) for n in ids)
    return tokenizer.unk_id not in ids and (len(ids) == 1 or whole)


def _spelling(hf_tokenizer: HfTokenizer, model: dict[str, Any], kind: str, text: str) -> str | None:
    if kind == "char":
        return text if len(text) == 1 else None
    if model["type"] == "Unigram":
        plain = hf_tokenizer.normalizer.normalize_str(text) if hf_tokenizer.normalizer else text
        plain = plain.strip("▁ ")
        return plain if len(plain.replace("▁", " ").split()) == 1 else None
    # A byte-level decoder would take the é of an added "café" for a byte.
    decoded = hf_tokenizer.decoder.decode([text]) if hf_tokenizer.decoder else text
    return text if decoded.strip() == text.strip() else None


def _appended(
    state: dict[str, Any], taken: dict[str, int], new: list[str], kind: str
) -> HfTokenizer:
    """An added token cuts the text, and SentencePiece would put a space after each cut. So the
    tokens go into the model itself where it can take them.
    """
    model, inner = state["model"], list[str]()
    later = sorted(taken, key=taken.__getitem__)[len(model["vocab"]) :]  # Added before.
    if model["type"] == "Unigram":
        inner, lowest = new, min(score for _, score in model["vocab"])
        model["vocab"] += [[token, lowest] for token in later]
        model["vocab"] += [[token, lowest if len(token) == 1 else 0.0] for token in new]
    elif kind == "char" or model.get("byte_fallback"):
        inner = [token for token in new if len(token) == 1]
        first = max(taken.values()) + 1
        model["vocab"] |= {token: taken[token] for token in later}
        model["vocab"] |= {token: first + n for n, token in enumerate(inner)}
    hf_tokenizer, placed = HfTokenizer.from_str(json.dumps(state)), set(inner)
    hf_tokenizer.add_tokens(
        [AddedToken(text, normalized=False) for text in new if text not in placed]
    )
    return hf_tokenizer
