"""Uses an encoder-decoder on records: it writes their outputs, or ranks their likeliest words."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from more_itertools import chunked
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.config.generation import Search
from lmkiln.data.counts import nothing_read
from lmkiln.data.store.store import Tokens
from lmkiln.errors import UserError, explaining_memory
from lmkiln.infer.beams import Seq2SeqLM, beam_search, first_states
from lmkiln.infer.top_words import calibration_words
from lmkiln.models.encoder_decoder import EncoderDecoderConfig, Memory
from lmkiln.models.packed import Packed
from lmkiln.objectives.objective import LoadedModel
from lmkiln.objectives.seq2seq.batches import packed_inputs
from lmkiln.readers.records import notices
from lmkiln.readers.rows import Field, Row, Rows
from lmkiln.terminal import warn
from lmkiln.tokenizer.fields import encode_fields
from lmkiln.tokenizer.tokenizer import Tokenizer

_CHUNK_ROWS = 2048  # Read at a time, and sorted by length.
_CHUNK_WORDS = 2**21  # In the rankings of those rows.
BATCH_ROWS, BATCH_TOKENS = 256, 4096
_NOTES = "input_tokens", "truncated_tokens", "finish_reason"  # Keys that a result has after a cut.


class Output(NamedTuple):
    ids: list[int]  # Without the EOS.
    is_finished: bool  # Otherwise it was cut at its limit.


def barred_ids(model: Seq2SeqLM, tokenizer: Tokenizer) -> Tensor:
    """The ids that no output may have."""
    sentinels = [] if model.config.objective == "seq2seq" else tokenizer.sentinel_ids
    unreal = np.setdiff1d(tokenizer.unsampled_ids, sentinels).astype(np.int64)
    spare = np.arange(len(tokenizer), model.config.vocab_size)
    return torch.from_numpy(np.concatenate([unreal, spare])).to(model.device)


@dataclass
class Predictor:
    loaded: LoadedModel
    config: EncoderDecoderConfig  # The model's, with the context that is to be used.
    search: Search
    counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, loaded: LoadedModel, search: Search, context: int | None = None) -> "Predictor":
        """Its positions are relative, so it takes any context."""
        config = loaded.model.backbone.config
        config = replace(config, context=context or config.context)
        return cls(loaded, config, search)

    @property
    def model(self) -> Seq2SeqLM:
        return self.loaded.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self.loaded.tokenizer

    @property
    def max_tokens(self) -> int:
        usual = min(self.config.context, 2 * (self.config.longest_output or self.config.context))
        return self.search.max_tokens or usual

    def predict(self, rows: Rows) -> Iterator[dict[str, Any]]:
        """In the order of the rows."""
        if rows.key_field in ("top" if self.search.top_k else "output", *_NOTES):
            raise UserError(
                f"--key-field {rows.key_field}: the result has that name. Use another field."
            )
        return self._predictions(rows)

    def _predictions(self, rows: Rows) -> Iterator[dict[str, Any]]:
        for chunk in self.chunks(rows):
            inputs = self.tokens([row.input for row in chunk], "input")
            lengths = _lengths(inputs).tolist()
            for row, result, length in zip(chunk, self._results(inputs), lengths, strict=True):
                if (cut := length - self.config.context) > 0:
                    result |= {"input_tokens": length - 1, "truncated_tokens": cut}
                yield {rows.key_field: row.key, **result} if rows.key_field else result

    def _results(self, inputs: Tokens) -> Iterator[dict[str, Any]]:
        decode = self.tokenizer.decode
        if self.search.top_k:
            for top in self.rankings(inputs, self.search.top_k):
                yield {"top": [{"word": decode([n]), "score": x} for n, x in top]}
            return
        for ids, is_finished in self.outputs(inputs, np.arange(inputs.documents)):
            yield {"output": decode(ids)} | ({} if is_finished else {"finish_reason": "length"})

    def tokens(self, fields: Sequence[Field], side: str) -> Tokens:
        """A model that was trained on spans takes their sentinels as text."""
        config = self.config
        ids, ends = encode_fields(self.tokenizer, fields, sentinels=config.objective != "seq2seq")
        unknown = int((ids == self.tokenizer.unk_id).sum())
        self.counts.update({f"{side} tokens": len(ids) - len(ends), f"{side} unknown": unknown})
        self.counts[f"{side} cut"] += int((np.diff(ends, prepend=0) > config.context).sum())
        return Tokens(ids, len(ends), 0, unknown, ends)

    @torch.no_grad()
    @explaining_memory()
    def outputs(self, inputs: Tokens, rows: NDArray[np.int64]) -> list[Output]:
        """The search takes one step more than an output may have tokens, for the EOS."""
        beams, most = self.search.beams, self.max_tokens
        eos_id = self.tokenizer.eos_id
        assert eos_id is not None
        found: dict[int, Output] = {}
        for batch, memory in self._encoded(inputs, rows, beams):
            outputs = beam_search(self.model, memory, beams, most + 1, eos_id, self._barred)
            for row, ids in zip(batch.tolist(), outputs, strict=True):
                found[row] = Output(ids[:most], is_finished=len(ids) <= most)
        self.counts["unfinished"] += sum(not output.is_finished for output in found.values())
        return [found[row] for row in rows.tolist()]

    @torch.no_grad()
    def rankings(self, inputs: Tokens, count: int) -> list[list[tuple[int, float]]]:
        """For each input, the likeliest first words, with their probabilities."""
        special = [self.tokenizer.eos_id, *self.tokenizer.sentinel_ids]
        barred = torch.cat([self._barred, self._barred.new_tensor(special)])
        count = min(count, len(self.tokenizer))
        likeliest = self.loaded.top_words(self.search.exact, self._calibration_states)
        found = {}
        for rows, memory in self._encoded(inputs, np.arange(inputs.documents), 1):
            own = _own_words(inputs, rows).to(barred.device) if self.search.exclude_input else None
            hidden = first_states(self.model, memory)
            scores, ids = map(Tensor.tolist, likeliest(hidden, count, barred, own))
            for row, *top in zip(rows.tolist(), ids, scores, strict=True):
                found[row] = [(n, math.exp(x)) for n, x in zip(*top, strict=True) if x > -math.inf]
        return [found[row] for row in range(inputs.documents)]

    def _calibration_states(self) -> Tensor:
        words = calibration_words(len(self.tokenizer))
        ids = np.stack([words, np.full_like(words, self.tokenizer.eos_id)], axis=1).flatten()
        packed = Packed.of_lengths(ids, np.full_like(words, 2))
        return first_states(self.model, self.model.backbone.encode(packed))

    @cached_property
    def _barred(self) -> Tensor:
        return barred_ids(self.model, self.tokenizer)

    def _encoded(
        self, inputs: Tokens, rows: NDArray[np.int64], beams: int
    ) -> Iterator[tuple[NDArray[np.int64], Memory]]:
        """Batches of `rows` of like length, the longest first."""
        lengths = _lengths(inputs).clip(max=self.config.context)
        left = rows[(-lengths[rows]).argsort(kind="stable")]
        while len(left):
            size = max(1, min(BATCH_ROWS, BATCH_TOKENS // lengths[left[0]]) // beams)
            batch, left = left[:size], left[size:]
            packed = packed_inputs(inputs, batch, self.config).to(self.model.device)
            yield batch, self.model.backbone.encode(packed)

    def chunks(self, rows: Rows) -> Iterable[list[Row]]:
        words = min(self.search.top_k or 1, len(self.tokenizer))
        size = max(1, min(_CHUNK_ROWS, _CHUNK_WORDS // words))
        for chunk in chunked(rows, size):
            self.counts["rows"] += len(chunk)
            yield chunk
        if not self.counts["rows"]:
            raise nothing_read(rows.corpus, rows.faults)
        for notice in notices(rows.faults):
            warn(notice)
        self.tell_losses()

    def tell_losses(self) -> None:
        counts, context = self.counts, self.config.context
        for side in ("input", "output"):
            if unknown := counts[f"{side} unknown"]:
                rate = unknown / counts[f"{side} tokens"]
                warn(f"{unknown:,} of the {side}s' tokens ({rate:.2%}) are unknown to the model.")
            if cut := counts[f"{side} cut"]:
                warn(f"{cut:,} {side}(s) were truncated to the context of {context:,} tokens.")
        if unfinished := counts["unfinished"]:
            warn(
                f"{unfinished:,} output(s) had not ended after {self.max_tokens:,} token(s), "
                "and were cut there. --max-tokens sets that limit."
            )


def _lengths(fields: Tokens) -> NDArray[np.int64]:
    """Each with its EOS."""
    assert fields.ends is not None
    return np.diff(fields.ends, prepend=0)


def _own_words(inputs: Tokens, rows: NDArray[np.int64]) -> Tensor:
    """[2, M]: each index into `rows` with each id of its input, cut off or not."""
    ids = inputs.sequences(rows)
    owners = np.repeat(np.arange(len(rows)), list(map(len, ids)))
    return torch.from_numpy(np.stack([owners, np.concatenate(ids)]))
