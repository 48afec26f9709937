"""`LanguageModel.embed`, `index` and `search`, for a model of functions and for one of texts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from lmkiln.api.diff import given_thresholds
from lmkiln.asm.extraction import Extractor
from lmkiln.config import values
from lmkiln.config.reading import Reading
from lmkiln.config.recipe import READING_FLAGS
from lmkiln.config.synonyms import check_keywords
from lmkiln.errors import UserError
from lmkiln.objectives.embed.embedder import TextEmbedder
from lmkiln.objectives.embed.text_index import TextIndex
from lmkiln.objectives.objective import LoadedModel, Objective
from lmkiln.objectives.similarity.embedder import Embedder
from lmkiln.objectives.similarity.function_index import FunctionIndex
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.sources.discovery import find_sources
from lmkiln.readers.sources.inputs import Data, inputs_of, queries_in
from lmkiln.readers.sources.source import Source
from lmkiln.readers.text_rows import TextRows

Flags = Mapping[str, Any]
Results = Iterator[dict[str, Any]]
Files = Callable[[], Sequence[Source]]

_OF_FUNCTIONS = "min_instructions", "skip_bad", "name"
_OF_TEXTS = *READING_FLAGS, "prompt", "prompt_name", "key_field"


@dataclass(frozen=True)
class FunctionVectors:
    objective: Objective[Any]
    loaded: LoadedModel

    def embedder(self, flags: Flags, threshold: float | None = None) -> Embedder:
        _check(flags, _OF_FUNCTIONS[:2], _OF_TEXTS, "texts")
        embedder = self.objective.embedder(self.loaded, Extractor(**flags))
        return replace(embedder, given_thresholds=given_thresholds(threshold))

    def embed(self, data: Data, flags: Flags) -> tuple[Results, Files]:
        embedder, inputs = self.embedder(flags), inputs_of(data)
        return embedder.embed(inputs), lambda: embedder.extractor.files(inputs)

    def index(self, data: Data, folder: Path, prune: bool, flags: Flags) -> dict[str, int]:
        return FunctionIndex(self.embedder(flags), folder).add(data, prune)

    def search(
        self,
        data: Data,
        folder: Path,
        top_k: int,
        threshold: float | None,
        keep_missing: bool,
        flags: Flags,
    ) -> Results:
        others = {key: value for key, value in flags.items() if key != "name"}
        functions = FunctionIndex(self.embedder(others, threshold), folder)
        return functions.search(data, flags.get("name"), top_k, keep_missing)


@dataclass(frozen=True)
class TextVectors:
    loaded: LoadedModel

    def embed(self, data: Data, flags: Flags) -> tuple[Results, Files]:
        rows = self._rows(data, flags)
        return self._embedder.embed(rows, self._prompt(flags, None)), lambda: rows.corpus.files

    def index(self, data: Data, folder: Path, prune: bool, flags: Flags) -> dict[str, int]:
        reading, prompt = _reading(flags), self._prompt(flags, "document")
        texts = TextIndex(self._embedder, folder)
        return texts.add(inputs_of(data), reading, prompt, flags.get("key_field"), prune)

    def search(
        self,
        data: Data,
        folder: Path,
        top_k: int,
        threshold: float | None,
        keep_missing: bool,
        flags: Flags,
    ) -> Results:
        queries = (str(row.input[0]) for row in self._rows(queries_in(data), flags))
        given = next(iter(given_thresholds(threshold)), None)
        texts = TextIndex(self._embedder, folder)
        return texts.search(queries, self._prompt(flags, "query"), top_k, given, keep_missing)

    @property
    def _embedder(self) -> TextEmbedder:
        return TextEmbedder(self.loaded, self.loaded.model.config.context)

    def _prompt(self, flags: Flags, role: Literal["query", "document"] | None) -> str:
        text, name = flags.get("prompt"), flags.get("prompt_name")
        return self._embedder.prompt(text, name or (role if text is None else None))

    def _rows(self, data: Data, flags: Flags) -> TextRows:
        reading = _reading(flags)
        files = find_sources(inputs_of(data, are_prompts=True), reading, "documents")
        return TextRows(
            Corpus(tuple(files), reading),
            with_output=False,
            key_field=flags.get("key_field"),
            by_line=flags.get("documents", "lines") == "lines",
            counts=range(1, 2),
        )


def _reading(flags: Flags) -> Reading:
    _check(flags, _OF_TEXTS, _OF_FUNCTIONS, "functions")
    return values.decode(Reading, {key: x for key, x in flags.items() if key in READING_FLAGS})


def _check(flags: Flags, own: Sequence[str], others: Sequence[str], other_kind: str) -> None:
    if odd := [key for key in flags if key in others and key not in own]:
        raise UserError(f"{values.flag(odd[0])} is for a model of {other_kind}. Leave it out.")
    check_keywords(flags, own)
