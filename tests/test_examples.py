import re
import runpy
import sys
from pathlib import Path

import pytest


@pytest.fixture
def score(monkeypatch, capsys):
    """Runs an example, and returns the number that it prints first."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")
        return float(re.search(r": ([\d.]+)", capsys.readouterr().out)[1])

    return run


def test_the_adder_gets_unseen_sums_right(score):
    assert score("adder.py") >= 0.99


def test_the_character_gpt_learns(score, prose, tmp_path):
    (tmp_path / "a.txt").write_text(prose(500), encoding="utf-8")
    assert (
        score("character_gpt.py", tmp_path / "a.txt", "--steps", 100, "--out", tmp_path / "run") < 1
    )


def test_the_perceptron_separates_the_spirals(score):
    assert score("spirals.py", "--steps", 400) < 0.1
