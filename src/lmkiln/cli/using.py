"""The subcommands that use a model. Signatures are the flags and docstrings are the help."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import lmkiln
from lmkiln.cli import flags
from lmkiln.cli.options import keywords
from lmkiln.terminal import show


def generate(
    model: flags.Model,
    /,
    *,
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True)] = "",
    sampling: flags.Sampling = flags.SAMPLING,
    loading: flags.Loading = flags.LOADING,
    json: flags.Json = False,
) -> None:
    """Continue a text, up to the end of a document. A T5 gives its greedy output for the prompt.

    Parameters
    ----------
    prompt
        The text to continue. Without one, a new document begins.
    """
    generation = loading.load(model).stream(prompt, **keywords(sampling))
    if json:
        text = "".join(generation)
        facts = "tokens", "prompt_tokens", "truncated_tokens", "finish_reason"
        flags.print_json({"text": text} | {name: getattr(generation, name) for name in facts})
    else:
        show(generation)


def predict(
    model: flags.Model,
    data: flags.Data,
    /,
    *,
    beams: flags.Beams = 1,
    max_tokens: flags.MostTokens = None,
    top_k: int | None = None,
    exclude_input: flags.ExcludeInput = False,
    key_field: str | None = None,
    loading: flags.Loading = flags.LOADING,
    reading: flags.Reading = flags.READING,
    json: flags.Json = False,
) -> None:
    """Print a line for each record: the output for its input, or the likeliest words.

    Parameters
    ----------
    top_k
        Give this many words that are likeliest to come first, with their probabilities. By default
        the whole output.
    key_field
        A field to copy from each record to its result. By default none.
    """
    results = loading.load(model).predict(
        data,
        beams=beams,
        max_tokens=max_tokens,
        top_k=top_k,
        exclude_input=exclude_input,
        key_field=key_field,
        **keywords(reading),
    )
    for result in results:
        if json:
            flags.print_json(result)
            continue
        cells = [str(result[key_field])] if key_field else []
        cells += (
            [f"{x['word']} {x['score']:.4g}" for x in result["top"]]
            if top_k
            else [result["output"]]
        )
        flags.print_cells(cells)


def evaluate(
    model: flags.Model,
    data: flags.Data,
    /,
    *,
    context: int | None = None,
    beams: flags.Beams = 1,
    max_tokens: flags.MostTokens = None,
    exclude_input: flags.ExcludeInput = False,
    pool_size: int | None = None,
    loading: flags.Loading = flags.LOADING,
    reading: flags.Reading = flags.READING,
    set: flags.Set = None,
    json: flags.Json = False,
) -> None:
    """Score text by loss and bits per byte; or pairs by exact match, BLEU, hit@10 and NDCG@10.

    For a model of functions, DATA is two builds: the queries, then the pool. It gives Recall@k and
    MRR, beside those of TF-IDF.

    Parameters
    ----------
    context
        The tokens in a window of text, or in an input or an output. Give two models the same to
        compare them. By default the model's training context.
    pool_size
        For builds: search in random pools of this many functions. By default in all.
    """
    loaded = loading.load(model)
    search: dict[str, Any] = {
        "context": context,
        "beams": beams,
        "max_tokens": max_tokens,
        "exclude_input": exclude_input,
        "pool_size": pool_size,
    }
    scores = loaded.evaluate(data, set=flags.overrides(set), **search | keywords(reading))
    if json:
        flags.print_json(scores)
        return
    width = max(15, *(len(name.removeprefix("tfidf_")) for name in scores))
    for name, value in scores.items():
        baseline = scores.get(f"tfidf_{name}")
        beside = "" if baseline is None else f"TF-IDF {round(baseline, 4)}"
        if value is not None and not name.startswith("tfidf_"):
            print(f"{name.replace('_', ' '):<{width}} {round(value, 4):<8,} {beside}".rstrip())


def export(
    model: flags.Model,
    /,
    *,
    out: Path,
    format: str = "hf",
    vocab: flags.OtherVocab = None,
    model_config: Path | None = None,
) -> None:
    """Write a model as a Hugging Face folder, or as a GGUF file. MODEL may be a Keras .h5 file.

    Parameters
    ----------
    out
        A new or empty folder; for gguf, a new file.
    format
        hf, or gguf for llama.cpp.
    model_config
        The architecture. By default that of the config.json beside the weights.
    """
    lmkiln.export(model, out=out, format=format, vocab=vocab, model_config=model_config)
