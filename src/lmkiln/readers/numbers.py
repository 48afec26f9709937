"""Numbers as a spreadsheet shows them: 1,234.5 or 1.234,5 or 1 234,5, perhaps with a unit."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from lmkiln.readers.fields import FieldError

NO_NUMBER = re.compile(r"(?i)|n/?a|nan|null|none|#n/a|-")  # In a column of numbers.

_UNIT = r"[$€£¥₹%]"
_WRITTEN = re.compile(
    rf"(?P<sign>[+-]?){_UNIT}? ?(?P<digits>[.,]?\d[\d.,' ]*?)"
    rf"(?P<power>[eE][+-]?\d{{1,2}})? ?{_UNIT}?",
    re.ASCII,
)
_GROUPED = {mark: re.compile(rf"[1-9]\d{{0,2}}([{mark}' ]\d{{3}})+|\d*") for mark in ".,"}


def number_in(value: Any, decimal: str | None = None) -> float | None:
    """`decimal` is the column's decimal mark. By default either serves, and a point first."""
    text = unicodedata.normalize("NFKC", str(value)).replace("−", "-").strip()
    if not (written := _WRITTEN.fullmatch(text[:64])) or text[64:]:
        return None
    for mark in decimal or (".," if "." in text else ",."):
        whole, _, fraction = written["digits"].partition(mark)
        if _GROUPED[".,".replace(mark, "")].fullmatch(whole) and re.fullmatch(r"\d*", fraction):
            digits = re.sub(r"\D", "", whole)
            return float(f"{written['sign']}{digits}.{fraction}{written['power'] or ''}")
    return None


def decimal_mark(cells: Iterable[Any]) -> str:
    """That which more of a column's cells can be read with."""
    readings = {cell: [number_in(cell, mark) for mark in ".,"] for cell in cells}
    by_point, by_comma = (sum(x[n] is not None for x in readings.values()) for n in range(2))
    doubtful = [x for x, (a, b) in readings.items() if "," in str(x) and a and b and a != b]
    if by_point == by_comma and doubtful:
        raise FieldError(
            f"the comma of {doubtful[0]} may mark thousands or decimals. Save the numbers without "
            "separators of thousands, and with a decimal point."
        )
    return "," if by_comma > by_point else "."
