"""The subcommands for vectors of texts or functions. Signatures are the flags and docstrings are
the help.
"""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from lmkiln.cli import asm, flags
from lmkiln.cli.options import keywords
from lmkiln.errors import UserError
from lmkiln.terminal import show

_SHOWN_CHARACTERS = 300


@Parameter(name="*", group="Embedding")
@dataclass(frozen=True, kw_only=True)
class _Embedding:
    """How texts or functions are embedded.

    Parameters
    ----------
    prompt
        Text that the model reads before each text. By default its own for that use, if it has one.
    prompt_name
        The name of one of the model's prompts, such as query or document. By default none.
    min_instructions
        For functions: shorter ones are left out. By default as in lmkiln asm.
    """

    prompt: str | None = None
    prompt_name: str | None = None
    min_instructions: int | None = None


_EMBEDDING = _Embedding()
_Key = Annotated[
    str | None, Parameter(help="A field to copy from each record to its result. By default none.")
]


def embed(
    model: flags.Model,
    data: flags.Data,
    /,
    *,
    out: Path | None = None,
    key_field: _Key = None,
    embedding: _Embedding = _EMBEDDING,
    loading: flags.Loading = flags.LOADING,
    reading: flags.Reading = flags.READING,
    json: flags.Json = False,
) -> None:
    """Print a vector for each line or record of texts, or for each function of binaries.

    Parameters
    ----------
    out
        A new .npy file for the vectors. By default they are printed.
    """
    given = keywords(embedding, reading)
    for result in loading.load(model).embed(data, out=out, key_field=key_field, **given):
        if json:
            flags.print_json(result)
        elif out:
            break
        else:
            place = asm.location(result) if "address" in result else []
            key = [str(result[key_field])] if key_field else []
            flags.print_cells([*place, *key, *(f"{x:.6g}" for x in result["embedding"])])


def index(
    model: flags.Model,
    data: flags.Data,
    /,
    *,
    index: Path,
    prune: bool = False,
    key_field: _Key = None,
    embedding: _Embedding = _EMBEDDING,
    loading: flags.Loading = flags.LOADING,
    reading: flags.Reading = flags.READING,
    json: flags.Json = False,
) -> None:
    """Add the passages of documents, or the functions of binaries, to an index.

    A file that is there already is read again only if it changed. Those gone are forgotten.

    Parameters
    ----------
    index
        The index's folder. It is made if need be.
    prune
        Also forget files whose whole folder is missing, as it is on an unmounted drive.
    """
    given = keywords(embedding, reading)
    result = loading.load(model).index(data, index, prune=prune, key_field=key_field, **given)
    if json:
        flags.print_json(result)


def search(
    model: flags.Model,
    queries: list[str] | None = None,
    /,
    *,
    index: Path,
    query: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None,
    name: str | None = None,
    top_k: int = 5,
    keep_missing: bool = False,
    threshold: float | None = None,
    embedding: _Embedding = _EMBEDDING,
    loading: flags.Loading = flags.LOADING,
    reading: flags.Reading = flags.READING,
    json: flags.Json = False,
) -> None:
    """Print the nearest passages of an index for each query, or the nearest functions for each.

    Parameters
    ----------
    queries
        Texts, each in quotes; or files with one a line or a record; or binaries. By default none.
    index
        A folder that lmkiln index made with this model.
    query
        A text, even if a file has that name. May be repeated. By default none.
    name
        For functions: one of them, by its name or as 0xADDRESS. By default all.
    top_k
        How many to give for each.
    keep_missing
        Also search files that are gone.
    threshold
        The cosine from which the nearest is a match. By default none, or for functions the
        calibrated one.
    """
    if bool(queries) == bool(query):
        raise UserError("Say what to search for: after the model, or else with --query.")
    found = loading.load(model).search(
        queries or [{"text": text} for text in query or ()],
        index,
        name=name,
        top_k=top_k,
        threshold=threshold,
        keep_missing=keep_missing,
        **keywords(embedding, reading),
    )
    for number, result in enumerate(found):
        if json:
            flags.print_json(result)
        elif "query" in result:
            _print_passages(result, is_first=not number)
        else:
            for cells in asm.search_lines(result):
                flags.print_cells(cells)


def _print_passages(result: Mapping[str, Any], is_first: bool) -> None:
    show(["\n" * (not is_first), result["query"], " (no match)" * (result["matched"] is False)])
    for hit in result["top"]:
        key = f" ({hit['key']})" if "key" in hit else ""
        show([f"  {hit['score']:.3f}  {_near(hit['file'])}:{hit['line']}{key}"])
        text = " ".join(hit["text"].split())
        cut = text[:_SHOWN_CHARACTERS] + "..." * bool(text[_SHOWN_CHARACTERS:])
        show([textwrap.fill(cut, 100, initial_indent=" " * 9, subsequent_indent=" " * 9)])


def _near(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else file)
