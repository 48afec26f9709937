"""Conversations and preferences, for a decoder, as its chat template writes them.

{"messages": [{"role": "user", "content": "Hot?"}, {"role": "assistant", "content": "Yes."}]}
{"prompt": "Hot?", "chosen": "Yes, 1,200 degrees.", "rejected": "Touch it."}

In a store, the main column holds each conversation's ids, up to the end token of its last reply.
"learnt" has a truth value for each id, and "user-starts" has where the user's turns begin in each.
A preference's worse conversation is in "rejected", "rejected-learnt" and "rejected-user-starts".
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from lmkiln.config.recipe import Recipe
from lmkiln.data.dataset import TokenizerRequest
from lmkiln.data.schemas.pairs import PairDataset, Pairs
from lmkiln.data.schemas.records import sources_of
from lmkiln.data.store.index import MAIN
from lmkiln.data.store.writer import StoreWriter
from lmkiln.readers.conversations import (
    Conversation,
    ConversationRows,
    PreferenceRows,
    conversation_of,
)
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.passages import Passage
from lmkiln.readers.rows import Row
from lmkiln.readers.sources.inputs import Data
from lmkiln.terminal import warn
from lmkiln.tokenizer.chat import (
    PLAIN_WORDS,
    ChatTemplate,
    ChatTemplateError,
    Example,
    with_chat_template_or_plain,
)
from lmkiln.tokenizer.tokenizer import Tokenizer


class Columns(NamedTuple):
    """Their names, in the order of an `Example`'s fields."""

    ids: str
    learnt: str
    user_starts: str


CONVERSATION = Columns(MAIN, "learnt", "user-starts")
REJECTED = Columns("rejected", "rejected-learnt", "rejected-user-starts")


class Conversations(Pairs):
    name = "conversations"
    sides: ClassVar[Sequence[Columns]] = (CONVERSATION,)

    def open(self, data: Data, val: Data | None, recipe: Recipe) -> "ConversationDataset":
        return ConversationDataset(self, sources_of(data, val, recipe, "records"))

    def rows(self, corpus: Corpus) -> ConversationRows:
        return ConversationRows(corpus, usual_names=self.usual_names)

    def write(self, store: StoreWriter, split: str, rows: Sequence[Row]) -> None:
        encoded = self.encode(store.tokenizer, rows)
        for side, columns in enumerate(self.sides):
            examples = [sides[side] for sides in encoded]
            writers = (
                store.column(split, columns.ids),
                store.column(split, columns.learnt, dtype="|b1"),
                store.column(split, columns.user_starts, dtype="<i4"),
            )
            for writer, values in zip(writers, zip(*examples, strict=True), strict=False):
                writer.append(np.concatenate(values), np.cumsum(list(map(len, values))))

    def encode(self, tokenizer: Tokenizer, rows: Sequence[Row]) -> list[Sequence[Example]]:
        """For each row, an example for each of `sides`. One that the template refuses is bad."""
        template, count = _template_of(tokenizer), len(self.sides)

        def encoded(conversations: Sequence[Conversation]) -> list[Sequence[Example]]:
            sides = [side for x in conversations for side in (x.messages, x.rejected)[:count]]
            examples = list(map(_up_to_last_reply, template.encode_batch(sides)))
            return [examples[start : start + count] for start in range(0, len(examples), count)]

        try:
            return encoded([conversation_of(row) for row in rows])
        except ChatTemplateError:
            found = []
        for row in rows:
            try:
                found += encoded([conversation_of(row)])
            except ChatTemplateError as error:
                conversation_of(row).refuse(str(error))
        warn(f"Skipped {len(rows) - len(found):,} record(s) that the chat template refuses.")
        return found


class Preferences(Conversations):
    name = "preferences"
    sides = CONVERSATION, REJECTED

    def rows(self, corpus: Corpus) -> PreferenceRows:
        return PreferenceRows(corpus, usual_names=self.usual_names)


@dataclass(frozen=True)
class ConversationDataset(PairDataset):
    lists_are_words = False

    def tokenizer(self, request: TokenizerRequest) -> Tokenizer:
        return with_chat_template_or_plain(super().tokenizer(request))

    def passages(self, held_out_too: bool = False) -> Iterator[Passage]:
        yield Passage(PLAIN_WORDS, True)
        yield from super().passages(held_out_too)


_template_of = functools.lru_cache(maxsize=1)(ChatTemplate)


def _up_to_last_reply(example: Example) -> Example:
    """What follows its end token predicts nothing."""
    end = len(example.ids) - int(example.learnt[::-1].argmax())
    return Example(example.ids[:end], example.learnt[:end], example.user_starts)
