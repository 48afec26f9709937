"""Continues a text, one token at a time, with a key-value cache."""

from collections.abc import Iterator, Sequence

import torch

from lmkiln.errors import UserError
from lmkiln.infer.config import Sampling
from lmkiln.infer.sampling import Sampler
from lmkiln.models.causal import CausalModel
from lmkiln.vocab.vocabulary import Vocabulary


def opening(prompt: Sequence[int], vocabulary: Vocabulary) -> list[int]:
    """The prompt after the tokenizer's own BOS. An empty one begins a document."""
    ids = list(prompt)
    if vocabulary.first_id is not None and (not ids or vocabulary.opening_id is not None):
        ids.insert(0, vocabulary.first_id)
    if not ids:
        raise UserError("This model has no token that begins a document. Give a --prompt.")
    return ids


@torch.no_grad()
def continuation(
    model: CausalModel, vocabulary: Vocabulary, prompt: Sequence[int], sampling: Sampling
) -> Iterator[int]:
    """Yields new ids, up to the end of the document.

    When the context is full, the cache is rebuilt from its last three quarters. Learned positions
    cannot slide, and rebuilding for every token would give up the cache.
    """
    context, device = model.config.context, model.head.weight.device
    kept = max(1, context * 3 // 4)
    ids, sampler = opening(prompt, vocabulary), Sampler(sampling, prompt, vocabulary.unsampled_ids)
    cache, unread = model.new_cache(context), ids[-context:]
    for _ in range(sampling.max_tokens):
        if cache[0].length == context:
            cache, unread = model.new_cache(context), ids[-kept:]
        logits = model(torch.tensor([unread], device=device), cache=cache)
        token = sampler.pick(logits[0, -1, : len(vocabulary)])  # A model may have spare rows.
        if token == vocabulary.boundary_id:
            return
        yield token
        ids.append(token)
        unread = [token]
