"""The subcommands that train. Their signatures are the flags and their docstrings are the help."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import lmkiln
from lmkiln.cli import flags
from lmkiln.cli.using import generate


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

    generate(str(train_demo(out, minutes).path), prompt=PROMPT, seed=0)


def train(
    data: flags.Data,
    /,
    *,
    out: Path,
    recipe: str = "causal",
    steps: int | None = None,
    epochs: float | None = None,
    tokens: int | None = None,
    minutes: float | None = None,
    from_: Annotated[str | None, Parameter(name="--from")] = None,
    model_config: Path | None = None,
    context: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    dropout: float | None = None,
    seed: int | None = None,
    precision: str | None = None,
    devices: int | None = None,
    save_every: int | None = None,
    preparing: flags.Preparing = flags.PREPARING,
    reading: flags.Reading = flags.READING,
    set: flags.Set = None,
    json: flags.Json = False,
) -> None:
    """Train a language model. Give one budget; sizes and rates follow from it and the corpus.

    Parameters
    ----------
    out
        The run folder. The same command again resumes the run there.
    recipe
        causal, seq2seq, span, similarity, gpt2-chinese, t5-words, uniasm, or a TOML file.
    steps
        The budget, in optimizer steps.
    epochs
        The budget, in passes over the data.
    tokens
        The budget, in tokens.
    minutes
        The budget, in time for the whole command. With no budget at all, 10.
    from_
        A model to continue: a run folder, a model folder, a checkpoint or a Hub name.
    model_config
        A Hugging Face config.json, of Qwen3, Llama, GPT-2, T5 or BERT, for the architecture.
    context
        Tokens a row. By default it suits the budget; an input or output may have 512.
    batch_size
        Rows a step. By default it suits the budget.
    lr
        The peak learning rate. By default 0.02 for Muon, and 0.4 / width for AdamW;
        with --from, a tenth of that.
    dropout
        By default that of --model-config; else 0, or for T5 what suits the epochs.
    seed
        Decides the first weights and the order of examples. By default 0.
    precision
        auto (the default), fp32, bf16 or fp16.
    devices
        Processes to train in: one on each GPU, or else on the CPU. By default 1.
    save_every
        Steps between checkpoints. By default they go by the clock.
    """
    run = lmkiln.pretrain(
        data,
        out=out,
        recipe=recipe,
        steps=steps,
        epochs=epochs,
        tokens=tokens,
        minutes=minutes,
        from_=from_,
        model_config=model_config,
        context=context,
        batch_size=batch_size,
        lr=lr,
        dropout=dropout,
        seed=seed,
        precision=precision,
        devices=devices,
        save_every=save_every,
        set=flags.overrides(set),
        **preparing.keywords(),
        **reading.keywords(),
    )
    if json:
        flags.print_json(run.summary)
