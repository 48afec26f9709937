"""Prints settings.md, from the settings' own types, defaults and docstrings."""

import dataclasses
import json
from typing import Any

from lmkiln.config import values
from lmkiln.config.recipe import SECTIONS
from lmkiln.models.table import FAMILIES
from lmkiln.objectives.table import OBJECTIVES, settings_class
from lmkiln.readers.formats.table import FORMATS

CHOICES = {"task.name": OBJECTIVES, "model.family": FAMILIES, "data.format": FORMATS}
OPENING = """\
# Settings

<!-- `make docs` writes this page from the code. -->

Each layer overrides the one before: the built-in recipe of `task.name`, the recipe or TOML file
given as `--recipe`, the flags, then `--set section.key=value`. In Python, that is
`set={"section.key": value}`. A run's `config.toml` is itself a recipe, and repeats the run.

The defaults are those of the recipe `causal`, whose budget is 10 minutes. Where a setting has none,
and its meaning does not say otherwise, the [sizing rule](sizing.md) chooses it.
"""


def row(section: str, field: dataclasses.Field[Any], note: str = "") -> str:
    key, keyword = f"{section}.{field.name}", field.metadata["flag"]
    cells = [
        f"`{key}`",
        f"`{values.flag('no_' * (field.default is True) + keyword)}`" if keyword else "",
        " or ".join(CHOICES[key]) if key in CHOICES else values.meaning(field.type),
        "" if field.default in (None, ()) else f"`{json.dumps(field.default)}`",
        note + field.metadata["help"],
    ]
    return f"| {' | '.join(cells)} |"


def objectives_rows() -> list[str]:
    owners: dict[dataclasses.Field[Any], list[str]] = {}
    for name in OBJECTIVES:
        for field in dataclasses.fields(settings_class(name))[1:]:
            owners.setdefault(field, []).append(f"`{name}`")
    return [row("task", field, f"For {' and '.join(names)}. ") for field, names in owners.items()]


print(OPENING, end="")
for section, kind in SECTIONS.items():
    print(f"\n## {section}\n\n| Setting | Flag | Takes | Default | Meaning |\n{'|---' * 5}|")
    rows = [row(section, field) for field in dataclasses.fields(kind)]
    print(*rows, *(objectives_rows() if section == "task" else []), sep="\n")
