"""A format, a family or an objective is added by one file and one line in a table."""

import json
import math
import random
import re
import runpy
import sys
import types
from pathlib import Path
from unittest.mock import patch

import pytest

from lmkiln.cli import app
from lmkiln.models.table import FAMILIES
from lmkiln.objectives import table
from lmkiln.readers.formats.table import FORMATS

ROOT = Path(__file__).parents[1]


@pytest.fixture
def extended(monkeypatch):
    """Runs extension.py as a program, up to its call of the command line."""
    monkeypatch.setattr(app, "main", lambda: None)
    with patch.dict(FORMATS), patch.dict(FAMILIES), patch.dict(table.OBJECTIVES):
        names = runpy.run_path(str(ROOT / "tests/extension.py"), run_name="__main__")
        monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(**names))
        yield


def write_labelled(path, count, seed):
    """A text is labelled yes if it has the word kiln."""
    draw, words = random.Random(seed), ["clay", "glaze", "jug", "bowl", "wheel", "fire", "kiln"]
    texts = [draw.choices(words, k=draw.randint(3, 7)) for _ in range(count)]
    labels = ["yes" if "kiln" in text else "no" for text in texts]
    path.write_text(
        "".join(f"__label__{y} {' '.join(x)}\n" for x, y in zip(texts, labels, strict=True))
    )
    return labels


@pytest.mark.parametrize("family", ["bag", "bert", "qwen3"])
def test_a_new_objective_trains_on_new_and_old_families(extended, command, tmp_path, family):
    write_labelled(data := tmp_path / "train.ft", 1500, seed=0)
    flags = ["--recipe", "verdict", "--steps", 100, "--batch-size", 32, "--json"]
    for setting in (f"model.family={family}", "model.width=32", "task.smoothing=0.2"):
        flags += ["--set", setting]
    summary = json.loads(command("train", data, "--out", run := tmp_path / "run", *flags).stdout)
    assert summary["val_accuracy"] > 0.95
    least = -(0.9 * math.log(0.9) + 0.1 * math.log(0.1))  # What the smoothing leaves of the loss.
    assert least <= summary["val_loss"] < least + 0.1

    config = json.loads((run / "model/config.json").read_text())
    assert (config["model_type"], config["training_objective"]) == (family, "verdict")
    assert config["architectures"][0].endswith("ForSequenceClassification")
    wanted = write_labelled(tmp_path / "new.ft", 40, seed=1)
    found = command("predict", run, tmp_path / "new.ft").stdout.split()
    assert sum(x == y for x, y in zip(found, wanted, strict=True)) >= 37

    flags += ["--set", "task.smoothing=0.1"]
    assert "task.smoothing = 0.2" in command("train", data, "--out", run, *flags, status=2).stderr


def test_the_objective_of_the_contributors_guide_trains(command, corpus, tmp_path, monkeypatch):
    guide = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    new_file, table_line = re.findall(r"```python\n(.*?)```", guide, re.S)[:2]
    module = types.ModuleType("lmkiln.objectives.focal")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(new_file, vars(module))

    def first_loss(name, *flags):
        flags = ["--steps", 3, "--vocab", "char", "--out", tmp_path / name, *flags]
        command("train", corpus, *flags)
        return float((tmp_path / name / "metrics.csv").read_text().splitlines()[1].split(",")[4])

    with patch.dict(table.OBJECTIVES, eval(f"{{{table_line}}}", vars(table))):
        plain = first_loss("plain")
        focal = first_loss("focal", "--recipe", "focal", "--set", "task.gamma=3")
        assert command("generate", tmp_path / "focal", "--prompt", "The").stdout.startswith("The")
        sparse = ["--set", "tables.sparse=true", "--set", "tables.samples=8"]
        expected = first_loss("sampled", *sparse)
        found = first_loss("sampled-focal", "--recipe", "focal", "--set", "task.gamma=0", *sparse)
    assert found == pytest.approx(expected, rel=1e-4)
    assert focal == pytest.approx((1 - math.exp(-plain)) ** 3 * plain, rel=1e-3)  # A uniform guess.
