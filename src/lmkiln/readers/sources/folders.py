"""Chooses what to read of a folder as it lies: a source tree, a dataset, or documents."""

import io
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Literal

from lmkiln.config.reading import Reading
from lmkiln.readers import compression, fields
from lmkiln.readers.decoding import decode, detect_encoding, is_wide, named_encoding
from lmkiln.readers.detection import LFS_POINTER, examine
from lmkiln.readers.extraction import EXTRA, can_extract
from lmkiln.readers.formats.table import FORMATS, named_format, suffix_of
from lmkiln.readers.sources import kinds, leftovers, outputs, trees
from lmkiln.readers.sources.private import Private, is_credential
from lmkiln.readers.sources.source import Source
from lmkiln.readers.text_field import guess_text_field, names_in
from lmkiln.terminal import say

# Only documents are sought in a source tree. Code is compiled, so whoever wants it sorts it out.
Wanted = Literal["documents", "records", "code"]

NOT_TEXT = "that are not text"
_ABOUT = "that describe the data"
_SCRIPTS = "of source code"
LOADERS = "that describe or fetch data which is not there"
_MODELS = "of models, tokenizers or runs"
_PAGE_PARTS = "that a browser saved with a page"
_COPIES = "that are also there unpacked"
_UNEXTRACTED = f"that need the documents extra, by {EXTRA}"
_OTHER_SHEETS = "sheet(s) with other columns, which --include picks"

_CAPTIONS = "metadata.csv", "metadata.jsonl"
_MOST_LOADING_SCRIPTS = 3


