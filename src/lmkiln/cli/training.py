"""The subcommands that train. Their signatures are the flags and their docstrings are the help."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import lmkiln
from lmkiln.cli import flags
from lmkiln.cli.options import keywords
from lmkiln.cli.outcomes import report_training
from lmkiln.cli.using import generate
from lmkiln.config.gpus import GPUS
from lmkiln.errors import UserError
from lmkiln.terminal import show

_HARDWARE = (
    f"Plan for --devices of this GPU. By default for this machine. One of {', '.join(GPUS)}."
)


def demo(*, out: Path | None = None, minutes: float = 1.0) -> None:
    """Train on Python's standard library, then write a sample.

    Parameters
    ----------
    out
        The run folder. By default a new one under runs/.
    minutes
        The time to take.
    """
    from lmkiln.api.demo import PROMPT, train_demo

    generate(str(train_demo(out, minutes).path), [PROMPT], sampling=flags.Sampling(seed=0))


def train(
    data: flags.Data,
    /,
    *,
    out: Path,
    recipe: flags.Recipe = None,
    val: flags.Val = None,
    training: flags.Training = flags.TRAINING,
    preparing: flags.Preparing = flags.PREPARING,
    reading: flags.Reading = flags.READING,
    set: flags.Set = None,
    json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Train a language model. Give one budget; the model's size and learning rates follow from it.

    Parameters
    ----------
    out
        The run folder. The same command again resumes the run there.
    """

    def work() -> "lmkiln.Run":
        from lmkiln.ops.machine import building

        building.begin()  # The compiler needs longer than all the imports.
        options = keywords(training, preparing, reading) | {"set": flags.overrides(set)}
        return lmkiln.pretrain(data, out=out, recipe=recipe, val=val, **options)

    report_training(work, out, json, quiet)


def finetune(
    model: flags.Model,
    data: flags.Data,
    /,
    *,
    out: Path,
    recipe: str | None = None,
    val: flags.Val = None,
    training: flags.Training = flags.TRAINING,
    preparing: flags.Preparing = flags.PREPARING,
    reading: flags.Reading = flags.READING,
    set: flags.Set = None,
    json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Adapt a trained model to your documents, pairs, conversations or preferences.

    Parameters
    ----------
    out
        The run folder. The same command again resumes the run there.
    recipe
        An objective, such as causal, sft, dpo or seq2seq, or a TOML file. By default the
        objective follows from the data and the model.
    """

    def work() -> "lmkiln.Run":
        options = keywords(training, preparing, reading) | {"set": flags.overrides(set)}
        if "from_" in options:
            raise UserError("--from: finetune takes its model as the first argument. Leave it out.")
        return lmkiln.finetune(model, data, out=out, recipe=recipe, val=val, **options)

    report_training(work, out, json, quiet)


def plan(
    data: flags.Data,
    /,
    *,
    out: Path | None = None,
    hardware: Annotated[str | None, Parameter(help=_HARDWARE)] = None,
    recipe: flags.Recipe = None,
    val: flags.Val = None,
    training: flags.Training = flags.TRAINING,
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
    options = keywords(training, preparing, reading)
    options["hardware"] = hardware
    result = lmkiln.plan(data, out=out, recipe=recipe, val=val, set=flags.overrides(set), **options)
    if json:
        flags.print_json(result)


def status(run: Path, /, *, json: flags.Json = False) -> None:
    """Say where a run stands: running, stopped, finished or diverged, and how far it has got.

    Parameters
    ----------
    run
        The run folder.
    """
    found = lmkiln.status(run)
    if json:
        flags.print_json(found)
        return
    found |= {"done": f"{found['done']:.0%}", "seconds": round(found["seconds"], 1)}
    found["val_loss"] = found["val_loss"] and round(found["val_loss"], 4)
    for name, value in found.items():
        if value is not None:
            show([f"{name.replace('_', ' '):<16} {value}"])


def report(runs: list[str], /, *, out: Path | None = None) -> None:
    """Write the report of a run, of several side by side, or of a sweep or a folder of runs.

    Parameters
    ----------
    runs
        Run folders, or folders of them.
    out
        An .html file, an .svg file for the charts alone, or a .csv or .md file for the ranking. By
        default report.html in the folder; for several, here.
    """
    lmkiln.report(runs, out=out)
