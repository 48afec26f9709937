"""`lmkiln.load`: a trained model, to generate, predict and score with."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack

import numpy as np

from lmkiln import settings
from lmkiln.asm.extraction import Extractor
from lmkiln.errors import UserError
from lmkiln.infer.config import Sampling, Search
from lmkiln.infer.decoding import continuation
from lmkiln.models.bert import Bert
from lmkiln.models.causal import CausalModel
from lmkiln.models.family import TokenModel
from lmkiln.models.t5 import T5
from lmkiln.pipeline.function_scores import score_functions
from lmkiln.pipeline.function_vectors import Encoder
from lmkiln.pipeline.generation import Generation, Prompt, check_prompt, encode_prompt
from lmkiln.pipeline.layers import (
    DEFAULT,
    ReadingFlags,
    check_keywords,
    check_overrides,
    read_recipe,
)
from lmkiln.pipeline.origin import Location, find_model
from lmkiln.pipeline.predicting import NOTES, Predictor
from lmkiln.pipeline.recipe import Recipe
from lmkiln.pipeline.row_scores import score_rows
from lmkiln.pipeline.scoring import score_text
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.named_splits import files_to_score
from lmkiln.readers.paths import Data, find_files
from lmkiln.readers.rows import Rows
from lmkiln.store.seen import Seen, read_seen
from lmkiln.store.units import row_units, text_units
from lmkiln.terminal import warn
from lmkiln.train.backend import Backend
from lmkiln.train.config import TrainSettings
from lmkiln.vocab.instructions import checked
from lmkiln.vocab.vocabulary import Vocabulary

T = TypeVar("T")

_SCORING_SETTINGS = "data.", "task.", "vocab.kind", "train.batch_size"


@dataclass(frozen=True)
class _Scoring:
    context: settings.Count | None


class CodeFlags(TypedDict, total=False):
    """The keywords of every method that reads binaries."""

    min_instructions: int
    skip_bad: bool


class SamplingFlags(TypedDict, total=False):
    """The keywords of `generate` and `stream`."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    seed: int | None


