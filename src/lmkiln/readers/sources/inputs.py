"""Takes DATA as it is given: names, standard input, pipes, and Python's lists and tables."""

import glob
import itertools
import json
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any
from weakref import WeakSet

from lmkiln.errors import UserError
from lmkiln.readers.formats.headers import distinct
from lmkiln.readers.formats.table import named_format, suffix_of
from lmkiln.readers.sources.copies import cached_copy
from lmkiln.readers.sources.paths import expand_glob
from lmkiln.readers.sources.source import Source
from lmkiln.readers.sources.urls import is_url, public_name

# A path, a glob, a URL or "-"; a list of those; an open file; or texts, records or a table.
Data = str | os.PathLike[str] | Iterable[Any]
# A name that is yet to be expanded, or the sources that stand for data which is not in a file.
Input = str | tuple[Source, ...]

_JUDGED = 100  # The first items of a list, which tell paths from texts.
_FEW = 20  # A list of no more items is likelier to name a corpus than to be one.
_SUFFIXES = ".txt", ".md", ".zip", ".tar", ".tgz", ".xlsx", ".xls"
_BLOCK, _BATCH_ROWS = 2**20, 1024

_read_stdins = WeakSet[Any]()


class Inputs(tuple[Input, ...]):
    """DATA that can be taken any number of times. Each item can have a weight."""


def inputs_of(data: Data, are_prompts: bool = False) -> Inputs:
    """A few single words are mistyped paths, unless they `are_prompts`."""
    if isinstance(data, Inputs):
        return data
    if _is_whole(data) or isinstance(data, Mapping):
        return Inputs([_input(data, "<data>")])
    rest = _items(data, "DATA")
    first = list(itertools.islice(rest, 1))
    if not any(map(_is_table, first)):  # A table's chunks may not fit in memory together.
        first += itertools.islice(rest, _JUDGED - 1)
    items = itertools.chain(first, rest)
    are_several = 2 * sum(map(_is_one_of_several, first)) >= len(first)
    if not are_several and (are_prompts or not _are_few_names(first)):
        return Inputs([(_records(items, "<data>"),)])
    inputs = []
    for number, item in enumerate(items, start=1):
        inputs.append(given := _input(item, f"<data {number}>"))
        if isinstance(given, str) and _may_be_text(item):
            _check_found(given, "input" if are_prompts else "text")
    return Inputs(inputs)


def queries_in(data: Data) -> Data:
    """A string is a query, unless a file has that name or it plainly names one."""
    items = [data] if isinstance(data, str) else data
    if not (isinstance(items, list | tuple) and items and all(map(_may_be_text, items))):
        return data

    def names_file(item: str) -> bool:
        has_suffix = bool(named_format(item)) or suffix_of(item) in _SUFFIXES
        is_file = item == "-" or os.path.isfile(os.path.expanduser(item))
        return is_file or (has_suffix and not re.search(r"\s", item))

    return items if all(map(names_file, items)) else [{"text": item} for item in items]


def name_of(given: Input) -> str:
    """As a message can show it."""
    if not isinstance(given, str):
        return given[0].name
    return public_name(given) if is_url(given) else given


def describe(data: Inputs) -> str:
    return ", ".join(map(name_of, data))


def _is_whole(item: Any) -> bool:
    """Whether it is data by itself, and no list of data."""
    is_object = _is_split(item) or _is_file(item) or hasattr(item, "schema_arrow")
    return is_object or isinstance(item, str | os.PathLike)


def _is_file(item: Any) -> bool:
    """The readers of pandas and PyArrow have `read` too."""
    return hasattr(item, "read") and hasattr(item, "readline")


def _is_table(item: Any) -> bool:
    return hasattr(item, "itertuples") or (
        hasattr(item, "__arrow_c_stream__") and hasattr(item, "schema")
    )


def _may_be_text(item: Any) -> bool:
    return isinstance(item, str) and not isinstance(item, os.PathLike)


def _is_one_of_several(item: Any) -> bool:
    """A mistyped path must end in an error, and not be taken for a text."""
    if not _may_be_text(item):
        return _is_whole(item)
    if "\n" in item or "\0" in item or len(item) > 1024:
        return False
    path = os.path.expanduser(item)
    if item == "-" or os.path.lexists(path):
        return True
    has_suffix = bool(named_format(item)) or suffix_of(item) in _SUFFIXES
    if re.search(r"\s", item):
        folder = os.path.dirname(path)
        return (has_suffix and item.count(" ") < 4) or (len(folder) > 2 and os.path.isdir(folder))
    is_like_path = re.search(r"[/\\*]", item) and re.search(r"[^\W\d]{2}|^\*+$", item)
    return has_suffix or bool(is_like_path) or any(glob.iglob(path))


def _are_few_names(items: Sequence[Any]) -> bool:
    if len(items) > _FEW or not all(isinstance(x, str | os.PathLike) for x in items):
        return False
    exists = any(not _may_be_text(x) or os.path.lexists(os.path.expanduser(x)) for x in items)
    return exists or all(re.fullmatch(r"[\w.-]*\w", item) for item in items)


def _check_found(name: str, field: str) -> None:
    path = os.path.expanduser(name)
    if is_url(name) or os.path.lexists(path):
        return
    is_glob = glob.escape(path) != path
    with suppress(ValueError):  # It has a null character.
        if is_glob and expand_glob(path):
            return
    raise UserError(
        f"{name[:200]}: {'found no files' if is_glob else 'no such file or folder'}. The list is "
        f'taken for paths. If it holds texts, give each as {{"{field}": …}}.'
    )


