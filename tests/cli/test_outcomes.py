"""What a scheduler sees: one object for every outcome, exit statuses, `--quiet` and `status`."""

import json
import signal

import pytest

import lmkiln


@pytest.fixture
def words(corpus, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text(corpus.read_text() + '{"text": \n{"text": ""}\n')
    return [data, "--out", tmp_path / "run", "--skip-bad", "--context", 16, "--batch-size", 4]


def test_each_outcome_is_one_object(words, command, clock, tmp_path):
    def train(*more, status=0):
        return json.loads(command("train", *words, "--json", *more, status=status).stdout)

    nothing = {"outcome": "failed", "model": None, "data_hash": None, "skipped": None}
    for mistake in (["--stepz", 9], ["--steps", "many"], ["--steps", 0], ["--set", "steps"]):
        failed = train(*mistake, status=2)
        assert "step" in failed.pop("error")
        assert failed == nothing
    clock.interrupt_at = 3
    stopped = train("--steps", 9, status=130)
    assert (stopped["outcome"], stopped["signal"], stopped["skipped"]) == ("stopped", "SIGINT", 2)
    assert lmkiln.status(tmp_path / "run")["checkpoint_step"] == 3
    trained, again, refused = (
        train("--steps", 9),
        train("--steps", 9),
        train("--steps", 2, status=2),
    )
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    facts = {"model": str(tmp_path / "run/model"), "data_hash": stopped["data_hash"], "skipped": 2}
    assert trained == {"outcome": "trained", **facts, **summary}
    assert again == trained | {"outcome": "already_finished"}
    assert refused.items() >= {"outcome": "failed", **facts}.items()
    assert facts["data_hash"][:16] in (tmp_path / "run/model/README.md").read_text()


def test_quiet_prints_only_problems(words, command):
    done = command("train", *words, "--steps", 3, "--quiet")
    assert done.stdout == ""
    assert done.stderr
    assert all(line.startswith("Warning: ") for line in done.stderr.splitlines())
    assert "already finished" in command("train", *words, "--steps", 3).stderr


def test_status_follows_a_run_and_a_locked_one_has_its_own_exit_status(
    words, command, fork, past, tmp_path
):
    run, words = tmp_path / "run", [*words, "--steps", 10**6, "--save-every", 5]
    command("status", run, status=2)
    process = fork(*words, ready=past(run, 12))
    assert json.loads(command("status", run, "--json").stdout)["status"] == "running"
    locked = json.loads(command("train", *words, "--json", status=75).stdout)
    assert locked["outcome"] == "failed"
    process.send_signal(signal.SIGKILL)
    process.wait()
    found = lmkiln.status(run)
    assert (found["status"], found["checkpoint_step"] % 5) == ("stopped", 0)


def test_status_of_a_finished_and_of_a_diverged_run(trained_once, corpus, command, tmp_path):
    run = trained_once("qwen3", "bpe")
    found = lmkiln.status(run)
    assert (found["status"], found["step"], found["done"]) == ("finished", 80, 1)
    assert (found["val_loss"], found["tokens"]) == (run.summary["val_loss"], run.summary["tokens"])
    assert "100%" in command("status", run.path).stdout
    command("train", corpus, "--out", tmp_path / "run", "--steps", 12, "--lr", 1e6, status=2)
    assert lmkiln.status(tmp_path / "run")["status"] == "diverged"