class Selection:
    """Notes what is passed over, for one line of summary."""

    def __init__(self, reading: Reading, wanted: Wanted) -> None:
        self._reading = reading
        self._may_be_tree = wanted == "documents" and not (reading.text_field or reading.format)
        self._wants_code = wanted == "code"
        self._passed: dict[str, list[Source]] = defaultdict(list)

    def __str__(self) -> str:
        parts = [
            f"{len(files):,} {why} ({files[0]}{', ...' * bool(files[1:])})"
            for why, files in self._passed.items()
            if files
        ]
        return f"Files passed over: {'; '.join(parts)}." if parts else ""

    def first(self, why: str) -> Source | None:
        return next(iter(self._passed[why]), None)

    def is_wanted(self, name: str, inner: str, is_included: bool = False) -> bool:
        """By --include and --exclude. `inner` is the end of `name`, below what the user named."""

        if not (self._reading.include or self._reading.exclude):
            return True

        def matches(globs: Sequence[str]) -> bool:
            paths = [glob for glob in globs if "/" in glob.rstrip("/")]
            return kinds.matches(inner, globs) or kinds.matches(name, paths)

        include = () if is_included else self._reading.include
        return not matches(self._reading.exclude) and (not include or matches(include))

    def public(self, files: Sequence[Source]) -> list[Source]:
        return self._keep(files, Private.CREDENTIAL.value, lambda x: not is_credential(x))

    def without_outputs(self, files: Sequence[Source], is_named: bool) -> list[Source]:
        inside = outputs.in_output_folders([file.name for file in files], is_named)
        return self._without(files, _MODELS, inside)

    def without_page_parts(self, files: Sequence[Source]) -> list[Source]:
        return self._without(files, _PAGE_PARTS, leftovers.parts_of_pages({x.name for x in files}))

    def without_copies(self, found: Sequence[Source], listed: Sequence[Source]) -> list[Source]:
        copies = {file.name for file in leftovers.packed_copies(found, listed)}
        return self._without(found, _COPIES, copies)

    def without_loaders(self, root: str, files: Sequence[Source]) -> list[Source]:
        """Older datasets on the Hub are only a script, which downloads the data from elsewhere."""
        rest = [file for file in files if not kinds.is_about(file.base_name)]
        if len(rest) > _MOST_LOADING_SCRIPTS or any(suffix_of(x.name) != ".py" for x in rest):
            return list(files)
        names = {file.base_name for file in files}
        has_card = root.startswith("hf://datasets/") and "README.md" in names
        is_loader = "dataset_infos.json" in names or (has_card and not names & set(_CAPTIONS))
        return self._keep(files, LOADERS, lambda _: not is_loader)

    def as_tree(
        self, root: str, files: Sequence[Source], is_packed: Callable[[Source], bool]
    ) -> list[Source] | None:
        """None unless they are a source tree. There, whatever is text is only text."""
        if not self._may_be_tree:
            return None
        if not trees.is_tree(root, files, lambda x: is_packed(x) or self._is_data(x)):
            return None
        texts = self._readable(self._keep(files, NOT_TEXT, self._is_plain_or_document))
        if data := [file for file in texts if kinds.has_records(file.name) and not file.is_named]:
            say(
                f"{root} is a source tree, so {len(data):,} data or configuration file(s) in it "
                f"are read as plain text, such as {data[0]}. Name one to read its records."
            )
        return [
            x if x.is_named or kinds.document_format(x.name) else replace(x, format="text")
            for x in texts
        ]

    def of_dataset(
        self, files: Sequence[Source], is_packed: Callable[[Source], bool]
    ) -> list[Source]:
        if self._wants_code:
            return list(files)
        has_media = any(kinds.is_media(file.name) for file in files)
        models = outputs.model_files([file.name for file in files])
        files = self._without(files, _MODELS, models)
        files = self._keep(files, NOT_TEXT, lambda x: is_packed(x) or self._is_data(x))
        files = self._readable(files)
        if self._reading.format == "text":
            return files
        code = kinds.code_among({file.name for file in files})
        # Beside pictures or sounds, metadata.csv has their captions.
        captions = {x.name for x in files if has_media and x.base_name in _CAPTIONS}
        about = {file.name for file in files if kinds.is_about(file.base_name)}
        about -= captions
        data = [x for x in files if not (x.name in code or x.name in about)]
        if not data and models:  # Its README is the model's.
            return self._without(files, _ABOUT, about)
        if not data:
            return [x for x in files if not kinds.is_readme(x.base_name)] or files
        if all(suffix_of(file.name) in kinds.PROSE for file in data):  # A README is a page too.
            about -= {file.name for file in files if kinds.is_readme(file.base_name)}
        return self._without(self._without(files, _SCRIPTS, code), _ABOUT, about)

    def of_workbook(self, sheets: Sequence[Source]) -> list[Source]:
        """The largest table of text, and those that have the same columns to read."""
        if not sheets[1:]:
            return list(sheets)
        found = {sheet: self._columns(sheet) for sheet in sheets}
        main = max(sheets, key=lambda sheet: (found[sheet][0], sheet.size))
        return self._keep(sheets, _OTHER_SHEETS, lambda sheet: found[sheet][1] == found[main][1])

    def _columns(self, sheet: Source) -> tuple[int, set[str]]:
        """How likely it is the data, and what would be read of it. One column may be notes."""
        reading = self._reading
        sample = list(examine(sheet, reading).sample().values())
        names = names_in(sample)
        given = filter(None, [reading.text_field, reading.input_field, reading.output_field])
        if named := {fields.plain(name) for name in given if fields.spelt_in(name, names)}:
            return 3, named
        read = fields.pair_in(names) or ([guess] if (guess := guess_text_field(sample)) else [])
        is_table = len(names) > 1 or any(map(fields.is_usual_name, names))
        return bool(read) + is_table, set(map(fields.plain, read or names))

    def _keep(
        self, files: Sequence[Source], why: str, is_kept: Callable[[Source], bool]
    ) -> list[Source]:
        kept: list[Source] = []
        for file in files:
            (kept if file.is_named or is_kept(file) else self._passed[why]).append(file)
        return kept

    def _without(self, files: Sequence[Source], why: str, names: Collection[str]) -> list[Source]:
        return self._keep(files, why, lambda file: file.name not in names)

    def _readable(self, files: Sequence[Source]) -> list[Source]:
        def is_readable(file: Source) -> bool:
            kind = None if self._reading.format else kinds.document_format(file.name)
            return kind is None or can_extract(kind)

        return self._keep(files, _UNEXTRACTED, is_readable)

    def _is_data(self, file: Source) -> bool:
        """If its name says so, it is for the reader to say what is wrong with it."""
        if kinds.is_binary_name(file.name):
            return False
        given = FORMATS.get(self._reading.format or "")
        is_known = file.format or suffix_of(file.name) == ".txt" or named_format(file.name)
        if is_known or (given and given.reader):
            return True
        head = compression.peek(file)[1]
        return any(known.recognises(head) for known in FORMATS.values()) or self._is_text(
            file, head
        )

    def _is_plain_or_document(self, file: Source) -> bool:
        if kinds.is_binary_name(file.name):
            return False
        packing, head = compression.peek(file)
        if packing or LFS_POINTER.match(head):
            return False
        return bool(kinds.document_format(file.name)) or self._is_text(file, head)

    def _is_text(self, file: Source, head: bytes) -> bool:
        named = named_encoding(file.name, self._reading.encoding)[0]
        if named and is_wide(named):
            return True
        encoding = detect_encoding(io.BytesIO(head))
        return encoding is not None and "\0" not in decode(head, encoding)
