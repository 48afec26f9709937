"""A function's features: the set of what it does and refers to, as tokens.

They are the same on every architecture, and most survive optimisation. No feature has the name of
a function of the binary itself. A change to what they are makes old vectors incomparable with new
ones, so it needs a new `MARK`.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from lmkiln.asm.dataflow import ADDRESS, ARRAY, CONSTANT, GLOBAL, LOCAL, Step, Value

MARK = "<features-1>"  # By this token a vocabulary says that it is of features.

# Hashed into so many buckets (Weinberger et al., 2009), so that what training never saw matches.
_BUCKETS = {"string": 2048, "import": 1024, "number": 1024, "fact": 4096}
_SMALL_CONSTANTS, _SMALL_OFFSETS = range(-16, 256), range(512)
_LINKED = "string:", "import:"  # What a listing lacks.
_INHERITED = *_LINKED, "number:"
_INLINED_STEPS, _INLINED_DEPTH = 150, 2
_SOURCES = {CONSTANT, ADDRESS, ARRAY, LOCAL, GLOBAL, "result", *(f"arg{n}" for n in range(8))}
_DECORATION = re.compile(r"^_*(isoc\d+_)?|(64)?(_chk)?(64)?([@$].*)?$")  # As in __printf_chk.


class Summary(NamedTuple):
    """Of one function by itself."""

    tokens: Sequence[str]
    callees: Sequence[int]  # The addresses of those in the same binary.
    steps: int


def summarise(steps: Sequence[Step]) -> Summary:
    calls = [step.operands[0] for step in steps if step.kind == "call"]
    branches = sum(step.kind == "branch" for step in steps)
    tokens = [f"calls:{_binned(len(calls))}", f"branches:{_binned(branches)}"]
    tokens += [token for step in steps for token in _tokens(step)]
    callees = [address for origin, address in calls if origin == ADDRESS]
    return Summary(list(dict.fromkeys(tokens)), list(dict.fromkeys(callees)), len(steps))


def features(function: Summary, others: Mapping[int, Summary]) -> str:
    """With the strings, imports and numbers of small callees, which another build may inline."""
    tokens = dict.fromkeys(function.tokens)
    callers = [function]
    for _ in range(_INLINED_DEPTH):
        called = dict.fromkeys(x for caller in callers for x in caller.callees if x in others)
        callers = [others[x] for x in called if others[x].steps <= _INLINED_STEPS]
        tokens |= {x: None for callee in callers for x in callee.tokens if x.startswith(_INHERITED)}
    return " ".join(tokens)


def numbered_features() -> Iterator[str]:
    """All constants, offsets and buckets. One that training never saw still tells things apart."""
    yield from (f"#{number}" for number in _SMALL_CONSTANTS)
    yield from (f"@{offset}" for offset in _SMALL_OFFSETS)
    for kind, count in _BUCKETS.items():
        yield from (f"{kind}:{number}" for number in range(count))


def is_linked(feature: str) -> bool:
    return feature.startswith(_LINKED)


def _binned(count: int) -> int:
    """Rounded down to two significant bits."""
    dropped = max(0, count.bit_length() - 2)
    return min(96, count >> dropped << dropped)


def _bucket(kind: str, text: str | bytes) -> str:
    number = xxh3_64_intdigest(text.encode() if isinstance(text, str) else text)
    return f"{kind}:{number % _BUCKETS[kind]}"


def _name(value: Value) -> str:
    """Without what depends on the layout."""
    return f"#{value.offset}" if value.origin == CONSTANT else value.origin


def _source(value: Value) -> str:
    if "@" in value.origin:
        return "field"
    return value.origin if value.origin in _SOURCES else "computed"


@functools.lru_cache(maxsize=2**16)
def _tokens(step: Step) -> Sequence[str]:
    """A fact binds a step to its operands, as in "compare arg0@16 #5"."""
    kind, operands, size, text = step
    names = " ".join(map(_name, operands))
    if kind == CONSTANT:
        return [names if operands[0].offset in _SMALL_CONSTANTS else _bucket("number", names)]
    if kind == "string":
        return [_bucket("string", text.strip())]  # printf("a\n") becomes puts("a").
    if kind == "call":
        if name := _DECORATION.sub("", text.decode()):
            return [_bucket("import", name)]
        return (
            []
            if names in (ADDRESS, "import")
            else [f"call.{names if names == 'itself' else 'pointer'}"]
        )
    if kind in ("load", "store"):
        origin, offset = place = operands[0]
        access = f"{kind}.{size}.{_source(place)}"
        if origin in (GLOBAL, ARRAY):
            return [access]
        field = f"@{offset}" if offset in _SMALL_OFFSETS else _bucket("number", f"@{offset}")
        return [access, field, _bucket("fact", f"{kind} {size} {offset} {names}")]
    if kind == "argument":
        if names == f"arg{size}":  # Optimised code leaves it where it is.
            return []
        facts = [_bucket("fact", f"{kind} {size} {names}")] if re.search("[@#]", names) else []
        return [f"{kind}.{size}.{_source(operands[0])}", *facts]
    facts = [_bucket("fact", f"{kind} {names}")] if re.search("[@#]|arg", names) else []
    return facts if kind in ("compare", "branch") else [kind, *facts]
