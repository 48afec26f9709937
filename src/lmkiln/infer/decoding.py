"""Continues a text, one token at a time, with a key-value cache."""

from collections.abc import Iterator, Sequence

import torch

from lmkiln.errors import UserError
from lmkiln.infer.config import Sampling
from lmkiln.infer.sampling import check_finite, probabilities
from lmkiln.models.causal import CausalModel
from lmkiln.vocab.vocabulary import Vocabulary


@torch.no_grad()
def continuation(
    model: CausalModel, vocabulary: Vocabulary, prompt: Sequence[int], sampling: Sampling
) -> Iterator[int]:
    """Yields new ids, up to the end of the document. An empty prompt begins a document.

    When the context is full, the cache is rebuilt from its last three quarters. Learned positions
    cannot slide, and rebuilding for every token would give up the cache.
    """
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
    config, device = model.config, model.head.weight.device
    context = min(sampling.window or config.context, config.positions)
    kept = context if sampling.window else max(1, context * 3 // 4)
    ids = list(prompt)
    if vocabulary.first_id is not None and (not ids or vocabulary.opening_id is not None):
        ids.insert(0, vocabulary.first_id)
    if not ids:
        raise UserError("This model has no token that begins a document. Give a --prompt.")
    barred = vocabulary.unsampled_ids
    if not sampling.stops and vocabulary.boundary_id is not None:
        barred = [*barred, vocabulary.boundary_id]
    seen, cache, unread = set(prompt), model.new_cache(context), ids[-context:]
    for _ in range(sampling.max_tokens):
        if cache[0].length == context:
            cache, unread = model.new_cache(context), ids[-kept:]
        # A model may have more rows than its vocabulary has tokens.
        logits = model(torch.tensor([unread], device=device), cache=cache)[0, -1, : len(vocabulary)]
        check_finite(logits)
        logits[barred] = -torch.inf
        ends = probabilities(logits, seen, sampling).cumsum(0)  # multinomial stops at 2**24 ids.
        place = torch.rand((), dtype=ends.dtype, generator=generator) * ends[-1]
        token = int(torch.searchsorted(ends, place, right=True))
        if token == vocabulary.boundary_id:
            return
        yield token
        ids.append(token)
        seen.add(token)
        unread = [token]
