"""Finds the outputs of an encoder-decoder, for a batch of inputs at once."""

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
    """As `likeliest`, for the first word of each output."""
    starts = barred.new_full((len(memory.states), 1), model.backbone.config.start_id)
    hidden = _finite(model.backbone.decode(starts, memory))
    return likeliest(hidden, model.head.output.weight, count, barred, barred_pairs)


def beam_search(
    model: Seq2SeqLM, memory: Memory, beams: int, most: int, end: int, barred: Tensor
) -> list[list[int]]:
    """For each input, the output of the best mean log-probability a token, without its `end`.

    One beam is greedy search. An input leaves the batch once `beams` have finished and no open one
    is as good as the best; or sooner if none could become so within `most` tokens.
    """
    count, device = len(memory.states), barred.device
    rows = torch.arange(count, device=device)  # The inputs that are still open.
    paths = barred.new_full((count, 1, 1), model.backbone.config.start_id)  # [N, beams, length]
    sums = torch.zeros(count, 1, device=device)
    best, outputs = sums.new_full((count,), -torch.inf), [list[int]() for _ in range(count)]
    finished = torch.zeros_like(rows)
    cache = model.backbone.new_cache(memory.states.size(1), most)
    for length in range(1, most + 1):
        hidden = _finite(model.backbone.decode(paths[..., -1].reshape(-1, 1), memory, cache))
        scores, ids = likeliest(hidden, model.head.output.weight, beams + 1, barred)
        scores, ids = (sums.reshape(-1, 1) + scores).view(len(rows), -1), ids.view(len(rows), -1)
        ended = (ids == end) | (length == most)

        top = scores.topk(beams).indices  # Only an end among these finishes a beam.
        ending = scores.gather(1, top).where(ended.gather(1, top), -torch.inf)
        means, first = (ending / length).max(1)
        for n in (means > best[rows]).nonzero().flatten().tolist():
            place = int(top[n, first[n]])
            output = [*paths[n, place // (beams + 1), 1:].tolist(), int(ids[n, place])]
            outputs[rows[n]], best[rows[n]] = output[:-1] if output[-1] == end else output, means[n]

        sums, places = scores.masked_fill(ended, -torch.inf).topk(beams)
        finished[rows] += (ended & scores.isfinite()).gather(1, top).sum(1)
        hopes = sums[:, 0] / torch.where(finished[rows] < beams, most, length)
        if not len(going := (hopes > best[rows]).nonzero().flatten()):
            break
        parents = (going[:, None] * paths.size(1) + places[going] // (beams + 1)).flatten()
        same_inputs = len(parents) == len(memory.states) and len(going) == len(rows)
        for n, layer in enumerate(cache):  # The odd ones are of the inputs.
            if not same_inputs or (beams > 1 and n % 2 == 0):
                layer.select(parents)
        memory = memory if same_inputs else Memory(*(part[parents] for part in memory))
        before = paths.flatten(0, 1)[parents].view(len(going), beams, -1)
        paths = torch.cat([before, ids.gather(1, places)[going, :, None]], 2)
        rows, sums = rows[going], sums[going]
    return outputs


def _finite(hidden: Tensor) -> Tensor:
    check_finite(hidden)
    return hidden[:, 0]
