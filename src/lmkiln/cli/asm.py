"""The subcommands for binaries. Signatures are the flags and docstrings are the help."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import lmkiln
from lmkiln.asm.function import FEWEST_INSTRUCTIONS
from lmkiln.cli import flags

_Files = Annotated[
    list[flags.Name], Parameter(help="x86-64 ELF files, archives and listings, or folders of them.")
]
_Name = Annotated[
    str | None, Parameter(help="One function, by its name or as 0xADDRESS. By default all.")
]


@Parameter(name="*", group="Reading")
@dataclass(frozen=True, kw_only=True)
class _Reading:
    """How binaries are read.

    Parameters
    ----------
    min_instructions
        Shorter functions of a binary are left out.
    skip_bad
        Pass over files that cannot be read, instead of stopping.
    """

    min_instructions: int = FEWEST_INSTRUCTIONS
    skip_bad: bool = False


_READING = _Reading()


def extract(files: _Files, /, *, reading: _Reading = _READING, json: flags.Json = False) -> None:
    """Print a line for each function: its file, address, name and tokens."""
    found = lmkiln.extract(files, **vars(reading))
    _print(found, json, lambda x: [[*_location(x), " ".join(x["tokens"])]])


def embed(
    model: flags.Model,
    files: _Files,
    /,
    *,
    loading: flags.Loading = flags.LOADING,
    reading: _Reading = _READING,
    json: flags.Json = False,
) -> None:
    """Print a line for each function, with its vector."""
    found = loading.load(model).embed(files, **vars(reading))
    _print(found, json, lambda x: [[*_location(x), " ".join(f"{y:.6g}" for y in x["embedding"])]])


def compare(
    model: flags.Model,
    first: str,
    second: str,
    /,
    *,
    name: _Name = None,
    other_name: str | None = None,
    loading: flags.Loading = flags.LOADING,
    reading: _Reading = _READING,
    json: flags.Json = False,
) -> None:
    """Print the nearest function of SECOND for each function of FIRST, with their cosine.

    Parameters
    ----------
    first
        A binary, a listing or a folder.
    second
        Another.
    other_name
        The function of SECOND. By default that of --name.
    """
    loaded = loading.load(model)
    found = loaded.compare(first, second, name=name, other_name=other_name, **vars(reading))
    _print(found, json, lambda x: [[f"{x['score']:.6f}", *_location(x), *_location(x["match"])]])


def index(
    model: flags.Model,
    files: _Files,
    /,
    *,
    index: Path,
    loading: flags.Loading = flags.LOADING,
    reading: _Reading = _READING,
    json: flags.Json = False,
) -> None:
    """Add functions to an index. A file that is there already is read again only if it changed.

    Parameters
    ----------
    index
        The index's folder. It is made if need be.
    """
    result = loading.load(model).index(files, index, **vars(reading))
    if json:
        flags.print_json(result)


def search(
    model: flags.Model,
    files: _Files,
    /,
    *,
    index: Path,
    name: _Name = None,
    top_k: int = 5,
    loading: flags.Loading = flags.LOADING,
    reading: _Reading = _READING,
    json: flags.Json = False,
) -> None:
    """Print the nearest functions of an index for each function of FILES.

    Parameters
    ----------
    index
        A folder that asm index made with this model.
    top_k
        How many to give for each.
    """
    loaded = loading.load(model)
    found = loaded.search(files, index, name=name, top_k=top_k, **vars(reading))
    _print(
        found,
        json,
        lambda x: [_location(x), *(["", f"{y['score']:.6f}", *_location(y)] for y in x["top"])],
    )


def _location(function: Mapping[str, Any]) -> list[str]:
    return [function["file"], hex(function["address"]), function["name"]]


def _print(
    results: Iterable[Any], json: bool, lines: Callable[[Any], Iterable[Iterable[str]]]
) -> None:
    for result in results:
        if json:
            flags.print_json(result)
        else:
            for cells in lines(result):
                flags.print_cells(cells)
