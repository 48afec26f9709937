"""Flags that several commands have."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Parameter

import lmkiln
from lmkiln.cli.options import option_group
from lmkiln.config import generation
from lmkiln.config.merging import parse_override
from lmkiln.config.reading import Reading as ReadingSettings
from lmkiln.config.recipe import (
    DataSettings,
    GeneralSettings,
    LoRASettings,
    ModelSettings,
    TokenizerSettings,
)
from lmkiln.config.training import (
    Budget,
    CheckpointSettings,
    EvalSettings,
    OptimizerSettings,
    TrainSettings,
)
from lmkiln.objectives.recipes import recipe_summaries
from lmkiln.readers.formats.table import FORMATS
from lmkiln.reports.escaping import for_spreadsheet
from lmkiln.terminal import show


class Name(str):
    """A path or a URL. Unlike a plain string in a list, it is never taken for a text."""

    def __fspath__(self) -> str:
        return str(self)


Json = Annotated[bool, Parameter(help="Print the result as JSON, alone on standard output.")]
Quiet = Annotated[bool, Parameter(help="Print only warnings and errors.")]
Data = Annotated[
    list[Name], Parameter(help="Files, folders, globs, archives and URLs. - is standard input.")
]
Model = Annotated[str, Parameter(help="A run folder, a model folder, a checkpoint or a Hub name.")]
OtherVocab = Annotated[
    list[str] | None,
    Parameter(help="A tokenizer for a model that has none. May be repeated. By default its own."),
]
Set = Annotated[
    list[str] | None,
    Parameter(help="Any other setting, as section.key=value. May be repeated. By default none."),
]


Val = Annotated[
    list[Name] | None,
    Parameter(
        help="Validation data. By default the files of DATA named val, or else a sample of it.",
        consume_multiple=1,  # Or `--val held/*.txt` would train on all those files but the first.
    ),
]
Recipe = Annotated[
    str | None,
    Parameter(
        help="By default causal, or recommend for an event table. A TOML file, or one of these:\n\n"
        + "\n".join(f"- {name}: {summary}" for name, summary in recipe_summaries().items())
    ),
]

Reading = option_group("Reading", ReadingSettings, choices={"format": FORMATS})
Preparing = option_group("Preparing", TokenizerSettings, DataSettings, without=ReadingSettings)
Training = option_group(
    "Training",
    Budget,
    GeneralSettings,
    ModelSettings,
    LoRASettings,
    TrainSettings,
    OptimizerSettings,
    CheckpointSettings,
    EvalSettings,
)
Sampling = option_group("Sampling", generation.Sampling)
Decoding = option_group("Decoding", generation.Decoding)
Search = option_group("Decoding", generation.Search)


@Parameter(name="*", group="Loading")
@dataclass(frozen=True, kw_only=True)
class Loading:
    """How a model is opened.

    Parameters
    ----------
    model
        For a network of your own: its FILE.py:NAME, which is then run. By default none.
    device
        auto, cpu, cuda or mps.
    precision
        fp32; bf16 or int8, which hold the weights in that type and generate more quickly; fp16, for
        the matmuls alone; or auto, for the type that the device multiplies most quickly.
    """

    vocab: OtherVocab = None
    model: str | None = None
    device: str = "auto"
    precision: str = "fp32"

    def load(self, model: str) -> "lmkiln.LanguageModel":
        return lmkiln.load(model, **vars(self))


READING, PREPARING, TRAINING = Reading(), Preparing(), Training()
SAMPLING, DECODING, SEARCH, LOADING = Sampling(), Decoding(), Search(), Loading()


def overrides(assignments: list[str] | None) -> dict[str, Any]:
    return dict(map(parse_override, assignments or []))


def print_json(value: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(value))


def print_cells(cells: Iterable[str]) -> None:
    """Prints one tab-separated line. Tabs and line ends in a cell are escaped."""
    show(["\t".join(map(_cell, cells))])


def _cell(text: str) -> str:
    return for_spreadsheet(text).replace("\t", "\\t").replace("\n", "\\n")
