"""Finds the files of a dataset that are named for its validation and test splits."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from lmkiln.readers.formats.table import PACKED_SUFFIXES, named_format
from lmkiln.readers.sources.source import Source
from lmkiln.terminal import say

Name = Literal["train", "validation", "test"]

_NAMES: dict[str, Name] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_NAMES)})(?:_?set|_?data)?(?![a-z])")
_NUMBERING = re.compile(r"[0-9a-f]{16}|-of-|[\d\W_]")
_PLAIN_SUFFIXES = {"", ".txt", ".text", ".raw", ".tokens"}
_LANGUAGE = re.compile(r"\.(?!py|js|ts|sh|go|rs|rb|cc|cs|pl|md|kt|hs|ml|jl|ex|cu|hh|mm)[a-z]{2}")


def named_splits(files: Sequence[Source]) -> dict[Source, Name]:
    """The validation and test files: those named like a training file or folder beside them, or
    that begin with their split's name beside one; and val, validation and test at the top.
    """
    # In a source tree, whose files are all plain text, test/ and train.txt are no splits.
    places = {x: Path(os.path.abspath(x.name)) for x in files if x.format != "text"}
    if len(places) < 2:
        return {}
    top = Path(os.path.commonpath([place.parent for place in places.values()]))
    named = {
        path: _named(place.relative_to(top)) if path.outputs or _is_data(place) else None
        for path, place in places.items()
    }
    trained = {pattern for name, pattern in filter(None, named.values()) if name == "train"}
    folders = {place.relative_to(top).parts[0].lower() for place in places.values()}
    has_folder = bool(folders & {"val", "valid", "validation"})
    found: dict[Source, Name] = {}
    for path, (name, pattern) in ((path, x) for path, x in named.items() if x):
        is_plain = pattern == ("*",) and _stem(places[path]) not in ("dev", "eval")
        is_plain |= pattern == ("*/",) and has_folder
        is_variant = pattern[-1].startswith("*") and (*pattern[:-1], "*") in trained
        if name != "train" and (pattern in trained or is_plain or is_variant):
            found[path] = name
    return {} if len(found) == len(files) else found


def tell_splits(splits: Mapping[Source, Name], validates: bool) -> None:
    uses = {"validation": "validated on" if validates else "left out", "test": "left out"}
    told = []
    for name, use in uses.items():
        if files := [path for path in splits if splits[path] == name]:
            told.append(f"{_listed(files)} {use}")
    say(f"Going by their names: {'; '.join(told)}. --set data.named_splits=false trains on all.")


def files_to_score(files: list[Source]) -> list[Source]:
    """Of a dataset, its test split, or else its validation split."""
    if not (splits := named_splits(files)):
        return files
    name = "test" if "test" in splits.values() else "validation"
    chosen = [path for path in splits if splits[path] == name]
    say(
        f"Going by their names: {_listed(chosen)} scored. --set data.named_splits=false scores all."
    )
    return chosen


def _listed(files: Sequence[Source]) -> str:
    return f"{files[0]} and {len(files) - 1:,} more" if files[1:] else str(files[0])


def _named(path: Path) -> tuple[Name, tuple[str, ...]] | None:
    """Its split, and what it shares with the files of the other splits."""
    parts = [*(f"{folder.lower()}/" for folder in path.parts[:-1]), _stem(path)]
    for depth, part in enumerate(parts):
        if word := _WORD.search(part):
            before, after = (_NUMBERING.sub("", x) for x in _WORD.split(part, maxsplit=1)[::2])
            return _NAMES[word[1]], (*parts[:depth], f"{before}*{after}{'/' * part.endswith('/')}")
    return None


def _unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in PACKED_SUFFIXES else path


def _stem(path: Path) -> str:
    """wiki.train has no suffix."""
    path = _unpacked(path)
    return (path.name if _WORD.fullmatch(path.suffix[1:]) else path.stem).lower()


def _is_data(path: Path) -> bool:
    """Not source code, where train.py may lie beside test.py."""
    suffix = _unpacked(path).suffix.lower()
    is_plain = suffix in _PLAIN_SUFFIXES or _LANGUAGE.fullmatch(suffix)
    return bool(named_format(path.name) or is_plain or _WORD.fullmatch(suffix[1:]))
