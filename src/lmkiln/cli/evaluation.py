"""`lmkiln eval`. Its signature is its flags, and its docstring is its help."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import lmkiln
from lmkiln.cli import flags
from lmkiln.cli.options import keywords, option_group
from lmkiln.config import generation
from lmkiln.evaluation.names import BASELINES, STANDARD_ERROR
from lmkiln.terminal import show

Scoring = option_group("Scoring", generation.Scoring)
_SCORING = Scoring()


def evaluate(
    model: flags.Model,
    data: flags.Data,
    /,
    *,
    against: Annotated[list[str] | None, Parameter(consume_multiple=1)] = None,
    log_samples: Path | None = None,
    scoring: Scoring = _SCORING,
    decoding: flags.Decoding = flags.DECODING,
    loading: flags.Loading = flags.LOADING,
    reading: flags.Reading = flags.READING,
    set: flags.Set = None,
    json: flags.Json = False,
) -> None:
    """Score a model on text, questions or pairs. Each score has its standard error.

    Text gives perplexity and bits per byte. Multiple choice and continuations give accuracy. Pairs
    give the loss of their outputs, and exact match, F1 or BLEU.
    Labelled texts give accuracy and F1, scored pairs Spearman's rho, and matching pairs MRR.
    An event table is scored on each user's last item, beside the most popular items.
    For a model of functions, DATA is two builds: the queries, then the pool. It gives Recall@k and
    MRR, beside those of TF-IDF.

    Parameters
    ----------
    against
        More models, to score on the same data and show side by side. By default none.
    log_samples
        A JSONL file to write, with each question's own result. By default none.
    """
    given = keywords(scoring, decoding, reading)
    given.update(set=flags.overrides(set), log_samples=log_samples)
    if against:
        results = lmkiln.evaluate([model, *against], data, **vars(loading), **given)
    else:
        results = [loading.load(model).evaluate(data, **given)]
    if json:
        for scores in results:
            flags.print_json(scores)
    elif against:
        _print_side_by_side(results)
    else:
        _print_scores(results[0])


def _print_scores(scores: Mapping[str, Any]) -> None:
    """A score has its standard error and its baseline beside it."""
    rows = []
    for name in _names(scores):
        beside = (
            f"{y} {_shown(scores, x + name)}" for x, y in BASELINES.items() if x + name in scores
        )
        rows.append([name.replace("_", " "), _shown(scores, name), "  ".join(beside)])
    _print_table(rows)
    if labels := scores.get("labels"):
        names = "precision", "recall", "f1"
        cells = (
            [x["label"], *(f"{x[name]:.4f}" for name in names), f"{x['rows']:,}"] for x in labels
        )
        print()
        _print_table([["label", *names, "rows"], *cells])
    for name, own in scores.get("sources", {}).items():
        bits = f", {_shown(own, 'bits_per_byte')} bits per byte" if "bits_per_byte" in own else ""
        show([f"{name}: loss {_shown(own, 'loss')}{bits}, over {own['tokens']:,} tokens"])


def _print_side_by_side(results: Sequence[Mapping[str, Any]]) -> None:
    """A column a model. A paired difference from the first is under its score."""
    every = dict.fromkeys(name for scores in results for name in _names(scores))
    rows = [["", *(scores["model"] for scores in results)]]
    for name in (name for name in every if not name.endswith("_difference")):
        rows.append([name.replace("_", " "), *(_shown(scores, name) for scores in results)])
        if (difference := f"{name}_difference") in every:
            rows.append(["  difference", *(_shown(x, difference, "+") for x in results)])
    _print_table(rows)


def _names(scores: Mapping[str, Any]) -> list[str]:
    """Of the figures that have a row."""
    return [
        name
        for name, value in scores.items()
        if isinstance(value, int | float)
        and not (name.startswith(tuple(BASELINES)) or name.endswith(STANDARD_ERROR))
    ]


def _shown(scores: Mapping[str, Any], name: str, sign: str = "") -> str:
    value, error = scores.get(name), scores.get(name + STANDARD_ERROR)
    if value is None:
        return ""
    return f"{round(value, 4):,}" if error is None else f"{value:{sign},.4f} ± {error:,.4f}"


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        show(["  ".join(map(str.ljust, row, widths)).rstrip()])
