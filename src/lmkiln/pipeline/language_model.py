"""`lmkiln.load`: a trained model, to generate with and to score text."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Unpack

from lmkiln import settings
from lmkiln.errors import UserError
from lmkiln.infer.config import Sampling
from lmkiln.infer.decoding import continuation
from lmkiln.models.causal import CausalModel
from lmkiln.pipeline import costs
from lmkiln.pipeline.origin import Location, find_model
from lmkiln.pipeline.recipe import DEFAULT, ReadingFlags, read_recipe
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.paths import Data, find_files
from lmkiln.store.census import Census
from lmkiln.store.survey import check_ids
from lmkiln.store.tokens import Tokens, open_store
from lmkiln.store.writing import write_store
from lmkiln.tasks.causal import CausalTask, OrderedWindows, isolating_id
from lmkiln.terminal import warn
from lmkiln.train.backend import Backend
from lmkiln.train.batches import SeekableBatches
from lmkiln.train.config import TrainSettings
from lmkiln.train.replica import Replica
from lmkiln.vocab.vocabulary import Vocabulary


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

    def __init__(self, model: CausalModel, vocabulary: Vocabulary, backend: Backend) -> None:
        self._model, self._vocabulary, self._backend = model.to(backend.device), vocabulary, backend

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
        """The prompt and its continuation. The keywords are the flags of `lmkiln generate`."""
        sampling = Sampling(max_tokens, temperature, top_k, top_p, repetition_penalty, seed)
        return "".join(self._stream(prompt, sampling))

    def evaluate(
        self, data: Data, *, set: Mapping[str, Any] | None = None, **reading: Unpack[ReadingFlags]
    ) -> dict[str, Any]:
        """Scores every token of `data` once, and returns what `lmkiln eval --json` prints."""
        given = read_recipe(DEFAULT, {}, set or {}, reading).data
        corpus, census = Corpus(tuple(find_files(data)), given.reading), Census()
        for _ in census.count(corpus):
            pass
        for notice in census.notices:
            warn(notice)
        check_ids(census, len(self._vocabulary))
        # Without a boundary token, packed documents would run into each other.
        packed = given.pack and self._vocabulary.boundary_id is not None
        with tempfile.TemporaryDirectory(prefix="lmkiln-", ignore_cleanup_errors=True) as folder:
            routed = (("all", passage) for passage in corpus)
            write_store(Path(folder), self._vocabulary, ["all"], [routed], packed=packed)
            if not (tokens := open_store(Path(folder)).parts["all"]):
                raise UserError(f"{corpus}: has no token to predict.")
            return self._score(tokens)

    def _stream(self, prompt: str, sampling: Sampling) -> Generation:
        sampling = settings.decode(Sampling, vars(sampling))
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise UserError("--prompt: not valid UTF-8. Check the terminal's encoding.") from error
        if unknown := self._vocabulary.unknown_parts(prompt):
            what = "words" if self._vocabulary.kind == "words" else "characters"
            warn(f"The prompt has unknown {what}, not in the vocabulary: {' '.join(unknown)!r}.")
        ids = self._vocabulary.encode(prompt)
        new = continuation(self._model, self._vocabulary, ids, sampling)
        return Generation(prompt, ids, new, self._vocabulary)

    def _score(self, tokens: Tokens) -> dict[str, Any]:
        if tokens.unknown:
            warn(
                f"{tokens.unknown:,} character(s) or word(s) are not in the vocabulary. "
                "Each is scored as the unknown token."
            )
        config = self._model.config
        task = CausalTask(tokens, isolating_id(config, self._vocabulary))
        rows = costs.rows_that_fit(config, self._backend)
        windows = OrderedWindows(tokens, tokens.row_length(config.context))
        batches = SeekableBatches(windows, rows).whole(rows)
        loss = task.evaluate(Replica(self._model, self._backend), batches)
        counts = {
            "tokens": loss.counts["tokens"],
            "bytes": tokens.bytes,
            "documents": tokens.documents,
        }
        return task.metrics(loss) | counts


def load(model: Location, *, vocab: Location | None = None, device: str = "auto") -> LanguageModel:
    """Opens a run, a model folder, a checkpoint or a Hub name. `vocab` replaces its vocabulary.

    It computes in fp32, on `cpu`, `cuda` or `mps`.
    """
    backend = Backend.choose(settings.decode(TrainSettings, {"device": device}).device, "fp32")
    origin = find_model(model).with_vocabulary(vocab)
    return LanguageModel(origin.build(), origin.vocabulary, backend)
