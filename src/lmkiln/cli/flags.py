"""Flags that several commands have."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Parameter

import lmkiln
from lmkiln.terminal import show

# What a spreadsheet takes for a formula or for quoting, in full width too.
_NOT_TEXT = re.compile(r"""[\t\r]|\s*[=+\-@"'\uff1d\uff0b\uff0d\uff20]""")
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)

Json = Annotated[bool, Parameter(help="Print the result as JSON, alone on standard output.")]
Data = Annotated[list[str], Parameter(help="Files, folders and globs.")]
Model = Annotated[str, Parameter(help="A run folder, a model folder, a checkpoint or a Hub name.")]
OtherVocab = Annotated[
    list[str] | None,
    Parameter(help="A vocabulary for a model that has none. May be repeated. By default its own."),
]
Beams = Annotated[int, Parameter(help="For rows: the width of the search. 1 is greedy.")]
MostTokens = Annotated[
    int | None,
    Parameter(help="For rows: the longest output. By default twice the longest trained on."),
]
ExcludeInput = Annotated[bool, Parameter(help="Leave the words of the input out of a ranking.")]
Set = Annotated[
    list[str] | None,
    Parameter(help="Any other setting, as section.key=value. May be repeated. By default none."),
]


@Parameter(name="*", group="Reading")
@dataclass(frozen=True, kw_only=True)
class Reading:
    """How files are read.

    Parameters
    ----------
    text_field
        The field of a record that holds its document. By default the one that plainly does.
    input_field
        For rows: the field of the input. By default input.
    output_field
        For rows: the field of the output. By default output.
    encoding
        NAME, or PATTERN=NAME for some files. May be repeated. By default it is found.
    documents
        What a document is in a text file: file (the default), lines or paragraphs.
    format
        text, jsonl, json, csv, tsv, parquet, tfrecord, npy or bin. By default it is found.
    no_header
        A table's first row is data, and its columns are 0, 1 and so on.
    skip_bad
        Pass over bad records and count them, instead of stopping.
    """

    text_field: str | None = None
    input_field: str | None = None
    output_field: str | None = None
    encoding: list[str] | None = None
    documents: str | None = None
    format: str | None = None
    no_header: bool = False
    skip_bad: bool = False

    def keywords(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value}
        return given | {"header": False} if given.pop("no_header", False) else given


@Parameter(name="*", group="Preparing")
@dataclass(frozen=True, kw_only=True)
class Preparing:
    """What is made of the documents.

    Parameters
    ----------
    val
        Validation data. By default the files of DATA named val, or else a sample of it.
    vocab
        bpe, char, unigram or words to build one; a path, a glob or a Hub name to load one. Repeat
        it for files of words in an order of your own. By default bpe; for rows of ids, words.
    vocab_size
        The most tokens in the vocabulary. By default it suits the model.
    separator
        What stands between words. By default white space; in rows, it is found.
    add_tokens
        Texts that each become one more token. By default none.
    deduplicate
        Keep one copy of each document.
    weights
        For each of DATA, its share of the training rows. By default its size decides.
    """

    # Otherwise `--val held/*.txt` would train on all of those files but the first.
    val: Annotated[list[str] | None, Parameter(consume_multiple=1)] = None
    vocab: list[str] | None = None
    vocab_size: int | None = None
    separator: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    add_tokens: Annotated[list[str] | None, Parameter(consume_multiple=1)] = None
    deduplicate: bool = False
    weights: Annotated[list[float] | None, Parameter(consume_multiple=1)] = None

    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not False}


@Parameter(name="*", group="Loading")
@dataclass(frozen=True, kw_only=True)
class Loading:
    """How a model is opened.

    Parameters
    ----------
    device
        auto, cpu, cuda or mps.
    precision
        Of the model's matmuls: fp32, bf16, fp16, or auto for the device's quickest.
    """

    vocab: OtherVocab = None
    device: str = "auto"
    precision: str = "fp32"

    def load(self, model: str) -> "lmkiln.LanguageModel":
        return lmkiln.load(model, **vars(self))


READING, PREPARING, LOADING = Reading(), Preparing(), Loading()


def overrides(assignments: list[str] | None) -> dict[str, Any]:
    from lmkiln.pipeline.layers import parse_override

    return dict(map(parse_override, assignments or []))


def print_json(value: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(value))


def print_cells(cells: Iterable[str]) -> None:
    """One line, whatever they hold."""
    show(["\t".join(map(_cell, cells))])


def _cell(text: str) -> str:
    """An apostrophe before it keeps text as text in a spreadsheet."""
    if _NOT_TEXT.match(text) and not _NEGATIVE_NUMBER.fullmatch(text):
        text = f"'{text}"
    return text.replace("\t", "\\t").replace("\n", "\\n")
