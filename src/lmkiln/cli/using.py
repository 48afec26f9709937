"""The subcommands that use a model. Signatures are the flags and docstrings are the help."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import lmkiln
from lmkiln.cli import flags
from lmkiln.cli.options import keywords
from lmkiln.config import values
from lmkiln.config.generation import Sampling
from lmkiln.terminal import show


def generate(
    model: flags.Model,
    prompts: list[str] | None = None,
    /,
    *,
    prompt: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None,
    sampling: flags.Sampling = flags.SAMPLING,
    loading: flags.Loading = flags.LOADING,
    json: flags.Json = False,
) -> None:
    """Continue a text, up to the end of a document. A T5 gives its greedy output for the prompt.

    Parameters
    ----------
    prompts
        The texts to continue, each in quotes. By default a new document begins.
    prompt
        A further prompt, which may start with a hyphen. May be repeated. By default none.
    """
    options = keywords(sampling)
    values.decode(Sampling, options)  # Before the model takes its time to load.
    loaded = loading.load(model)
    for number, given in enumerate([*(prompts or []), *(prompt or [])] or [""]):
        generation = loaded.stream(given, **options)
        if json:
            text = "".join(generation)
            facts = "tokens", "prompt_tokens", "truncated_tokens", "finish_reason"
            flags.print_json({"text": text} | {name: getattr(generation, name) for name in facts})
            continue
        if number:
            show(["---"])
        show(generation)


def predict(
    model: flags.Model,
    data: flags.Data,
    /,
    *,
    key_field: str | None = None,
    out: Path | None = None,
    search: flags.Search = flags.SEARCH,
    loading: flags.Loading = flags.LOADING,
    reading: flags.Reading = flags.READING,
    json: flags.Json = False,
) -> None:
    """Print a line for each record: its label, the reply or output for it, or the likeliest words.

    For an event table, it prints each user's likeliest next items.

    Parameters
    ----------
    key_field
        A field to copy from each record to its result. By default none.
    out
        For a classifier: a new .csv, .tsv, .jsonl, .parquet or .xlsx file for the table, with a
        label and a score added to each row. By default none.
    """
    given = keywords(search, reading)
    for result in loading.load(model).predict(data, key_field=key_field, out=out, **given):
        if json:
            flags.print_json(result)
        elif not out:
            flags.print_cells(_cells(result, key_field))


def _cells(result: Mapping[str, Any], key_field: str | None) -> list[str]:
    key = "user" if "user" in result else key_field
    cells = [str(result[key])] if key else []
    if "top" in result and key != "top":
        return cells + [f"{x.get('word', x.get('label'))} {x['score']:.4g}" for x in result["top"]]
    if "score" not in result or (key == "score" and "output" in result):
        return [*cells, result["output"]]
    labels, scores = (
        [] if x is None else x if isinstance(x, list) else [x]
        for x in (result["label"], result["score"])
    )
    return [*cells, "|".join(labels), "|".join(f"{score:.6g}" for score in scores)]


def export(
    model: flags.Model,
    /,
    *,
    out: Path | None = None,
    to_hub: str | None = None,
    public: bool = False,
    format: str = "hf",
    outtype: str | None = None,
    vocab: flags.OtherVocab = None,
    model_config: Path | None = None,
) -> None:
    """Write a model as a Hugging Face folder, or as a GGUF file. MODEL may be a Keras .h5 file.

    Parameters
    ----------
    out
        A new or empty folder; for gguf, a new file. By default none, which needs --to-hub.
    to_hub
        Upload it to the Hugging Face Hub, as NAME or OWNER/NAME. By default nothing is uploaded.
    public
        Let anyone see what is uploaded.
    format
        hf, or gguf for llama.cpp and Ollama.
    outtype
        f32, f16 or bf16, or for gguf q8_0. For hf, by default the weights' own type. For gguf,
        f32 for weights in fp32, and otherwise f16.
    model_config
        The architecture. By default that of the config.json beside the weights.
    """
    lmkiln.export(
        model,
        out=out,
        format=format,
        outtype=outtype,
        vocab=vocab,
        model_config=model_config,
        to_hub=to_hub,
        public=public,
    )
