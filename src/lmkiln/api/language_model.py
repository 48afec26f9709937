"""`lmkiln.load`: a trained model, to generate, chat, predict and score with."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

from lmkiln.api.diff import SymbolFile, symbol_files
from lmkiln.api.evaluate import evaluate
from lmkiln.api.result_files import TABLE_WRITERS, checked_out, write_table, write_vectors
from lmkiln.api.vectors import FunctionVectors, TextVectors
from lmkiln.config import values
from lmkiln.config.generation import ChatSampling, Loading, Sampling, Scoring, Search
from lmkiln.config.reading import Reading
from lmkiln.config.recipe import (
    READING_FLAGS,
    DataSettings,
    Recipe,
    TokenizerSettings,
)
from lmkiln.config.synonyms import check_keywords
from lmkiln.data.dataset import tokenizer_files
from lmkiln.data.schemas.conversations import Conversations
from lmkiln.data.schemas.functions import Functions
from lmkiln.data.schemas.pairs import Pairs
from lmkiln.data.split.seen import Seen, read_seen
from lmkiln.errors import UserError, explaining_memory
from lmkiln.infer.chat import Chat
from lmkiln.infer.generation import Generation
from lmkiln.models.narrow import quantise
from lmkiln.models.network.tracing import Factory
from lmkiln.objectives.eval_request import Trained
from lmkiln.objectives.objective import LoadedModel
from lmkiln.objectives.similarity.embedder import Embedder
from lmkiln.objectives.table import schema_of
from lmkiln.ops.machine import native
from lmkiln.readers.conversations import with_fields_first
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.events import with_trained_fields
from lmkiln.readers.rows import Rows
from lmkiln.readers.sources.discovery import find_sources, without_files
from lmkiln.readers.sources.inputs import Data, inputs_of
from lmkiln.readers.sources.parallel_files import as_sentences
from lmkiln.readers.sources.paths import Paths, names_of
from lmkiln.readers.text_rows import TextRows
from lmkiln.run.network_code import network_code
from lmkiln.run.saved_model import Location, SavedModel, find_model
from lmkiln.terminal import warn
from lmkiln.train.backend import Backend


class CodeFlags(TypedDict, total=False):
    """The keywords of every method that reads binaries."""

    min_instructions: int
    skip_bad: bool


class LanguageModel:
    """Made by `lmkiln.load`."""

    def __init__(
        self,
        saved: SavedModel,
        backend: Backend,
        vocab: Paths | None = None,
        weights: str = "fp32",
        factory: Factory | None = None,
    ) -> None:
        self._model = saved.build(weights, factory).to(backend.device)
        if weights == "int8":
            quantise(self._model)
        self._tokenizer = saved.tokenizer
        self._backend = backend
        self._objective = saved.objective
        self._objectives = saved.objectives
        self._loaded = LoadedModel(self._model, self._tokenizer, backend)
        self._run = saved.run  # Its folder knows what the model was trained on.
        self._vocab = vocab

    def __repr__(self) -> str:
        config = self._model.config
        size = f"{config.depth} layers, width {config.width}, {len(self._tokenizer):,} tokens"
        return f"<lmkiln.LanguageModel: {config.model_type}, {size}>"

    @overload
    def generate(self, prompt: str = "", **sampling: Any) -> str: ...
    @overload
    def generate(self, prompt: Iterable[str], **sampling: Any) -> list[str]: ...
    def generate(self, prompt: str | Iterable[str] = "", **sampling: Any) -> str | list[str]:
        """The prompt and its continuation; for several prompts, a list of those.

        The keywords are the flags of `lmkiln generate`. A T5 takes the prompt as its input, and
        gives its greedy output alone.
        """
        if isinstance(prompt, str) or not isinstance(prompt, Iterable):
            return "".join(self.stream(prompt, **sampling))
        return ["".join(self.stream(each, **sampling)) for each in prompt]

    def stream(self, prompt: str = "", **sampling: Any) -> Generation:
        """One prompt's text, piece by piece. The other keys of `--json` are its attributes."""
        check_keywords(sampling, values.flagged(Sampling))
        return self._objective.generate(self._loaded, prompt, values.decode(Sampling, sampling))

    def chat(
        self, system: str | None = None, *, context: int | None = None, **sampling: Any
    ) -> Chat:
        """Begins a conversation. The keywords are the flags of `lmkiln chat`."""
        check_keywords(sampling, values.flagged(ChatSampling))
        settings = ChatSampling.of_model(self._tokenizer.configs.generation, sampling)
        context = values.decode(Scoring, {"context": context}).context
        return self._objective.chat(self._loaded, system, settings, context)

    def predict(
        self,
        data: Data,
        *,
        beams: int = 1,
        max_tokens: int | None = None,
        top_k: int | None = None,
        exclude_input: bool = False,
        exact: bool = False,
        key_field: str | None = None,
        out: Location | None = None,
        **reading: Any,
    ) -> Iterator[dict[str, Any]]:
        """For each record or user of `data` in turn, what `lmkiln predict --json` prints.

        A file `out` is written before it returns.
        """
        path = checked_out(out, list(TABLE_WRITERS)) if out else None
        top_k = self._objective.usual_top_k if top_k is None else top_k
        search = values.decode(Search, vars(Search(beams, max_tokens, exclude_input, top_k, exact)))
        if exclude_input and not top_k:
            raise UserError("--exclude-input leaves words out of a ranking. Pass --top-k too.")
        if top_k and (beams != 1 or max_tokens):
            raise UserError("--top-k ranks first words, so --beams and --max-tokens do not apply.")
        check_keywords(reading, READING_FLAGS)
        given = _given(reading)
        settings = values.decode(DataSettings, given).reading
        found = find_sources(inputs_of(data, are_prompts=True), settings, "records")
        (files,) = without_files([found], self._vocab_files)
        by_line = given.get("documents", "lines") == "lines"
        files = as_sentences(files, settings) if by_line and not key_field else files
        corpus = with_trained_fields(Corpus(tuple(files), settings), self._trained_reading)
        rows = self._objective.rows_to_predict(self._loaded, corpus) or self._prompts(corpus)
        rows = replace(rows, with_output=False, key_field=key_field, by_line=by_line)
        results = self._backend.computed(self._objective.predict(self._loaded, rows, search))
        if not path:
            return results
        if not (isinstance(rows, TextRows) and self._model.config.labels):
            raise UserError(
                "--out adds a classifier's labels to a table. Use --json for this model."
            )
        return write_table(path, rows, results)

    def _prompts(self, corpus: Corpus) -> Rows:
        schema, config = schema_of(self._objectives[0]), self._model.config
        if not isinstance(schema, Pairs):
            schema = Conversations() if self._tokenizer.chat_template else Pairs()
        return with_fields_first(schema.rows(corpus), config.input_field, config.output_field)

    @explaining_memory()
    def recommend(
        self,
        items: Iterable[str | int],
        *,
        top_k: int = 10,
        exclude_input: bool = False,
        exact: bool = False,
    ) -> list[dict[str, Any]]:
        """The "top" that `predict` gives a user who has these items, the oldest first."""
        if isinstance(items, str):
            raise UserError("recommend takes a list of one user's items. For a file, use predict.")
        given = Search(exclude_input=exclude_input, top_k=top_k, exact=exact)
        search = values.decode(Search, vars(given))
        with self._backend.autocast():
            return self._objective.recommend(self._loaded, list(items), search)

    @explaining_memory()
    def evaluate(self, data: Data, **flags: Any) -> dict[str, Any]:
        """Scores all of `data`, and returns what `lmkiln eval --json` prints.

        The keywords are that command's flags. For a model of functions, `data` is two builds: the
        queries, then the pool.
        """
        seen = (read_seen(self._run.path) if self._run else None) or Seen()
        trained = Trained(self._objectives, seen, self._vocab_files, self._trained_reading)
        return evaluate(self._loaded, trained, data, flags)

    @explaining_memory()
    def embed(
        self, data: Data, *, out: Location | None = None, **flags: Any
    ) -> Iterator[dict[str, Any]]:
        """For each text or function of `data` in turn, what `lmkiln embed --json` prints.

        The keywords are that command's flags. A file `out` is written before it returns.
        """
        path = checked_out(out, [".npy"]) if out else None
        results, files = self._vectors.embed(data, _given(flags))
        results = self._backend.computed(results)
        return write_vectors(path, results, files()) if path else results

    def compare(
        self,
        first: Data,
        second: Data,
        *,
        name: str | None = None,
        other_name: str | None = None,
        threshold: float | None = None,
        **reading: Unpack[CodeFlags],
    ) -> Iterator[dict[str, Any]]:
        """For each function of `first` in turn, what `lmkiln asm compare --json` prints."""
        embedder = self._embedder(threshold, **reading)
        return self._backend.computed(embedder.compare(first, second, name, other_name))

    @explaining_memory()
    def diff(
        self,
        old: Data,
        new: Data,
        *,
        threshold: float | None = None,
        ghidra: SymbolFile = None,
        radare2: SymbolFile = None,
        **reading: Unpack[CodeFlags],
    ) -> list[dict[str, Any]]:
        """What `lmkiln asm diff MODEL OLD NEW --json` prints."""
        embedder = self._embedder(threshold, **reading)
        with self._backend.autocast():
            return embedder.diff(old, new, symbol_files(ghidra, radare2))

    @explaining_memory()
    def index(
        self, data: Data, index: Location, *, prune: bool = False, **flags: Any
    ) -> dict[str, int]:
        """Adds the passages or functions of `data` to the folder `index`, and returns how many
        there are. The keywords are the flags of `lmkiln index`.
        """
        with self._backend.autocast():
            return self._vectors.index(data, Path(index).expanduser(), prune, _given(flags))

    def search(
        self,
        data: Data,
        index: Location,
        *,
        top_k: int = 5,
        threshold: float | None = None,
        keep_missing: bool = False,
        **flags: Any,
    ) -> Iterator[dict[str, Any]]:
        """For each query or function of `data` in turn, what `lmkiln search --json` prints."""
        values.decode(Search, {"top_k": top_k})
        folder, given = Path(index).expanduser(), _given(flags)
        found = self._vectors.search(data, folder, top_k, threshold, keep_missing, given)
        return self._backend.computed(found)

    @property
    def _vectors(self) -> FunctionVectors | TextVectors:
        if self._model.config.kind != "encoder":
            raise UserError(
                "Only an encoder gives vectors. For texts, use one such as "
                "sentence-transformers/all-MiniLM-L6-v2. For a model of functions, train with "
                "--recipe similarity."
            )
        if isinstance(schema_of(self._objectives[0]), Functions):
            return FunctionVectors(self._objective, self._loaded)
        return TextVectors(self._loaded)

    @cached_property
    def _trained_recipe(self) -> Recipe | None:
        """As the user gave it, if the model is in a run's folder that can be read."""
        with suppress(UserError):
            return self._run.read().given if self._run else None
        return None

    @cached_property
    def _vocab_files(self) -> set[Path]:
        """Those that it was loaded or trained with, which may lie in the data's folder."""
        if self._vocab:
            return tokenizer_files(TokenizerSettings(kind=tuple(names_of(self._vocab))))
        return tokenizer_files(self._trained_recipe.vocab) if self._trained_recipe else set()

    @property
    def _trained_reading(self) -> Reading:
        return self._trained_recipe.data.reading if self._trained_recipe else Reading()

    def _embedder(self, threshold: float | None = None, **reading: Unpack[CodeFlags]) -> Embedder:
        return FunctionVectors(self._objective, self._loaded).embedder(reading, threshold)


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


