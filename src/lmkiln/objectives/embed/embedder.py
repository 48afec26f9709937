"""Uses an encoder on texts, for their vectors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from more_itertools import chunked
from torch import Tensor

from lmkiln.errors import UserError, suggest
from lmkiln.infer.encoding import CHUNK_TEXTS, computed, input_of
from lmkiln.models.encoder_heads import for_pooling, pooled
from lmkiln.models.family import Pooling
from lmkiln.models.packed import Packed
from lmkiln.objectives.objective import LoadedModel
from lmkiln.readers.passages import Ids
from lmkiln.readers.rows import Rows
from lmkiln.terminal import warn
from lmkiln.tokenizer.framing import Template
from lmkiln.tokenizer.tokenizer import Tokenizer


def prompt_length(tokenizer: Tokenizer, prompt: str) -> int:
    """With the marks that come before it."""
    return len(tokenizer.template("pair").before) + len(tokenizer.encode(prompt)) if prompt else 0


@dataclass
class TextEmbedder:
    """An encoder that says nothing of its pooling has the mean, as in sentence-transformers."""

    loaded: LoadedModel
    context: int
    truncated: int = 0  # Texts, so far.

    @property
    def pooling(self) -> Pooling:
        return self.loaded.model.config.pooling or Pooling()

    @cached_property
    def template(self) -> Template:
        return self.loaded.tokenizer.template("pair")

    def prompt(self, text: str | None, name: str | None) -> str:
        """The one that is given or named, or else the model's default."""
        configs = self.loaded.tokenizer.configs
        if text is not None and name is not None:
            raise UserError("Give --prompt or --prompt-name, and not both.")
        if name is None:
            return configs.prompt_for(None) if text is None else text
        if name in ("query", "document"):
            return configs.prompt_for(name)  # type: ignore[arg-type]
        if name not in configs.prompts:
            advice = suggest(name, {"query", "document", *configs.prompts})
            raise UserError(f"--prompt-name {name}: the model has no such prompt. {advice}")
        return configs.prompts[name]

    def embed(self, rows: Rows, prompt: str) -> Iterator[dict[str, Any]]:
        for chunk in chunked(rows, CHUNK_TEXTS):
            texts = [str(row.input[0]) for row in chunk]
            for row, text, vector in zip(
                chunk, texts, self.vectors(texts, prompt).tolist(), strict=True
            ):
                key = {rows.key_field: row.key} if rows.key_field else {}
                yield key | {"text": text, "embedding": vector}
        self.tell_truncation()

    def vectors(self, texts: Sequence[str], prompt: str = "") -> Tensor:
        """[N, W], on the CPU."""
        tokenizer = self.loaded.tokenizer
        encoded = tokenizer.encode_batch([prompt + text for text in texts])
        return self.vectors_of_ids(encoded, prompt_length(tokenizer, prompt))

    def vectors_of_ids(self, encoded: Sequence[Ids], prompt_tokens: int) -> Tensor:
        model, pooling = self.loaded.model, self.pooling
        inputs = [input_of([ids], self.template, self.context, 0) for ids in encoded]
        self.truncated += sum(one.is_truncated for one in inputs)

        def compute(batch: Packed) -> Tensor:
            batch = for_pooling(batch, pooling).to(model.device)
            prompts = torch.full([len(batch.ends)], prompt_tokens)
            return pooled(model.backbone(batch), batch, prompts, pooling)

        return computed(inputs, compute, model.device)

    def tell_truncation(self) -> None:
        if self.truncated:
            warn(f"{self.truncated:,} text(s) were truncated to {self.context:,} tokens.")