class LanguageModel:
    """Made by `lmkiln.load`."""

    def __init__(
        self, model: TokenModel, vocabulary: Vocabulary, backend: Backend, run: Path | None = None
    ) -> None:
        self._model, self._vocabulary, self._backend = model.to(backend.device), vocabulary, backend
        self._run = run  # Its folder knows what the model was trained on.

    def __repr__(self) -> str:
        config = self._model.config
        size = f"{config.depth} layers, width {config.width}, {len(self._vocabulary):,} tokens"
        return f"<lmkiln.LanguageModel: {config.model_type}, {size}>"

    def generate(self, prompt: str = "", **sampling: Unpack[SamplingFlags]) -> str:
        """The prompt and its continuation. The keywords are the flags of `lmkiln generate`.

        A T5 takes the prompt as its input, and gives its greedy output alone.
        """
        return "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str = "", **sampling: Unpack[SamplingFlags]) -> Generation:
        """The same text, piece by piece. The other keys of `--json` are the result's attributes."""
        check_keywords(sampling, SamplingFlags.__optional_keys__)
        chosen = settings.decode(Sampling, sampling)
        if isinstance(self._model, CausalModel):
            return self._continue(self._model, prompt, chosen)
        return self._answer(prompt, chosen)

    def predict(
        self,
        data: Data,
        *,
        beams: int = 1,
        max_tokens: int | None = None,
        top_k: int | None = None,
        exclude_input: bool = False,
        key_field: str | None = None,
        **reading: Unpack[ReadingFlags],
    ) -> Iterator[dict[str, Any]]:
        """For each row of `data` in turn, what `lmkiln predict --json` prints."""
        predictor = self._predictor(Search(beams, max_tokens, top_k, exclude_input))
        if exclude_input and not top_k:
            raise UserError("--exclude-input leaves words out of a ranking. Pass --top-k too.")
        if top_k and (beams != 1 or max_tokens):
            raise UserError("--top-k ranks first words, so --beams and --max-tokens do not apply.")
        if key_field in ("top" if top_k else "output", *NOTES):
            raise UserError(
                f"--key-field {key_field}: the result has that name. Use another field."
            )
        corpus = Corpus(
            tuple(find_files(data)), read_recipe("seq2seq", {}, {}, reading).data.reading
        )
        rows = Rows(corpus, with_output=False, key_field=key_field)
        return self._computed(predictor.predict(rows))

    def evaluate(
        self,
        data: Data,
        *,
        context: int | None = None,
        beams: int = 1,
        max_tokens: int | None = None,
        exclude_input: bool = False,
        pool_size: int | None = None,
        set: Mapping[str, Any] | None = None,
        **reading: Unpack[ReadingFlags],
    ) -> dict[str, Any]:
        """Scores all of `data`, and returns what `lmkiln eval --json` prints.

        For a model of functions, `data` is two builds: the queries, then the pool.
        """
        context = self._context(context)
        search, name = Search(beams, max_tokens, None, exclude_input), DEFAULT
        if pool_size is not None and (pool_size < 2 or not isinstance(self._model, Bert)):
            raise UserError("--pool-size is for a model of functions, and is 2 or more.")
        if isinstance(self._model, Bert):
            name = "uniasm"
        if isinstance(self._model, T5):
            has_rows = reading.keys() & {"input_field", "output_field"}
            name = "seq2seq" if has_rows else self._model.config.objective or "seq2seq"
        check_overrides(set or {}, _SCORING_SETTINGS, "eval")
        recipe = read_recipe(name, {}, set or {}, reading)
        with self._backend.autocast():
            return self._score(name, data, search, pool_size, recipe, context)

    def _context(self, given: int | None) -> int:
        """T5's positions are relative, so it takes any."""
        if (context := settings.decode(_Scoring, {"context": given}).context) is None:
            return self._model.config.context
        if isinstance(self._model, Bert):
            raise UserError("--context is for text and rows, not for functions. Leave it out.")
        if isinstance(self._model, CausalModel) and context > self._model.config.positions:
            raise UserError(
                f"--context {context}: the model has {self._model.config.positions:,} positions. "
                "Give that many or fewer."
            )
        return context

    def _score(
        self,
        name: str,
        data: Data,
        search: Search,
        pool_size: int | None,
        recipe: Recipe,
        context: int,
    ) -> dict[str, Any]:
        if name != "seq2seq" and search != Search():
            raise UserError("--beams, --max-tokens and --exclude-input are for rows, not for this.")
        seen = (read_seen(self._run) if self._run else None) or Seen()
        if name == "uniasm":
            encoder = self._encoder(skip_bad=recipe.data.skip_bad)
            return score_functions(encoder, self._backend, data, pool_size, recipe, seen)
        files = find_files(data)
        files = files_to_score(files) if recipe.data.named_splits else files
        corpus = Corpus(tuple(files), recipe.data.reading)
        if name == "seq2seq":
            scores = score_rows(self._predictor(search, context), Rows(corpus))
            units = row_units(Rows(corpus), seen.shape)
        else:
            model, vocabulary = self._model, self._vocabulary
            scores = score_text(model, vocabulary, self._backend, corpus, recipe, context)
            units = text_units(corpus, seen.block)
        return scores | {"trained_fraction": seen.fraction(units)}

    def embed(self, data: Data, **reading: Unpack[CodeFlags]) -> Iterator[dict[str, Any]]:
        """For each function of `data` in turn, what `lmkiln asm embed --json` prints."""
        return self._computed(self._encoder(**reading).embed(data))

    def compare(
        self,
        first: Data,
        second: Data,
        *,
        name: str | None = None,
        other_name: str | None = None,
        **reading: Unpack[CodeFlags],
    ) -> Iterator[dict[str, Any]]:
        """For each function of `first` in turn, its nearest in `second` as "match", and "score"."""
        return self._computed(self._encoder(**reading).compare(first, second, name, other_name))

    def index(self, data: Data, index: Location, **reading: Unpack[CodeFlags]) -> dict[str, int]:
        """Adds the functions of `data` to the folder `index`, and returns how many there are."""
        with self._backend.autocast():
            return self._encoder(**reading).index(data, Path(index).expanduser())

    def search(
        self,
        data: Data,
        index: Location,
        *,
        name: str | None = None,
        top_k: int = 5,
        **reading: Unpack[CodeFlags],
    ) -> Iterator[dict[str, Any]]:
        """For each function of `data` in turn, its nearest in `index` as "top"."""
        settings.decode(Search, {"top_k": top_k})
        folder = Path(index).expanduser()
        return self._computed(self._encoder(**reading).search(data, folder, name, top_k))

    def _computed(self, results: Iterator[T]) -> Iterator[T]:
        """In the model's precision, which must not reach the caller's code between results."""
        while True:
            with self._backend.autocast():
                found = list(itertools.islice(results, 1))
            if not found:
                return
            yield found[0]

    def _encoder(self, **reading: Unpack[CodeFlags]) -> Encoder:
        if not isinstance(self._model, Bert):
            raise UserError("This is no model of functions. Train one with --recipe similarity.")
        return Encoder(self._model, checked(self._vocabulary), Extractor(**reading))

    def _predictor(self, search: Search, context: int | None = None) -> Predictor:
        if isinstance(self._model, Bert):
            raise UserError("This model gives vectors of functions. Use lmkiln asm embed.")
        if not isinstance(self._model, T5):
            raise UserError("This model continues a text, and has no inputs. Use lmkiln generate.")
        config = replace(self._model.config, context=context or self._model.config.context)
        search = settings.decode(Search, vars(search))
        return Predictor(self._model, config, self._vocabulary, self._backend, search)

    def _continue(self, model: CausalModel, prompt: str, sampling: Sampling) -> Generation:
        encoded = encode_prompt(prompt, self._vocabulary, model.config.context)
        new = self._computed(continuation(model, self._vocabulary, encoded.ids, sampling))
        return Generation(encoded, new, self._vocabulary, sampling.max_tokens)

    def _answer(self, prompt: str, sampling: Sampling) -> Generation:
        check_prompt(prompt)
        predictor = self._predictor(Search(max_tokens=max(1, sampling.max_tokens)))
        if sampling != Sampling(sampling.max_tokens, seed=sampling.seed) and sampling.temperature:
            warn("A T5 gives its greedy output, so the settings for sampling have no effect.")
        inputs = predictor.tokens([prompt], "input")
        with self._backend.autocast():
            (output,) = predictor.outputs(inputs, np.arange(1))
        predictor.tell_losses()
        length, new = len(inputs.ids), output.ids[: sampling.max_tokens]  # With the input's EOS.
        encoded = Prompt(length - 1, max(0, length - predictor.config.context))
        is_whole = output.is_finished and new == output.ids
        return Generation(encoded, new, self._vocabulary, None if is_whole else len(new))


def load(
    model: Location, *, vocab: Data | None = None, device: str = "auto", precision: str = "fp32"
) -> LanguageModel:
    """Opens a run, a model folder, a checkpoint or a Hub name. `vocab` is for one that has none.

    `device` is auto, cpu, cuda or mps; `precision` is fp32, bf16, fp16 or auto.
    """
    chosen = settings.decode(TrainSettings, {"device": device, "precision": precision})
    backend = Backend.choose(chosen.device, chosen.precision)
    origin = find_model(model).with_vocabulary(vocab)
    run = origin.run
    return LanguageModel(origin.build(), origin.vocabulary, backend, run.path if run else None)
