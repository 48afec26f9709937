"""A replay gives the very bits of what it recorded."""

import pytest
import torch

import lmkiln
from lmkiln.ops.dropout import dropout
from lmkiln.ops.linear import linear
from lmkiln.ops.machine import native, replay

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.parametrize("kernels", ["this CPU"], indirect=True),
]


def test_it_follows_its_inputs_and_the_random_generator():
    x, weight = torch.randn(70, 8), torch.randn(8, 8)

    @torch.no_grad()
    def function():
        y = dropout(linear(x, weight), 0.5)
        values, _ = (y.bfloat16() * 2).sort()
        return values[torch.arange(3)].float().sum(0)

    recording = replay.Recording(function)
    for seed in range(3):
        x.normal_()
        torch.manual_seed(seed)
        expected = function()
        torch.manual_seed(seed)
        assert torch.equal(recording.replay(), expected)


def test_kernels_in_a_row_are_one_call_and_dead_tensors_share_memory():
    x, weight = torch.randn(100, 64), torch.eye(64)

    @torch.no_grad()
    def function():
        y = x
        for _ in range(20):
            y = linear(y, weight)
        return y

    recording = replay.Recording(function)
    assert [type(step) for step in recording._steps] == [native.Calls]
    assert len(recording._memory) == 4  # The two given, and two that take turns.
    assert torch.equal(x.normal_(), recording.replay())


@pytest.mark.parametrize("function", [lambda x: x.sum().item(), torch.nonzero])
def test_a_function_that_reads_a_value_is_refused(function):
    with pytest.raises(RuntimeError, match="cannot be replayed"):
        replay.Recording(lambda: function(torch.ones(3)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "settings",
    [
        {"model.dropout": 0.1},
        {"model.family": "gpt2", "model.dropout": 0.1, "optimizer.name": "adamw"},
        {"model.config": {"model_type": "gemma3_text", "sliding_window": 5}},
        {"model.adaptive_dropout": True, "train.validations": 4},
    ],
    ids=str,
)
def test_a_run_ends_with_the_same_weights(
    corpus, outcome, tmp_path, monkeypatch, settings, precision
):
    replays, run = [], replay.Recording.replay
    monkeypatch.setattr(replay.Recording, "replay", lambda x: replays.append(x) or run(x))
    settings = settings | {"model.width": 64, "train.batch_size": 8, "data.held_out": 0.02}
    flags = {"steps": 12, "context": 16, "precision": precision, "device": "cpu", "set": settings}
    replayed = lmkiln.pretrain(corpus, out=tmp_path / "replayed", **flags)
    assert sum(isinstance(x.result, list) for x in replays) >= 4  # The others are samples'.
    monkeypatch.setattr("lmkiln.run.job.MOST_REPLAYED_WEIGHTS", 0)
    plain = lmkiln.pretrain(corpus, out=tmp_path / "plain", **flags)
    assert outcome(replayed.path) == outcome(plain.path)
