"""Listing and pruning the cache. Other processes use it, because this one's entries never go."""

import json
import os
import signal
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest

import lmkiln
from lmkiln.cache import REVISION, cache_folder
from lmkiln.cache.entries import user_id

MIB = 2**20
# For each KEY=BYTES, asks for that entry and writes so much to it. Then it waits for its input.
USER = """
import sys
from lmkiln.cache import cache_folder, keep
for key, size in (argument.split("=") for argument in sys.argv[1:]):
    folder = cache_folder(key.ljust(32, "0"))
    if int(size):
        keep(folder / "downloads" / "data", bytes(int(size)))
print(flush=True)
exec(sys.stdin.read())
"""


@pytest.fixture(autouse=True)
def own(tmp_path, monkeypatch):
    monkeypatch.setenv("LMKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("LMKILN_CACHE_SIZE", raising=False)
    return tmp_path / "cache" / f"layout-{REVISION}-{user_id()}"


@pytest.fixture
def job():
    """Starts a process that uses some entries, and returns once it has asked for them all."""
    processes = []

    def start(**sizes):
        words = [sys.executable, "-c", USER, *(f"{key}={size}" for key, size in sizes.items())]
        process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        processes.append(process)
        assert process.stdout.readline()
        return process

    yield start
    for process in processes:
        with process:
            process.kill()


def finish(process, code=""):
    process.communicate(code)
    assert process.returncode == 0


def put(layout, key, size, days_ago=0, name="downloads/data"):
    entry = layout / key.ljust(32, "0")
    (entry / name).parent.mkdir(parents=True, exist_ok=True)
    (entry / name).write_bytes(bytes(size))
    os.utime(entry, (time.time() - days_ago * 86400,) * 2)
    return entry


def keys(layout):
    return "".join(sorted(path.name[0] for path in layout.glob("[0-9a-f]*")))


def test_list_says_what_each_entry_is_and_whether_it_is_in_use(own, job, command):
    put(own, "a", 3 * MIB, days_ago=2, name="tokens-1234/train.bin")
    put(own, "a", 5, days_ago=2, name="bpe-1234/tokenizer.json")
    put(own, "b", 70, days_ago=1, name="kernels.so")
    job(c=900)
    found = json.loads(command("cache", "list", "--json").stdout)
    assert found == lmkiln.cache_list()
    assert (found["bytes"], found["limit_bytes"]) == (3 * MIB + 975, 20 * 2**30)
    assert [(x["kinds"], x["bytes"], x["in_use"]) for x in found["entries"]] == [
        (["download"], 900, True),
        (["kernels"], 70, False),
        (["token store", "tokenizer"], 3 * MIB + 5, False),
    ]
    age = time.time() - datetime.fromisoformat(found["entries"][2]["last_used"]).timestamp()
    assert age / 86400 == pytest.approx(2, abs=0.1)
    lines = command("cache", "list").stdout.splitlines()
    assert lines[1].split() == ["c0000000", "1", "MiB", "in", "use", "download"]


def test_a_cache_that_does_not_exist_is_empty_and_needs_no_torch(own, process):
    for name in ("list", "prune"):
        shown = process("cache", name, "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
        assert json.loads(shown.stdout)["bytes"] == 0
        assert " torch\n" not in shown.stderr
    assert not own.parent.exists()


def test_a_user_without_a_home_folder_needs_only_to_name_the_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("os.path.expanduser", lambda path: path)  # As when it finds no home.
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("LMKILN_CACHE", str(tmp_path))
    assert cache_folder("0" * 32).is_relative_to(tmp_path)
    monkeypatch.delenv("LMKILN_CACHE")
    with pytest.raises(lmkiln.UserError, match="Set LMKILN_CACHE"):
        cache_folder("0" * 32)


def test_the_least_recently_used_goes_first(own, job, command):
    for key, days_ago in {"a": 2, "b": 9, "c": 3, "d": 1}.items():
        put(own, key, MIB, days_ago)
    finish(job(b=0))
    result = json.loads(command("cache", "prune", "--keep", "2.5MiB", "--json").stdout)
    assert result == {"removed": 2, "freed_bytes": 2 * MIB, "bytes": 2 * MIB, "in_use_bytes": 0}
    assert keys(own) == "bd"
    assert lmkiln.cache_prune()["removed"] == 2
    assert [path.name for path in own.iterdir()] == [".usage"]


def test_an_entry_is_safe_from_when_it_is_asked_for_until_its_process_is_killed(own, job):
    running = job(a=10, b=0)
    put(own, "b", 10, name=".tokens-1.0123abcd.tmp/train.bin")
    put(own, "c", 10)
    assert lmkiln.cache_prune() == {
        "removed": 1,
        "freed_bytes": 10,
        "bytes": 20,
        "in_use_bytes": 20,
    }
    running.kill()
    running.wait()
    assert lmkiln.cache_prune()["freed_bytes"] == 20
    assert keys(own) == ""


def test_a_process_keeps_its_own_entries_even_after_the_cache_was_deleted(own, process):
    cache_folder("a" * 32)
    own.rename(own.parent.with_name("deleted"))
    entry = cache_folder("any text")
    (entry / "input").mkdir(parents=True)
    put(own, "a" * 32, 10)
    assert lmkiln.cache_prune()["removed"] == 0
    assert json.loads(process("cache", "prune", "--json").stdout)["removed"] == 0
    assert [entry["in_use"] for entry in lmkiln.cache_list()["entries"]] == [True, True]


@pytest.mark.skipif(sys.platform == "win32", reason="It has no fork and no resource limits.")
def test_thousands_of_entries_take_few_descriptors_and_outlast_a_forked_child(own, job):
    code = """
import os, resource, lmkiln
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
for number in range(2000):
    cache_folder(f"{number:032x}").mkdir()
if not os.fork():
    cache_folder("f" * 32)
    sys.exit(lmkiln.cache_prune()["removed"] > 0)
assert os.wait()[1] == 0
assert sum(entry["in_use"] for entry in lmkiln.cache_list()["entries"]) == 2000
"""
    finish(job(), code)
    assert lmkiln.cache_prune()["removed"] == 2000


def test_no_entry_is_lost_between_being_asked_for_and_being_read(own, job):
    for number in range(300):
        put(own, f"{number:032x}", 10)
    code = """
import time
for number in range(300):
    path = cache_folder(f"{number:032x}") / "downloads/data"
    was_there = path.exists()
    time.sleep(0.001)
    assert path.exists() == was_there
"""
    reader = job()
    reader.stdin.write(code)
    reader.stdin.close()
    left = 3000
    while reader.poll() is None:
        left = max(0, left - 100)
        lmkiln.cache_prune(keep=left)
    assert reader.returncode == 0


def test_the_cache_keeps_itself_under_its_limit(own, job, monkeypatch):
    monkeypatch.setenv("LMKILN_CACHE_SIZE", "3.5MiB")
    for key in "abc":
        finish(job(**{key: MIB}))
    finish(job(a=0))
    assert keys(own) == "abc"
    killed = job(d=MIB)
    killed.kill()
    killed.wait()
    finish(job(e=0))  # It counts what the killed one wrote.
    assert keys(own) == "acd"
    finish(job(f=5 * MIB))  # What is larger than the limit stays until more is written.
    finish(job(e=0))
    assert keys(own) == "f"
    finish(job(a=1))
    assert keys(own) == "a"


def test_a_process_under_the_limit_does_not_go_through_the_cache(own, job):
    finish(job(a=10))
    finish(job(b=10), "import lmkiln.cache.pruning as p; p.entries = lambda _: p.os._exit(1)")
    assert keys(own) == "ab"


def test_drafts_and_earlier_revisions_go_before_entries(own):
    entry = put(own, "a", 10, days_ago=9)
    put(own, "a", 300, days_ago=9, name=".tokens-1.0123abcd.tmp/train.bin")
    put(own, "a", 4000, days_ago=9, name="downloads/.data.89abcdef.tmp")
    put(own / f".pruned-{'0' * 32}-0", "b", 10)  # Of a pruning that was killed.
    for name in ("layout-1", f"layout-1-{user_id()}"):
        put(own.with_name(name), "c", 10)
    assert [x["outdated"] for x in lmkiln.cache_list()["entries"]] == [True, True, False]
    assert lmkiln.cache_prune(keep=10)["freed_bytes"] == 4320
    files = [path for path in own.parent.rglob("*") if ".usage" not in path.parts]
    assert sorted(files) == [own, entry, entry / "downloads", entry / "downloads/data"]


@pytest.mark.skipif(sys.platform == "win32", reason="Links need a privilege.")
def test_nothing_else_is_removed_and_no_link_is_followed(own, tmp_path):
    cache, outside = own.parent, tmp_path / "outside"
    layouts = f"layout-{REVISION}-{user_id() + 1}", f"layout-{REVISION + 1}-{user_id()}", "layout-x"
    for folder in (cache, outside, own / "notes", *(cache / name for name in layouts)):
        put(folder, "a", 10, name=".data.0123abcd.tmp")
    (own / ("b" * 32)).write_text("a file")
    (own / ("c" * 32)).symlink_to(outside)
    (cache / "layout-1").symlink_to(outside)
    before = set(tmp_path.rglob("*"))
    entry = put(own, "d", 10)
    (entry / "unpacked").symlink_to(outside)
    (entry / ".input.0123abcd.tmp").symlink_to(outside)
    assert [Path(x["path"]) for x in lmkiln.cache_list()["entries"]] == [entry]
    assert lmkiln.cache_prune()["removed"] == 1
    assert {path for path in tmp_path.rglob("*") if ".usage" not in path.parts} == before


@pytest.mark.parametrize(
    ("text", "size"), [("2G", 2**31), ("2 gib", 2**31), ("1.5GB", 15 * 10**8), ("1048576", MIB)]
)
def test_a_size_has_the_usual_units(monkeypatch, text, size):
    monkeypatch.setenv("LMKILN_CACHE_SIZE", text)
    assert lmkiln.cache_list()["limit_bytes"] == size


@pytest.mark.parametrize("text", ["lots", "-1G", "20", "2PiB", "nan", "9" * 400])
def test_a_limit_out_of_range_is_refused_before_any_work(monkeypatch, command, corpus, own, text):
    monkeypatch.setenv("LMKILN_CACHE_SIZE", text)
    shown = command("prepare", corpus, "--out", own.parent.with_name("store"), status=2)
    assert "LMKILN_CACHE_SIZE" in shown.stderr
    assert "from 1 MiB to 1 PiB" in shown.stderr
    assert not own.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGSTOP.")
def test_a_run_survives_pruning_and_resumes_without_its_store(
    own, tmp_path, prose, fork, past, command, outcome, monkeypatch
):
    monkeypatch.setenv("LMKILN_CACHE_SIZE", "1MiB")  # Less than its tokens.
    monkeypatch.setenv("LMKILN_KERNELS", "0")
    (data := tmp_path / "a.txt").write_text(prose(45_000), encoding="utf-8")
    flags = [data, "--vocab", "char", "--steps", 80, "--context", 16, "--batch-size", 4]
    flags += ["--set", "model.layers=1", "--set", "model.width=32", "--set", "data.held_out=0.002"]
    run, whole = tmp_path / "run", tmp_path / "whole"

    stopped = fork(*flags, "--out", run, ready=past(run, 3))
    stopped.send_signal(signal.SIGSTOP)
    command("cache", "prune")
    (store,) = (x for x in lmkiln.cache_list()["entries"] if "token store" in x["kinds"])
    assert store["in_use"]
    assert store["bytes"] > MIB
    stopped.terminate()
    stopped.send_signal(signal.SIGCONT)
    assert "Raise LMKILN_CACHE_SIZE" in stopped.communicate()[1]
    assert not (run / "summary.json").exists()
    assert lmkiln.cache_prune()["bytes"] == 0

    def prune_meanwhile():
        lmkiln.cache_prune()
        time.sleep(0.05)

    assert fork(*flags, "--out", run, ready=prune_meanwhile).returncode == 0
    assert fork(*flags, "--out", whole, ready=lambda: False).returncode == 0
    assert json.loads((run / "summary.json").read_text())["resumed_from"] >= 3
    assert outcome(run) == outcome(whole)
