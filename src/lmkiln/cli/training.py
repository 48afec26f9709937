"""The subcommands that train. Their signatures are the flags and their docstrings are the help."""

from dataclasses import dataclass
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


@Parameter(name="*", group="Training")
@dataclass(frozen=True, kw_only=True)
class _Training:
    """What is trained, and how.

    Parameters
    ----------
    recipe
        causal, seq2seq, span, similarity, gpt2-chinese, t5-words, uniasm, or a TOML file.
    minutes
        The budget, in time for the whole command. By default 10, or the recipe's own.
    steps
        The budget, in optimizer steps. By default see --minutes.
    epochs
        The budget, in passes over the data. By default see --minutes.
    tokens
        The budget, in tokens. By default see --minutes.
    from_
        A model to continue: a run folder, a model folder, a checkpoint or a Hub name. By default a
        new one.
    model_config
        A Hugging Face config.json, of Qwen3, Llama, GPT-2, T5 or BERT, for the architecture. By
        default it suits the budget.
    context
        Tokens a row. By default it suits the budget; an input or output may have 512.
    batch_size
        Rows a step. By default it suits the budget.
    lr
        The peak learning rate. By default 0.02 to 0.04 for Muon (0.004 for similarity), and
        0.4 / width for AdamW; with --from, a tenth of that.
    dropout
        By default that of --model-config or --from, or else 0; for T5, what suits the epochs.
    seed
        Decides the first weights and the order of examples. By default 0.
    precision
        auto (the default), fp32, bf16 or fp16.
    device
        auto (the default), cpu, cuda or mps.
    devices
        Processes to train in: one on each GPU, or else on the CPU. By default 1.
    save_every
        Steps between checkpoints. By default they go by the clock.
    """

    recipe: str = "causal"
    minutes: float | None = None
    steps: int | None = None
    epochs: float | None = None
    tokens: int | None = None
    from_: Annotated[str | None, Parameter(name="--from")] = None
    model_config: Path | None = None
    context: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    dropout: float | None = None
    seed: int | None = None
    precision: str | None = None
    device: str | None = None
    devices: int | None = None
    save_every: int | None = None


_TRAINING = _Training()


def train(
    data: flags.Data,
    /,
    *,
    out: Path,
    training: _Training = _TRAINING,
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
    """
    options = vars(training) | preparing.keywords() | reading.keywords()
    run = lmkiln.pretrain(data, out=out, set=flags.overrides(set), **options)
    if json:
        flags.print_json(run.summary)


def plan(
    data: flags.Data,
    /,
    *,
    out: Path | None = None,
    training: _Training = _TRAINING,
    preparing: flags.Preparing = flags.PREPARING,
    reading: flags.Reading = flags.READING,
    set: flags.Set = None,
    json: flags.Json = False,
) -> None:
    """Show what train would do with these flags, and the memory, disk and time that it would take.

    Parameters
    ----------
    out
        Where the run would be, for its disk. By default here. Nothing is left there.
    """
    options = vars(training) | preparing.keywords() | reading.keywords()
    result = lmkiln.plan(data, out=out, set=flags.overrides(set), **options)
    if json:
        flags.print_json(result)


def report(runs: list[str], /, *, out: Path | None = None) -> None:
    """Write the report of a run, or of several side by side, as one HTML file.

    Parameters
    ----------
    runs
        Run folders.
    out
        The file. By default the run's own report.html; for several, report.html here.
    """
    lmkiln.report(runs, out=out)
