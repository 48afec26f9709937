"""Folders of builds, laid out as project/build/binary, as groups of functions to train on."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from lmkiln.asm.extraction import Extractor, code_files
from lmkiln.asm.function import Function
from lmkiln.asm.matching import Versions, match, source_name
from lmkiln.config.reading import Reading
from lmkiln.data.split.functions import Named
from lmkiln.errors import UserError
from lmkiln.readers.sources.inputs import Data, Inputs, inputs_of, name_of
from lmkiln.readers.sources.source import Source
from lmkiln.terminal import say, warn

Project = Mapping[str, Sequence[Source]]  # The files of each build.

_LAYOUT_ADVICE = "Lay the files out as project/build/binary, as in builds/zlib/gcc-O2/libz.so."
_FEW_PAIRED = 1 / 3  # Inlining alone leaves more than this.


def find_projects(data: Data, reading: Reading) -> dict[str, Project]:
    """Each folder holds projects, or is a project or a build, by how deep most of its files lie."""
    projects: dict[str, dict[str, list[Source]]] = defaultdict(lambda: defaultdict(list))
    for given in inputs_of(data):
        folder = Path(os.path.expanduser(name_of(given)))
        files = code_files(Inputs([given]), reading)
        if any(file.is_named or not Path(file.name).is_relative_to(folder) for file in files):
            raise UserError(f"{name_of(given)}: not a folder of builds. {_LAYOUT_ADVICE}")
        relative = {file: Path(file.name).relative_to(folder).parts for file in files}
        tops = {parts[0] for parts in relative.values()}
        if len(tops) == 1 and not folder.is_dir() and min(map(len, relative.values())) > 3:
            folder /= tops.pop()  # An archive of the folder that holds the projects.
            relative = {file: parts[1:] for file, parts in relative.items()}
        if all(len(parts) == 1 for parts in relative.values()):
            build = Path(os.path.abspath(folder))
            projects[str(build.parent)][build.name] += files
            continue
        shallow = {parts[0] for parts in relative.values() if len(parts) == 2}
        depth = int(2 * len(shallow) <= len({parts[0] for parts in relative.values()}))
        for path, parts in relative.items():
            if len(parts) < depth + 2:
                raise UserError(f"{path}: is in no build's folder. {_LAYOUT_ADVICE}")
            projects[str(folder.joinpath(*parts[:depth]))][parts[depth]].append(path)
    return dict(projects)


def paired_functions(
    projects: Mapping[str, Project], skip_bad: bool, as_features: bool
) -> Iterator[Named]:
    """Those with two different forms or more. Memory grows with the largest project."""
    extractor, total = Extractor(skip_bad=skip_bad), 0
    for name, project in projects.items():
        say(f"Reading {name}: {len(project)} build(s).")
        builds = _read(project, extractor)
        groups = list(_groups(matched := list(match(builds)), as_features))
        for number, (build, functions) in enumerate(zip(project, builds, strict=True)):
            paired = {x.name for function in matched for x in function[number]}
            if len(paired) < _FEW_PAIRED * len({x.name for x in functions}) and groups:
                warn(
                    f"{name}, {build}: only {len(paired):,} of its functions could be paired. "
                    "Is it stripped, or does it hold several builds?"
                )
        if not groups:
            warn(f"{name}: no function has two different forms in two builds, under one name.")
        total += len(groups)
        yield from groups
    extractor.tell_losses()
    if total < 2:
        raise UserError(
            f"{', '.join(projects)}: under two functions could be paired. Each project needs "
            f"two different builds or more, with their symbols. {_LAYOUT_ADVICE}"
        )


def _read(project: Project, extractor: Extractor) -> list[list[Function]]:
    return [[x for path in files for x in extractor.read(path) or ()] for files in project.values()]


def _groups(matched: Iterable[Versions], as_features: bool) -> Iterator[Named]:
    for function in matched:
        # Copies in several binaries differ only in where things lie, so one of each name serves.
        named = [{x.name: x.form(as_features) for x in reversed(build)} for build in function]
        if len(forms := list(dict.fromkeys(x for build in named for x in build.values()))) > 1:
            yield str(source_name(min(name for build in named for name in build))), forms
