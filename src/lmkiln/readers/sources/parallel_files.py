"""Tells which files are parallel text, and which of two has the inputs."""

import json
import locale
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.compression import HEAD, probe
from lmkiln.readers.decoding import as_text
from lmkiln.readers.detection import DataFile, examine
from lmkiln.readers.formats.table import PACKED_SUFFIXES, named_format
from lmkiln.readers.layout import conversation_field, preference_in
from lmkiln.readers.sources.source import PARALLEL, Source
from lmkiln.terminal import say, warn

_INPUT_WORDS = "source", "sources", "src", "input", "inputs"
_OUTPUT_WORDS = "target", "targets", "tgt", "trg", "output", "outputs"
_WORD = re.compile(r"(?<![^\W_])(?:[a-z]{2}[-_][A-Z]{2}|[A-Za-z]+)(?![^\W_])")  # Or as in pt-BR.
_MOST_TOLD = 4

Fields = tuple[str | None, str | None]  # The input's label and the output's.


@dataclass(frozen=True)
class _File:
    source: Source
    group: int  # Which input it is of.
    reading: Reading

    @property
    def label(self) -> str | None:
        return label_of(self.source)

    @property
    def is_one_side(self) -> bool:
        """By its name. Only at the end is a language sure, unlike in my_notes or wiki.en.simple."""
        stem, label = _split_name(self.source.name)
        return label in (*_INPUT_WORDS, *_OUTPUT_WORDS) or stem.lower().endswith(("*", "*.txt"))

    @cached_property
    def has_pairs(self) -> bool:
        """Whether it is a table of pairs, or most of its lines have a tab or are JSON records."""
        file = self._detected
        if (file.header or file.shape) and any(map(_is_pair, file.sample().values())):
            return True
        return 2 * sum(map(_is_record, self._first_lines)) > len(self._first_lines)

    @property
    def has_sentences(self) -> bool:
        """Whether it is plain lines, going by its content alone."""
        kind = self._detected.format
        if kind in ("json", "jsonl"):  # A subtitle may begin with a bracket too.
            marked = sum(line[0] in '[]{}"' for line in self._first_lines)
            return 2 * marked <= len(self._first_lines) and not self.has_pairs
        return kind == "text" and not self.has_pairs

    @cached_property
    def _detected(self) -> DataFile:
        try:
            return examine(self.source, self.reading)
        except UserError:  # It begins as JSON, and is none.
            return DataFile(self.source, "json")

    @cached_property
    def _first_lines(self) -> list[str]:
        file = examine(replace(self.source, format=PARALLEL), self.reading)
        if not file.encoding:
            return []
        with as_text(probe(file.source, file.compression), file.encoding) as stream:
            lines = (stream.read(8 * HEAD) + stream.readline(128 * HEAD)).split("\n")
        return [line.strip() for line in lines if line.strip()]


def label_of(source: Source) -> str | None:
    """The language or the role in its name: "de" of train.de.gz, or "source" of val_source.txt."""
    return _split_name(source.name)[1]


def direction_of(source: Source) -> Fields:
    """Of two parallel files, if their names tell them apart."""
    labels = label_of(source), label_of(source.outputs) if source.outputs else None
    is_told = all(labels) and "id" not in labels  # As a field, that is no Indonesian.
    is_told = is_told and labels[0] != labels[1]
    return labels if is_told else (None, None)


def paired(
    groups: Sequence[Sequence[Source]], reading: Reading, remembered: Fields = (None, None)
) -> list[list[Source]]:
    """Each input's sources. Two parallel files become one, in the place of the inputs' file.

    `remembered` are the fields that a model was trained on.
    """
    changes: dict[Source, Source | None] = {}
    for family in _families(groups, reading):
        inputs, outputs = _directed(family, reading, remembered)
        changes |= dict.fromkeys(file.source for file in family)
        changes[inputs.source] = replace(inputs.source, format=PARALLEL, outputs=outputs.source)
    found = [list(filter(None, (changes.get(x, x) for x in group))) for group in groups]
    _tell([x for group in found for x in group if x.outputs], remembered)
    return found


def namesakes(groups: Sequence[Sequence[Source]], reading: Reading) -> list[list[Source]]:
    """Files whose names say that they are parallel, as train.en and train.de."""
    return [[x.source for x in family] for family in _by_names(_files(groups, reading), reading)]


def candidates(groups: Sequence[Sequence[Source]], reading: Reading) -> list[list[Source]]:
    """All files that would be read as parallel, if pairs were wanted."""
    with suppress(UserError):
        return [[x.source for x in family] for family in _families(groups, reading)]
    return []


def as_sentences(sources: Sequence[Source], reading: Reading) -> list[Source]:
    """For inputs alone: each line of a file that is named as one side is an input, whole."""
    sides = {
        file.source
        for file in _files([sources], reading)
        if file.label and reading.input_field in (None, file.label) and file.has_sentences
    }
    return [replace(x, format=PARALLEL) if x in sides else x for x in sources]


