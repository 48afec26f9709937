"""Continues many prompts at once with a decoder, by greedy or beam search."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from lmkiln.infer.decoding import DecoderLM, barred_ids, common_length
from lmkiln.infer.search import BeamSearch
from lmkiln.models.packed import Packed
from lmkiln.ops.machine import memory
from lmkiln.tokenizer.tokenizer import Tokenizer

Ids = tuple[int, ...]

_BATCH_ROWS = 256  # Prompts times beams.
_PREFILL_TOKENS = 2048  # In a forward pass.
_CACHE_FRACTION = 1 / 8  # Of the device's memory, if every row ran to its limit.


@torch.no_grad()
def completions(
    model: DecoderLM,
    tokenizer: Tokenizer,
    prompts: Sequence[Ids],
    stop_ids: Collection[int],
    beams: int,
    max_tokens: int,
    context: int,
) -> list[tuple[list[int], bool]]:
    """For each prompt, its new ids, and whether they ended at a stop token rather than at
    `max_tokens` or the end of the `context`. Equal prompts are computed once.
    """
    spare = range(len(tokenizer), model.config.vocab_size)
    stops, barred = (
        torch.tensor(ids, dtype=torch.long, device=model.device)
        for ids in (list(stop_ids), [*barred_ids(tokenizer, stop_ids), *spare])
    )
    search = BeamSearch(model.head.output.weight, beams, stops, barred, rank_to_beat=beams)
    found = {}
    for batch in _batches(model, prompts, beams, max_tokens):
        limits = [min(max_tokens, context + 1 - len(prompt)) for prompt in batch]
        rows = _Rows(model, batch, max(limits))
        outputs = search.outputs(rows.prefill(), rows.advance, stops.new_tensor(limits))
        for prompt, output, limit in zip(batch, outputs, limits, strict=True):
            found[prompt] = output, len(output) < limit
    return [found[prompt] for prompt in prompts]


def _batches(
    model: DecoderLM, prompts: Sequence[Ids], beams: int, max_tokens: int
) -> Iterator[list[Ids]]:
    """Of like length, the longest first."""
    probe = _Rows(model, [(0,)], 0)
    probe.prefill()
    token_bytes = sum(x.nbytes for layer in probe.cache for x in layer.held())
    tokens = int(_CACHE_FRACTION * (memory.total_bytes(model.device) or 2**33)) // token_bytes
    left = sorted(dict.fromkeys(prompts), key=len, reverse=True)
    while left:
        size = max(1, min(_BATCH_ROWS, tokens // (len(left[0]) + max_tokens)) // beams)
        yield left[:size]
        left = left[size:]


class _Rows:
    """The KV cache of a batch: a row for each beam, padded on the left.

    A padding token has position 0, so it is a sequence of its own, which no other attends to.
    """

    def __init__(self, model: DecoderLM, prompts: Sequence[Ids], new_tokens: int) -> None:
        self._model = model
        self._prompts = prompts
        self._width = max(map(len, prompts))
        self._beams = 1
        self._padding = torch.tensor([self._width - len(x) for x in prompts], device=model.device)
        self.cache = model.backbone.new_cache(self._width + new_tokens)
        for layer in self.cache:
            layer.is_padded = any(len(prompt) < self._width for prompt in prompts)

    def prefill(self) -> Tensor:
        """Reads the prompts, and returns the [N, W] hidden states of their last tokens."""
        padded = [(0,) * (self._width - len(prompt)) + prompt for prompt in self._prompts]
        ids = self._padding.new_tensor(padded)
        shared = common_length(*(prompt[:-1] for prompt in self._prompts))
        if shared and len(ids) > 1:
            self._read_prefix(ids[:1, self._padding[0] :][:, :shared])
        unread = ids[:, self.cache[0].length :]
        for part in unread.split(max(1, _PREFILL_TOKENS // len(ids)), dim=1):
            hidden = self._read(part, self._padding)
        return hidden

    def advance(self, kept: Tensor, parents: Tensor, ids: Tensor) -> Tensor:
        """See `Advance`. The beams of a prompt differ only in their new tokens."""
        beams = parents.size(1)
        own = torch.arange(beams, device=kept.device)
        if self._beams < beams:
            self._select(kept.repeat_interleave(beams))
            self._beams = beams
        elif len(kept) * beams < len(self._padding):
            self._select((kept[:, None] * beams + own).flatten())
        if beams > 1:
            first_rows = beams * torch.arange(len(kept), device=kept.device)
            self._select((first_rows[:, None] + parents).flatten(), shared=self._width)
        return self._read(ids.view(-1, 1), self._padding)

    def _read_prefix(self, prefix: Tensor) -> None:
        """Computes the [1, T] ids that all prompts begin with once. They fill the first T columns
        of each row, so a row that is padded has only their beginning.
        """
        self._read(prefix, prefix.new_zeros(1))
        columns = self._positions(0, prefix.size(1), self._padding)
        for layer in self.cache:
            layer.refill(*(x[0, columns] for x in layer.held()))

    def _read(self, ids: Tensor, padding: Tensor) -> Tensor:
        positions = self._positions(self.cache[0].length, ids.size(1), padding)
        batch = Packed.of_rows(ids)._replace(positions=positions.flatten())
        hidden: Tensor = self._model.backbone(batch, self.cache)
        return hidden.view(*ids.shape, -1)[:, -1]

    def _select(self, rows: Tensor, shared: int = 0) -> None:
        self._padding = self._padding[rows]
        for layer in self.cache:
            layer.select(rows, shared)

    @staticmethod
    def _positions(start: int, count: int, padding: Tensor) -> Tensor:
        """[B, T]: the position ids of `count` columns from `start`."""
        columns = torch.arange(start, start + count, device=padding.device)
        return (columns - padding[:, None]).clamp(min=0)
