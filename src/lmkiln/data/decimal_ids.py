"""Tells text files of token ids, as "2 9 14 7", from text that happens to be numbers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from lmkiln.config.reading import Reading
from lmkiln.readers import compression
from lmkiln.readers.formats.table import named_format
from lmkiln.readers.formats.text import decimal_ids
from lmkiln.readers.sources.source import Source
from lmkiln.terminal import say
from lmkiln.tokenizer.tokenizer import Tokenizer

_JUDGED_TOKENS = 1000


def with_decimal_ids(
    sources: Sequence[Source], reading: Reading, load: Callable[[], Tokenizer | None]
) -> list[Source]:
    """They are ids if all of them are nothing but numbers, and the tokenizer is one for words.

    `load` gives the tokenizer that exists already, if any. It is called only where that matters.
    """
    largest = 0
    for source in sources:
        if reading.format or source.format or named_format(source.name):
            return list(sources)
        head = compression.peek(source)[1].replace(b"\0", b"").decode("ascii", "ignore")
        if len(head) < 0.45 * min(source.size, compression.HEAD) or not (ids := decimal_ids(head)):
            return list(sources)
        largest = max(largest, *ids)
    tokenizer = load() if sources else None
    if tokenizer is None or largest >= len(tokenizer) or not _is_for_words(tokenizer):
        return list(sources)
    say(f"{sources[0]} is read as token ids. --format text reads its digits as text.")
    return [replace(source, format="ids") for source in sources]


def _is_for_words(tokenizer: Tokenizer) -> bool:
    """One that was made from numbers, or lists item ids, has few tokens with a letter."""
    special = set(tokenizer.special.values())
    ids = range(0, len(tokenizer), 1 + len(tokenizer) // _JUDGED_TOKENS)
    tokens = [tokenizer.decode([token]) for token in ids if token not in special]
    return 3 * sum(any(map(str.isalpha, token)) for token in tokens) > len(tokens)