def _files(groups: Sequence[Sequence[Source]], reading: Reading) -> list[_File]:
    """Those that are not known to be something else."""
    if reading.format not in (None, "text") or reading.text_field:
        return []
    return [
        _File(source, number, reading)
        for number, group in enumerate(groups)
        for source in group
        if not (source.format or named_format(source.name))
    ]


def _families(groups: Sequence[Sequence[Source]], reading: Reading) -> list[list[_File]]:
    """By their names, and then the files that the user has named, two by two."""
    files = _files(groups, reading)
    families = _by_names(files, reading)
    if reading.input_field or reading.output_field:  # They are the columns of the rest.
        return families
    taken = {file for family in families for file in family}
    rest = [x for x in files if x.source.is_named and x not in taken]
    rest = [x for x in rest if x.has_sentences] if rest[1:] else []
    if rest[1:] and len(rest) % 2:
        raise UserError(
            f"{rest[0].source} and {len(rest) - 1} more files have a sentence on each line. Name "
            "parallel files two by two, each source before its target."
        )
    for first, second in zip(rest[::2], rest[1::2], strict=False):
        if first.label == second.label and first.is_one_side and second.is_one_side:
            raise UserError(
                f"{first.source} and {second.source} are both named {first.label}, so they are not "
                "parallel. After each source, name its target; or if these are the two, rename one."
            )
        families.append([first, second])
    return families


def _by_names(files: Sequence[_File], reading: Reading) -> list[list[_File]]:
    by_stem = defaultdict(list)
    for file in files:
        if file.label:
            by_stem[_split_name(file.source.name)[0]].append(file)
    given = {name for name in (reading.input_field, reading.output_field) if name}
    return [
        family
        for family in by_stem.values()
        if len({file.label for file in family}) == len(family) > 1
        and given <= {file.label for file in family}
        and not all(file.has_pairs for file in family)
    ]


def _directed(family: Sequence[_File], reading: Reading, remembered: Fields) -> tuple[_File, _File]:
    """By the flags, or else by the order of the inputs, the model's fields or the names."""
    given = reading.input_field, reading.output_field
    if not any(given) and len(family) == 2 and family[0].group != family[1].group:
        return family[0], family[1]
    labels = {file.label: file for file in family}
    roles = (
        next((x for x in words if x in labels), None) for words in (_INPUT_WORDS, _OUTPUT_WORDS)
    )
    for first, second in [given] if any(given) else [remembered, tuple(roles)]:
        if len(others := labels.keys() - {first, second}) == 1:
            first, second = first or others.pop(), second or others.pop()
        if first != second and first in labels and second in labels:
            return labels[first], labels[second]
    first_file, second_file = family[:2]
    raise UserError(
        f"{', '.join(file.source.name for file in family)}: parallel text, but nothing says which "
        "file has the inputs and which the outputs. Name those two in that order, or pass their "
        f"labels, as in --input-field {second_file.label} --output-field {first_file.label}."
    )


def _tell(pairs: Sequence[Source], remembered: Fields) -> None:
    if not pairs:
        return
    told = ", ".join(f"{x} → {x.outputs}" for x in pairs[:_MOST_TOLD])
    more = f" and {len(pairs) - _MOST_TOLD:,} more" if pairs[_MOST_TOLD:] else ""
    say(f"Parallel text: {told}{more}.")
    usual = {remembered, *((x, y) for x in _INPUT_WORDS for y in _OUTPUT_WORDS)}
    for pair in pairs:
        first, second = direction = direction_of(pair)
        if first and (second, first) in usual:
            warn(
                f"{pair} has the inputs, since it comes first. If they should be those of "
                f"{pair.outputs}, from {second} to {first}, swap the two."
            )
            return
        usual.add(direction)


def _is_record(line: str) -> bool:
    if "\t" in line:
        return True
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return (
        _is_pair(value) if isinstance(value, dict) else isinstance(value, list) and len(value) == 2
    )


def _is_pair(record: Mapping[str, Any]) -> bool:
    names = list(record)
    return bool(fields.pair_in(names) or preference_in(names) or conversation_field([record]))


def _split_name(name: str) -> tuple[str, str | None]:
    """The path without its label and any suffix of compression, and that label."""
    folder, base = os.path.split(name)
    stem, suffix = os.path.splitext(base)
    base = stem if suffix.lower() in PACKED_SUFFIXES else base
    for word in reversed(list(_WORD.finditer(base))):
        label = word[0] if word[0][2:3] in ("-", "_") else word[0].lower()
        if re.split("[-_]", label)[0] in _labels():
            rest = f"{base[: word.start()]}*{base[word.end() :]}"
            return os.path.join(os.path.abspath(folder), rest), label
    return name, None


@cache
def _labels() -> frozenset[str]:
    languages = (name.partition("_")[0] for name in locale.locale_alias if name[2:3] == "_")
    return frozenset([*languages, *_INPUT_WORDS, *_OUTPUT_WORDS])
