"""`lmkiln sweep`, with its real processes."""

import csv
import json
import os
import shlex
import signal
import statistics
import sys
import time
from xml.etree import ElementTree

import pytest

import lmkiln
from lmkiln.errors import UserError
from lmkiln.sweeps import halving
from lmkiln.sweeps.grid import combinations, parse_grid
from lmkiln.sweeps.schedule import _shares

FLAGS = ["--steps", 24, "--context", 16, "--batch-size", 4, "--precision", "fp32"]
FLAGS += ["--set", "data.held_out=0.04"]  # Or validation would be most of each run.
GRID = ["--grid", "lr=1e-5,0.02,1e6", "--grid", "model.width=32,64", "--seeds", 2]


@pytest.fixture(scope="module")
def swept(tmp_path_factory, corpus, command):
    out = tmp_path_factory.mktemp("swept") / "sweep"
    done = command("sweep", corpus, "--out", out, *FLAGS, *GRID, "--jobs", 2, "--json")
    return out, list(map(json.loads, done.stdout.splitlines())), done.stderr


def test_combinations_are_ranked_by_their_runs_own_scores_and_share_their_tokens(swept):
    out, rows, messages = swept
    assert [row["settings"]["lr"] for row in rows] == [0.02, 0.02, 1e-5, 1e-5, 1e6, 1e6]
    assert [(row["status"], row["mean"]) for row in rows[4:]] == [("diverged", None)] * 2
    summaries = []
    for row in rows[:4]:
        own = [json.loads((out / run / "summary.json").read_text()) for run in row["runs"]]
        losses = [summary["val_loss"] for summary in own]
        assert (row["mean"], row["std"]) == (statistics.fmean(losses), statistics.stdev(losses))
        assert row["std"] > 0
        summaries += own
    assert len({summary["val_tokens"] for summary in summaries}) == 1
    assert len({path.read_bytes() for path in out.glob("*/vocabulary/tokenizer.json")}) == 1
    assert rows[0]["at_edge"] == ["model.width"]
    assert "the noise" in messages


def test_the_winners_command_trains_it_on_a_larger_budget(swept, command):
    _, (winner, *_), _ = swept
    summary = json.loads(command(*shlex.split(winner["command"])[1:], "--json").stdout)
    with open(f"{summary['model']}/config.json") as stream:
        assert json.load(stream)["hidden_size"] == winner["settings"]["model.width"]
    assert summary["steps"] == 4 * 24
    assert summary["val_loss"] < winner["mean"]


def test_it_leaves_its_table_and_figures_and_a_plain_folder_gets_the_same(swept, tmp_path):
    out, rows, _ = swept
    table = list(csv.DictReader((out / "ranking.csv").read_text().splitlines()))
    assert [float(line["loss"]) for line in table[:4]] == pytest.approx(
        [x["mean"] for x in rows[:4]]
    )
    assert (out / "ranking.md").read_text().count("\n|") == 7
    for axis in ("steps", "tokens", "flops", "seconds"):
        figure = ElementTree.parse(out / f"figures/training-{axis}.svg")
        assert len(figure.findall(".//{*}polygon")) == 4
    for run in out.glob("*seed*"):
        (tmp_path / run.name).symlink_to(run)
    assert lmkiln.report(tmp_path) == tmp_path / "report.html"
    plain = list(csv.DictReader((tmp_path / "ranking.csv").read_text().splitlines()))
    assert [(x["optimizer.lr"], x["loss"], x["std"]) for x in plain[:4]] == [
        (x["lr"], x["loss"], x["std"]) for x in table[:4]
    ]


