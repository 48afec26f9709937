"""The subcommands for binaries. Signatures are the flags and docstrings are the help."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import lmkiln
from lmkiln.asm.function import FEWEST_INSTRUCTIONS
from lmkiln.cli import flags
from lmkiln.cli.options import option_group
from lmkiln.config.generation import Matching
from lmkiln.errors import UserError

_Files = Annotated[
    list[flags.Name], Parameter(help="Binaries, archives and listings, or folders of them.")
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


_Matching = option_group("Matching", Matching)
_READING, _MATCHING = _Reading(), _Matching()


def extract(files: _Files, /, *, reading: _Reading = _READING, json: flags.Json = False) -> None:
    """Print a line for each function: its file, address, name and tokens."""
    found = lmkiln.extract(files, **vars(reading))
    _print(found, json, lambda x: [[*location(x), " ".join(x["tokens"])]])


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
    _print(found, json, lambda x: [[*location(x), " ".join(f"{y:.6g}" for y in x["embedding"])]])


def compare(
    model: flags.Model,
    first: str,
    second: str,
    /,
    *,
    name: _Name = None,
    other_name: str | None = None,
    matching: _Matching = _MATCHING,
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
    options = vars(matching) | vars(reading)
    found = loaded.compare(first, second, name=name, other_name=other_name, **options)
    _print(
        found,
        json,
        lambda x: [[f"{x['score']:.6f}", *location(x), *location(x["match"]), *_verdict(x)]],
    )


def index(
    model: flags.Model,
    files: _Files,
    /,
    *,
    index: Path,
    prune: bool = False,
    loading: flags.Loading = flags.LOADING,
    reading: _Reading = _READING,
    json: flags.Json = False,
) -> None:
    """Add functions to an index. A file that is there already is read again only if it changed.

    Files that are gone are forgotten.

    Parameters
    ----------
    index
        The index's folder. It is made if need be.
    prune
        Also forget files whose whole folder is missing, as it is on an unmounted drive.
    """
    result = loading.load(model).index(files, index, prune=prune, **vars(reading))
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
    keep_missing: bool = False,
    matching: _Matching = _MATCHING,
    loading: flags.Loading = flags.LOADING,
    reading: _Reading = _READING,
    json: flags.Json = False,
) -> None:
    """Print the nearest functions of an index for each function of FILES, and whether any matches.

    Parameters
    ----------
    index
        A folder that asm index made with this model.
    top_k
        How many to give for each.
    keep_missing
        Also search the functions of files that are gone.
    """
    loaded = loading.load(model)
    options = vars(matching) | vars(reading)
    found = loaded.search(
        files, index, name=name, top_k=top_k, keep_missing=keep_missing, **options
    )
    _print(found, json, search_lines)


def diff(
    paths: list[flags.Name],
    /,
    *,
    unchanged: bool = False,
    ghidra: Path | None = None,
    radare2: Path | None = None,
    matching: _Matching = _MATCHING,
    loading: flags.Loading = flags.LOADING,
    reading: _Reading = _READING,
    json: flags.Json = False,
) -> None:
    """Pair the functions of two binaries, and print the changed, added and removed ones.

    Functions under --min-instructions are paired too, but never by similarity alone.

    Parameters
    ----------
    paths
        OLD and NEW, two binaries. With a MODEL before them, its vectors take the place of TF-IDF.
    unchanged
        Print the unchanged functions too, as --json does.
    ghidra
        A new file for a stripped binary's names, for Ghidra's ImportSymbolsScript. By default none.
    radare2
        A new file for those names, as a radare2 script. By default none.
    """
    if len(paths) not in (2, 3):
        raise UserError("Name two binaries: lmkiln asm diff [MODEL] OLD NEW.")
    *model, old, new = paths
    if not model and loading != flags.LOADING:
        raise UserError("Those flags need a model, which comes first: asm diff MODEL OLD NEW.")
    compute = loading.load(str(model[0])).diff if model else lmkiln.diff
    found = compute(old, new, ghidra=ghidra, radare2=radare2, **vars(matching), **vars(reading))
    shown = (x for x in found if json or unchanged or x["status"] != "unchanged")
    _print(shown, json, _diff_lines)


def search_lines(found: Mapping[str, Any]) -> list[list[str]]:
    nearest = (["", f"{x['score']:.6f}", *location(x)] for x in found["top"])
    return [[*location(found), *_verdict(found)], *nearest]


def _diff_lines(change: Mapping[str, Any]) -> list[list[str]]:
    old, new = (location(x) if x else [""] * 3 for x in (change["old"], change["new"]))
    score = [] if change["score"] is None else [f"{change['score']:.6f}"]
    return [[change["status"], *old, *new, *score]]


def _verdict(found: Mapping[str, Any]) -> list[str]:
    return ["no match"] if found["matched"] is False else []


def location(function: Mapping[str, Any]) -> list[str]:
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
