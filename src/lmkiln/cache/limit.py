"""The size that the cache keeps itself under."""

import os
import re

from lmkiln.errors import UserError

VARIABLE = "LMKILN_CACHE_SIZE"

_DEFAULT = "20GiB"
_LARGEST = 2**50
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGTP])(I?B)?|B)?", re.ASCII)


def size_limit() -> int:
    return parse_size(os.environ.get(VARIABLE) or _DEFAULT, VARIABLE, least_mib=1)


def parse_size(given: str | int, where: str, least_mib: int = 0) -> int:
    """In bytes. As for `du`, G and GiB are powers of 1,024, and GB is a power of 1,000."""
    if match := _SIZE.fullmatch(str(given).strip().upper()):
        number, prefix, ending = match.groups()
        power = "KMGTP".index(prefix) + 1 if prefix else 0
        size = int(float(number) * (1000 if ending == "B" else 1024) ** power)
        if least_mib * 2**20 <= size <= _LARGEST:
            return size
    raise UserError(
        f"{where}: {given!r} is not a size from {least_mib} MiB to 1 PiB. "
        "Give a number and a unit, as in 500MiB or 20GiB."
    )
