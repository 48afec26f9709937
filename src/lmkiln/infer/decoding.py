"""Continues a text, one token at a time, with a key-value cache."""

from collections.abc import Iterator, Sequence

import torch

from lmkiln.errors import UserError
from lmkiln.infer.config import Sampling
from lmkiln.infer.sampling import probabilities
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
    context, device = model.config.context, model.head.weight.device
    ids = list(prompt) or [vocabulary.boundary_id]
    seen, cache, unread = set(prompt), model.new_cache(), ids[-context:]
    for _ in range(sampling.max_tokens):
        if cache[0].length == context:
            cache, unread = model.new_cache(), ids[-max(1, context * 3 // 4) :]
        # A model may have more rows than its vocabulary has tokens.
        logits = model(torch.tensor([unread], device=device), cache=cache)[0, -1, : len(vocabulary)]
        if not logits.isfinite().all():
            raise UserError("The model gives NaN or infinite logits: its training has diverged.")
        logits[vocabulary.unsampled_ids] = -torch.inf
        token = int(
            torch.multinomial(probabilities(logits, seen, sampling), 1, generator=generator)
        )
        if token == vocabulary.boundary_id:
            return
        yield token
        ids.append(token)
        seen.add(token)
        unread = [token]
