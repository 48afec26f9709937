"""`lmkiln.report`: one page for a run, for several, or for a folder of them."""

import os
from collections.abc import Sequence
from pathlib import Path

from lmkiln.access import as_private_as
from lmkiln.errors import UserError
from lmkiln.files import check_creatable, explaining_writes, write_text
from lmkiln.readers.sources.paths import Paths, names_of
from lmkiln.reports import ranking_page, tables
from lmkiln.reports.charts import SVG_OPENING
from lmkiln.reports.history import read_history
from lmkiln.reports.page import OPENING, image, page
from lmkiln.reports.ranking import Ranking
from lmkiln.run.folder import RunFolder
from lmkiln.sweeps.folders import basis_of, run_groups, runs_in, sweep_groups
from lmkiln.terminal import say

_TABLES = ".csv", ".md"
_OPENINGS = OPENING, SVG_OPENING


def report(runs: Paths, *, out: str | os.PathLike[str] | None = None) -> Path:
    """Writes one page for a run, or for several side by side, and returns its path.

    By default that is the run's own report.html; for several, report.html in the working folder.
    A sweep or a folder of runs gets a ranking, and by default all its files go into that folder.
    An `out` that ends in .svg gets the charts alone, and one in .csv or .md the ranking's table.
    """
    named = [RunFolder(Path(name).expanduser()) for name in names_of(runs)]
    if not named:
        raise UserError("Name a run folder to report on.")
    folders = [run for given in named for run in _runs(given)]
    target = Path(out or ("report.html" if named[1:] else named[0].report)).expanduser()
    suffix = target.suffix.lower()
    if suffix[1:].isalpha() and suffix not in (".html", ".htm", ".svg", *_TABLES):
        raise UserError(
            f"--out {target}: a report is HTML or SVG, or its table CSV or Markdown. "
            "End its name in .html, .svg, .csv or .md."
        )
    with as_private_as([folder.history for folder in folders], target):
        if folders == named and suffix not in _TABLES:
            _write({target: _side_by_side(folders, suffix)})
        else:
            is_sweep = named[0].is_sweep and not named[1:]
            ranking = Ranking(sweep_groups(named[0].path) if is_sweep else run_groups(folders))
            if out is None:
                write_folder_report(target.parent, ranking)
                return target
            _write({target: _ranked(ranking, ", ".join(_names(named)), suffix)})
    say(f"The report is {target}.")
    return target


def write_folder_report(folder: Path, ranking: Ranking) -> None:
    title, names = folder.resolve().name, ("report.html", "ranking.csv", "ranking.md")
    texts = {folder / name: _ranked(ranking, title, Path(name).suffix) for name in names}
    for figure in ranking_page.figures(ranking):
        texts[folder / f"figures/{figure.name}.svg"] = ranking_page.image(ranking, [figure])
    _write(texts)
    say(f"The report is {folder / names[0]}, beside {names[1]}, {names[2]} and figures/.")


def _runs(given: RunFolder) -> list[RunFolder]:
    if not (found := list(runs_in(given.path))):
        raise UserError(f"{given.path}: not a run folder, or its training has yet to begin.")
    return found


def _side_by_side(folders: Sequence[RunFolder], suffix: str) -> str:
    names = _names(folders)
    histories = {name: read_history(x.history) for name, x in zip(names, folders, strict=True)}
    bases = dict(zip(names, map(basis_of, folders), strict=True)) if folders[1:] else None
    return image(histories, bases) if suffix == ".svg" else page(histories, bases=bases)


def _ranked(ranking: Ranking, title: str, suffix: str) -> str:
    match suffix:
        case ".csv":
            return tables.as_csv(ranking.rows())
        case ".md":
            return tables.as_markdown(ranking.rows(), ranking.verdict())
        case ".svg":
            return ranking_page.image(ranking, list(ranking_page.figures(ranking)))
    return ranking_page.ranking_page(ranking, title)


def _write(texts: dict[Path, str]) -> None:
    for target in texts:
        if target.exists() and not (target.is_file() and _is_report(target)):
            raise UserError(f"{target}: exists, and is not a report. Choose another --out.")
        check_creatable(target.parent)
    for target, text in texts.items():
        with explaining_writes(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            write_text(target, text)


def _is_report(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as stream:
        start = stream.read(2**16)
    return not start or start.startswith(_OPENINGS) or tables.is_header(start.partition("\n")[0])


def _names(folders: Sequence[RunFolder]) -> list[str]:
    names = [folder.path.resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else [str(folder.path) for folder in folders]
