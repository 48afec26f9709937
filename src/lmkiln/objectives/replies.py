"""`predict` with a decoder: a reply to each record, or a continuation if it has no template."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from more_itertools import chunked

from lmkiln.config.generation import Search
from lmkiln.data.counts import nothing_read
from lmkiln.errors import UserError
from lmkiln.infer.batches import Ids, completions
from lmkiln.infer.chat import prompt_room, truncated_prompt, without_oldest_turns
from lmkiln.infer.decoding import opening
from lmkiln.objectives.objective import LoadedModel
from lmkiln.readers.conversations import ConversationRow
from lmkiln.readers.messages import Messages
from lmkiln.readers.records import notices
from lmkiln.readers.rows import Row, Rows
from lmkiln.terminal import warn
from lmkiln.tokenizer.chat import ChatTemplate
from lmkiln.tokenizer.fields import text_of

_CHUNK_ROWS = 8192  # Read at a time, and sorted by length.
_MAX_TOKENS = 256
_KEYS = "output", "input_tokens", "truncated_tokens", "finish_reason"


class _Prompt(NamedTuple):
    ids: Ids
    whole_length: int  # Before truncation.


def turns_of(row: Row) -> Messages:
    return row.conversation.messages if isinstance(row, ConversationRow) else []


class Replies:
    def __init__(self, loaded: LoadedModel, search: Search, context: int | None = None) -> None:
        self._model = loaded.model
        self._tokenizer = tokenizer = loaded.tokenizer
        self._template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        self._stop_ids = self._template.end_ids if self._template else tokenizer.stop_ids
        self._beams = search.beams
        self._max_tokens = search.max_tokens or _MAX_TOKENS
        config = loaded.model.backbone.config
        # A chat model was pre-trained on longer texts than the conversations that tuned it.
        self._context = context or (config.positions if self._template else config.context)
        self._room = prompt_room(self._context, self._max_tokens)

    def results(self, rows: Rows) -> Iterator[dict[str, Any]]:
        """In the order of the rows."""
        if rows.key_field in _KEYS:
            raise UserError(
                f"--key-field {rows.key_field}: the result has that name. Use another field."
            )
        return self._results(rows)

    def _results(self, rows: Rows) -> Iterator[dict[str, Any]]:
        counts: Counter[str] = Counter()  # Of the results that have each key.
        for chunk in chunked(rows, _CHUNK_ROWS):
            prompts = ((text_of(row.input, self._tokenizer), turns_of(row)) for row in chunk)
            for row, result in zip(chunk, self.to(prompts), strict=True):
                counts.update(result.keys())
                yield {rows.key_field: row.key, **result} if rows.key_field else result
        if not counts:
            raise nothing_read(rows.corpus, rows.faults)
        for notice in notices(rows.faults):
            warn(notice)
        if cut := counts["truncated_tokens"]:
            warn(f"{cut:,} input(s) were truncated, for a context of {self._context:,} tokens.")
        if unfinished := counts["finish_reason"]:
            warn(
                f"{unfinished:,} output(s) had not ended after {self._max_tokens:,} token(s) or at "
                "the end of the context, and were cut there. --max-tokens sets that limit."
            )

    def to(self, prompts: Iterable[tuple[str, Messages]]) -> Iterator[dict[str, Any]]:
        """Each prompt is a text, and its turns if it is a conversation."""
        return self._replies([self._prompt(*prompt) for prompt in prompts])

    def _prompt(self, text: str, turns: Messages) -> _Prompt:
        if not self._template:
            ids = opening(self._tokenizer.encode(text), self._tokenizer)
            kept = ids[-self._room :]
            if self._tokenizer.bos_id is not None:
                kept[0] = ids[0]
            return _Prompt(tuple(kept), len(ids))
        messages = turns or [{"role": "user", "content": text}]
        kept = ids = self._template.prompt_ids(messages)
        if len(ids) > self._room:
            latest = without_oldest_turns(self._template, messages, self._room)
            kept = truncated_prompt(self._template, latest, self._room)
        return _Prompt(tuple(kept), len(ids))

    def _replies(self, prompts: list[_Prompt]) -> Iterator[dict[str, Any]]:
        outputs = completions(
            self._model,
            self._tokenizer,
            [prompt.ids for prompt in prompts],
            self._stop_ids,
            self._beams,
            self._max_tokens,
            self._context,
        )
        for prompt, (ids, is_finished) in zip(prompts, outputs, strict=True):
            pieces = self._tokenizer.decode_stream(ids, after=() if self._template else prompt.ids)
            result: dict[str, Any] = {"output": "".join(pieces)}
            if not is_finished:
                result["finish_reason"] = "length"
            if cut := prompt.whole_length - len(prompt.ids):
                result |= {"input_tokens": prompt.whole_length, "truncated_tokens": cut}
            yield result
