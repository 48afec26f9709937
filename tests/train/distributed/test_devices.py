"""`lmkiln train` in several processes."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import lmkiln

FLAGS = {"steps": 12, "context": 16, "batch_size": 7, "save_every": 4, "precision": "fp32"}
OVERRIDES = {"model.width": 32, "train.validations": 3, "checkpoint.keep": 9, "data.held_out": 0.04}
SHARDED = {"train.shard": True, "train.activation_checkpointing": True}
HYBRID = {"train.shard": True, "train.shard_size": 2, "train.activation_checkpointing": 0.5}


@pytest.fixture(scope="module")
def train(corpus, kind, need):
    def run(out, devices=1, overrides=None, **flags):
        need(devices)
        overrides = OVERRIDES | {"train.device": kind} | (overrides or {})
        return lmkiln.pretrain(
            corpus, out=out, devices=devices, set=overrides, **FLAGS | flags
        ).path

    return run


@pytest.fixture
def arguments(corpus, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in FLAGS.items()]
    overrides = [f"--set={key}={value}" for key, value in OVERRIDES.items()]
    return [corpus, "--out", tmp_path / "run", *flags, *overrides, "--set=train.device=cpu"]


@pytest.fixture(scope="module")
def one(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("one"))


@pytest.fixture(scope="module")
def two_sharded(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("two"), 2, SHARDED)


@pytest.fixture
def agree(column):
    def check(run, expected):
        for what in ("step", "tokens", "loss", "val_loss"):
            assert column(run, what) == pytest.approx(column(expected, what), abs=1e-4)
        weights = [load_file(folder / "model/model.safetensors") for folder in (run, expected)]
        torch.testing.assert_close(*weights, atol=1e-3, rtol=0)

    return check


def cut_back(run, copy, step):
    """As if the run had been killed just after that checkpoint."""
    shutil.copytree(run, copy)
    (copy / "summary.json").unlink()
    for path in copy.glob("checkpoints/step-*"):
        if int(path.name.removeprefix("step-")) > step:
            shutil.rmtree(path)
    return copy


def test_two_sharded_ranks_agree_with_one_and_each_holds_half(one, two_sharded, agree):
    agree(two_sharded, one)
    whole = (one / "checkpoints/step-12/rank-0.safetensors").stat().st_size
    halves = [path.stat().st_size for path in two_sharded.glob("checkpoints/step-12/rank-*")]
    assert halves == pytest.approx([whole / 2] * 2, rel=0.05)


@pytest.mark.parametrize(("devices", "overrides"), [(1, {}), (3, {}), (3, SHARDED)])
def test_a_run_of_two_ranks_resumes_on_other_numbers(
    train, one, two_sharded, agree, tmp_path, devices, overrides
):
    run = train(cut_back(two_sharded, tmp_path / "run", 4), devices, overrides)
    assert json.loads((run / "summary.json").read_text())["resumed_from"] == 4
    agree(run, one)


def test_two_copies_of_two_shards_agree_with_one_and_resume_as_three_shards(
    train, one, agree, tmp_path
):
    run = train(tmp_path / "hybrid", 4, HYBRID | {"train.micro_batch": 1})
    agree(run, one)
    whole = (one / "checkpoints/step-12/rank-0.safetensors").stat().st_size
    saved = sum(path.stat().st_size for path in run.glob("checkpoints/step-12/rank-*"))
    assert saved == pytest.approx(whole, rel=0.05)
    agree(train(cut_back(run, tmp_path / "run", 8), 3, {"train.shard": True}), one)


def test_in_bf16_shards_keep_fp32_weights_and_follow_one_process(train, column, tmp_path):
    runs = [
        train(tmp_path / name, devices, overrides, precision="bf16", steps=10)
        for name, devices, overrides in [("one", 1, {}), ("two", 2, {"train.shard": True})]
    ]
    assert column(runs[1])[0] == pytest.approx(column(runs[0])[0], rel=1e-3)
    assert column(runs[1]) == pytest.approx(column(runs[0]), rel=2e-2)  # As for bf16's kernels.
    shard = load_file(runs[1] / "checkpoints/step-10/rank-1.safetensors")
    assert {tensor.dtype for tensor in shard.values()} == {torch.float32}


def test_a_tied_gpt2_of_one_process_resumes_sharded(train, agree, tmp_path):
    # The keys' bias has no gradient but rounding errors, which a tiny eps would make into steps.
    overrides = {"model.family": "gpt2", "optimizer.name": "adamw", "optimizer.eps": 1e-5}
    whole = train(tmp_path / "whole", 1, overrides)
    run = train(cut_back(whole, tmp_path / "run", 4), 2, overrides | SHARDED)
    assert json.loads((run / "summary.json").read_text())["resumed_from"] == 4
    assert len(list(run.glob("checkpoints/step-12/rank-*"))) == 2
    agree(run, whole)


def children(process):
    listed = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, check=True)
    return [int(word) for word in listed.stdout.split()]


def test_however_three_ranks_are_stopped_all_end_and_resume_to_the_bit(
    command, start, past, arguments, outcome, column, tmp_path
):
    run = tmp_path / "run"
    arguments = [
        *(word for word in arguments if word not in ("--steps=12", "--save-every=4")),
        "--steps=60",
        "--save-every=10",
        "--devices=3",
        "--dropout=0.1",
    ]
    command("train", *arguments)
    expected = outcome(run.rename(tmp_path / "whole"))

    # Reading standard error to its end waits for every rank, since they all hold it open.
    process = start(*arguments, ready=past(run, 5))
    process.send_signal(signal.SIGUSR1)
    shown = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGUSR1, shown
    assert shown.count(f"Stopped and saved at step {len(column(run))}.") == 1

    process = start(*arguments, ready=past(run, 22))
    os.kill(children(process)[1], signal.SIGKILL)
    shown = process.communicate(timeout=60)[1]
    assert process.returncode == 2
    assert "Rank 1 was ended by SIGKILL" in shown
    assert "Traceback" not in shown
    assert "Warning" not in shown

    process = start(*arguments, ready=past(run, 42))
    process.kill()
    process.communicate(timeout=60)
    assert not (run / "summary.json").exists()

    assert json.loads(command("train", *arguments, "--json").stdout)["resumed_from"] >= 30
    assert outcome(run) == expected


SHORT_OF_MEMORY = """
import os

