"""Beam search for an encoder-decoder, over a batch of inputs at once."""

from torch import Tensor

from lmkiln.infer.sampling import check_finite
from lmkiln.infer.search import BeamSearch
from lmkiln.models.encoder_decoder import EncoderDecoder, Memory
from lmkiln.models.heads import LMHead
from lmkiln.models.model import Model

Seq2SeqLM = Model[EncoderDecoder, LMHead]


def first_states(model: Seq2SeqLM, memory: Memory) -> Tensor:
    """[B, W], which predict the first token of each output."""
    starts = memory.lengths.new_full((len(memory.states), 1), model.backbone.config.start_id)
    hidden = model.backbone.decode(starts, memory)[:, 0]
    check_finite(hidden)
    return hidden


def beam_search(
    model: Seq2SeqLM, memory: Memory, beams: int, max_tokens: int, eos_id: int, barred: Tensor
) -> list[list[int]]:
    """For each input, the output with the best mean log-probability per token, without its EOS."""
    count = len(memory.states)
    cache = model.backbone.new_cache(memory.states.size(1), max_tokens)
    starts = barred.new_full((count, 1), model.backbone.config.start_id)
    hidden = model.backbone.decode(starts, memory, cache)[:, 0]

    def advance(kept: Tensor, parents: Tensor, ids: Tensor) -> Tensor:
        nonlocal memory, count
        rows = (kept[:, None] * (len(memory.states) // count) + parents).flatten()
        same_inputs = len(rows) == len(memory.states) and len(kept) == count
        for n, layer in enumerate(cache):  # The odd ones are cross-attention's.
            if not same_inputs or (beams > 1 and n % 2 == 0):
                layer.select(rows)
        memory = memory if same_inputs else Memory(*(part[rows] for part in memory))
        count = len(kept)
        return model.backbone.decode(ids.view(-1, 1), memory, cache)[:, 0]

    search = BeamSearch(model.head.output.weight, beams, barred.new_tensor([eos_id]), barred)
    return search.outputs(hidden, advance, barred.new_full((count,), max_tokens))
