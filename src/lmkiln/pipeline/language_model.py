"""`lmkiln.load`: a trained model, to generate, predict and score with."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict, Unpack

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
from lmkiln.pipeline.layers import DEFAULT, ReadingFlags, read_recipe
from lmkiln.pipeline.origin import Location, find_model
from lmkiln.pipeline.predicting import Predictor
from lmkiln.pipeline.recipe import Recipe
from lmkiln.pipeline.scoring import score_text
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.paths import Data, find_files
from lmkiln.readers.rows import Rows
from lmkiln.terminal import warn
from lmkiln.train.backend import Backend
from lmkiln.train.config import TrainSettings
from lmkiln.vocab.instructions import checked
from lmkiln.vocab.vocabulary import Vocabulary


class CodeFlags(TypedDict, total=False):
    """The keywords of every method that reads binaries."""

    min_instructions: int
    skip_bad: bool


class Generation:
    """Text as it is generated. Iterate for the prompt and then each new piece."""

    def __init__(
        self, prompt: str, ids: list[int], new: Iterator[int], vocabulary: Vocabulary
    ) -> None:
        self.tokens = 0  # New ones, so far.
        self._pieces = itertools.chain([prompt], vocabulary.decode_stream(self._counted(new), ids))

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def _counted(self, ids: Iterator[int]) -> Iterator[int]:
        for token in ids:
            self.tokens += 1
            yield token


class LanguageModel:
    """Made by `lmkiln.load`."""

    def __init__(self, model: TokenModel, vocabulary: Vocabulary, backend: Backend) -> None:
        self._model, self._vocabulary, self._backend = model.to(backend.device), vocabulary, backend

    def __repr__(self) -> str:
        config = self._model.config
        size = f"{config.depth} layers, width {config.width}, {len(self._vocabulary):,} tokens"
        return f"<lmkiln.LanguageModel: {config.model_type}, {size}>"

    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = Sampling.max_tokens,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        repetition_penalty: float = Sampling.repetition_penalty,
        seed: int | None = None,
    ) -> str:
        """The prompt and its continuation. The keywords are the flags of `lmkiln generate`.

        A T5 takes the prompt as its input, and gives its greedy output alone.
        """
        sampling = Sampling(max_tokens, temperature, top_k, top_p, repetition_penalty, seed)
        return "".join(self._stream(prompt, sampling))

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
        if key_field == ("top" if top_k else "output"):
            raise UserError(
                f"--key-field {key_field}: the result has that name. Use another field."
            )
        corpus = _corpus(data, read_recipe("seq2seq", {}, {}, reading))
        return predictor.predict(Rows(corpus, with_output=False, key_field=key_field))

    def evaluate(
        self,
        data: Data,
        *,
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
        search, name = Search(beams, max_tokens, None, exclude_input), DEFAULT
        if pool_size is not None and (pool_size < 2 or not isinstance(self._model, Bert)):
            raise UserError("--pool-size is for a model of functions, and is 2 or more.")
        if isinstance(self._model, Bert):
            name = "uniasm"
        if isinstance(self._model, T5):
            has_rows = reading.keys() & {"input_field", "output_field"}
            name = "seq2seq" if has_rows else self._model.config.objective or "seq2seq"
        recipe = read_recipe(name, {}, set or {}, reading)
        if name == "seq2seq":
            return self._predictor(search).evaluate(Rows(_corpus(data, recipe)))
        if search != Search():
            raise UserError("--beams, --max-tokens and --exclude-input are for rows, not for this.")
        if name == "uniasm":
            encoder = self._encoder(skip_bad=recipe.data.skip_bad)
            return score_functions(encoder, self._backend, data, pool_size, recipe)
        return score_text(
            self._model, self._vocabulary, self._backend, _corpus(data, recipe), recipe
        )

    def embed(self, data: Data, **reading: Unpack[CodeFlags]) -> Iterator[dict[str, Any]]:
        """For each function of `data` in turn, what `lmkiln asm embed --json` prints."""
        return self._encoder(**reading).embed(data)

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
        return self._encoder(**reading).compare(first, second, name, other_name)

    def index(self, data: Data, index: Location, **reading: Unpack[CodeFlags]) -> dict[str, int]:
        """Adds the functions of `data` to the folder `index`, and returns how many there are."""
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
        return self._encoder(**reading).search(data, Path(index).expanduser(), name, top_k)

    def _encoder(self, **reading: Unpack[CodeFlags]) -> Encoder:
        if not isinstance(self._model, Bert):
            raise UserError("This is no model of functions. Train one with --recipe similarity.")
        return Encoder(self._model, checked(self._vocabulary), Extractor(**reading))

    def _predictor(self, search: Search) -> Predictor:
        if isinstance(self._model, Bert):
            raise UserError("This model gives vectors of functions. Use lmkiln asm embed.")
        if not isinstance(self._model, T5):
            raise UserError("This model continues a text, and has no inputs. Use lmkiln generate.")
        return Predictor(
            self._model, self._vocabulary, self._backend, settings.decode(Search, vars(search))
        )

    def _stream(self, prompt: str, sampling: Sampling) -> Generation:
        sampling = settings.decode(Sampling, vars(sampling))
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise UserError("--prompt: not valid UTF-8. Check the terminal's encoding.") from error
        if not isinstance(self._model, CausalModel):
            usual = Sampling(sampling.max_tokens, seed=sampling.seed)
            if sampling != usual and sampling.temperature:
                warn("A T5 gives its greedy output, so the settings for sampling have no effect.")
            predictor = self._predictor(Search(max_tokens=sampling.max_tokens or None))
            (output,) = predictor.outputs(predictor.tokens([prompt], "input"))
            predictor.tell_losses()
            return Generation("", [], iter(output[: sampling.max_tokens]), self._vocabulary)
        if unknown := self._vocabulary.unknown_parts(prompt):
            what = "words" if self._vocabulary.kind == "words" else "characters"
            warn(f"The prompt has unknown {what}, not in the vocabulary: {' '.join(unknown)!r}.")
        ids = self._vocabulary.encode(prompt)
        new = continuation(self._model, self._vocabulary, ids, sampling)
        return Generation(prompt, ids, new, self._vocabulary)


def _corpus(data: Data, recipe: Recipe) -> Corpus:
    return Corpus(tuple(find_files(data)), recipe.data.reading)


def load(model: Location, *, vocab: Data | None = None, device: str = "auto") -> LanguageModel:
    """Opens a run, a model folder, a checkpoint or a Hub name. `vocab` replaces its vocabulary.

    It computes in fp32, on `cpu`, `cuda` or `mps`.
    """
    backend = Backend.choose(settings.decode(TrainSettings, {"device": device}).device, "fp32")
    origin = find_model(model).with_vocabulary(vocab)
    return LanguageModel(origin.build(), origin.vocabulary, backend)