if os.environ.get("RANK") == "1":
    import torch

    def check(module, inputs):
        if hasattr(module, "backbone") and inputs[0].rows > 2:
            raise torch.OutOfMemoryError("out of memory")

    torch.nn.modules.module.register_module_forward_pre_hook(check)
"""


def test_sharded_ranks_start_again_with_smaller_micro_batches(
    command, arguments, one, agree, tmp_path, monkeypatch, capfd
):
    (tmp_path / "sitecustomize.py").write_text(SHORT_OF_MEMORY)
    flags = ["--devices=2", "--set=train.shard=true"]
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = command("train", *arguments, *flags)
    assert "Traceback" not in capfd.readouterr().err
    assert "Starting again with micro-batches of 2" in result.stderr
    agree(tmp_path / "run", one)


def test_a_mistake_found_in_a_rank_is_told_once(process, tmp_path):
    (tmp_path / "a.jsonl").write_text("{")
    flags = ["--out", "run", "--devices", 2, "--set", "train.device=cpu"]
    result = process("train", "a.jsonl", *flags, status=2, cwd=tmp_path)
    assert result.stderr.count("a.jsonl, line 1") == 1
    assert not (tmp_path / "run").exists()


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable and to nothing else."""
    names = [f"lmkiln-{os.getpid()}-{n}" for n in (1, 2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("Network namespaces cannot be made here.")
    steps = [
        f"netns add {names[1]}",
        f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}",
    ]
    for n, name in enumerate(names, start=1):
        steps += [f"-n {name} addr add 192.0.2.{n}/24 dev cable"]
        steps += [f"-n {name} link set {link} up" for link in ("lo", "cable")]
    try:
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_two_hosts_with_caches_of_their_own_agree_with_one_process(
    hosts, arguments, one, agree, tmp_path
):
    """The hosts' names do not resolve to their addresses, so lmkiln must find the interface."""
    processes = []
    for n, name in enumerate(hosts):
        place = ["--nnodes=2", f"--node-rank={n}", "--master-addr=192.0.2.1", "--master-port=29500"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", *place, "-m", "lmkiln", "train"]
        env = {
            "OMP_NUM_THREADS": "1",
            "LMKILN_CACHE": str(tmp_path / name),
        }
        words = ["ip", "netns", "exec", name, *torchrun, *arguments, "--json"]
        processes.append(subprocess.Popen(words, env=os.environ | env, stdout=subprocess.PIPE))
    try:
        printed = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [0, 0]
    assert (json.loads(printed[0])["steps"], printed[1]) == (12, b"")
    agree(tmp_path / "run", one)
