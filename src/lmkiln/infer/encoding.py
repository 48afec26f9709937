"""Runs a model on many texts, for one result each. No padding is computed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmkiln.models.packed import Packed
from lmkiln.readers.passages import Ids
from lmkiln.tokenizer.framing import Template

CHUNK_TEXTS = 4096  # Texts that are read before any is computed.
_CPU_TOKENS, _GPU_TOKENS = 1024, 2**15  # In a batch. A CPU's activations then stay in its cache.


class Input(NamedTuple):
    """One text or two, as a model reads them."""

    ids: Ids
    first_length: int  # The tokens from here on are of the second type.
    is_truncated: bool


def input_of(texts: Sequence[Ids], template: Template, context: int, filler: int) -> Input:
    """A second text that is empty is none. `filler` stands for an input that has no token."""
    texts = [texts[0], *(ids for ids in texts[1:] if len(ids))]
    ids, first_length = template.apply(texts, context)
    is_truncated = len(ids) < sum(map(len, texts)) + template.marks(len(texts))
    ids = ids if len(ids) else np.array([filler], np.uint32)
    return Input(ids, first_length if template.second_type else len(ids), is_truncated)


def packed(inputs: Sequence[Input]) -> Packed:
    batch = Packed.of_sequences([one.ids for one in inputs])
    if all(one.first_length == len(one.ids) for one in inputs):
        return batch
    bounds = torch.tensor([one.first_length for one in inputs]).repeat_interleave(batch.lengths)
    return batch._replace(token_types=(batch.positions >= bounds).long())


@torch.no_grad()
def computed(
    inputs: Sequence[Input], compute: Callable[[Packed], Tensor], device: torch.device
) -> Tensor:
    """A row for each input, on the CPU. Equal inputs are computed once, and get the same bits."""
    numbers: dict[tuple[bytes, int], int] = {}
    owners = [
        numbers.setdefault((x.ids.tobytes(), x.first_length), n) for n, x in enumerate(inputs)
    ]
    left = sorted(numbers.values(), key=lambda number: len(inputs[number].ids))
    most = _CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS
    order, results = list[int](), []
    while left:
        size = max(1, most // len(inputs[left[-1]].ids))
        taken = left[-size:]
        del left[-size:]
        results.append(compute(packed([inputs[number] for number in taken])))
        order += taken
    rows = torch.empty(len(inputs), dtype=torch.long)
    rows[order] = torch.arange(len(order))
    return torch.cat(results).cpu()[rows[owners]]
