"""The subcommands. Their signatures are the flags and their docstrings are the help."""

import json as json_format
import os
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import lmkiln
from lmkiln.infer.config import Sampling
from lmkiln.terminal import printable

_Json = Annotated[bool, Parameter(help="Print the result as JSON, alone on standard output.")]
_Device = Annotated[str, Parameter(help="auto, cpu, cuda or mps.")]
_Data = Annotated[list[str], Parameter(help="Text or JSON Lines files, folders and globs.")]
_Model = Annotated[Path, Parameter(help="A run folder or a model folder.")]


def demo(*, out: Path | None = None, minutes: float = 1.0) -> None:
    """Train on Python's standard library, then write a sample.

    Parameters
    ----------
    out
        The run folder. By default a new one under runs/.
    minutes
        The time to take.
    """
    from lmkiln.pipeline.demo import PROMPT, train_demo

    generate(train_demo(out, minutes).path, prompt=PROMPT, seed=0)


def train(
    data: _Data,
    /,
    *,
    out: Path,
    recipe: str = "causal",
    steps: int | None = None,
    epochs: float | None = None,
    tokens: int | None = None,
    minutes: float | None = None,
    # Otherwise `--val held/*.txt` would train on all of those files but the first.
    val: Annotated[list[str] | None, Parameter(consume_multiple=1)] = None,
    text_field: str | None = None,
    vocab: str | None = None,
    vocab_size: int | None = None,
    model_config: Path | None = None,
    context: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    dropout: float | None = None,
    seed: int | None = None,
    precision: str | None = None,
    devices: int | None = None,
    save_every: int | None = None,
    set: list[str] | None = None,
    json: _Json = False,
) -> None:
    """Train a language model. Give one budget; sizes and rates follow from it and the corpus.

    Parameters
    ----------
    out
        The run folder. The same command again resumes the run there.
    recipe
        A built-in recipe, or a TOML file.
    steps
        The budget, in optimizer steps.
    epochs
        The budget, in passes over the data.
    tokens
        The budget, in tokens.
    minutes
        The budget, in time for the whole command. With no budget at all, 10.
    val
        Validation data. By default a part of DATA is held out.
    text_field
        The field of a JSON record that holds its text. By default "text".
    vocab
        The vocabulary to build: bpe (the default) or char.
    vocab_size
        The most tokens in the vocabulary. By default it suits the model.
    model_config
        A Hugging Face config.json, of Qwen3 or GPT-2, to take the architecture from.
    context
        Tokens a row. By default it suits the budget.
    batch_size
        Rows a step. By default it suits the budget.
    lr
        The peak learning rate. By default 0.02 for Muon, and 0.4 / width for AdamW.
    dropout
        By default 0, or that of --model-config.
    seed
        Decides the first weights and the order of examples. By default 0.
    precision
        auto (the default), fp32, bf16 or fp16.
    devices
        Processes to train in: one on each GPU, or else on the CPU. By default 1.
    save_every
        Steps between checkpoints. By default they go by the clock.
    set
        Any other setting, as section.key=value. May be repeated.
    """
    from lmkiln.pipeline.recipe import parse_override

    run = lmkiln.pretrain(
        data,
        out=out,
        recipe=recipe,
        steps=steps,
        epochs=epochs,
        tokens=tokens,
        minutes=minutes,
        val=val,
        text_field=text_field,
        vocab=vocab,
        vocab_size=vocab_size,
        model_config=model_config,
        context=context,
        batch_size=batch_size,
        lr=lr,
        dropout=dropout,
        seed=seed,
        precision=precision,
        devices=devices,
        save_every=save_every,
        set=dict(map(parse_override, set or [])),
    )
    if json and os.environ.get("RANK", "0") == "0":
        print(json_format.dumps(run.summary))


def generate(
    model: _Model,
    /,
    *,
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True)] = "",
    max_tokens: int = Sampling.max_tokens,
    temperature: float = Sampling.temperature,
    top_k: int = Sampling.top_k,
    top_p: float = Sampling.top_p,
    repetition_penalty: float = Sampling.repetition_penalty,
    seed: int | None = None,
    device: _Device = "auto",
    json: _Json = False,
) -> None:
    """Continue a text, up to the end of a document.

    Parameters
    ----------
    prompt
        The text to continue. Without one, a new document begins.
    max_tokens
        The most new tokens. They may go past the model's context.
    temperature
        Lower is more predictable; 0 always takes the likeliest token.
    top_k
        Sample among this many of the likeliest tokens; 0 is all.
    top_p
        Sample among the likeliest tokens that add up to this probability.
    repetition_penalty
        Above 1, tokens that have appeared become less likely.
    seed
        Makes the text repeatable. By default each call differs.
    """
    sampling = Sampling(max_tokens, temperature, top_k, top_p, repetition_penalty, seed)
    generation = lmkiln.load(model, device=device)._stream(prompt, sampling)
    if json:
        print(json_format.dumps({"text": "".join(generation), "tokens": generation.tokens}))
        return
    encoding = sys.stdout.encoding
    for piece in generation:
        shown = printable(piece).encode(encoding, "backslashreplace").decode(encoding)
        print(shown, end="", flush=True)
    print()


def evaluate(
    model: _Model,
    data: _Data,
    /,
    *,
    text_field: str = "text",
    device: _Device = "auto",
    json: _Json = False,
) -> None:
    """Score every token of some text once: loss and bits per byte.

    Parameters
    ----------
    text_field
        The field of a JSON record that holds its text.
    """
    scores = lmkiln.load(model, device=device).evaluate(data, text_field=text_field)
    if json:
        print(json_format.dumps(scores))
        return
    for name, value in scores.items():
        print(f"{name.replace('_', ' '):<14} {round(value, 4):,}")
