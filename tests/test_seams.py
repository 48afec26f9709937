"""Only objectives/ knows the objectives apart, and only models/ the families."""

import ast
from pathlib import Path

import pytest

import lmkiln
from lmkiln.models.table import FAMILIES
from lmkiln.objectives.table import OBJECTIVES

PACKAGE = Path(lmkiln.__file__).parent
OBJECTIVE_MODULES = {entry.objective.partition(":")[0] for entry in OBJECTIVES.values()}
OBJECTIVE_MODULES |= {entry.settings.partition(":")[0] for entry in OBJECTIVES.values()}
OBJECTIVE_MODULES -= {"lmkiln.config.recipe"}
FAMILY_MODULES = {family.config.__module__ for family in FAMILIES.values()}


def branches(source, names, modules):
    """The lines that test for one of `names`, look one up, or import one of `modules`."""
    lines = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=module, names=imported):
                if {module, *(f"{module}.{x.name}" for x in imported)} & modules:
                    lines.add(node.lineno)
                continue
            case ast.Compare() | ast.MatchValue() | ast.Set() | ast.Tuple() | ast.List():
                parts = list(ast.iter_child_nodes(node))
            case ast.Dict(keys=parts):
                pass
            case ast.Subscript(slice=key):
                parts = [key]
            case _:
                continue
        lines |= {x.lineno for x in parts if isinstance(x, ast.Constant) and x.value in names}
    return sorted(lines)


def found_outside(owner, names, modules):
    return [
        f"{path.relative_to(PACKAGE)}:{line}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if path.relative_to(PACKAGE).parts[0] not in (owner, "compat")
        for line in branches(path.read_text(encoding="utf-8"), names, modules)
    ]


def test_nothing_outside_objectives_branches_on_one():
    assert found_outside("objectives", set(OBJECTIVES), OBJECTIVE_MODULES) == []


def test_nothing_outside_models_branches_on_a_family():
    assert found_outside("models", set(FAMILIES), FAMILY_MODULES) == []


@pytest.mark.parametrize(
    "source",
    [
        'if config.model_type == "t5": pass',
        'x = name in ("t5", "other")',
        'x = {"t5": 1}[name]',
        'match name:\n case "t5": pass',
        "from lmkiln.models.t5 import T5Config",
        "from lmkiln.models import t5",
    ],
)
def test_the_search_finds_each_way_to_branch(source):
    assert branches(source, set(FAMILIES), FAMILY_MODULES)
