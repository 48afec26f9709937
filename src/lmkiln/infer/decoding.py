"""Continues a text, one token at a time, with a key-value cache."""

from collections.abc import Collection, Iterator, Sequence

import torch

from lmkiln.config.generation import Sampling
from lmkiln.errors import UserError
from lmkiln.infer.reading import DecoderLM, Reader
from lmkiln.infer.sampling import Sampler
from lmkiln.tokenizer.tokenizer import Tokenizer


def opening(prompt: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """The prompt after the tokenizer's own BOS, never two. An empty one begins a document."""
    ids = list(prompt)
    if tokenizer.first_id is not None and (not ids or tokenizer.bos_id not in (None, ids[0])):
        ids.insert(0, tokenizer.first_id)
    if not ids:
        raise UserError("This model has no BOS token to begin a document with. Give a --prompt.")
    return ids


@torch.no_grad()
def continuation(
    model: DecoderLM,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    sampling: Sampling,
    stop_ids: Collection[int] = (),
) -> Iterator[int]:
    """Yields new ids, up to one of `stop_ids`: by default the tokenizer's.

    When the context is full, the cache is rebuilt from its last three quarters. Learned positions
    cannot slide, and rebuilding for every token would give up the cache.
    """
    context = model.config.context
    kept = max(1, context * 3 // 4)
    ids = opening(prompt, tokenizer)
    stop_ids = stop_ids or tokenizer.stop_ids
    sampler = Sampler(sampling, prompt, barred_ids(tokenizer, stop_ids))
    reader = Reader(model, context)
    unread, start = ids[-context:], 0
    for _ in range(sampling.max_tokens):
        if start == context:
            unread, start = ids[-kept:], 0
        logits = reader.next_logits(unread, start)
        token = sampler.pick(logits[: len(tokenizer)])  # The LM head may have spare rows.
        if token in stop_ids:
            return
        yield token
        ids.append(token)
        unread, start = [token], start + len(unread)


def common_length(*sequences: Sequence[int]) -> int:
    """Of the longest prefix that they all have."""
    first, last = min(sequences, key=list), max(sequences, key=list)
    differing = (n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return next(differing, len(first))


def barred_ids(tokenizer: Tokenizer, stop_ids: Collection[int]) -> list[int]:
    """Those that are never generated."""
    return [token for token in tokenizer.unsampled_ids if token not in stop_ids]
