"""Limits on processors and memory, in control groups as Docker, Slurm and systemd lay them out."""

import pytest
import torch

from lmkiln.ops.machine import hardware, host

JOB = "system.slice/slurmstepd.scope/job_7"


@pytest.fixture
def limited(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        host.cpu_quota.cache_clear()

    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "visible_cores", lambda: 64)
    yield lay_out
    host.cpu_quota.cache_clear()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": 2**28}),
        (
            f"0::/{JOB}/step_0",
            {f"{JOB}/cpu.max": "300000 100000", f"{JOB}/memory.max": 2**28}
            | {f"{JOB}/step_0/cpu.max": "max 100000", f"{JOB}/step_0/memory.max": "max"},
        ),
        ("0::/a.scope", {"a.scope/cpu.max": "30000 10000", "a.scope/memory.high": 2**28}),
        (
            "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc",
            {"cpu,cpuacct/cpu.cfs_quota_us": 300000, "cpu,cpuacct/cpu.cfs_period_us": 100000}
            | {"memory/memory.limit_in_bytes": 2**28},
        ),
    ],
    ids=["container", "Slurm", "systemd", "version 1"],
)
def test_the_tightest_limit_above_the_process_holds(limited, membership, files):
    limited(membership, files)
    assert (host.cores(), host.total_bytes()) == (3, 2**28)


def test_slurms_grant_holds_where_nothing_enforces_it(limited, monkeypatch):
    limited("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000})
    assert host.cores() == 64
    for name, value in {"CPUS_PER_TASK": 4, "CPUS_ON_NODE": 4, "MEM_PER_CPU": 100}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    host.cpu_quota.cache_clear()
    assert (host.cores(), host.total_bytes()) == (4, 400 * 2**20)


def test_threads_keep_within_a_quota_and_are_then_as_they_were(limited, monkeypatch):
    limited("0::/", {"cpu.max": "200000 100000"})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(5)
    with hardware.within_cpu_quota():
        within = torch.get_num_threads()
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert (within, after) == (2, 5)
