"""A conversation with a decoder, which keeps its KV cache between turns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lmkiln.config.generation import Sampling
from lmkiln.errors import UserError
from lmkiln.infer.decoding import barred_ids, common_length
from lmkiln.infer.generation import Generation, Prompt, check_prompt
from lmkiln.infer.reading import DecoderLM, Reader
from lmkiln.infer.sampling import Sampler
from lmkiln.terminal import warn
from lmkiln.tokenizer.chat import ChatTemplate, Message
from lmkiln.tokenizer.tokenizer import Tokenizer


def prompt_room(context: int, max_tokens: int) -> int:
    """The longest prompt. It leaves a reply its `max_tokens`, or a quarter of the context."""
    return context - min(max_tokens, context // 4)


def without_oldest_turns(
    template: ChatTemplate, messages: Sequence[Message], room: int
) -> list[Message]:
    """As many as fit in `room` tokens, but at least the system prompt and the last user's turn."""
    kept = list(messages)
    while len(template.prompt_ids(kept)) > room:
        turns = [n for n, message in enumerate(kept) if message["role"] == "user"]
        if len(turns) < 2:
            break
        del kept[turns[0] : turns[1]]
    return kept


def truncated_prompt(template: ChatTemplate, messages: Sequence[Message], room: int) -> list[int]:
    """At most `room` ids. The last turn loses its beginning, and what comes before it stays, unless
    that takes over half of the room.
    """
    ids = template.prompt_ids(messages)
    if len(ids) <= room:
        return ids
    blank = template.prompt_ids([*messages[:-1], {**messages[-1], "content": ""}])
    head = min(common_length(ids, blank), room // 2)
    return ids[:head] + ids[head - room :]


@dataclass(repr=False)
class Chat:
    """Made by `LanguageModel.chat`. `messages` are what the model reads, and may be edited."""

    _model: DecoderLM
    _tokenizer: Tokenizer
    _sampling: Sampling
    _context: int
    _computed: Callable[[Iterator[int]], Iterator[int]]  # In the model's precision.
    messages: list[Message] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._template = ChatTemplate(self._tokenizer)
        barred = barred_ids(self._tokenizer, self._template.end_ids)
        self._sampler = Sampler(self._sampling, (), barred)
        self._reader = Reader(self._model, self._context)
        self._cached_ids: list[int] = []
        self.finish_reason: str | None = None  # Of the last reply, once it has ended.
        # A template that refuses a system prompt says so before the user has typed.
        self._template.prompt_ids([*self.messages, {"role": "user", "content": "Hello"}])

    def send(self, text: str) -> str:
        """The reply to the user's next turn."""
        return "".join(self.stream(text))

    def stream(self, text: str) -> Iterator[str]:
        """As `send`, in pieces. If the caller stops early, the reply is the pieces so far."""
        check_prompt(text, "The user's turn")
        messages = [*self.messages, {"role": "user", "content": text}]
        room = prompt_room(self._context, self._sampling.max_tokens)
        ids = self._template.prompt_ids(messages)
        if len(ids) > room:
            # Dropping turns spoils the cache, so this makes room for the next few too.
            kept = without_oldest_turns(self._template, messages, room * 3 // 4)
            full = f"The context of {self._context:,} tokens is full"
            if dropped := len(messages) - len(kept):
                warn(f"{full}, so the {dropped:,} oldest turns were dropped.")
            if (cut := len(self._template.prompt_ids(kept)) - room) > 0:
                warn(f"{full}. The model does not read {cut:,} tokens of this turn's prompt.")
            messages = kept
            ids = truncated_prompt(self._template, kept, room)
        if not ids:
            raise UserError("The model's chat template writes nothing. Choose another model.")
        reply = {"role": "assistant", "content": ""}
        self.messages = [*messages, reply]
        self.finish_reason = None
        return self._pieces(ids, reply)

    def _pieces(self, ids: list[int], reply: dict[str, str]) -> Iterator[str]:
        limit = min(self._sampling.max_tokens, self._context + 1 - len(ids))
        new = self._computed(self._new_ids(ids, limit))
        prompt = Prompt(len(ids), truncated_tokens=0)
        generation = Generation(prompt, new, self._tokenizer, limit, self._sampling.stop)
        for piece in filter(None, generation):
            reply["content"] += piece
            yield piece
        self.finish_reason = generation.finish_reason

    @torch.no_grad()
    def _new_ids(self, prompt: list[int], limit: int) -> Iterator[int]:
        self._sampler.restart(prompt)
        ids = list(prompt)
        for _ in range(limit):
            token = self._sampler.pick(self._logits_after(ids))
            if token in self._template.end_ids:
                return
            yield token
            ids.append(token)

    def _logits_after(self, ids: list[int]) -> Tensor:
        """Computes only what follows the longest prefix of `ids` that is in the cache.

        Ctrl-C in a forward pass leaves some layers with more than `_cached_ids`, never with fewer.
        """
        self._cached_ids = ids[: common_length(self._cached_ids, ids[:-1])]
        start = len(self._cached_ids)
        logits = self._reader.next_logits(ids[start:], start)
        self._cached_ids = list(ids)
        return logits[: len(self._tokenizer)]
