"""Continues many prompts at once with a decoder, by greedy or beam search."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lmkiln.infer.decoding import barred_ids, common_length
from lmkiln.infer.reading import DecoderLM, Reader
from lmkiln.infer.sampling import check_finite
from lmkiln.infer.search import BeamSearch
from lmkiln.ops.machine import memory
from lmkiln.ops.softmax import likeliest_ids
from lmkiln.tokenizer.tokenizer import Tokenizer

Ids = tuple[int, ...]

_SLOTS = 512  # Prompts times beams.
_PREFILL_TOKENS = 1024  # Distinct ones in a forward pass, unless one prompt is longer.
_PADDED_TOKENS = 4096  # Those of its attention, which has every prompt whole.
_CACHE_FRACTION = 1 / 8  # Of the device's memory, if every row ran to its limit.
_REFILLED_FRACTION = 1 / 8  # Of the slots. Fewer new prompts are not worth a pass over the weights.


@dataclass
class _Row:
    prompt: Ids
    limit: int  # Of new tokens, with the stop token.
    slot: int = 0
    output: list[int] = field(default_factory=list)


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
    rows = {x: _Row(x, min(max_tokens, context + 1 - len(x))) for x in prompts}
    for reader, group in _groups(model, list(rows.values()), beams):
        shared = _read_prefix(reader, group)
        if beams == 1:
            _greedy(reader, group, shared, set(stop_ids), barred)
            continue
        search = BeamSearch(model.head.projection, beams, stops, barred, rank_to_beat=beams)
        size = reader.cache.slots // beams
        for start in range(0, len(group), size):
            _by_beams(reader, group[start : start + size], shared, search)
    return [(rows[x].output, len(rows[x].output) < rows[x].limit) for x in prompts]


def _groups(model: DecoderLM, rows: list[_Row], beams: int) -> Iterator[tuple[Reader, list[_Row]]]:
    """The longest first. Each has a cache for its own lengths, which are within a factor of two.
    In a group, prompts that begin alike are neighbours.
    """
    probe = Reader(model, capacity=1)
    probe.hidden([[0]], [0], [0])
    token_bytes = sum(held[:, :, :, 0].nbytes for held in probe.cache.layers.values())
    tokens = int(_CACHE_FRACTION * (memory.total_bytes(model.device) or 2**33)) // token_bytes
    left = sorted(rows, key=lambda row: len(row.prompt), reverse=True)
    while left:
        capacity = len(left[0].prompt) + left[0].limit
        count = max(1, min(_SLOTS, tokens // capacity) // beams)
        is_limited = tokens // capacity < _SLOTS
        size = sum(not is_limited or 2 * (len(x.prompt) + x.limit) > capacity for x in left)
        group = sorted(left[:size], key=lambda row: row.prompt)
        yield Reader(model, capacity, min(count, size) * beams), group
        left = left[size:]


def _read_prefix(reader: Reader, rows: list[_Row]) -> int:
    """Puts what all prompts begin with into every slot, and returns its length."""
    shared = common_length(*(row.prompt[:-1] for row in rows)) if rows[1:] else 0
    if shared:
        reader.hidden([rows[0].prompt[:shared]], [0], [0])
        slots = torch.arange(reader.cache.slots, device=reader.model.device)
        reader.cache.copy(slots[:1], slots[1:], slice(shared))
    return shared


def _prefill(reader: Reader, rows: list[_Row], shared: int) -> Iterator[Tensor]:
    """The hidden states of the prompts' last tokens, in parts."""
    while rows:
        count = _fitting_a_pass(rows, shared)
        part, rows = rows[:count], rows[count:]
        unread = [row.prompt[shared:] for row in part]
        yield reader.hidden(unread, [row.slot for row in part], [shared] * len(part))


def _fitting_a_pass(rows: list[_Row], shared: int) -> int:
    distinct = longest = len(rows[0].prompt) - shared
    for count, (before, row) in enumerate(itertools.pairwise(rows), start=1):
        distinct += len(row.prompt) - common_length(before.prompt, row.prompt)
        longest = max(longest, len(row.prompt) - shared)
        if distinct > _PREFILL_TOKENS or (count + 1) * longest > _PADDED_TOKENS:
            return count
    return len(rows)


def _greedy(
    reader: Reader, waiting: list[_Row], shared: int, stops: set[int], barred: Tensor
) -> None:
    """Continuous batching (Yu et al., 2022): a row that ends leaves its slot to a new prompt."""
    free = list(range(reader.cache.slots))
    running: list[_Row] = []
    while waiting or running:
        states = []
        if running:
            starts = [len(row.prompt) + len(row.output) - 1 for row in running]
            lasts = [row.output[-1:] for row in running]
            states.append(reader.hidden(lasts, [row.slot for row in running], starts))
        if len(free) >= _REFILLED_FRACTION * reader.cache.slots:
            new, waiting = waiting[: len(free)], waiting[len(free) :]
            for row in new:
                row.slot = free.pop()
            states += _prefill(reader, new, shared)
            running += new
        check_finite(hidden := torch.cat(states))
        tokens = likeliest_ids(hidden, reader.model.head.projection, barred).tolist()
        rows, running = running, []
        for row, token in zip(rows, tokens, strict=True):
            row.output += [] if token in stops else [token]
            if token in stops or len(row.output) == row.limit:
                free.append(row.slot)
            else:
                running.append(row)


def _by_beams(reader: Reader, rows: list[_Row], shared: int, search: BeamSearch) -> None:
    """Each prompt has a slot for each beam."""
    beams, device = search.beams, reader.model.device
    for number, row in enumerate(rows):
        row.slot = beams * number
    slots = torch.arange(beams * len(rows), device=device).view(-1, beams)
    lengths = torch.tensor([len(row.prompt) for row in rows])
    shortest = int(lengths.min())
    differing = shared  # The first position at which a prompt's slots may differ.

    def advance(kept: Tensor, parents: Tensor, ids: Tensor) -> Tensor:
        nonlocal slots, lengths, differing
        slots, lengths = slots[kept], lengths[kept.cpu()]
        sources = slots.gather(1, parents)
        moves = sources != slots
        reader.cache.copy(sources[moves], slots[moves], slice(differing, int(lengths.max())))
        differing = shortest
        starts, lengths = lengths.repeat_interleave(beams).tolist(), lengths + 1
        return reader.hidden(ids.view(-1, 1).tolist(), slots.flatten().tolist(), starts)

    limits = torch.tensor([row.limit for row in rows], device=device)
    outputs = search.outputs(torch.cat(list(_prefill(reader, rows, shared))), advance, limits)
    for row, output in zip(rows, outputs, strict=True):
        row.output = output
