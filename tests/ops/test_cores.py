import itertools
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import lmkiln
from lmkiln.ops.machine import cores, native

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells of waiting.")


@pytest.fixture
def machine(monkeypatch):
    """Two threads on two processors, until the test says otherwise."""
    before = torch.get_num_threads()

    def set_up(threads, processors):
        torch.set_num_threads(threads)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(processors)))

    for name in "OMP_WAIT_POLICY", "GOMP_SPINCOUNT":
        monkeypatch.delenv(name, raising=False)
    set_up(2, 2)
    yield set_up
    torch.set_num_threads(before)


@pytest.fixture
def other_processes():
    """Two busy programs, on the one processor that this thread may use."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    programs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    yield
    for program in programs:
        program.kill()
        program.wait()
    os.sched_setaffinity(0, allowed)


@pytest.fixture(autouse=True)
def watch(monkeypatch):
    monkeypatch.setattr(cores, "watch", fresh := cores._Watch())
    assert soon(lambda: not leaders())
    yield fresh
    fresh.close()
    assert not leaders()


@pytest.fixture
def long_waits(monkeypatch):
    seconds = itertools.count(step=10**6)
    monkeypatch.setattr(cores, "_INTERVAL_SECONDS", 1e-9)
    monkeypatch.setattr(cores, "_LEASE_SECONDS", 600)
    monkeypatch.setattr(cores, "_waits", lambda: {"a thread": next(seconds)})


def leaders():
    return sum(thread.name == "lmkiln-spare" for thread in threading.enumerate())


def soon(condition):
    deadline = time.monotonic() + 30
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return met


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="The kernel keeps no count.")
def test_a_run_beside_other_processes_starts_a_team_that_later_ends(
    other_processes, machine, monkeypatch
):
    monkeypatch.setattr(cores, "_LEASE_SECONDS", 0.5)
    torch.ones(2**17)  # Its own team.
    before, deadline = set(os.listdir("/proc/self/task")), time.monotonic() + 30

    def has_spare_team():
        python = {str(thread.native_id) for thread in threading.enumerate()}
        return bool(leaders() and set(os.listdir("/proc/self/task")) - before - python)

    class Watcher(lmkiln.Callback):
        def after_step(self, progress):
            self.seen = has_spare_team()
            progress.stop = self.seen or time.monotonic() > deadline

    data, watcher = [(torch.ones(2), torch.ones(1))] * 8, Watcher()
    options = {"loss": torch.nn.MSELoss(), "callbacks": [watcher]}
    config = lmkiln.TrainConfig(steps=10**6, batch_size=2, set={"train.device": "cpu"})
    lmkiln.Trainer(torch.nn.Linear(2, 1), data, None, config, **options).fit()
    assert watcher.seen
    assert soon(lambda: not leaders())


def test_using_a_model_shares_the_cores_too(machine, long_waits):
    if reason := native.obstacle():
        pytest.skip(f"There are no kernels here: {reason}.")
    lmkiln.load(Path(__file__).parents[1] / "released/set-1/gpt2", device="cpu").generate("The")
    assert leaders() == 1


@pytest.mark.parametrize(("fraction", "teams"), [(0.02, 0), (0.33, 1)])
def test_short_waits_leave_the_spinning_on(fraction, teams, machine, watch, monkeypatch):
    now = 0
    monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(cores, "_waits", lambda: {"a thread": 500 + fraction * now, "another": 0})
    for _ in range(3):
        now += 1
        watch.check()
    assert leaders() == teams


@pytest.mark.parametrize(
    ("threads", "processors", "teams"), [(2, 4, 3), (8, 16, 2), (8, 8, 1), (1, 2, 0), (2, 64, 0)]
)
def test_the_teams_just_outnumber_the_processors(
    threads, processors, teams, machine, long_waits, watch
):
    machine(threads, processors)
    for _ in range(3):
        watch.check()
    assert leaders() == teams


@pytest.mark.parametrize("name", ["OMP_WAIT_POLICY", "GOMP_SPINCOUNT"])
def test_a_users_choice_of_waiting_stands(name, machine, long_waits, watch, monkeypatch):
    monkeypatch.setenv(name, "0")
    for _ in range(3):
        watch.check()
    assert not leaders()
