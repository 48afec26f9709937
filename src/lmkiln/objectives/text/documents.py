"""Windows for scoring. No document attends to another, so their order does not change the loss."""

import bisect
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lmkiln.data.store.store import Tokens
from lmkiln.objectives.text.windows import Windows
from lmkiln.ops.loss import IGNORED
from lmkiln.tokenizer.tokenizer import Tokenizer

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]

_BLOCK_IDS = 2**20  # Windows are found and packed among this many ids at a time.
_WIDEST_PACKED_ROW = 2048  # The mask between windows can take memory by the square of it.
_CALIBRATION_TOKENS = 2**20
_LEAD_TOKENS = 4  # Enough to hold the beginning of a character that a window's edge cuts.


class _Block(NamedTuple):
    # [N, 3]: where each one's first input is, its length, and how many of its first targets an
    # earlier window has scored.
    windows: Numbers
    row_starts: Numbers  # [rows + 1], in windows.
    stop: int  # Where the next block begins, in ids.


class DocumentWindows:
    """Each document is cut into windows of `context` targets, from its own first token on.

    With a `stride`, they begin that far apart, and each scores only the targets that are new.
    Windows of like length share a row. A `limit` keeps evenly spaced rows.

    Windows `for_spans` have a row each, and leave out the EOS. A window's last token is always in
    a span, so little but the EOS would be scored of a short document.
    """

    def __init__(
        self,
        tokens: Tokens,
        tokenizer: Tokenizer,
        context: int,
        limit: int = 0,
        for_spans: bool = False,
        stride: int | None = None,
    ) -> None:
        self.tokens = tokens
        self._tokenizer = tokenizer
        self._context = context
        self._stride = stride or context
        self._overlaps: dict[int, int] = {}  # Of each block's first window, by where it begins.
        self._for_spans = for_spans
        self._row_width = 1 if for_spans else min(context, _WIDEST_PACKED_ROW)
        self._last: dict[int, _Block] = {}
        self.targets = 0  # Of all rows.
        self.widest = self._row_width  # No row has more targets.
        self._block_starts, self._first_rows = [0], [0]
        while self._block_starts[-1] < len(tokens.ids) - 1:
            block = self._block(self._block_starts[-1])
            self._block_starts.append(block.stop)
            self._first_rows.append(self._first_rows[-1] + len(block.row_starts) - 1)
            self.targets += int(block.windows[:, 1].sum() - block.windows[:, 2].sum())
            self.widest = int(block.windows[:, 1].max(initial=self.widest))
        self.whole = self._first_rows[-1]  # The number of all rows.
        self._limit = min(self.whole, limit or self.whole)

    def __len__(self) -> int:
        return self._limit

    def rows(self, positions: Sequence[int]) -> list[Numbers]:
        """For each, its windows as in `_Block`."""
        if len(self) < self.whole:
            return [self._sample[position] for position in positions]
        return [self._row(position) for position in positions]

    def batch(self, positions: Sequence[int]) -> Windows:
        inputs, offsets, real, is_new = self._laid_out(positions)
        ids, targets = np.zeros(real.shape, np.int64), np.full(real.shape, IGNORED, np.int64)
        ids[real] = self.tokens.ids[inputs]
        targets[real] = np.where(is_new, self.tokens.ids[inputs + 1].astype(np.int64), IGNORED)
        begins = np.zeros_like(real)
        begins[real] = offsets == 0
        mask = torch.from_numpy(begins) if begins.sum() > len(begins) else None
        return Windows(torch.from_numpy(ids), torch.from_numpy(targets), mask)

    def sources(self, positions: Sequence[int]) -> torch.Tensor:
        """[B·T]: the source of each of that batch's targets, or -1 for padding."""
        inputs, _, real, _ = self._laid_out(positions)
        sources = np.full(real.shape, -1)
        sources[real] = np.searchsorted(self.tokens.sources, inputs + 1, side="right")
        return torch.from_numpy(sources).flatten()

    def _laid_out(self, positions: Sequence[int]) -> tuple[Numbers, Numbers, Mask, Mask]:
        """Where each input is in the tokens and in its window; [B, T], what is no padding; and
        whether each input's target is scored there.
        """
        rows = self.rows(positions)
        starts, lengths, overlaps = np.concatenate(rows).T
        offsets = _counted_within(lengths)
        row_lengths = np.array([row[:, 1].sum() for row in rows])
        real = np.arange(row_lengths.max()) < row_lengths[:, None]
        is_new = offsets >= np.repeat(overlaps, lengths)
        return np.repeat(starts, lengths) + offsets, offsets, real, is_new

    def bytes_a_target(self) -> float:
        """In the rows that are scored; 0 for data that came as token ids.

        A store counts only the bytes of the whole text, so a sample is decoded. Decoding may not
        give the text back, as with unknown words, so it is calibrated on a wider sample.
        """
        mean = self.tokens.bytes / max(1, self.targets)
        if not mean or len(self) == self.whole:
            return mean
        wider = min(self.whole, max(len(self), _CALIBRATION_TOKENS * self.whole // self.targets))
        own, usual = (self._decoded_bytes_a_target(count) for count in (len(self), wider))
        return mean * own / usual if own and usual else mean

    def _decoded_bytes_a_target(self, count: int) -> float:
        """A window is decoded after a few earlier tokens, which decide on a leading space."""
        ids = self.tokens.ids
        size = targets = 0
        for row in self._evenly_spaced(count):
            for start, length, _ in row.tolist():
                lead = max(0, start + 1 - _LEAD_TOKENS)
                if ids[start] in self._eos_and_bos:
                    lead = start + 1
                size += self._decoded_bytes(ids[lead : start + 1 + length].tolist())
                size -= self._decoded_bytes(ids[lead : start + 1].tolist())
                targets += length
        return size / targets

    def _decoded_bytes(self, ids: list[int]) -> int:
        text = self._tokenizer.decode([x for x in ids if x not in self._eos_and_bos])
        return len(text.encode())

    @cached_property
    def _eos_and_bos(self) -> set[int]:
        marks = self._tokenizer.eos_id, self._tokenizer.bos_id
        return {mark for mark in marks if mark is not None}

    @cached_property
    def _sample(self) -> list[Numbers]:
        return [row.copy() for row in self._evenly_spaced(len(self))]  # A view keeps its block.

    def _evenly_spaced(self, count: int) -> Iterator[Numbers]:
        return (self._row((2 * n + 1) * self.whole // (2 * count)) for n in range(count))

    def _row(self, number: int) -> Numbers:
        index = bisect.bisect_right(self._first_rows, number) - 1
        block = self._block(self._block_starts[index])
        number -= self._first_rows[index]
        return block.windows[block.row_starts[number] : block.row_starts[number + 1]]

    def _block(self, start: int) -> _Block:
        """`start` is that of a window."""
        if start not in self._last:
            self._last = {start: self._find_block(start)}
        return self._last[start]

    def _find_block(self, start: int) -> _Block:
        last = len(self.tokens.ids) - 1
        stop = min(last, start + _BLOCK_IDS + 2 * self._context)
        firsts, lasts = self._documents(start, stop)
        if self._for_spans:
            lasts -= (lasts > firsts) & (self.tokens.ids[lasts] == self._tokenizer.eos_id)
        overlap = self._context - self._stride
        counts = np.maximum(lasts > firsts, -((firsts + overlap - lasts) // self._stride))
        numbers = _counted_within(counts)  # Of each window, in its document.
        starts = np.repeat(firsts, counts) + self._stride * numbers
        lengths = np.minimum(np.repeat(lasts, counts) - starts, self._context)
        overlaps = np.where(starts == start, self._overlaps.get(start, 0), overlap * (numbers > 0))
        windows = np.stack([starts, lengths, overlaps], 1)
        if stop < last and len(starts) and starts[-1] + self._context + overlap > stop:
            stop, windows = int(starts[-1]), windows[:-1]  # Its document may go on.
            self._overlaps[stop] = int(overlaps[-1])

        windows = windows[(-windows[:, 1]).argsort(kind="stable")]
        lengths = windows[:, 1]
        capacities = np.maximum(1, self._row_width // lengths)  # The windows that share a row.
        _, alike = np.unique(capacities, return_counts=True)
        row_starts = np.flatnonzero(_counted_within(alike) % capacities == 0)
        return _Block(windows, np.append(row_starts, len(windows)), stop)

    def _documents(self, start: int, stop: int) -> tuple[Numbers, Numbers]:
        """Where each one's first input and last target are, among the ids `start` to `stop`."""
        if (ends := self.tokens.ends) is None:
            following = self.tokens.ids[start + 1 : stop + 1]
            marks = np.flatnonzero(np.isin(following, list(self._eos_and_bos)))
            # An EOS ends one document and begins the next. A BOS is no target.
            is_bos = following[marks] != self._tokenizer.eos_id
            firsts = start + 1 + marks
            lasts = firsts - is_bos
        else:
            low, high = ends.searchsorted([start, stop], side="right")
            firsts = ends[low:high]
            lasts = firsts - 1
        return np.append(start, firsts), np.append(lasts, stop)


def _counted_within(sizes: Numbers) -> Numbers:
    """0 to size − 1, for each size in turn."""
    return np.asarray(np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes))
