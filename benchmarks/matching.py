"""How often `asm search` and `asm diff` are wrong, on projects that a model has not seen.

    python benchmarks/matching.py MODEL CORPUS/test

The folder is one that binary_corpus.py built. It needs binutils' `strip`.
"""

import argparse
import logging
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import harness

import lmkiln
from lmkiln.asm.matching import source_name


def search(model: lmkiln.LanguageModel, projects: list[Path], old: str, new: str, folder: Path):
    """Each project's new build is looked up in three indexes of old builds."""
    counts = {"one other project": Counter(), "all other projects": Counter(), "all": Counter()}
    for number, project in enumerate(projects):
        others = projects[number + 1 :] + projects[:number]
        known = {source_name(x["name"]) for x in lmkiln.extract(project / old)} - {None}
        for tally, added in zip(counts.values(), [others[:1], others, [project]], strict=True):
            index = folder / project.name
            tally["size"] += model.index([x / old for x in added], index)["functions"]
            for found in model.search(project / new, index, top_k=1):
                name, nearest = source_name(found["name"]), found["top"][0]
                is_same = name == source_name(nearest["name"])
                if added == [project] and name in known:
                    tally.update(queries=1, matched=found["matched"], right=is_same)
                    tally.update(matched_right=found["matched"] and is_same)
                elif added != [project] and not is_same:  # Both may have the C runtime's code.
                    tally.update(queries=1, matched=found["matched"], high=nearest["score"] > 0.8)
    present = counts.pop("all")
    rows = [
        [name, f"{x['size'] // len(projects):,}", f"{x['queries']:,}"]
        + [rate(x[key], x["queries"]) for key in ("matched", "high")]
        for name, x in counts.items()
    ]
    harness.print_table(["Index", "Functions", "Queries", "False matches", "Over 0.8"], rows)
    row = [
        f"{present['size'] // len(projects):,}",
        f"{present['queries']:,}",
        rate(present["queries"] - present["matched"], present["queries"]),
        rate(present["right"] - present["matched_right"], present["right"]),
        rate(present["right"], present["queries"]),
        rate(present["matched_right"], present["matched"]),
    ]
    header = ["Functions", "Queries", "No match", "…of the right nearest", "Nearest is right"]
    harness.print_table([*header, "A match is right"], [row])


def diff(model: lmkiln.LanguageModel, projects: list[Path], old: str, new: str, folder: Path):
    """The names of the old executables are recovered for stripped copies of each build."""
    rows = []
    for build in (old, new):
        tallies = {"none": Counter(), "model": Counter()}
        for binary in (x for project in projects for x in sorted((project / build).iterdir())):
            if binary.suffix == ".a":
                continue
            subprocess.run(["strip", binary, "-o", folder / "stripped"], check=True)
            named = binary.parents[1] / old / binary.name
            known = {source_name(x["name"]) for x in lmkiln.extract(named, min_instructions=1)}
            truth = {
                x["address"]: name
                for x in lmkiln.extract(binary, min_instructions=1)
                if (name := source_name(x["name"])) and name in known
            }
            for tally, differ in zip(tallies.values(), [lmkiln, model], strict=True):
                for x in differ.diff(named, folder / "stripped"):
                    if x["paired_by"] not in (None, "name"):
                        is_right = truth.get(x["new"]["address"], "") == source_name(
                            x["old"]["name"]
                        )
                        tally.update(paired=1, right=is_right, changed=x["status"] == "changed")
                    tally["wanted"] -= x["paired_by"] == "name"  # It is exported.
                tally["wanted"] += len(truth)
        rows += [
            [
                f"{old}, {build} stripped",
                name,
                f"{x['wanted']:,}",
                rate(x["right"], x["wanted"]),
                rate(x["right"], x["paired"]),
                f"{x['changed']:,}",
            ]
            for name, x in tallies.items()
        ]
    harness.print_table(["Binaries", "Model", "Functions", "Recall", "Precision", "Changed"], rows)


def rate(count: int, total: int) -> str:
    """With its standard error."""
    fraction = count / max(1, total)
    return f"{fraction:.3f} ± {(fraction * (1 - fraction) / max(1, total)) ** 0.5:.3f}"


def main() -> None:
    parts = {part.__name__: part for part in (search, diff)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("projects", type=Path)
    parser.add_argument("--old", default="gcc-O0", help="the build that is known")
    parser.add_argument("--new", default="gcc-O2", help="the build that is looked up")
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    logging.getLogger("lmkiln").setLevel(logging.WARNING)
    model, projects = lmkiln.load(arguments.model), sorted(arguments.projects.iterdir())
    for name in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](model, projects, arguments.old, arguments.new, Path(folder))


if __name__ == "__main__":
    main()
