"""Beam search for an encoder-decoder, over a batch of inputs at once."""

import torch
from torch import Tensor

from lmkiln.infer.sampling import check_finite
from lmkiln.models.encoder_decoder import EncoderDecoder, Memory
from lmkiln.models.heads import LMHead
from lmkiln.models.model import Model
from lmkiln.ops.softmax import likeliest

Seq2SeqLM = Model[EncoderDecoder, LMHead]


def first_words(
    model: Seq2SeqLM, memory: Memory, count: int, barred: Tensor, barred_pairs: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `likeliest`, for the first token of each output."""
    starts = barred.new_full((len(memory.states), 1), model.backbone.config.start_id)
    hidden = _checked_states(model.backbone.decode(starts, memory))
    return likeliest(hidden, model.head.output.weight, count, barred, barred_pairs)


def beam_search(
    model: Seq2SeqLM, memory: Memory, beams: int, max_tokens: int, eos_id: int, barred: Tensor
) -> list[list[int]]:
    """For each input, the output with the best mean log-probability per token, without its EOS.

    One beam is greedy search. An input leaves the batch once `beams` have finished and no open one
    is as good as the best; or sooner if none could become so within `max_tokens`.
    """
    count = len(memory.states)
    device = barred.device
    rows = torch.arange(count, device=device)  # The inputs that are still open.
    paths = barred.new_full((count, 1, 1), model.backbone.config.start_id)  # [N, beams, length]
    sums = torch.zeros(count, 1, device=device)
    best = sums.new_full((count,), -torch.inf)
    outputs: list[list[int]] = [[] for _ in range(count)]
    finished = torch.zeros_like(rows)
    cache = model.backbone.new_cache(memory.states.size(1), max_tokens)
    for length in range(1, max_tokens + 1):
        last_ids = paths[..., -1].reshape(-1, 1)
        hidden = _checked_states(model.backbone.decode(last_ids, memory, cache))
        scores, ids = likeliest(hidden, model.head.output.weight, beams + 1, barred)
        scores = (sums.reshape(-1, 1) + scores).view(len(rows), -1)
        ids = ids.view(len(rows), -1)
        ended = (ids == eos_id) | (length == max_tokens)

        top = scores.topk(beams).indices  # Only an EOS among these finishes a beam.
        ending = scores.gather(1, top).where(ended.gather(1, top), -torch.inf)
        means, first = (ending / length).max(1)
        for n in (means > best[rows]).nonzero().flatten().tolist():
            candidate = int(top[n, first[n]])
            output = [*paths[n, candidate // (beams + 1), 1:].tolist(), int(ids[n, candidate])]
            outputs[rows[n]] = output[:-1] if output[-1] == eos_id else output
            best[rows[n]] = means[n]

        sums, candidates = scores.masked_fill(ended, -torch.inf).topk(beams)
        finished[rows] += (ended & scores.isfinite()).gather(1, top).sum(1)
        upper_bounds = sums[:, 0] / torch.where(finished[rows] < beams, max_tokens, length)
        open_rows = (upper_bounds > best[rows]).nonzero().flatten()
        if not len(open_rows):
            break
        parent_beams = candidates[open_rows] // (beams + 1)
        parents = (open_rows[:, None] * paths.size(1) + parent_beams).flatten()
        same_inputs = len(parents) == len(memory.states) and len(open_rows) == len(rows)
        for n, layer in enumerate(cache):  # The odd ones are cross-attention's.
            if not same_inputs or (beams > 1 and n % 2 == 0):
                layer.select(parents)
        memory = memory if same_inputs else Memory(*(part[parents] for part in memory))
        before = paths.flatten(0, 1)[parents].view(len(open_rows), beams, -1)
        paths = torch.cat([before, ids.gather(1, candidates)[open_rows, :, None]], 2)
        rows, sums = rows[open_rows], sums[open_rows]
    return outputs


def _checked_states(hidden: Tensor) -> Tensor:
    check_finite(hidden)
    return hidden[:, 0]
