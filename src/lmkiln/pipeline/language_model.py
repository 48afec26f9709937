"""`lmkiln.load`: a trained model, to generate with and to score text."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmkiln import settings
from lmkiln.errors import UserError
from lmkiln.infer.config import Sampling
from lmkiln.infer.decoding import continuation
from lmkiln.models.causal import CausalModel
from lmkiln.models.folder import load_model
from lmkiln.pipeline import costs
from lmkiln.pipeline.run_folder import RunFolder
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.paths import Data, find_files
from lmkiln.store.tokens import Tokens, open_store, write_store
from lmkiln.tasks.causal import CausalTask, OrderedWindows
from lmkiln.terminal import warn
from lmkiln.train.backend import Backend
from lmkiln.train.batches import SeekableBatches
from lmkiln.train.config import TrainSettings
from lmkiln.train.replica import Replica
from lmkiln.vocab.vocabulary import Vocabulary


class Generation:
    """Text as it is generated. Iterate for the prompt and then each new piece."""

    def __init__(self, prompt: str, ids: Iterator[int], vocabulary: Vocabulary) -> None:
        self.tokens = 0  # New ones, so far.
        self._pieces = itertools.chain([prompt], vocabulary.decode_stream(self._counted(ids)))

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

    def evaluate(self, data: Data, *, text_field: str = "text") -> dict[str, Any]:
        """Scores every token of `data` once, and returns what `lmkiln eval --json` prints."""
        corpus = Corpus(tuple(find_files(data)), text_field)
        with tempfile.TemporaryDirectory(prefix="lmkiln-", ignore_cleanup_errors=True) as folder:
            write_store(Path(folder), self._vocabulary, {"all": corpus})
            tokens = open_store(Path(folder)).parts["all"]
            if not tokens.documents:
                raise UserError(f"{corpus}: empty, apart from white space.")
            return self._score(tokens)

    def _stream(self, prompt: str, sampling: Sampling) -> Generation:
        sampling = settings.decode(Sampling, vars(sampling))
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise UserError("--prompt: not valid UTF-8. Check the terminal's encoding.") from error
        if unknown := self._vocabulary.unknown_characters(prompt):
            warn(f"The prompt has unknown characters, not in the vocabulary: {''.join(unknown)!r}.")
        ids = self._vocabulary.encode(prompt)
        new = continuation(self._model, self._vocabulary, ids, sampling)
        return Generation(prompt, new, self._vocabulary)

    def _score(self, tokens: Tokens) -> dict[str, Any]:
        if tokens.unknown:
            warn(
                f"{tokens.unknown:,} character(s) are not in the vocabulary. "
                "Each is scored as the unknown token."
            )
        config, task = self._model.config, CausalTask(tokens)
        rows = costs.rows_that_fit(config, self._backend)
        batches = SeekableBatches(OrderedWindows(tokens, config.context), rows).whole(rows)
        loss = task.evaluate(Replica(self._model, self._backend), batches)
        counts = {
            "tokens": loss.counts["tokens"],
            "bytes": tokens.bytes,
            "documents": tokens.documents,
        }
        return task.metrics(loss) | counts


def load(model: str | os.PathLike[str], *, device: str = "auto") -> LanguageModel:
    """Opens a run folder or a model folder. It computes in fp32, on `cpu`, `cuda` or `mps`."""
    backend = Backend.choose(settings.decode(TrainSettings, {"device": device}).device, "fp32")
    path = Path(model).expanduser()
    run = RunFolder(path)
    if run.model.is_dir():
        path = run.model
    elif run.config.is_file():
        raise UserError(f"{path}: this run has no model yet. One is saved at its first validation.")
    elif not (path / "config.json").is_file():
        raise UserError(f"{path}: not a run folder or a model folder.")
    return LanguageModel(*load_model(path), backend)
