"""Uses a classifier on texts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from more_itertools import chunked
from torch import Tensor

from lmkiln.infer.encoding import CHUNK_TEXTS, computed, input_of
from lmkiln.models.classifier import for_classifier
from lmkiln.models.io.inputs import framing_of
from lmkiln.objectives.classify.batches import label_kind
from lmkiln.objectives.objective import LoadedModel
from lmkiln.readers.rows import Row
from lmkiln.terminal import warn


@dataclass
class Predictor:
    loaded: LoadedModel
    context: int
    truncated: int = 0  # Rows, so far.

    def logits(self, rows: Sequence[Row]) -> Tensor:
        model, tokenizer = self.loaded.model, self.loaded.tokenizer
        template, filler = tokenizer.template(framing_of(model.config)), tokenizer.eos_id or 0
        texts = [str(text) if str(text).strip() else "" for row in rows for text in row.input]
        encoded = iter(tokenizer.encode_batch(texts))
        inputs = [
            input_of([next(encoded) for _ in row.input], template, self.context, filler)
            for row in rows
        ]
        self.truncated += sum(one.is_truncated for one in inputs)
        device = model.device
        return computed(inputs, lambda x: model(for_classifier(x, model.config).to(device)), device)

    def results(
        self, rows: Iterable[Row], top_k: int | None
    ) -> Iterator[tuple[Row, dict[str, Any]]]:
        """A row with no text has no label."""
        for chunk in chunked(rows, CHUNK_TEXTS):
            scores = self.loaded.model.head.scores(self.logits(chunk))
            for row, own in zip(chunk, scores, strict=True):
                is_blank = not any(str(text).strip() for text in row.input)
                yield row, {"label": None, "score": None} if is_blank else self._result(own, top_k)
        self.tell_truncation()

    def tell_truncation(self) -> None:
        if self.truncated:
            warn(f"{self.truncated:,} text(s) were truncated to {self.context:,} tokens.")

    def _result(self, scores: Tensor, top_k: int | None) -> dict[str, Any]:
        config = self.loaded.model.config
        names, kind = config.labels, label_kind(config)
        if kind == "one" or (not names[1:] and kind == "number"):
            best = int(scores.argmax())
            found: dict[str, Any] = {"label": names[best], "score": float(scores[best])}
        else:
            order = scores.argsort(descending=True, stable=True)
            chosen = order[scores[order] > 0.5] if kind == "several" else torch.arange(len(names))
            found = {"label": [names[n] for n in chosen], "score": scores[chosen].tolist()}
        if top_k:
            top = scores.argsort(descending=True, stable=True)[:top_k].tolist()
            found["top"] = [{"label": names[n], "score": float(scores[n])} for n in top]
        return found
