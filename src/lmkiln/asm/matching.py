"""Tells which functions of several builds come from one function of the source, by their names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath

from lmkiln.asm.function import ANONYMOUS, Function

# What compilers append to the name of a whole function that they have adapted or renamed.
_CLONE = re.compile(
    r"(\.(isra|constprop|lto_priv|llvm|specialized|__uniq|localalias|argprom|clone)(\.\d+)*|\.\d+)+$"
)
_FRAGMENT = re.compile(r"\.(part|cold)(\.|$)")

Versions = list[list[Function]]  # What each build has of a function: none, itself or clones.


def source_name(name: str) -> str | None:
    """None for a function without a name, and for a piece that was split off another."""
    if name.startswith(ANONYMOUS) or _FRAGMENT.search(name):
        return None
    return _CLONE.sub("", name.partition("@")[0])


def match(builds: Sequence[Iterable[Function]]) -> Iterator[Versions]:
    """Each function that two builds or more have. Within a build, its longest form comes first.

    Functions of one name are told apart by their source files, or else by their binaries. Failing
    that, they are left out: a wrong pair does more harm than a missing one.
    """
    by_name: dict[str, Versions] = defaultdict(lambda: [[] for _ in builds])
    for number, functions in enumerate(builds):
        for function in functions:
            if name := source_name(function.name):
                by_name[name][number].append(function)
    for _, namesakes in sorted(by_name.items()):
        units = {function.unit for build in namesakes for function in build} - {""}
        by_unit = len(units) > 1 or _is_mixed(namesakes)
        for group in _split(namesakes, lambda x: x.unit) if by_unit else [namesakes]:
            for part in _split(group, _binary) if _is_ambiguous(group) else [group]:
                if sum(map(bool, part)) > 1 and not _is_ambiguous(part):
                    yield [sorted(build, key=lambda x: -len(x.text)) for build in part]


def _binary(function: Function) -> str:
    return PurePath(function.file).name


def _is_mixed(builds: Versions) -> bool:
    """Whether some build has both a global function and a static one."""
    return any(len({function.unit for function in build}) > 1 for build in builds)


def _is_ambiguous(builds: Versions) -> bool:
    """Whether some build has two different functions of the very same name."""
    return any(
        len({(x.name, x.text) for x in build}) > len({x.name for x in build}) for build in builds
    )


def _split(builds: Versions, key: Callable[[Function], str]) -> list[Versions]:
    parts: dict[str, Versions] = defaultdict(lambda: [[] for _ in builds])
    for number, build in enumerate(builds):
        for function in build:
            parts[key(function)][number].append(function)
    return [parts[name] for name in sorted(parts)]
