"""Prints settings.md, from the settings' own types, defaults and docstrings."""

import ast
import dataclasses
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from lmkiln import settings
from lmkiln.pipeline.layers import FLAGS, ReadingFlags
from lmkiln.pipeline.recipe import Recipe

OPENING = """\
# Settings

<!-- `make docs` writes this page from the code. -->

Each layer overrides the one before: the built-in recipe of `task.name`, the recipe or TOML file
given as `--recipe`, the flags, then `--set section.key=value`. In Python, that is
`set={"section.key": value}`. A run's `config.toml` is itself a recipe, and repeats the run.

The defaults are those of the recipe `causal`, whose budget is 10 minutes. Where a setting has none,
and its meaning does not say otherwise, the [sizing rule](sizing.md) chooses it.
"""


def descriptions(section: type) -> Iterator[tuple[str, str]]:
    for kind in filter(dataclasses.is_dataclass, section.__mro__):
        (definition,) = ast.parse(inspect.getsource(kind)).body
        for first, second in pairwise(definition.body):
            if isinstance(first, ast.AnnAssign) and isinstance(second, ast.Expr):
                yield first.target.id, second.value.value


def row(key: str, field: dataclasses.Field[Any], description: str) -> str:
    flags = {f"data.{name}": name for name in ReadingFlags.__optional_keys__ - {"header"}}
    flag = (flags | {key: name for name, key in FLAGS.items()}).get(key)
    cells = [
        f"`{key}`",
        f"`{settings.flag(flag)}`" if flag else "",
        settings.meaning(field.type),
        "" if field.default in (None, ()) else f"`{json.dumps(field.default)}`",
        description,
    ]
    return f"| {' | '.join(cells)} |"


print(OPENING, end="")
for section in dataclasses.fields(Recipe):
    print(f"\n## {section.name}\n\n| Setting | Flag | Takes | Default | Meaning |\n{'|---' * 5}|")
    described = dict(descriptions(section.type))
    for field in dataclasses.fields(section.type):
        print(row(f"{section.name}.{field.name}", field, described[field.name]))