def test_a_finished_sweep_trains_nothing_and_refuses_other_settings(swept, corpus, command):
    out, rows, _ = swept
    done = command("sweep", corpus, "--out", out, *FLAGS, *GRID, "--json")
    assert list(map(json.loads, done.stdout.splitlines())) == rows
    assert "validation loss" not in done.stderr
    refused = command("sweep", corpus, "--out", out, *FLAGS, *GRID, "--dropout", 0.1, status=2)
    assert "model.dropout" in refused.stderr
    assert "not a run" in command("train", corpus, "--out", out, status=2).stderr


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_halving_resumes_and_its_winner_is_the_run_that_train_gives(
    corpus, tmp_path, command, past, column, forked_python, monkeypatch, ending
):
    # A sweep's worker takes every core, and would spin for those that other tests are using.
    env = os.environ | {"OMP_WAIT_POLICY": "passive"}
    monkeypatch.setattr("lmkiln.ops.machine.host.cores", lambda: 1)
    out, flags = tmp_path / "sweep", ["--steps", 80, *FLAGS[2:], "--set", "model.width=32"]
    grid = ["--grid", "lr=1e-6,1e-5,1e-4,0.003,0.01", "--halving", "--jobs", 1]
    words = ["sweep", corpus, "--out", out, *flags, *grid]
    is_under_way = past(out / "lr=0.003,seed=0", 24)
    with forked_python([sys.executable, "-m", "lmkiln", *map(str, words)], env=env) as process:
        while process.poll() is None and not is_under_way():
            time.sleep(0.001)
        process.send_signal(ending)
    assert process.returncode == (143 if ending == signal.SIGTERM else -9)
    while lmkiln.status(out / "lr=0.003,seed=0")["status"] == "running":
        time.sleep(0.01)
    rows = list(map(json.loads, command(*words, "--json").stdout.splitlines()))
    assert [row["done"] for row in rows] == [1, 1, 0.5, 0.25, 0.25]
    assert [row["settings"]["lr"] for row in rows] == [0.01, 0.003, 1e-4, 1e-5, 1e-6]
    assert (rows[0]["at_edge"], rows[0]["beyond_noise"]) == (["lr"], None)
    if ending == signal.SIGKILL:
        return
    wider = command(*words, "--grid", "lr=0.02,1e-7,1e-8,1e-9", "--json").stdout.splitlines()
    assert json.loads(wider[0])["settings"] == {"lr": 0.02}
    command("train", corpus, "--out", tmp_path / "alone", *flags, "--lr", 0.01)
    assert column(out / "lr=0.01,seed=0") == pytest.approx(column(tmp_path / "alone"), rel=1e-3)


def test_values_are_read_as_people_type_them():
    grid = parse_grid(["lr = .1, 1e-2,", "optimizer.name=muon,adamw", "x=[0.9,0.95],[0.8,0.9]"])
    assert grid == {
        "lr": [0.1, 0.01],
        "optimizer.name": ["muon", "adamw"],
        "x": [[0.9, 0.95], [0.8, 0.9]],
    }
    names = [x.run_name(0) for x in combinations({"--from": ["../A", "../a", "../a"]}, 1)]
    assert len({name.lower() for name in names}) == 2 == len(names)
    assert not any("/" in name for name in names)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--grid", "lr"], "KEY=A,B"),
        (["--grid", "learning_rate=1,2"], 'mean "optimizer.lr"'),
        (["--grid", "lr=0.1,-1"], "not -1"),
        (["--grid", "seed=1,2"], "--seeds"),
        (["--grid", "lr=1", "--grid", "optimizer.lr=2"], "two names"),
        (["--seeds", 10**6], "1,000,000 runs"),
        (["--set", "data.held_out=0"], "by validation"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(corpus, tmp_path, command, words, message):
    refused = command("sweep", corpus, "--out", tmp_path / "out", *FLAGS, *words, status=2)
    assert message in refused.stderr
    assert not (tmp_path / "out").exists()


def test_halving_keeps_two_and_a_failed_seed_counts_against_its_combination():
    assert [halving.rungs(n) for n in (2, 3, 8)] == [[], [0.5], [0.25, 0.5]]
    assert halving.survivors([[3, 3], [1, None], [2, 5], [4, 4], [9, 9]]) == [0, 2, 3]


def test_each_worker_has_gpus_and_cores_of_its_own():
    shares = _shares(jobs=2, devices=2, cores=16, gpus=["4", "5", "6", "7"])
    assert [list(share.values()) for share in shares] == [["4", "4,5"], ["4", "6,7"]]


@pytest.mark.parametrize(
    ("name", "own"),
    [("teams.csv", "rank,team\n1,Leeds\n"), ("teams.md", "| rank | team |\n| --- | --- |\n")],
)
def test_a_table_replaces_an_earlier_one_but_not_a_users_own_ranking(swept, tmp_path, name, own):
    target = tmp_path / name
    first = lmkiln.report(swept[0], out=target).read_text()
    assert lmkiln.report(swept[0], out=target).read_text() == first
    target.write_text(own)
    with pytest.raises(UserError, match="is not a report"):
        lmkiln.report(swept[0], out=target)
    assert target.read_text() == own
