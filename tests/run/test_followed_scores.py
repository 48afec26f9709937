"""`train --eval`: scores that are followed during a run."""

import json

import pytest

import lmkiln
from lmkiln.reports.history import read_history
from lmkiln.run.eval import evaluators

TINY = {"model.layers": 1, "model.width": 32, "train.validations": 1, "data.held_out": 0}
FLAGS = {"context": 32, "batch_size": 4, "vocab": "char", "precision": "fp32", "device": "cpu"}


@pytest.fixture
def files(tmp_path, monkeypatch, prose):
    monkeypatch.chdir(tmp_path)
    sentences = [prose(1, seed).split() for seed in range(6)]
    contents = {
        "<b>.jsonl": [{"context": " ".join(x[:2]), "continuation": x[2]} for x in sentences],
        "text.jsonl": [{"text": " ".join(x)} for x in sentences],
        "pairs.jsonl": [{"question": x[0], "answer": x[1]} for x in sentences * 2],
    }
    for name, records in contents.items():
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return list(contents)


def followed(run):
    return read_history(run.path / "history.json").evaluations


def assert_ends_as_eval_scores(run, model):
    for name, points in followed(run).items():
        scores = lmkiln.load(model).evaluate(name)
        shared = [key for key in points[-1] if key in scores and key != "tokens"]
        assert {"loss", "loss_stderr"} <= set(shared)
        assert [points[-1][x] for x in shared] == pytest.approx([scores[x] for x in shared], 1e-4)
        assert points[0]["loss"] != pytest.approx(points[-1]["loss"], 1e-3)


def test_scores_survive_a_stop_are_drawn_and_do_not_change_the_run(corpus, files, clock, column):
    flags = FLAGS | {"steps": 10, "dropout": 0.1, "set": TINY}
    plain = lmkiln.pretrain(corpus, out="plain", **flags)
    clock.interrupt_at = 5
    with pytest.raises(KeyboardInterrupt):
        lmkiln.pretrain(corpus, out="run", eval=files[:2], **flags)
    run = lmkiln.pretrain(corpus, out="run", eval=files, **flags)
    assert column(run.path) == column(plain.path)
    steps = [[point["step"] for point in points] for points in followed(run).values()]
    assert steps == [[0, 2, 4, 5, 6, 8, 10]] * 2 + [[5, 6, 8, 10]]
    assert_ends_as_eval_scores(run, run.path)
    assert run.summary["eval"][files[0]] == followed(run)[files[0]][-1]
    page = (run.path / "report.html").read_text(encoding="utf-8")
    assert "Accuracy on &lt;b&gt;.jsonl" in page
    assert "<b>" not in page
    assert "Exact match on pairs.jsonl" in page


@pytest.mark.parametrize(("seconds", "points"), [(0.05, 6), (0.5, 2)])
def test_scoring_counts_within_the_minutes(corpus, files, clock, monkeypatch, seconds, points):
    def slow_scores(*_):
        clock.now += seconds
        return {"accuracy": 0.5}

    monkeypatch.setattr(evaluators, "scores_of", slow_scores)
    monkeypatch.setattr("lmkiln.run.eval.callback.time", clock)
    run = lmkiln.pretrain(corpus, out="run", eval=files[0], minutes=0.05, set=TINY, **FLAGS)
    assert len(followed(run)[files[0]]) == points
    assert clock.now == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        ('{"query": "Which?", "choices": ["x", "y"], "gold": 2}\n', 'line 1: "gold" is 2'),
        ('{"text": "A jug."}\n{"text": \n', "line 2"),
    ],
)
def test_a_bad_file_is_refused_before_the_run_begins(corpus, tmp_path, content, message):
    if content:
        (tmp_path / "bad.jsonl").write_text(content)
    with pytest.raises(lmkiln.UserError, match=message):
        lmkiln.pretrain(corpus, out=tmp_path / "run", eval=tmp_path / "bad.jsonl", steps=2)
    assert not (tmp_path / "run").exists()


def test_a_sharded_adapter_is_scored_as_its_merged_model_is(corpus, files, trained_once):
    settings = {"train.shard": True, "data.held_out": 0, "eval.times": 2}
    run = lmkiln.finetune(
        trained_once("qwen3", "bpe").path,
        corpus,
        out="run",
        eval=files,
        steps=4,
        lora=2,
        lr=0.01,
        devices=2,
        batch_size=4,
        precision="fp32",
        device="cpu",
        set=settings,
    )
    assert [len(points) for points in followed(run).values()] == [3, 3, 3]
    assert_ends_as_eval_scores(run, run.path)
