"""What the objectives of encoder-decoders share: their dropout, their config and their outputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from lmkiln.config.generation import Sampling, Search
from lmkiln.config.recipe import ModelSettings, Recipe
from lmkiln.data.store.store import TokenStore
from lmkiln.infer.beams import Seq2SeqLM, beam_search
from lmkiln.infer.generation import Generation, Prompt, check_prompt
from lmkiln.models.encoder_decoder import EncoderDecoderConfig
from lmkiln.models.family import ModelConfig
from lmkiln.objectives.cross_entropy import TokenBatch
from lmkiln.objectives.objective import LoadedModel, Objective
from lmkiln.objectives.seq2seq.predictor import Predictor, barred_ids
from lmkiln.objectives.seq2seq.settings import Seq2SeqSettings
from lmkiln.planning.dataset_size import DatasetSize
from lmkiln.readers.rows import Rows
from lmkiln.terminal import warn
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.train.batches import Examples

Settings = TypeVar("Settings", bound=Seq2SeqSettings)


class EncoderDecoderObjective(Objective[Settings]):
    takes_sparse_embeddings = True
    adapts_dropout = True

    def dropout(self, epochs: float) -> float:
        """Each doubling of the epochs adds 0.05."""
        return round(min(0.3, max(0.0, 0.05 * math.log2(epochs))), 2)

    def model_fields(self, settings: ModelSettings, found: dict[str, Any]) -> dict[str, Any]:
        fields = super().model_fields(settings, found)
        if self.settings.truncation:
            fields["truncation"] = self.settings.truncation
        return fields

    def fields_from_data(
        self, recipe: Recipe, fixed: dict[str, Any], store: TokenStore
    ) -> dict[str, Any]:
        pad_id, eos_id = store.tokenizer.pad_id, store.tokenizer.eos_id
        return {} if recipe.model.start else {"start_id": eos_id if pad_id is None else pad_id}

    def completed(self, config: ModelConfig, train: DatasetSize) -> ModelConfig:
        assert isinstance(config, EncoderDecoderConfig)
        longest = min(config.context, train.longest_output(config.context))
        return replace(config, longest_output=longest)

    def generate(self, loaded: LoadedModel, prompt: str, sampling: Sampling) -> Generation:
        """The prompt is the input, and the result is its greedy output alone."""
        check_prompt(prompt)
        predictor = Predictor.of(loaded, Search(max_tokens=max(1, sampling.max_tokens)))
        usual = Sampling(sampling.max_tokens, seed=sampling.seed, stop=sampling.stop)
        if sampling != usual and sampling.temperature:
            warn("A T5 gives its greedy output, so the settings for sampling have no effect.")
        inputs = predictor.tokens([prompt], "input")
        with loaded.backend.autocast():
            (output,) = predictor.outputs(inputs, np.arange(1))
        predictor.tell_losses()
        length = len(inputs.ids)  # With its EOS.
        encoded = Prompt(length - 1, max(0, length - predictor.config.context))
        new = output.ids[: sampling.max_tokens]
        is_whole = output.is_finished and new == output.ids
        cut_at = None if is_whole else len(new)
        return Generation(encoded, new, loaded.tokenizer, cut_at, sampling.stop)

    def predict(self, loaded: LoadedModel, rows: Rows, search: Search) -> Iterator[dict[str, Any]]:
        return Predictor.of(loaded, search).predict(rows)


def sample_writer(
    model: Seq2SeqLM, tokenizer: Tokenizer, examples: Examples[TokenBatch]
) -> Callable[[int], str]:
    """Shows the first example's input, and the model's output for it."""

    @torch.no_grad()
    def write(length: int) -> str:
        source = examples.batch([0]).inputs.source
        assert source is not None and tokenizer.eos_id is not None
        memory = model.backbone.encode(source.to(model.device))
        barred = barred_ids(model, tokenizer)
        (output,) = beam_search(model, memory, 1, length, tokenizer.eos_id, barred)
        shown = source.ids[:-1].tolist()
        more = " ..." if len(shown) > 64 else ""
        return f"{tokenizer.decode(shown[:64])}{more}\n→ {tokenizer.decode(output)}"

    return write
