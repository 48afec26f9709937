"""`lmkiln eval`. Its signature is its flags, and its docstring is its help."""

from collections.abc import Mapping

from lmkiln.cli import flags
from lmkiln.cli.options import keywords
from lmkiln.terminal import show

_BASELINES = {"tfidf_": "TF-IDF", "popular_": "most popular"}


def evaluate(
    model: flags.Model,
    data: flags.Data,
    /,
    *,
    context: int | None = None,
    pool_size: int | None = None,
    decoding: flags.Decoding = flags.DECODING,
    loading: flags.Loading = flags.LOADING,
    reading: flags.Reading = flags.READING,
    set: flags.Set = None,
    json: flags.Json = False,
) -> None:
    """Score text by loss and bits per byte; or pairs by exact match, BLEU, hit@10 and NDCG@10.

    An event table is scored on each user's last item, beside the most popular items.
    For a model of functions, DATA is two builds: the queries, then the pool. It gives Recall@k and
    MRR, beside those of TF-IDF.

    Parameters
    ----------
    context
        The tokens in a window of text, or in an input or an output. Give two models the same to
        compare them. By default the model's training context.
    pool_size
        For builds: search in random pools of this many functions, and not in all. For events: the
        items that the sampled scores rank, with the true one. By default 101.
    """
    given = keywords(decoding, reading)
    given.update(context=context, pool_size=pool_size)
    scores = loading.load(model).evaluate(data, set=flags.overrides(set), **given)
    if json:
        flags.print_json(scores)
        return
    sources = scores.pop("sources", {})
    _print_scores(scores)
    for name, own in sources.items():
        bits = f", {own['bits_per_byte']:.4f} bits per byte" if "bits_per_byte" in own else ""
        show([f"{name}: loss {own['loss']:.4f}{bits}, over {own['tokens']:,} tokens"])


def _print_scores(scores: Mapping[str, float | None]) -> None:
    """A score has its standard error and its baseline beside it."""

    def shown(name: str) -> str:
        error = scores.get(f"{name}_stderr")
        return f"{round(scores[name] or 0, 4):,}" + ("" if error is None else f" ± {error:.4f}")

    own = [x for x in scores if not (x.startswith(tuple(_BASELINES)) or x.endswith("_stderr"))]
    width = max(15, *map(len, own))
    value_width = max(8, *(len(shown(name)) for name in own if f"{name}_stderr" in scores), 0)
    for name in (name for name in own if scores[name] is not None):
        baselines = [f"{y} {shown(x + name)}" for x, y in _BASELINES.items() if x + name in scores]
        cells = f"{name.replace('_', ' '):<{width}}", f"{shown(name):<{value_width}}", *baselines
        print(" ".join(cells).rstrip())
