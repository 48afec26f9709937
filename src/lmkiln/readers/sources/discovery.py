"""Expands DATA into the sources to read, in an order that never varies."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers.compression import peek
from lmkiln.readers.detection import examine
from lmkiln.readers.formats import sheets
from lmkiln.readers.formats.table import FORMATS, named_format, suffix_of
from lmkiln.readers.records import Faults
from lmkiln.readers.sources import archives, kinds, paths, urls, workbooks
from lmkiln.readers.sources.folders import LOADERS, NOT_TEXT, Selection, Wanted
from lmkiln.readers.sources.inputs import Data, describe, inputs_of
from lmkiln.readers.sources.source import Source
from lmkiln.readers.sources.unpacking import DEEPEST, Allowance, Members, unpacked
from lmkiln.terminal import say, warn

_ARCHIVES: dict[str, Callable[[Source, Allowance], Members]] = {
    "zip": archives.zip_members,
    "tar": archives.tar_members,
}
_WORKBOOKS: dict[str, Callable[[Source, Allowance], Members]] = {
    "xlsx": workbooks.xlsx_sheets,
    "xls": workbooks.xls_sheets,
}


def find_sources(
    data: Data, reading: Reading, wanted: Wanted = "documents", quiet: bool = False
) -> list[Source]:
    return [source for group in find_groups(data, reading, wanted, quiet) for source in group]


def find_groups(
    data: Data, reading: Reading, wanted: Wanted = "documents", quiet: bool = False
) -> list[list[Source]]:
    """The sources of each input. Unless it is `quiet`, it says which files it passes over."""
    inputs = inputs_of(data)
    names = [x for x in inputs if isinstance(x, str) and not urls.is_url(x)]
    local = iter(paths.find_file_groups(names, wanted == "code") if names or not inputs else ())
    named = {os.path.abspath(os.path.expanduser(name)) for name in names}
    discovery = _Discovery(reading, Selection(reading, wanted))
    groups = []
    for given in inputs:
        if not isinstance(given, str):
            root, files = given[0].name, list(given)
        elif urls.is_url(given):
            root = urls.public_name(given)
            files = urls.download(given, partial(discovery.is_candidate, root))
            files = discovery.selection.public(files)
        else:
            root = str(Path(os.path.expanduser(given)))
            files = [Source.of(file, os.path.abspath(file) in named) for file in next(local)]
        groups.append(discovery.opened(root, files))
    summary = str(discovery.selection)
    if not any(groups):
        parts = f"{describe(inputs)}: found no files to read.", summary, discovery.advice()
        raise UserError(" ".join(filter(None, parts)))
    if summary and not quiet:
        say(summary)
    return groups


def without(groups: list[list[Source]], others: Iterable[Source], flag: str) -> list[list[Source]]:
    """Unless that would leave nothing. `flag` is what has named the `others`."""
    places = {(other.path.resolve(), other.span) for other in others}
    rest = [[x for x in group if (x.path.resolve(), x.span) not in places] for group in groups]
    if not any(rest):
        return groups
    if left_out := sum(map(len, groups)) - sum(map(len, rest)):
        say(f"{left_out} file(s) of {flag} are left out of the data.")
    return rest


def without_files(groups: list[list[Source]], vocab: Collection[Path]) -> list[list[Source]]:
    """A tokenizer's files may lie in the data's folder."""
    return without(groups, map(Source.of, vocab), "--vocab") if vocab else groups


class _Discovery:
    def __init__(self, reading: Reading, selection: Selection) -> None:
        self._reading, self.selection = reading, selection
        self._kinds: dict[Source, str | None] = {}

    def is_candidate(self, root: str, name: str) -> bool:
        """By its name alone. An archive is opened whatever --include says of its own name."""
        inner = name.removeprefix(root)
        if any(map(paths.is_litter, inner.split("/"))):
            return False
        is_packed = bool(self._reading.include) and archives.is_container_name(name)
        return self.selection.is_wanted(name, inner, is_included=is_packed)

    def opened(
        self, root: str, files: Sequence[Source], allowance: Allowance | None = None, depth: int = 0
    ) -> list[Source]:
        """What is read of a file or a folder, with each archive's members in its place."""
        selection = self.selection
        if not all(file.is_named for file in files):
            files = [x for x in files if x.is_named or self.is_candidate(root, x.name)]
            files = selection.without_loaders(root, selection.without_page_parts(files))
            if (tree := selection.as_tree(root, files, self._is_packed)) is not None:
                return tree
            files = selection.of_dataset(files, self._is_packed)
        found = [source for file in files for source in self._contents(file, allowance, depth)]
        return selection.without_copies(found, files)

    def advice(self) -> str:
        """On why nothing was found."""
        if self._reading.include or self._reading.exclude:
            return "Check --include and --exclude."
        if self.selection.first(LOADERS):
            return (
                "It has no data files, and lmkiln runs no loading script. If the Hub has converted "
                "it, name hf://datasets/OWNER/NAME@refs/convert/parquet."
            )
        first = self.selection.first(NOT_TEXT)
        fault = first and first.size and examine(first, self._reading).fault
        return f"The first is {fault}" if fault else ""

    def _is_packed(self, file: Source) -> bool:
        return self._kind(file) is not None

    def _is_page_in_its_place(self, file: Source) -> bool:
        """As a sign-in page is. The readers of records say so themselves."""
        if self._reading.format or not urls.promises_data(file.name) or named_format(file.name):
            return False
        packing, head = peek(file)
        return not packing and FORMATS["html"].recognises(head)

    def _kind(self, file: Source) -> str | None:
        if file not in self._kinds:
            is_plain = suffix_of(file.name) in (".txt", *kinds.PROSE) or named_format(file.name)
            is_known = file.format or (is_plain and not file.is_named) or not file.size
            self._kinds[file] = None if is_known else archives.container_kind(file)
        return self._kinds[file]

    def _contents(self, file: Source, allowance: Allowance | None, depth: int) -> list[Source]:
        if self._is_page_in_its_place(file):
            self._skip(
                file, 0, "a web page, not the file that its name says. Download the raw file."
            )
            return []
        kind = self._kind(file)
        reader = (_ARCHIVES | _WORKBOOKS).get(kind or "")
        if reader is None:
            return [replace(file, format=kind) if kind else file]
        if depth == DEEPEST:
            raise UserError(f"{file}: archives are nested too deeply. The limit is {DEEPEST}.")
        allowance = allowance or Allowance.of(file)
        members, damage = unpacked(file, partial(reader, file), allowance)
        if damage:
            self._skip(file, len(members) + 1 if members else 0, damage)
        if kind in _ARCHIVES:
            members = self.selection.public(self.selection.without_outputs(members, file.is_named))
            return self.opened(file.name, members, allowance, depth + 1)
        is_included = self.selection.is_wanted(file.name, file.base_name) and not file.is_named
        tables = [
            replace(sheet, format=sheets.FORMAT)
            for sheet in members
            if sheet.size and self.selection.is_wanted(sheet.name, sheet.base_name, is_included)
        ]
        return self.selection.of_workbook(tables)

    def _skip(self, file: Source, number: int, damage: str) -> None:
        """It is an error without --skip-bad."""
        faults = Faults(file.name, "file", self._reading.skip_bad)
        faults.damage(number, damage)
        warn(f"Skipped from here on: {faults.abandoned}")
