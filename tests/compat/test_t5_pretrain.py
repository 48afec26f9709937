"""The `t5-words` recipe, in the folders of the original's training script."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest

import lmkiln
from lmkiln.objectives.recipes import read_recipe
from lmkiln.planning.learning_rates import given_batch_size

TINY = "--steps=4", "--set=model.layers=1"


@pytest.fixture
def first_command(tmp_path, monkeypatch):
    """The manual's, with the files that it expects."""
    monkeypatch.chdir(tmp_path)
    words = tmp_path / "data/t5_train_data_words"
    words.mkdir(parents=True)
    (words / "part-00000").write_text("".join(f"{n}\n" for n in range(100, 140)))
    rows = ({"input": f"{n}#{n + 1}", "output": f"{n + 2}"} for n in range(100, 138))
    (tmp_path / "data/part-00000").write_text("\n".join(map(json.dumps, rows)))
    page = (Path(__file__).parents[2] / "docs/moving/t5-pretrain.md").read_text(encoding="utf-8")
    return shlex.split(re.search("^lmkiln (.*)", page, re.MULTILINE)[1])


def test_the_manuals_command_trains_and_keeps_every_checkpoint(first_command, command):
    assert "0.00% unknown" in command(*first_command, *TINY, "--save-every=1").stderr
    kept = sorted(path.name for path in Path("run/checkpoints").iterdir())
    assert kept == ["step-1", "step-2", "step-3", "step-4"]


def test_the_disk_estimate_counts_the_kept_checkpoints(first_command):
    options = {"recipe": "t5-words", "steps": 10**7, "save_every": 1, "out": "run"}
    with pytest.raises(lmkiln.UserError, match=r"checkpoint\.keep_periodic=false"):
        lmkiln.pretrain("data/part-00000", **options)


@pytest.mark.parametrize("name", ["data/vocab", "data/vocab/part-*"])
def test_a_missing_word_list_is_blamed_before_the_data(first_command, name):
    with pytest.raises(lmkiln.UserError, match=re.escape(f"--vocab {name}: no such file")):
        lmkiln.pretrain("data/*", recipe="t5-words", vocab=name, out="run", steps=1)


def test_the_batch_size_is_for_each_device():
    assert given_batch_size(read_recipe("t5-words", {}, {}), ranks=2) == 16


def test_a_run_that_the_recipe_gave_a_whole_batch_size_resumes(first_command, command):
    command(*first_command, *TINY, "--batch-size=8")
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("device_batch = 8\n", ""))
    command(*first_command, "--steps=5", TINY[1])
    assert tomllib.loads(config.read_text())["train"]["batch_size"] == 8
    assert json.loads(Path("run/summary.json").read_text())["resumed_from"] == 4
