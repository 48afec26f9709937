"""`lmkiln.Trainer` under torchrun, against itself in one process."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lmkiln

PROGRAM = Path(__file__).with_name("rank_program.py")


def run(folder, kind, ranks):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]
    words = [sys.executable, *torchrun, PROGRAM, folder, kind]
    env = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    result = subprocess.run(words, capture_output=True, text=True, timeout=300, env=env)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def one(tmp_path_factory, kind, need):
    folder = tmp_path_factory.mktemp("one")
    runpy.run_path(str(PROGRAM))["main"](folder, kind)
    return folder


@pytest.fixture(scope="module")
def several(tmp_path_factory, kind, need):
    need(ranks := 3 if kind == "cpu" or torch.cuda.device_count() > 2 else 2)
    return run(tmp_path_factory.mktemp("several"), kind, ranks)


@pytest.mark.parametrize(
    "name",
    [
        *("adamw", "adamw-sharded", "muon", "muon-sharded", "stream", "memory", "stopped"),
        *("mingpt.run", "masked", "masked-sharded", "two-means", "two-means-sharded"),
        "wrapped",
    ],
)
def test_ranks_agree_with_one_process(one, several, column, name):
    assert len(column(one / name)) == {"stopped": 3, "mingpt.run": 10}.get(name, 9)
    for what in ("loss", "val_loss", "gradient_norm", "tokens"):
        assert column(several / name, what) == pytest.approx(column(one / name, what), abs=1e-4)
    weights = [load_file(folder / name / "model/model.safetensors") for folder in (one, several)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_streams_of_uneven_length_hang_nothing_and_lose_nothing(several):
    summary = json.loads((several / "uneven/summary.json").read_text())
    assert (summary["tokens"], summary["epochs"]) == (3 * 17, 3)


@pytest.mark.parametrize(("name", "rows"), [("alike", 7), ("said-own", 17)])
def test_own_streams_that_begin_alike_lose_no_row(several, name, rows):
    ranks = len(list((several / name).glob("left-*")))
    summary = json.loads((several / name / "summary.json").read_text())
    assert ranks > 1
    assert summary["tokens"] == 3 * ranks * rows


def test_own_streams_resumed_on_fewer_ranks_are_refused_for_that(several, tmp_path, kind):
    program = runpy.run_path(str(PROGRAM))
    shutil.copytree(several / "alike", tmp_path / "run")
    settings = {"train.device": kind}
    config = lmkiln.TrainConfig(out=tmp_path / "run", epochs=4, batch_size=8, lr=0.02, set=settings)
    stream = program["Stream"](program["ROWS"][:7])
    trainer = lmkiln.Trainer(program["Network"](), stream, None, config, collate=program["pad"])
    with pytest.raises(lmkiln.UserError, match=r"begun on \d ranks, each with a stream of its own"):
        trainer.fit()


def test_streams_that_differ_too_late_to_know_are_refused(several):
    assert 'streams="per_rank"' in (several / "unknown-1").read_text()


def test_every_sharded_rank_is_left_with_the_best_weights(several):
    summary = json.loads((several / "overfits/summary.json").read_text())
    assert summary["best_step"] < summary["steps"]
    best = load_file(several / "overfits/model/model.safetensors")
    left = torch.load(several / "overfits/left-1.pt", map_location="cpu")
    torch.testing.assert_close(dict(left), best, atol=0, rtol=0)


def test_ranks_with_different_datasets_are_refused(several):
    assert "disagree on the training set" in (several / "refused-1").read_text()
    assert not (several / "split").exists()


def test_sharded_ranks_scale_an_fp16_loss_together(one, several, column):
    assert column(several / "fp16")[0] == pytest.approx(column(one / "adamw")[0], rel=0.01)
    assert column(several / "fp16", "val_loss")[-1] < column(several / "fp16")[0]


def test_sharded_ranks_out_of_memory_record_the_half_to_resume_with(several):
    assert tomllib.loads((several / "tight/config.toml").read_text())["train"]["micro_batch"] == 2