@explaining_memory()
def load(
    location: Location,
    /,
    *,
    model: str | Factory | None = None,
    vocab: Paths | None = None,
    device: str = "auto",
    precision: str = "fp32",
) -> LanguageModel:
    """Opens a run, a model folder, a checkpoint or a Hub name. `vocab` is for one that has none.

    A network of your own needs its `model`: a function, a class or "FILE.py:NAME".
    `device` is auto, cpu, cuda or mps; `precision` is fp32, bf16, int8, fp16 or auto.
    """
    given = values.decode(Loading, {"device": device, "precision": precision})
    backend = Backend.choose(given.device, "auto" if precision == "int8" else precision)
    weights = "int8" if precision == "int8" else backend.precision
    saved = find_model(location).with_tokenizer(vocab)
    if code := network_code(model):
        code.check_trained(saved.config)
    # An encoder's index knows it by its weights, and a user's code may read its own.
    if saved.config.kind == "encoder" or not saved.config.is_stock:
        if weights == "int8":
            raise UserError("--precision int8 is for built-in models that generate. Use bf16.")
        weights = "fp32"
    if backend.device.type == "cpu" and weights in ("bf16", "int8"):
        backend = Backend.choose("cpu")  # Without bf16 in hardware, it multiplies in fp32.
    if backend.device.type == "cpu" and (notice := native.notice()):
        warn(notice)
    return LanguageModel(saved, backend, vocab, weights, code.factory if code else None)
