"""What a column of labels holds: one label a row, several, or a number; and the labels' names."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from lmkiln.config.reading import LabelKind
from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.numbers import NO_NUMBER, decimal_mark, number_in
from lmkiln.readers.text_columns import MOSTLY_NUMBERS, is_named_as_label
from lmkiln.readers.text_rows import Label
from lmkiln.terminal import warn

MOST_LABELS = 2**16

_SEPARATORS = "|", ";", ","
_LISTED = 8
_MANY_NUMBERS = 20  # So many different whole numbers are a quantity, unless they are named labels.
_FEW_ROWS = 50  # In so few, a label may well come only once.
_CLASS_NAME = re.compile(r"(.*_)?(class|category|intent|topic|tag|code)(_id)?")
_WHOLE = re.compile(r"(-?\d+)[.,]0+")


@dataclass(frozen=True)
class Labels:
    kind: LabelKind
    names: tuple[str, ...]  # For a number, the name of its field.
    separator: str | None = None  # Between several in one cell.
    is_multi_hot: bool = False  # Whether a list has a 0 or a 1 for each label.
    decimal: str = "."

    def parse(self, label: Label) -> tuple[int, ...] | tuple[float] | None:
        """The labels' ids, or the number; None for a row that is not labelled."""
        if self.kind == "number":
            if isinstance(label, str) and NO_NUMBER.fullmatch(label):
                return None
            if (number := number_in(label, self.decimal)) is None or abs(number) > 1e30:
                raise fields.FieldError(f"its label is {label!r}, where a number is needed.")
            return (number,)
        ids = sorted({self.id_of(name) for name in self.parts(label)})
        if self.kind == "one" and ids[1:]:
            raise fields.FieldError(f"it has several labels, {label!r}, where one is needed.")
        return tuple(ids) if ids or self.kind == "several" else None

    def parts(self, label: Label) -> Sequence[str]:
        if isinstance(label, str):
            parts = label.split(self.separator) if self.separator else [label]
            return [part for part in map(str.strip, parts) if part]
        return (
            [str(n) for n, x in enumerate(label) if _key(x) == "1"] if self.is_multi_hot else label
        )

    def id_of(self, name: str) -> int:
        return self._ids[_key(name)]

    def has(self, name: str) -> bool:
        return _key(name) in self._ids

    def after(self, known: Sequence[str]) -> "Labels":
        """With a model's labels first. Numbers that are none of those stand for them, in order."""
        model = Labels(self.kind, tuple(known))
        places = {str(number) for number in range(len(known))}
        if not any(map(model.has, self.names)) and places >= set(map(_key, self.names)):
            meant = ", ".join(f"{n} is {name}" for n, name in enumerate(known[:_LISTED]))
            warn(f"The labels are numbers, and are taken for the model's in order: {meant}.")
            return replace(self, names=tuple(sorted(places, key=int)))
        return replace(self, names=(*known, *(x for x in self.names if not model.has(x))))

    def ordered(self, numbers: Mapping[str, float]) -> "Labels":
        """By the number that the data has beside each name."""
        by_key = {_key(name): number for name, number in numbers.items()}
        names = sorted(self.names, key=lambda name: by_key.get(_key(name), math.inf))
        return replace(self, names=tuple(names))

    @cached_property
    def _ids(self) -> dict[str, int]:
        ids: dict[str, int] = {}
        for number, name in enumerate(self.names):
            ids.setdefault(_key(name), number)
        return ids


def labels_of(
    counts: Mapping[Label, int], field: str, kind: LabelKind | None, place: str
) -> Labels:
    """`counts` are of each label as it is written. `kind` is one that is known already."""
    if kind == "number" or (not kind and _are_numbers(counts, field)):
        try:
            return Labels("number", (field,), decimal=decimal_mark(counts))
        except fields.FieldError as error:
            raise UserError(f'{place}: in "{field}", {error}') from None
    lists = [label for label in counts if isinstance(label, tuple)]
    cells = [label for label in counts if isinstance(label, str)]
    separator = None if kind == "one" else _separator(cells, is_known=kind == "several")
    is_multi_hot = _are_multi_hot(lists)
    found = Labels("one", (), separator, is_multi_hot)
    is_several = separator or any(len(found.parts(label)) != 1 for label in lists)
    spellings = Counter[str]()
    for label, count in counts.items():
        spellings.update(dict.fromkeys(found.parts(label), count))
    names: dict[str, str] = {}
    for name, _ in sorted(spellings.items(), key=lambda item: (-item[1], item[0])):
        names.setdefault(_key(name), _plain(name))
    rows = sum(counts.values())
    if len(names) > MOST_LABELS or (not kind and len(names) > 0.8 * max(rows, _FEW_ROWS)):
        raise UserError(
            f'{place}: "{field}" has {len(names):,} different values in {rows:,} rows, so it does '
            "not hold labels. Name the field that does with --label-field."
        )
    ordered = sorted(names.values(), key=lambda x: ((n := number_in(x)) is None, n, _key(x)))
    return replace(found, kind=kind or ("several" if is_several else "one"), names=tuple(ordered))


def _plain(name: str) -> str:
    """pandas writes 1 as 1.0, in a column that has a null."""
    return whole[1] if (whole := _WHOLE.fullmatch(name)) else name


def _key(name: str) -> str:
    return _plain(name).casefold()


def _are_numbers(counts: Mapping[Label, int], field: str) -> bool:
    cells = {x: n for x, n in counts.items() if not NO_NUMBER.fullmatch(str(x))}
    numbers = {x: number for x in cells if (number := number_in(x)) is not None}
    if sum(map(cells.__getitem__, numbers)) <= MOSTLY_NUMBERS * sum(cells.values()):
        return False
    name = fields.plain(field)
    if _CLASS_NAME.fullmatch(name):
        return False
    distinct = set(numbers.values())
    are_ids = is_named_as_label([name]) and max(distinct) <= len(distinct)  # They have no gaps.
    is_many = len(distinct) >= _MANY_NUMBERS and not (are_ids or "label" in name)
    has_fractions = not all(map(float.is_integer, numbers.values()))
    return has_fractions or (is_many and not name.isdecimal())


def _separator(cells: Sequence[str], is_known: bool) -> str | None:
    """Rows differ in how many labels they have, and those recur in other company. The parts of one
    name, as in "Food, drink" or "Yes, often", do not.
    """
    for mark in _SEPARATORS:
        split = [[_key(part.strip()) for part in cell.split(mark)] for cell in cells if cell]
        parts, widths = {part for own in split for part in own}, set(map(len, split))
        recur = len(parts) < (len(cells) if mark == "," else sum(map(len, split)))
        if max(widths, default=1) > 1 and (is_known or (recur and len(widths) > 1)):
            return mark
    return None


def _are_multi_hot(lists: Iterable[tuple[str, ...]]) -> bool:
    lengths, values = set(map(len, lists)), {_key(x) for label in lists for x in label}
    return len(lengths) == 1 and min(lengths) > 1 and values <= {"0", "1"}