def _items(data: Any, name: str) -> Iterator[Any]:
    if isinstance(data, bytes) or not isinstance(data, Iterable):
        raise UserError(
            f"{name} is {type(data).__name__}. Give a path, a URL, a list of those, "
            "a list or an iterator of texts or dicts, or a table."
        )
    return iter(data)


def _input(item: Any, name: str) -> Input:
    if isinstance(item, str | os.PathLike):
        return _named(str(os.fspath(item)))
    if _is_file(item):
        own = getattr(item, "name", None)
        return (_stream(item, own if isinstance(own, str) else name),)
    if isinstance(item, Mapping) and item and all(map(_is_split, item.values())):
        return tuple(_object(part, f"{name}/{split}") for split, part in item.items())
    return (_object(item, name),)


def _is_split(value: Any) -> bool:
    """As the values of a DatasetDict are."""
    return _is_table(value) or hasattr(value, "iter")


def _named(name: str) -> Input:
    if name.lower().startswith("file://"):
        from urllib.request import url2pathname

        return url2pathname(name[len("file://") :].removeprefix("localhost"))
    if name == "-":
        return (_stdin(),)
    with suppress(OSError, ValueError):
        mode = 0 if is_url(name) else os.stat(os.path.expanduser(name)).st_mode
        if stat.S_ISFIFO(mode):  # As the shell's <(...) is.
            with open(os.path.expanduser(name), "rb") as pipe:
                return (_stream(pipe, name),)
    return name


def _stdin() -> Source:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("-: ranks cannot share standard input. Save it to a file first.")
    if sys.stdin is None or sys.stdin.isatty():
        raise UserError("-: standard input is a terminal. Pipe the data in, or name a file.")
    if sys.stdin in _read_stdins:
        raise UserError("-: standard input can be read only once. Name a file for the other data.")
    _read_stdins.add(sys.stdin)
    return _stream(getattr(sys.stdin, "buffer", sys.stdin), "<stdin>", Path("/dev/stdin"))


def _stream(stream: IO[Any], name: str, origin: Path | None = None) -> Source:
    def write(path: Path) -> None:
        with path.open("wb") as copy:
            while block := stream.read(_BLOCK):
                copy.write(
                    block.encode(errors="surrogateescape") if isinstance(block, str) else block
                )

    path, digest = cached_copy(write, "input")
    if not path.stat().st_size:
        raise UserError(f"{name}: it is empty.")
    origin = origin or Path(name)
    return Source(name, path, origin=origin.resolve() if origin.is_file() else None, digest=digest)


def _object(data: Any, name: str) -> Source:
    if hasattr(data, "itertuples"):  # pandas. Arrow would refuse a column of mixed types.
        columns = distinct(map(str, data.columns))
        rows = data.itertuples(index=False, name=None)
        return _records((dict(zip(columns, row, strict=True)) for row in rows), name)
    if _is_table(data):
        import pyarrow as pa

        reader = pa.RecordBatchReader.from_stream(data)
        return _table(reader.schema, reader, name)
    if hasattr(data, "schema_arrow"):  # A ParquetFile.
        return _table(data.schema_arrow, data.iter_batches(_BATCH_ROWS), name)
    if hasattr(data, "iter") and hasattr(data, "format") and data.format["type"] != "custom":
        table = data.with_format("arrow", columns=data.format["columns"])  # A datasets.Dataset.
        return _table(table[:0].schema, table.iter(_BATCH_ROWS), name)
    if isinstance(data, Mapping):
        path, digest = cached_copy(lambda path: path.write_text(_json(data), "ascii"), "input")
        return Source(name, path, digest=digest, format="json")
    return _records(_items(data, name), name)


def _table(schema: Any, batches: Iterable[Any], name: str) -> Source:
    import pyarrow as pa

    names = list(distinct(schema.names))
    schema = pa.schema(map(pa.Field.with_name, schema, names))

    def write(path: Path) -> None:
        with path.open("wb") as stream, pa.ipc.new_stream(stream, schema) as writer:
            for batch in batches:
                for start in range(0, len(batch), _BATCH_ROWS):
                    writer.write(batch.slice(start, _BATCH_ROWS).rename_columns(names))

    path, digest = cached_copy(write, "input")
    return Source(name, path, digest=digest, format="arrow")


def _records(records: Iterable[Any], name: str) -> Source:
    def lines() -> Iterator[str]:
        for number, record in enumerate(records, start=1):
            try:
                yield _json(record) + "\n"
            except (TypeError, ValueError, RecursionError) as error:
                raise UserError(f"{name}, line {number}: not a record ({error}).") from error

    def write(path: Path) -> None:
        with path.open("w", encoding="ascii") as stream:
            stream.writelines(lines())

    path, digest = cached_copy(write, "input")
    return Source(name, path, digest=digest, format="jsonl")


def _plain(value: Any) -> Any:
    """What JSON has no type for."""
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="surrogateescape")
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's.
        return value.tolist()
    if hasattr(value, "as_py"):  # Arrow's.
        return value.as_py()
    if isinstance(value, Iterable):  # A set's order differs between processes.
        return sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)
    return value.isoformat() if hasattr(value, "isoformat") and value == value else None


_json = json.JSONEncoder(default=_plain, skipkeys=True).encode
