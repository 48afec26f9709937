"""Adds tokens to a vocabulary, after its last id."""

import json
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer

from lmkiln.terminal import warn
from lmkiln.vocab.lists import split_words
from lmkiln.vocab.vocabulary import Vocabulary


def extended(vocabulary: Vocabulary, texts: Iterable[str], size: int | None = None) -> Vocabulary:
    """Each of `texts` that is not one token yet becomes one, while there are under `size`."""
    texts = [text for text in dict.fromkeys(texts) if text]
    known = [
        len(ids) == 1 and ids[0] != vocabulary.unknown_id for ids in vocabulary.encode_batch(texts)
    ]
    new = [text for text, is_known in zip(texts, known, strict=True) if not is_known]
    taken = vocabulary.ids()
    usable = [text for text in new if text not in taken and _can_be_token(vocabulary, text)]
    if len(usable) < len(new):
        left_out = sorted(set(new) - set(usable))
        warn(
            f"{len(left_out):,} text(s) cannot be tokens of this vocabulary, first {left_out[0]!r}."
        )
    usable = usable[: None if size is None else max(0, size - len(vocabulary))]
    state = json.loads(vocabulary.to_json())
    is_list = vocabulary.kind in ("char", "words")
    if is_list:
        state["model"]["vocab"] |= {text: len(vocabulary) + n for n, text in enumerate(usable)}
    tokenizer = Tokenizer.from_str(json.dumps(state))
    if not is_list:
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in usable])
    return Vocabulary(tokenizer, vocabulary.kind, vocabulary.roles, vocabulary.separator)


def token_texts(vocabulary: Vocabulary) -> list[str]:
    """What each ordinary token spells, by id. Those that are part of a character are left out."""
    special = {*vocabulary.unsampled_ids, vocabulary.boundary_id}
    texts = (vocabulary.decode([n]) for n in range(len(vocabulary)) if n not in special)
    return [text for text in texts if "\ufffd" not in text and not text.startswith("<unused ")]


def _can_be_token(vocabulary: Vocabulary, text: str) -> bool:
    if vocabulary.kind == "char":
        return len(text) == 1
    if vocabulary.kind == "words":
        return split_words(text, vocabulary.separator) == [text]
    # A byte-level decoder would take the é of an added "café" for a byte.
    return vocabulary.spelling(text).strip() == text.strip()
