"""Real processes, killed and stopped, against a run that was left alone."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lmkiln

FLAGS = {"steps": 120, "dropout": 0.1, "context": 16, "batch_size": 6, "save_every": 7}
OVERRIDES = {"model.width": 32, "train.validations": 12, "train.device": "cpu"}


@pytest.fixture(scope="module")
def train(corpus):
    def run(out, data=corpus, overrides=None, **flags):
        return lmkiln.pretrain(data, out=out, set=OVERRIDES | (overrides or {}), **FLAGS | flags)

    return run


@pytest.fixture
def arguments(corpus, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in FLAGS.items()]
    overrides = [f"--set={key}={value}" for key, value in OVERRIDES.items()]
    return [corpus, "--out", tmp_path / "run", *flags, *overrides]


@pytest.fixture(scope="module")
def whole(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole")).path


@pytest.fixture
def copied(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_kills_at_any_moment_change_nothing(fork, past, arguments, train, whole, outcome, tmp_path):
    run, moments = tmp_path / "run", random.Random(0)

    def saving_after(step):
        return lambda: past(run, step)() and any(run.glob("checkpoints/.step-*.tmp/*"))

    points = [
        run.exists,
        saving_after(3),
        past(run, 25),
        saving_after(45),
        past(run, 69),
        past(run, 90),
    ]
    for number, ready in enumerate([*points, past(run, 120)]):
        process = fork(*arguments, ready=ready)
        time.sleep(0 if number in (0, 1, 3, 6) else moments.uniform(0, 0.02))
        process.kill()
        shown = process.communicate()[1]
        statuses = (-signal.SIGKILL, 0) if number == 6 else (-signal.SIGKILL,)
        assert process.returncode in statuses, shown
    assert train(run).summary["resumed_from"] >= 84
    assert outcome(run) == outcome(whole)
    assert not list(run.rglob(".*tmp*"))
    steps = [
        event.step
        for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars("val_loss")
    ]
    assert steps == list(range(10, 121, 10))


def test_each_signal_saves_and_stops_and_a_second_writer_is_refused(
    fork, past, arguments, train, whole, outcome, column, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    stops = {signal.SIGINT: 5, signal.SIGTERM: 30, signal.SIGUSR1: 55, signal.SIGHUP: 80}
    for number, step in stops.items():
        process = fork(*arguments, ready=past(run, step))
        os.kill(process.pid, signal.SIGSTOP)
        with pytest.raises(lmkiln.UserError, match="another process is training this run"):
            train(run)
        os.kill(process.pid, number)
        os.kill(process.pid, signal.SIGCONT)
        shown = process.communicate()[1]
        assert process.returncode == 128 + number, shown
        assert f"Stopped and saved at step {len(column(run))}." in shown
        assert not (run / "summary.json").exists()
    monkeypatch.setenv("LMKILN_CACHE", str(tmp_path / "another machine's cache"))
    stopped_at = len(column(run))
    assert train(run).summary["resumed_from"] == stopped_at
    assert outcome(run) == outcome(whole)


def test_a_run_whose_reader_has_gone_finishes(start, past, arguments, whole, outcome, tmp_path):
    process = start(*arguments, ready=past(tmp_path / "run", 1))
    process.stderr.close()
    assert process.wait() == 0
    assert outcome(tmp_path / "run") == outcome(whole)


def test_a_run_whose_terminal_closes_is_saved(past, arguments, column, tmp_path):
    run, (screen, terminal) = tmp_path / "run", os.openpty()
    words = [sys.executable, "-m", "lmkiln", "train", *map(str, arguments)]
    with subprocess.Popen(words, preexec_fn=lambda: os.login_tty(terminal)) as process:
        os.close(terminal)
        while process.poll() is None and not past(run, 2)():
            time.sleep(0.001)
        os.close(screen)
    assert process.returncode == 128 + signal.SIGHUP
    assert (run / f"checkpoints/step-{len(column(run))}").is_dir()


def test_a_finished_run_says_so_and_is_left_alone(command, arguments, copied):
    before = contents(copied)
    result = command("train", *arguments, "--json")
    assert "already finished" in result.stderr
    assert (
        json.loads(result.stdout).items()
        > json.loads((copied / "summary.json").read_text()).items()
    )
    assert contents(copied) == before


@pytest.mark.parametrize("name", ["rank-0.safetensors", "state.json", "checksums.json"])
@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
def test_a_damaged_checkpoint_falls_back(train, copied, whole, outcome, capsys, name, damage):
    (copied / "summary.json").unlink()
    path = copied / "checkpoints/step-120" / name
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.unlink()
    if damage != "remove":
        path.write_bytes(content[:40] if damage == "cut" else content)
    assert train(copied).summary["resumed_from"] == 119
    assert "step-120 is damaged" in capsys.readouterr().err
    assert outcome(copied) == outcome(whole)


def test_with_every_checkpoint_damaged_nothing_is_touched(train, copied):
    (copied / "summary.json").unlink()
    for path in copied.glob("checkpoints/*/state.json"):
        path.write_text("{")
    before = contents(copied)
    with pytest.raises(lmkiln.UserError, match="no earlier checkpoint is whole"):
        train(copied)
    assert contents(copied) == before


def test_a_file_system_that_refuses_the_write_gives_a_clear_error(
    process, arguments, train, copied, whole, outcome
):
    (copied / "summary.json").unlink()
    for step in (119, 120):
        shutil.rmtree(copied / f"checkpoints/step-{step}")
    kept = sorted(copied.glob("checkpoints/*"))
    limit = (kept[0] / "rank-0.safetensors").stat().st_size - 1

    result = process(
        "train",
        *arguments,
        status=2,
        env={"PYTHONDONTWRITEBYTECODE": "1"},  # Python would keep a cut .pyc file.
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert "larger than `ulimit -f` or the disk allows" in result.stderr
    assert sorted(copied.glob("checkpoints/*")) == kept
    steps = [int(path.name.removeprefix("step-")) for path in kept]
    assert train(copied).summary["resumed_from"] == max(steps)
    assert outcome(copied) == outcome(whole)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lr": 0.01}, "optimizer.lr = 0.04, and now it is 0.01"),
        ({"seed": 1, "context": 8}, "model.context = 16, and now it is 8; train.seed = 0"),
        ({"dropout": None}, "model.dropout = 0.1, and now it is unset"),
        ({"recipe": "span"}, "task.name = causal, and now it is span"),
        ({"steps": 100}, "budget.steps = 120, and a budget can only grow"),
    ],
)
def test_a_changed_setting_is_named_and_refused(train, copied, flags, message):
    before = contents(copied)
    with pytest.raises(lmkiln.UserError, match=message):
        train(copied, **flags)
    assert contents(copied) == before


def test_data_may_move_but_not_change(train, copied, corpus, tmp_path):
    moved = shutil.copy(corpus, tmp_path / "moved.jsonl")
    assert train(copied, moved, lr=0.04, save_every=3).summary["steps"] == 120
    with moved.open("a") as stream:
        stream.write('"One more."\n')
    with pytest.raises(lmkiln.UserError, match=r"other data: .*moved\.jsonl is new, .* is missing"):
        train(copied, moved)


def test_a_longer_budget_goes_on_from_before_the_decay(train, copied, whole, outcome, column):
    before = json.loads((whole / "summary.json").read_text())
    summary = train(copied, steps=200).summary
    assert (summary["resumed_from"], summary["steps"]) == (36, 200)
    assert summary["parameters"] == before["parameters"]
    assert summary["val_loss"] == min(*column(copied, "val_loss"), before["val_loss"])
    assert column(copied, "step") == list(range(1, 201))
    assert column(copied)[:36] == column(whole)[:36]
    rates = column(copied, "lr")
    assert rates[2:61] == pytest.approx([0.04] * 59)
    assert rates[60:] == sorted(rates[60:], reverse=True)
    assert outcome(copied / "previous/step-120") == outcome(whole)
    assert train(copied, steps=200).summary == summary


def test_minutes_resume_with_what_is_left_and_can_grow(train, clock, column, tmp_path):
    run, clock.interrupt_at = tmp_path / "run", 20
    with pytest.raises(KeyboardInterrupt):
        train(run, steps=None, minutes=0.1)
    first = train(run, steps=None, minutes=0.1).summary
    assert first["resumed_from"] == 20
    assert clock.now == pytest.approx(6, abs=0.1)  # For both launches together.
    longer = train(run, steps=None, minutes=0.15).summary
    assert 0 < longer["resumed_from"] < first["steps"] < longer["steps"]
    assert longer["train_seconds"] == pytest.approx(9, abs=0.1)
    assert column(run, "step") == list(range(1, longer["steps"] + 1))
    assert column(run, "lr")[-1] < max(column(run, "lr")) / 10


def test_a_run_holds_no_pickle_and_none_is_loaded(copied):
    suffixes = {path.suffix for path in copied.rglob("[!.]*") if path.is_file()}
    texts = {".json", ".toml", ".csv", ".html", ".md", ".jsonl"}
    assert suffixes == texts | {".safetensors", ".msgpack", ".lmkiln", ".bin"}
    assert [path.name for path in copied.rglob("*.bin")] == ["documents.bin"]
    (copied / "model/model.safetensors").rename(copied / "model/pytorch_model.bin")
    with pytest.raises(lmkiln.UserError, match=r"model\.safetensors"):
        lmkiln.load(copied)
