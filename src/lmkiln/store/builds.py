"""Folders of builds, laid out as project/build/binary, as groups of functions to train on."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from lmkiln.asm.extraction import Extractor, code_files
from lmkiln.asm.function import Function
from lmkiln.asm.matching import Versions, match
from lmkiln.errors import UserError
from lmkiln.readers.paths import Data, names_of
from lmkiln.terminal import say, warn

Project = Mapping[str, Sequence[Path]]  # The files of each build.
Forms = list[str]  # The distinct texts of one function.

_LAYOUT_ADVICE = "Lay the files out as project/build/binary, as in builds/zlib/gcc-O2/libz.so."
_USUAL_SHARE, _ENOUGH_HELD_OUT = 0.1, 2000
_FEW_PAIRED = 1 / 3  # Inlining alone leaves more than this.


def find_projects(data: Data) -> dict[str, Project]:
    """Each folder holds projects, or is a project or a build, by how deep most of its files lie."""
    projects: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for name in names_of(data):
        folder, files = Path(name).expanduser(), code_files(name)
        if not folder.is_dir():
            raise UserError(f"{name}: not a folder of builds. {_LAYOUT_ADVICE}")
        places = {path: path.relative_to(folder).parts for path in files}
        if all(len(parts) == 1 for parts in places.values()):
            build = Path(os.path.abspath(folder))
            projects[str(build.parent)][build.name] += files
            continue
        shallow = {parts[0] for parts in places.values() if len(parts) == 2}
        depth = int(2 * len(shallow) <= len({parts[0] for parts in places.values()}))
        for path, parts in places.items():
            if len(parts) < depth + 2:
                raise UserError(f"{path}: is in no build's folder. {_LAYOUT_ADVICE}")
            projects[str(folder.joinpath(*parts[:depth]))][parts[depth]].append(path)
    return dict(projects)


@dataclass
class Findings:
    """What one pass over the builds finds. It is cached."""

    groups: dict[str, int] = field(default_factory=dict)  # By project.
    held: list[str] = field(default_factory=list)  # The projects to validate on.
    held_every: int = 0  # Or else every so many functions, where there is one project.
    tokens: dict[str, int] = field(default_factory=dict)  # How many training functions have each.
    duplicates: int = 0


@dataclass(frozen=True)
class Builds:
    """Memory grows with the largest project, and by a hash for each form of a function."""

    train: Mapping[str, Project]
    validation: Mapping[str, Project]
    held_out: float | None
    skip_bad: bool

    def survey(self) -> Findings:
        found, counts = Findings(), dict[str, Counter[str]]()
        extractor = Extractor(skip_bad=self.skip_bad)
        for name, project in {**self.train, **self.validation}.items():
            say(f"Reading {name}: {len(project)} build(s).")
            builds, counts[name] = _read(project, extractor), Counter()
            groups = list(_groups(matched := list(match(builds))))
            for number, (build, functions) in enumerate(zip(project, builds, strict=True)):
                paired = {x.name for function in matched for x in function[number]}
                if len(paired) < _FEW_PAIRED * len({x.name for x in functions}) and groups:
                    warn(
                        f"{name}, {build}: only {len(paired):,} of its functions could be paired. "
                        "Is it stripped, or does it hold several builds?"
                    )
            for forms in groups:
                counts[name].update({token for text in forms for token in text.split()})
            found.groups[name] = len(groups)
            if not groups:
                warn(f"{name}: no function has two different forms in two builds, under one name.")
        extractor.tell_losses()
        sizes = {name: found.groups[name] for name in self.train if found.groups[name]}
        if sum(sizes.values()) < 2:
            raise UserError(
                f"{', '.join(self.train)}: under two functions could be paired. Each project needs "
                f"two different builds or more, with their symbols. {_LAYOUT_ADVICE}"
            )
        found.held = list(self.validation)
        if not self.validation and self.held_out != 0:
            self._hold_out(found, sizes)
        totals = sum((counts[name] for name in sizes if name not in found.held), Counter[str]())
        found.tokens = dict(sorted(totals.items(), key=lambda item: (-item[1], item[0])))
        return found

    def routed(self, found: Findings) -> Iterator[tuple[str, Forms]]:
        """Each function once. Validation has no form that training has."""
        projects, extractor = {**self.train, **self.validation}, Extractor(skip_bad=self.skip_bad)
        seen, trained, every = set[int](), set[int](), found.held_every
        plan = [("train", name) for name in projects if name not in found.held]
        plan += [("validation", name) for name in (projects if every else found.held)]
        for part, name in plan:
            for number, forms in enumerate(_groups(match(_read(projects[name], extractor)))):
                if every and (number % every == 0) != (part == "validation"):
                    continue
                hashes = {xxhash.xxh3_64_intdigest(text.encode()) for text in forms}
                if hashes <= seen or (part == "validation" and hashes & trained):
                    found.duplicates += 1
                    continue
                seen |= hashes
                trained |= hashes if part == "train" else set()
                yield part, forms

    def _hold_out(self, found: Findings, sizes: Mapping[str, int]) -> None:
        """Whole projects, as near to the share as they come, and never the largest."""
        total = sum(sizes.values())
        wanted = (self.held_out or 0) * total or min(_USUAL_SHARE * total, _ENOUGH_HELD_OUT)
        if len(sizes) == 1:
            warn("There is one project, so validation is on functions of it, and will flatter.")
            found.held_every = max(2, round(total / max(2, wanted)))
            return
        left, held = sorted(sizes, key=sizes.__getitem__)[:-1], 0
        while left:
            name = min(left, key=lambda name: abs(held + sizes[name] - wanted))
            if held and abs(held + sizes[name] - wanted) >= abs(held - wanted):
                break
            left.remove(name)
            found.held.append(name)
            held += sizes[name]


def _read(project: Project, extractor: Extractor) -> list[list[Function]]:
    return [[x for path in files for x in extractor.read(path) or ()] for files in project.values()]


def _groups(matched: Iterable[Versions]) -> Iterator[Forms]:
    for function in matched:
        # Copies in several binaries differ only in where things lie, so one of each name serves.
        named = [{x.name: x.text for x in reversed(build)} for build in function]
        if len(forms := list(dict.fromkeys(x for build in named for x in build.values()))) > 1:
            yield forms
