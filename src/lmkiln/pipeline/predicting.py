"""Uses an encoder-decoder on rows: their outputs, their likeliest words, and their scores."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.errors import UserError
from lmkiln.infer.beams import beam_search, first_words
from lmkiln.infer.config import Search
from lmkiln.models.t5 import T5, Memory
from lmkiln.readers.rows import Field, Row, Rows
from lmkiln.store.census import skip_notices
from lmkiln.store.pairs import Pairs, spans
from lmkiln.store.tokens import Tokens
from lmkiln.tasks.scores import RANKS, OutputScores, RankScores
from lmkiln.tasks.seq2seq import OrderedRows, PairBatches, Seq2SeqTask, padded
from lmkiln.terminal import warn
from lmkiln.train.backend import Backend
from lmkiln.train.replica import Replica
from lmkiln.vocab.fields import encode_fields, text_of, words_of
from lmkiln.vocab.vocabulary import Vocabulary
from lmkiln.vocab.words import WordList

_CHUNK_ROWS = 2048  # Read at a time, and sorted by length.
_BATCH_ROWS, _BATCH_TOKENS = 256, 4096


def barred_ids(model: T5, vocabulary: Vocabulary) -> Tensor:
    """Those that no output may have."""
    sentinels = [] if model.config.objective == "seq2seq" else vocabulary.sentinel_ids
    unreal = np.setdiff1d(vocabulary.unsampled_ids, sentinels).astype(np.int64)
    spare = np.arange(len(vocabulary), model.config.vocab_size)
    return torch.from_numpy(np.concatenate([unreal, spare])).to(model.head.weight.device)


@dataclass
class Predictor:
    model: T5
    vocabulary: Vocabulary
    backend: Backend
    search: Search
    _counts: Counter[str] = field(default_factory=Counter)

    def predict(self, rows: Rows) -> Iterator[dict[str, Any]]:
        """In the order of the rows."""
        decode = self.vocabulary.decode
        for chunk in self._chunks(rows):
            inputs, results = self.tokens([row.input for row in chunk], "input"), list[Any]()
            if self.search.top_k:
                for top in self.rankings(inputs, self.search.top_k):
                    results.append({"top": [{"word": decode([n]), "score": x} for n, x in top]})
            else:
                results = [{"output": decode(ids)} for ids in self.outputs(inputs)]
            for row, result in zip(chunk, results, strict=True):
                yield {rows.key_field: row.key, **result} if rows.key_field else result

    def evaluate(self, rows: Rows) -> dict[str, Any]:
        vocabulary, task = self.vocabulary, Seq2SeqTask(self.model.config)
        written, ranked, loss, targets = OutputScores(), RankScores(), 0.0, 0.0
        for chunk in self._chunks(rows):
            inputs = self.tokens([row.input for row in chunk], "input")
            wanted = self.tokens([row.output for row in chunk], "output")
            ordered = OrderedRows(Pairs(inputs, wanted), self.model.config, _BATCH_ROWS)
            batches = PairBatches(ordered, _BATCH_ROWS, usual=_BATCH_TOKENS / _BATCH_ROWS)
            found = task.evaluate(Replica(self.model, self.backend), batches.whole(_BATCH_ROWS))
            loss, targets = loss + found.sums["targets"], targets + found.counts["targets"]
            for row, ids in zip(chunk, self.outputs(inputs), strict=True):
                written.add(*self._words(ids, row.output))
            if isinstance(vocabulary, WordList):
                firsts = wanted.ids[spans(wanted, np.arange(len(chunk)))[0]].tolist()
                for first, top in zip(firsts, self.rankings(inputs, RANKS), strict=True):
                    ranked.add([number for number, _ in top], first)
        scores = {"loss": loss / targets, **written.result()}
        scores |= ranked.result() if isinstance(vocabulary, WordList) else {}
        return scores | {"rows": self._counts["rows"], "tokens": int(targets)}

    def tokens(self, fields: Sequence[Field], side: str) -> Tokens:
        """A model that was trained on spans takes their sentinels as text."""
        config = self.model.config
        ids, ends = encode_fields(self.vocabulary, fields, sentinels=config.objective != "seq2seq")
        unknown = int((ids == self.vocabulary.unknown_id).sum())
        self._counts.update({f"{side} tokens": len(ids) - len(ends), f"{side} unknown": unknown})
        self._counts[f"{side} cut"] += int((np.diff(ends, prepend=0) > config.context).sum())
        return Tokens(ids, len(ends), 0, unknown, ends)

    @torch.no_grad()
    def outputs(self, inputs: Tokens) -> list[list[int]]:
        config, beams, end = self.model.config, self.search.beams, self.vocabulary.boundary_id
        assert end is not None
        most = self.search.max_tokens or min(config.context, 2 * (config.longest_output or 2**62))
        found: dict[int, list[int]] = {}
        for rows, memory in self._encoded(inputs, beams):
            outputs = beam_search(self.model, memory, beams, most, end, self._barred)
            found |= zip(rows.tolist(), outputs, strict=True)
        return [found[row] for row in range(inputs.documents)]

    @torch.no_grad()
    def rankings(self, inputs: Tokens, count: int) -> list[list[tuple[int, float]]]:
        """For each input, the real words that are likeliest to come first, with their odds."""
        marks = [self.vocabulary.boundary_id, *self.vocabulary.sentinel_ids]
        barred = torch.cat([self._barred, self._barred.new_tensor(marks)])
        count, found = min(count, len(self.vocabulary)), {}
        for rows, memory in self._encoded(inputs, 1):
            own = _own_words(inputs, rows).to(barred.device) if self.search.exclude_input else None
            scores, ids = (x.tolist() for x in first_words(self.model, memory, count, barred, own))
            for row, *top in zip(rows.tolist(), ids, scores, strict=True):
                found[row] = [(n, math.exp(x)) for n, x in zip(*top, strict=True) if x > -math.inf]
        return [found[row] for row in range(inputs.documents)]

    @cached_property
    def _barred(self) -> Tensor:
        return barred_ids(self.model, self.vocabulary)

    def _encoded(self, inputs: Tokens, beams: int) -> Iterator[tuple[NDArray[np.int64], Memory]]:
        """Batches of rows of like length, the longest first."""
        assert inputs.ends is not None
        lengths = np.diff(inputs.ends, prepend=0).clip(max=self.model.config.context)
        left = (-lengths).argsort(kind="stable")
        while len(left):
            size = max(1, min(_BATCH_ROWS, _BATCH_TOKENS // lengths[left[0]]) // beams)
            rows, left = left[:size], left[size:]
            batch = padded(inputs, rows, self.model.config)
            yield rows, self.model.encode(*(part.to(self.backend.device) for part in batch))

    def _words(self, ids: list[int], wanted: Field) -> tuple[list[str], list[str]]:
        """An unknown word stays itself, so that no output can match it."""
        vocabulary = self.vocabulary
        if isinstance(vocabulary, WordList):
            return list(map(vocabulary.lines.word, ids)), words_of(wanted, vocabulary.separator)
        return vocabulary.decode(ids).split(), text_of(wanted, vocabulary).split()

    def _chunks(self, rows: Rows) -> Iterable[list[Row]]:
        reading = iter(rows)
        while chunk := list(itertools.islice(reading, _CHUNK_ROWS)):
            self._counts["rows"] += len(chunk)
            yield chunk
        for notice in skip_notices(rows.faults):
            warn(notice)
        if not self._counts["rows"]:
            raise UserError(f"{rows.corpus}: has no rows.")
        self.tell_losses()

    def tell_losses(self) -> None:
        counts, context = self._counts, self.model.config.context
        for side in ("input", "output"):
            if unknown := counts[f"{side} unknown"]:
                share = unknown / counts[f"{side} tokens"]
                warn(f"{unknown:,} of the {side}s' tokens ({share:.2%}) are unknown to the model.")
            if cut := counts[f"{side} cut"]:
                warn(f"{cut:,} {side}(s) were truncated to the context of {context:,} tokens.")


def _own_words(inputs: Tokens, rows: NDArray[np.int64]) -> Tensor:
    """[2, M]: each place in `rows` with each id of its input, cut off or not."""
    ids = [inputs.ids[start:end] for start, end in zip(*spans(inputs, rows), strict=True)]
    places = np.repeat(np.arange(len(rows)), list(map(len, ids)))
    return torch.from_numpy(np.stack([places, np.concatenate(ids)]))
