"""`lmkiln.evaluate`: the scores of several models on the same data."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from lmkiln.api.evaluate import Samples, logged_samples
from lmkiln.api.language_model import LanguageModel, load
from lmkiln.evaluation.names import STANDARD_ERROR
from lmkiln.evaluation.scores import means_of
from lmkiln.readers.sources.inputs import Data, inputs_of
from lmkiln.run.saved_model import Location, find_model
from lmkiln.terminal import say

_LOADING = "model", "vocab", "device", "precision"


def evaluate(
    models: Iterable[Location | LanguageModel], data: Data, **flags: Any
) -> list[dict[str, Any]]:
    """For each of `models`, what `lmkiln eval --against` prints with `--json`.

    The keywords are those of `lmkiln.load` and of `LanguageModel.evaluate`. One model is in memory
    at a time. Each after the first also has its paired differences from the first.
    """
    given = [models] if isinstance(models, str | os.PathLike | LanguageModel) else list(models)
    loading = {name: flags.pop(name) for name in _LOADING if name in flags}
    inputs = inputs_of(data)
    # A mistyped name is refused before any scoring.
    are_stock = [
        isinstance(x, LanguageModel) or find_model(x, needs_weights=False).config.is_stock
        for x in given
    ]
    results: list[dict[str, Any]] = []
    firsts: Samples = []
    with logged_samples(flags.pop("log_samples", None)) as logged:
        for model, is_stock in zip(given, are_stock, strict=True):
            say(f"Scoring {model}.")
            is_spared = is_stock and not all(are_stock)  # --model is another's code.
            own = {name: x for name, x in loading.items() if not (is_spared and name == "model")}
            samples: Samples = []
            loaded = model if isinstance(model, LanguageModel) else load(model, **own)
            scores = loaded.evaluate(inputs, log_samples=samples, **flags)
            del loaded
            if results:
                scores |= _differences(scores, samples, firsts)
            else:
                firsts = samples
            results.append({"model": str(model)} | scores)
            logged += ({"model": str(model)} | sample for sample in samples)
    return results


def _differences(scores: Mapping[str, Any], samples: Samples, firsts: Samples) -> dict[str, float]:
    """Two models find much the same questions hard, so the standard error of the difference on
    each is less than their own would suggest (Miller, 2024).
    """
    if not samples or len(samples) != len(firsts):
        return {}
    names = [name for name in samples[0] if name + STANDARD_ERROR in scores and name in firsts[0]]
    pairs = zip(samples, firsts, strict=True)
    return means_of([{f"{x}_difference": own[x] - first[x] for x in names} for own, first in pairs])
