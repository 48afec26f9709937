"""A text as it is generated, and how much of its prompt the model reads."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from lmkiln.errors import UserError
from lmkiln.terminal import warn
from lmkiln.tokenizer.fast import FastTokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer


class Prompt(NamedTuple):
    tokens: int
    truncated_tokens: int  # Those that the model never reads.
    text: str = ""  # What the new text goes on from. A T5's output stands alone.
    ids: Sequence[int] = ()


class Generation:
    """Iterate for the prompt and then each new piece."""

    def __init__(
        self,
        prompt: Prompt,
        new: Iterable[int],
        tokenizer: Tokenizer,
        cut_at: int | None,
        stop: Sequence[str] = (),
    ) -> None:
        """If there are `cut_at` new ids, the limit ended the text, and not the model."""
        self.prompt_tokens = prompt.tokens
        self.truncated_tokens = prompt.truncated_tokens
        self.tokens = 0  # New ones, so far.
        self.finish_reason: Literal["stop", "length"] | None = None  # None until the end.
        pieces = tokenizer.decode_stream(self._counted(new, cut_at), prompt.ids)
        self._pieces = itertools.chain([prompt.text], self._until(stop, pieces))

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def _counted(self, ids: Iterable[int], cut_at: int | None) -> Iterator[int]:
        for token in ids:
            self.tokens += 1
            yield token
        self.finish_reason = "length" if self.tokens == cut_at else "stop"

    def _until(self, stop: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
        """Holds back text that may be the start of a stop string, until more of it is known."""
        held = ""
        for piece in pieces:
            held += piece
            if starts := [held.index(text) for text in stop if text in held]:
                self.finish_reason = "stop"
                yield held[: min(starts)]
                return
            safe = _safe_length(held, stop)
            yield held[:safe]
            held = held[safe:]
        if held:
            yield held


def _safe_length(text: str, stop: Sequence[str]) -> int:
    """How much of `text` no stop string can begin in, whatever follows."""
    for start in range(len(text)):
        if any(string.startswith(text[start:]) for string in stop):
            return start
    return len(text)


def check_prompt(prompt: str, where: str = "--prompt") -> None:
    if not isinstance(prompt, str):
        raise UserError(f"A prompt is a string, not {type(prompt).__name__}.")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: not valid UTF-8. Check the terminal's encoding.") from error


def encode_prompt(prompt: str, tokenizer: Tokenizer, context: int) -> Prompt:
    """For a decoder. It warns of unknown tokens and of truncation.

    For a model with a chat template, the prompt may spell special tokens, as in `transformers`.
    """
    check_prompt(prompt)
    if unknown := tokenizer.unknown_parts(prompt):
        what = "words" if tokenizer.kind == "words" else "characters"
        warn(f"The prompt has unknown {what}, not in the vocabulary: {' '.join(unknown)!r}.")
    ids = tokenizer.encode(prompt)
    spells_special = any(token in prompt for token in tokenizer.special)
    if spells_special and tokenizer.chat_template and isinstance(tokenizer, FastTokenizer):
        hf_tokenizer = tokenizer.hf_tokenizer()
        hf_tokenizer.encode_special_tokens = False
        ids = hf_tokenizer.encode(prompt, add_special_tokens=False).ids
    if truncated := max(0, len(ids) - context):
        warn(
            f"The prompt has {len(ids):,} tokens, and the context holds {context:,}. "
            f"The model does not read the first {truncated:,}."
        )
    return Prompt(len(ids), truncated, prompt, ids)
