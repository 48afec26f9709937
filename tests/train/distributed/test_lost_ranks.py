"""A rank that stops, hangs or cannot write ends the job with its name, and the run resumes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

FLAGS = "--steps=40", "--context=16", "--batch-size=4", "--save-every=10", "--device=cpu"
SETTINGS = "--set=model.width=32", "--set=schedule.name=linear", "--set=train.timeout=6"

# Rank 1 does this in the fifteenth step, or as it writes its part of the second checkpoint.
FAULTY_RANK = """
import errno, os, signal, time

def fault():
    {fault}

if os.environ.get("RANK") == "1":
    from lmkiln.train import loop
    from lmkiln.train.checkpoint import saver

    step, write = loop.Loop._step, saver.write_tensors

    def faulty_step(self, span):
        if {place!r} == "step" and self.progress.step == 14:
            fault()
        return step(self, span)

    def faulty_write(path, tensors):
        if {place!r} == "save" and "step-20" in str(path):
            fault()
        write(path, tensors)

    loop.Loop._step, saver.write_tensors = faulty_step, faulty_write
"""
STOP, HANG = "os.kill(os.getpid(), signal.SIGSTOP)", "time.sleep(1000)"
FULL_DISK = "raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))"


@pytest.fixture
def arguments(corpus, tmp_path):
    return corpus, "--out", tmp_path / "run", *FLAGS, *SETTINGS


@pytest.fixture
def faulty(tmp_path):
    def environment(fault, place):
        (tmp_path / "sitecustomize.py").write_text(FAULTY_RANK.format(fault=fault, place=place))
        paths = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {"PYTHONPATH": os.pathsep.join(paths)}

    return environment


@pytest.mark.parametrize(
    ("fault", "place", "cause"),
    [
        (STOP, "save", "no progress for 6 s"),
        (HANG, "step", "no progress for 6 s"),
        (HANG, "save", "no progress for 6 s"),
        (FULL_DISK, "save", "No space left"),
    ],
    ids=["stopped in a save", "hung in a step", "hung in a save", "failed write"],
)
def test_the_job_ends_with_the_ranks_name_and_resumes(
    process, command, arguments, faulty, fault, place, cause, monkeypatch, capfd
):
    layout = "--devices=2", f"--set=train.shard={json.dumps(place == 'save')}"  # So that it writes.
    env = faulty(fault, place)
    if fault == STOP:  # The launcher itself sees that a rank has stopped, if it is its child.
        shown = process("train", *arguments, *layout, status=2, env=env).stderr
    else:
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONPATH", env["PYTHONPATH"])
            shown = command("train", *arguments, *layout, status=2).stderr + capfd.readouterr().err
    assert "Traceback" not in shown
    (error,) = (line for line in shown.splitlines() if line.startswith("Error"))
    assert error.startswith("Error: Rank 1")
    assert cause in error
    assert json.loads(command("train", *arguments, "--json").stdout)["resumed_from"] == 10


@pytest.mark.parametrize("fault", [STOP, "os._exit(1)"], ids=["stopped", "dead"])
def test_ranks_that_another_launcher_started_name_the_lost_one(
    forked_python, arguments, faulty, fault
):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    env = (
        os.environ | meeting | faulty(fault, "step") | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    )
    words = [sys.executable, "-m", "lmkiln", "train", *map(str, arguments)]
    ranks = [
        popen(words, env=env | {"RANK": rank}, stderr=subprocess.PIPE, encoding="utf-8")
        for rank, popen in {"0": subprocess.Popen, "1": forked_python}.items()
    ]
    try:
        shown = ranks[0].communicate(timeout=120)[1]
    finally:
        for rank in ranks:
            with rank:
                rank.kill()
    assert ranks[0].returncode == 2, shown
    assert f"Error: Rank 1 on {socket.gethostname()} has" in shown


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_ctrl_z_suspends_every_rank_for_as_long_as_the_user_likes(start, past, arguments, tmp_path):
    launcher = start(*arguments, "--devices=2", ready=past(tmp_path / "run", 2))
    ranks = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    launcher.send_signal(signal.SIGTSTP)
    time.sleep(7)  # Longer than the timeout.
    states = [Path(f"/proc/{pid}/stat").read_text().split()[2] for pid in [launcher.pid, *ranks]]
    launcher.send_signal(signal.SIGCONT)
    shown = launcher.communicate(timeout=120)[1]
    assert states == ["T"] * 3
    assert launcher.returncode == 0, shown
