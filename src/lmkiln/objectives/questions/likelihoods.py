"""The log-likelihood of each continuation of a prompt, as lm-evaluation-harness defines it (Gao et
al., 2023). A prompt is computed once for all of them, and the LM head only where they are scored.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lmkiln.errors import UserError
from lmkiln.infer.decoding import opening
from lmkiln.models.encoder_decoder import Memory
from lmkiln.models.packed import Packed
from lmkiln.objectives.objective import LoadedModel
from lmkiln.objectives.questions.shots import joined
from lmkiln.ops.machine.hardware import moved
from lmkiln.ops.softmax import target_log_probs
from lmkiln.terminal import warn
from lmkiln.tokenizer.fields import encode_fields

_CPU_TOKENS, _GPU_TOKENS = 2048, 8192  # Distinct ones in a batch, unless one request has more.
_MOST_COPIES = 4  # A batch's attention has every sequence whole: up to this many times its tokens.


class Request(NamedTuple):
    place: str  # Of its record, for a message.
    prompt: str
    continuations: Sequence[str]


class Likelihoods(NamedTuple):
    """Each has a value for each continuation of a request."""

    log_probs: NDArray[Any]
    is_greedy: NDArray[Any]  # Whether every one of its tokens is the likeliest.


class _Tokens(NamedTuple):
    prompt: list[int]
    continuations: list[list[int]]


class Scorer:
    """`counts` are of all that it has scored."""

    def __init__(self, loaded: LoadedModel, context: int) -> None:
        self._model, self._tokenizer = loaded.model, loaded.tokenizer
        self._is_decoder = loaded.model.config.kind == "decoder"
        self._context = context
        self.counts: Counter[str] = Counter()

    @torch.no_grad()
    def likelihoods(self, requests: Sequence[Request]) -> list[Likelihoods]:
        """Prompts are taken in sorted order, so that a batch's begin alike."""
        encoded = self._decoder_tokens(requests) if self._is_decoder else self._pairs(requests)
        for request, tokens in zip(requests, encoded, strict=True):
            self._check(request, tokens)
        order = sorted(range(len(encoded)), key=lambda number: encoded[number].prompt)
        batches = self._batches([encoded[number] for number in order])
        found = dict(zip(order, (x for batch in batches for x in self._scored(batch)), strict=True))
        return [found[number] for number in range(len(requests))]

    def tell_losses(self) -> None:
        if cut := self.counts["truncated"]:
            warn(
                f"{cut:,} question(s) lost their first tokens, to fit the context of "
                f"{self._context:,} tokens."
            )
        if unknown := self.counts["unknown"]:
            warn(f"{unknown:,} of the tokens to be scored are unknown to the model.")

    def _decoder_tokens(self, requests: Sequence[Request]) -> list[_Tokens]:
        """A continuation has the tokens that the whole text has beyond those of its prompt."""
        texts = []
        for _, prompt, continuations in requests:
            texts += [prompt.rstrip(), *(joined(prompt, text) for text in continuations)]
        ids = iter(self._tokenizer.encode_batch(texts))
        encoded = []
        for request in requests:
            prompt = next(ids).tolist()
            own = [next(ids)[len(prompt) :].tolist() for _ in request.continuations]
            encoded.append(_Tokens(opening(prompt, self._tokenizer), own))
        return encoded

    def _pairs(self, requests: Sequence[Request]) -> list[_Tokens]:
        """For an encoder-decoder. A prompt has its EOS, and a continuation has none."""
        texts = [text.strip() for x in requests for text in (x.prompt, *x.continuations)]
        flat, ends = encode_fields(self._tokenizer, texts, sentinels=True)
        ids = (part.tolist() for part in np.split(flat, ends[:-1]))
        return [_Tokens(next(ids), [next(ids)[:-1] for _ in x.continuations]) for x in requests]

    def _check(self, request: Request, tokens: _Tokens) -> None:
        longest = max(map(len, tokens.continuations))
        if not all(tokens.continuations):
            raise UserError(f"{request.place}: the tokenizer leaves no token of what is scored.")
        self.counts["truncated"] += len(tokens.prompt) > self._room(longest)
        self.counts["tokens"] += sum(map(len, tokens.continuations))
        if (unknown := self._tokenizer.unk_id) is not None:
            self.counts["unknown"] += sum(ids.count(unknown) for ids in tokens.continuations)

    def _room(self, continuation: int) -> int:
        """For the prompt of a continuation of this length, whose last token is never an input."""
        return self._context - (continuation - 1) * self._is_decoder

    def _batches(self, encoded: list[_Tokens]) -> Iterator[list[_Tokens]]:
        most = _CPU_TOKENS if self._model.device.type == "cpu" else _GPU_TOKENS
        batch: list[_Tokens] = []
        size = 0.0
        for tokens in encoded:
            copies = max(1, len(tokens.continuations) / _MOST_COPIES)
            own = copies * min(len(tokens.prompt), self._context)
            own += sum(map(len, tokens.continuations))
            if batch and size + own > most:
                yield batch
                batch, size = [], 0.0
            batch.append(tokens)
            size += own
        yield batch

    def _scored(self, batch: list[_Tokens]) -> Iterator[Likelihoods]:
        hidden, rows = self._decoded(batch) if self._is_decoder else self._translated(batch)
        continuations = [ids for tokens in batch for ids in tokens.continuations]
        targets = torch.tensor([token for ids in continuations for token in ids])
        rows, targets = moved(rows, hidden.device), moved(targets, hidden.device)
        by_token = target_log_probs(hidden, rows, targets, self._model.head.projection)
        log_probs, is_greedy = (values.cpu().numpy() for values in by_token)
        starts = np.cumsum([0, *map(len, continuations[:-1])])
        ends = np.cumsum([len(tokens.continuations) for tokens in batch[:-1]], dtype=np.int64)
        return map(
            Likelihoods,
            np.split(np.add.reduceat(log_probs.astype(np.float64), starts), ends),
            np.split(np.logical_and.reduceat(is_greedy, starts), ends),
        )

    def _decoded(self, batch: list[_Tokens]) -> tuple[Tensor, Tensor]:
        """The distinct hidden states that predict a scored token, and which one each token has."""
        wanted: list[int] = []
        sequences, end = [], 0
        for prompt, continuations in batch:
            for earlier, ids in (x for whole in continuations for x in self._windows(whole)):
                kept = (prompt + earlier)[-self._room(len(ids)) :]
                if self._tokenizer.bos_id is not None:
                    kept[0] = prompt[0]
                sequences.append(np.array(kept + ids[:-1]))
                end += len(sequences[-1])
                wanted += range(end - len(ids), end)
        packed, tokens = Packed.of_sequences(sequences).sharing_prefixes(), torch.tensor(wanted)
        if packed.distinct is not None and packed.copied_from is not None:
            tokens = packed.distinct[packed.copied_from[tokens]]
        distinct, rows = tokens.unique(return_inverse=True)
        return self._model.backbone(packed._replace(wanted=distinct).to(self._model.device)), rows

    def _windows(self, ids: list[int]) -> Iterator[tuple[list[int], list[int]]]:
        """A continuation's parts, each after those before it. One that is longer than the context
        is scored half a context at a time.
        """
        size = len(ids) if len(ids) <= self._context else max(1, self._context // 2)
        return ((ids[:start], ids[start : start + size]) for start in range(0, len(ids), size))

    def _translated(self, batch: list[_Tokens]) -> tuple[Tensor, Tensor]:
        """As `_decoded`. The encoder reads each prompt once."""
        backbone, device = self._model.backbone, self._model.device
        prompts = [np.array(tokens.prompt[-self._context :]) for tokens in batch]
        memory = backbone.encode(Packed.of_sequences(prompts).to(device))
        owners = torch.tensor([n for n, tokens in enumerate(batch) for _ in tokens.continuations])
        memory = Memory(*(x[owners.to(x.device)] for x in memory))
        start = backbone.config.start_id
        inputs = [torch.tensor([start, *ids[:-1]]) for x in batch for ids in x.continuations]
        ids = moved(pad_sequence(inputs, batch_first=True, padding_value=-1), device)
        hidden = backbone.decode(ids.clamp(min=0), memory)[ids >= 0]
        return hidden, torch.arange(len(hidden))
