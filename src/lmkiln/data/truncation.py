"""Shortens a conversation to the context, so that its last reply is never cut away whole."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lmkiln.tokenizer.chat import Example

LONGEST_CONTEXT = 4096  # Up to this, a context that is not given grows to fit the conversations.

_LEAST_PROMPT = 1 / 4  # Of the context: what a prompt keeps, however long its reply is.
_PROMPT_HEAD = (
    1 / 3
)  # Of what is kept of a prompt. Its end has the question and the reply's marker.


def truncated(sides: Sequence[Example], context: int) -> Sequence[Example]:
    """`sides` are one conversation, or a preference's two, which keep the same of their prompt.

    Early turns go first, then the prompt's middle, and last the reply's end. A cut reply has
    no end token: it does not end there. The model never reads the last id, so there is one more.
    """
    limit = context + 1
    if all(len(side.ids) <= limit for side in sides):
        return sides
    longest_reply = max(map(_reply_length, sides))
    room = max(limit - longest_reply, int(limit * _LEAST_PROMPT), 1)
    shortened = []
    for side in sides:
        reply = np.arange(reply_start(side), len(side.ids))
        kept = np.concatenate([_kept_of_prompt(side, room), reply])[:limit]
        learnt = side.learnt[kept]
        # A token is not learnt from one that never came before it.
        learnt[1:] &= (np.diff(kept) == 1) | (kept[1:] == reply[0])
        learnt[0] = False
        shortened.append(Example(side.ids[kept], learnt, side.user_starts[:0]))
    return shortened


def loses_reply_end(sides: Sequence[Example], context: int) -> bool:
    kept = truncated(sides, context)
    return any(
        _reply_length(x) < _reply_length(whole) for x, whole in zip(kept, sides, strict=True)
    )


def _reply_length(example: Example) -> int:
    return len(example.ids) - reply_start(example)


def reply_start(example: Example) -> int:
    """Of the last reply, which ends the example."""
    return len(example.ids) - int(example.learnt[::-1].argmin())


def _kept_of_prompt(example: Example, room: int) -> NDArray[np.int64]:
    """A later turn's text takes the place of the first's, so the system prompt and markers stay."""
    end = reply_start(example)
    kept = np.arange(end)
    for start in example.user_starts[1:]:
        if len(kept) <= room:
            break
        kept = np.concatenate([np.arange(example.user_starts[0]), np.arange(start, end)])
    if len(kept) <= room:
        return kept
    head = int(room * _PROMPT_HEAD)
    return np.concatenate([kept[:head], kept[head - room :]])
