import collections
import errno
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from lmkiln import Callback, TrainConfig, Trainer, UserError
from lmkiln.ops.tensor_files import write_tensors
from lmkiln.train.checkpoint import checkpoints
from lmkiln.train.checkpoint import saver as saving

X = torch.randn(23, 4, generator=torch.Generator().manual_seed(0))
DATA = [(x, x.sum(0, keepdim=True)) for x in X]


def network(noisy=False):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(8), nn.Dropout(0.3)] if noisy else []
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1))


def fit(out, model=None, data=DATA, held=None, callbacks=(), loss=F.mse_loss, **options):
    options = {"batch_size": 5, "lr": 0.02, "set": {"train.device": "cpu"}} | options
    config = TrainConfig(out=out, **options)
    return Trainer(model or network(), data, held, config, loss=loss, callbacks=callbacks).fit()


class At(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, progress):
        if progress.step == self.step:
            self.action()


def interrupt(step, out, callbacks=(), **options):
    stop = At(step, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(out, callbacks=[*callbacks, stop], **options)


class Returning(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.inner, self.form = network(), form

    def forward(self, x, y):
        output = self.inner(x)
        return self.form(output, F.mse_loss(output, y))


@pytest.mark.parametrize(
    "form",
    [
        lambda output, loss: loss,
        lambda output, loss: (output, loss),
        lambda output, loss: (loss, output),
        lambda output, loss: {"loss": loss},
        lambda output, loss: types.SimpleNamespace(loss=loss),
    ],
)
@pytest.mark.parametrize("data", [DATA, [{"x": x, "y": y} for x, y in DATA]], ids=["tuple", "dict"])
def test_every_way_to_return_a_loss_trains_alike(form, data):
    model, expected = Returning(form), network()
    fit(None, expected, epochs=2)
    summary = fit(None, model, data, data, loss=None, epochs=2, micro_batch=2)
    torch.testing.assert_close(model.inner.state_dict(), expected.state_dict())
    assert (summary["steps"], summary["tokens"], summary["epochs"]) == (10, 46, 2)
    assert summary["val_loss"] == pytest.approx(
        F.mse_loss(expected(X), X.sum(1, True)).item(), 1e-5
    )


class Augmented:
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        x, y = DATA[index]
        return x + torch.randn(4) / 9 + random.random() / 9 + np.random.rand() / 9, y


class Replayed(torch.utils.data.IterableDataset):
    """It keeps a count of epochs that it does not offer to save."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(DATA, len(DATA)))


class Seekable:
    def __init__(self):
        self.place = self.reads = 0

    def __iter__(self):
        while self.place < len(DATA):
            self.place, self.reads = self.place + 1, self.reads + 1
            yield DATA[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Resetting(Seekable):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from ((x + self.epoch, y) for x, y in super().__iter__())
        self.place = 0


@pytest.mark.parametrize("dataset", [Augmented, Replayed, Seekable, Resetting])
@pytest.mark.parametrize(("step", "workers"), [(7, 0), (10, 0), (12, 2)])
def test_any_dataset_resumes_to_the_bit_with_or_without_workers(
    tmp_path, outcome, dataset, step, workers
):
    def options():
        return {"model": network(noisy=True), "data": dataset(), "held": Seekable(), "epochs": 3}

    fit(tmp_path / "whole", **options())
    interrupt(step, tmp_path / "cut", workers=workers, **options())
    summary = fit(tmp_path / "cut", workers=workers, **options())
    assert (summary["resumed_from"], summary["steps"], summary["tokens"]) == (step, 15, 69)
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_replaying_a_stream_shows_its_progress(tmp_path, monkeypatch, capsys, workers, is_terminal):
    interrupt(7, tmp_path, data=Replayed(), steps=9)
    monkeypatch.setattr("lmkiln.terminal.console.is_interactive", is_terminal)
    monkeypatch.setattr("lmkiln.terminal.console._force_terminal", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    fit(tmp_path, data=Replayed(), steps=9, workers=workers)
    shown = capsys.readouterr().err
    assert "its first 7 batches are replayed" in shown
    assert re.search("replaying.*100%" if is_terminal else "replayed 7 of 7", shown)


def test_a_stream_with_state_is_not_read_again(tmp_path):
    interrupt(200, tmp_path, data=Seekable(), steps=201)
    data = Seekable()
    summary = fit(tmp_path, data=data, steps=201)
    assert (summary["resumed_from"], summary["steps"]) == (200, 201)
    assert data.reads == 5


def test_an_iterator_is_read_once(tmp_path, column):
    assert fit(tmp_path / "once", data=iter(DATA), steps=5)["tokens"] == 23
    fit(tmp_path / "list", steps=5, shuffle=False)
    assert column(tmp_path / "once") == column(tmp_path / "list")
    with pytest.raises(UserError, match="ran out at step 6"):
        fit(None, data=iter(DATA), steps=6)


class Remembering(Callback):
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def test_a_callback_gets_its_state_back_with_its_types(tmp_path):
    plain = {1: (2.5, None), "tuple": [b"\0", {"a"}], "inf": float("inf")}
    interrupt(2, tmp_path, [Remembering(plain), Remembering([X, X.numpy()])])
    first, second = Remembering(), Remembering()
    fit(tmp_path, callbacks=[first, second])
    assert first.state == plain
    assert torch.equal(second.state[0], X)
    assert type(second.state[1]) is np.ndarray
    assert np.array_equal(second.state[1], X.numpy())


def test_state_that_needs_pickle_is_refused_before_the_first_step(tmp_path, column):
    with pytest.raises(UserError, match="Remembering 1 holds a deque"):
        fit(tmp_path, callbacks=[Remembering(collections.deque())])
    assert not column(tmp_path)


def test_early_stopping_keeps_count_across_a_resume_and_the_best_is_kept(tmp_path, capsys):
    options = {"held": [(x, -y) for x, y in DATA], "epochs": 20, "patience": 3}
    interrupt(12, tmp_path, **options)
    model = network()
    summary = fit(tmp_path, model, **options)
    assert summary["resumed_from"] == 12
    assert (summary["best_step"], summary["steps"], summary["stopped_early"]) == (0, 15, True)

    again = network()
    assert fit(tmp_path, again, **options) == summary
    assert "already finished" in capsys.readouterr().err
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    saved = load_file(tmp_path / "model/model.safetensors")
    torch.testing.assert_close(again.state_dict(), saved, atol=0, rtol=0)
    assert F.mse_loss(again(X), -X.sum(1, True)).item() == pytest.approx(summary["val_loss"], 1e-5)


@pytest.mark.parametrize("out", [None, "run"])
@pytest.mark.parametrize("overfits", [False, True])
def test_the_module_is_left_with_the_weights_that_the_summary_describes(tmp_path, out, overfits):
    model, targets = network(noisy=True), X.sum(1, True) * (0.3 if overfits else 1)
    held = list(zip(X, targets, strict=True))
    summary = fit(out and tmp_path / out, model, held=held, epochs=30, batch_size=23)
    assert (summary["best_step"] < summary["steps"]) == overfits
    assert F.mse_loss(model.eval()(X), targets).item() == pytest.approx(summary["val_loss"], 1e-5)


@pytest.mark.parametrize("out", [None, "run"])
def test_a_diverged_run_leaves_the_starting_weights_if_they_were_best(tmp_path, out):
    model = network()
    with pytest.raises(UserError, match="diverged"):
        fit(out and tmp_path / out, model, held=DATA, steps=8, lr=1000.0)
    torch.testing.assert_close(model.state_dict(), network().state_dict(), atol=0, rtol=0)


def test_the_last_few_the_best_each_epochs_and_the_last_stable_are_kept(tmp_path):
    overrides = {"checkpoint.keep": 3, "checkpoint.every_epoch": True, "train.validations": 4}
    fit(tmp_path, held=[(x, -y) for x, y in DATA], steps=12, save_every=1, set=overrides)
    kept = {path.name for path in (tmp_path / "checkpoints").iterdir()}
    assert kept == {f"step-{step}" for step in (0, 4, 5, 10, 11, 12)}


def test_a_checkpoint_of_each_epoch_comes_with_a_validation(tmp_path, column):
    fit(tmp_path, held=DATA, steps=15, set={"checkpoint.every_epoch": True, "train.validations": 1})
    assert len(column(tmp_path, "val_loss")) == 3


def test_a_slow_disk_is_foreseen_to_be_saved_to_less_often():
    assert [saving.saves_by_clock(100, write) for write in (0, 2, 40)] == [4, 3, 2]


def test_with_no_interval_it_saves_by_the_clock(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(
        saving, "time", types.SimpleNamespace(monotonic=lambda: now[0], perf_counter=lambda: 0)
    )
    fit(tmp_path, steps=9, schedule="constant", callbacks=[At(4, lambda: now.insert(0, 31))])
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"step-4", "step-9"}


def test_training_goes_on_while_a_save_is_flushed_and_the_save_is_of_its_own_step(
    tmp_path, monkeypatch
):
    went_on, model = threading.Event(), network(noisy=True)

    def slow_seal(path):
        assert went_on.wait(60)
        return checkpoints.seal(path)

    def slow_write(path, tensors):
        time.sleep(0.3)  # Time enough for steps that did not wait.
        write_tensors(path, tensors)

    fit(
        tmp_path / "blocking",
        network(noisy=True),
        steps=5,
        schedule="constant",
        set={"schedule.warmup": 0},
    )
    monkeypatch.setattr(saving, "seal", slow_seal)
    monkeypatch.setattr(saving, "write_tensors", slow_write)
    options = {
        "schedule": "constant",
        "set": {"schedule.warmup": 0},
        "callbacks": [At(9, went_on.set)],
    }
    fit(tmp_path / "run", model, steps=10, save_every=5, **options)
    saved = [
        load_file(tmp_path / run / "checkpoints/step-5/rank-0.safetensors")
        for run in ("run", "blocking")
    ]
    torch.testing.assert_close(*saved, atol=0, rtol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_step_is_reported_and_changes_nothing(capsys, bad):
    model, states = network(noisy=True), []
    data = [*DATA[:5], (torch.full((4,), bad), DATA[0][1]), *DATA[5:14]]
    notes = [
        At(n, lambda: states.append([x.clone() for x in model.state_dict().values()]))
        for n in (1, 2, 3)
    ]
    fit(None, model, data, shuffle=False, callbacks=notes)
    assert "Step 2: the loss or gradient is NaN or infinite" in capsys.readouterr().err
    assert all(map(torch.equal, states[0], states[1]))
    assert not all(map(torch.equal, states[1], states[2]))
    assert all(x.isfinite().all() for x in states[2])


def test_several_bad_steps_in_a_row_stop_the_run():
    with pytest.raises(UserError, match=r"Step 5: 5 steps in a row .* lower learning rate"):
        fit(None, data=[(x * torch.nan, y) for x, y in DATA], epochs=3)


def test_fp16_lowers_its_loss_scale_quietly_and_resumes_with_it(tmp_path, column, capsys, device):
    options = {"data": [(x, 20 * y) for x, y in DATA], "steps": 30, "precision": "fp16"}
    options["set"] = {"train.device": device.type}
    fit(tmp_path / "whole", **options)
    norms = np.array(column(tmp_path / "whole", "gradient_norm"))
    assert not np.isfinite(norms[0])
    assert np.isfinite(norms[-10:]).all()
    assert "Warning" not in capsys.readouterr().err
    interrupt(15, tmp_path / "cut", **options)
    assert fit(tmp_path / "cut", **options)["resumed_from"] == 15
    assert column(tmp_path / "cut") == pytest.approx(column(tmp_path / "whole"))


def with_room_for(rows, in_backward=False):
    def check(module, inputs):
        if len(inputs[0]) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model = network()
    (model[0].register_full_backward_pre_hook if in_backward else model.register_forward_pre_hook)(
        check
    )
    return model


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_a_failed_allocation_on_a_cpu_halves_the_micro_batch(capsys, allocate):
    def check(module, inputs):
        allocate(2**58 if len(inputs[0]) > 3 else 1)

    model, expected = network(), network()
    model.register_forward_pre_hook(check)
    fit(None, expected, batch_size=12)
    fit(None, model, batch_size=12)
    assert "micro-batches of 3" in capsys.readouterr().err
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("dataset", [Augmented, Seekable])
def test_out_of_memory_halves_the_micro_batch_and_keeps_the_batch(capsys, dataset, in_backward):
    model, expected = with_room_for(3, in_backward), network()
    fit(None, expected, dataset(), epochs=2, batch_size=12)
    fit(None, model, dataset(), DATA, epochs=2, batch_size=12)
    assert capsys.readouterr().err.count("Out of device memory") == 2
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    with pytest.raises(UserError, match="at a micro-batch size of 1"):
        fit(None, with_room_for(0))


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint(tmp_path, monkeypatch, outcome):
    def full(path, tensors):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    options = {"steps": 20, "save_every": 4, "schedule": "cosine"}
    with pytest.raises(UserError, match="the disk is full"):
        fit(
            tmp_path / "cut",
            callbacks=[At(11, lambda: monkeypatch.setattr(saving, "write_tensors", full))],
            **options,
        )
    monkeypatch.undo()
    assert {path.name for path in (tmp_path / "cut/checkpoints").iterdir()} == {"step-4", "step-8"}
    assert fit(tmp_path / "cut", **options)["resumed_from"] == 8
    fit(tmp_path / "whole", **options)
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": DATA[:-1]}, "the training set has changed"),
        ({"data": [(x + 1, y) for x, y in DATA]}, "the training set has changed"),
        ({"held": DATA}, "the validation set is new"),
        ({"model": network(noisy=True)}, "the model has changed"),
        ({"lr": 0.5}, "optimizer.lr = 0.02, and now it is 0.5"),
    ],
)
def test_a_change_is_named_and_refused(tmp_path, change, message):
    interrupt(2, tmp_path)
    with pytest.raises(UserError, match=message):
        fit(tmp_path, **change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": []}, "The training set is empty"),
        ({"data": torch.utils.data.DataLoader(DATA)}, "Pass its dataset"),
        ({"data": list(X), "loss": None}, "returned no loss"),
        ({"data": iter(DATA)}, "Give the budget in steps"),
        ({"batch_size": 0}, "TrainConfig.batch_size: expected a whole number"),
        ({"workers": -1}, "TrainConfig.workers"),
        ({"set": {"model.width": 3}}, "lmkiln.pretrain alone"),
    ],
)
def test_a_mistake_is_explained(options, message):
    with pytest.raises(UserError, match=message):
        fit(None, **options)


def test_muon_takes_convolutions_and_sparse_or_unused_layers_train():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.conv = nn.Embedding(9, 5, sparse=True), nn.Conv1d(5, 9, 1)
            self.unused = nn.Linear(3, 3)

        def forward(self, ids):
            return F.cross_entropy(self.conv(self.table(ids).mT), ids)

    rows = list(torch.randint(9, (20, 6)))
    assert fit(None, Mixed(), rows, rows, loss=None, steps=150, optimizer="muon")["val_loss"] < 0.1


def test_weights_and_biases_gets_one_run_across_a_resume(tmp_path, monkeypatch):
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    options = {"held": DATA, "epochs": 2, "set": {"train.wandb": "kiln"}}
    interrupt(6, tmp_path / "run", **options)
    summary = fit(tmp_path / "run", **options)
    assert summary["resumed_from"] == 6
    logs = list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in logs}) == 1
    assert json.dumps(summary["val_loss"]).encode() in b"".join(map(type(logs[0]).read_bytes, logs))

    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        fit(tmp_path / "other", **options)
    assert not (tmp_path / "other").exists()


def test_the_callers_random_numbers_go_on_as_if_it_had_not_trained():
    def draw(model, trains):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(5)
        if trains:
            fit(None, model)
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draw(network(), True) == draw(network(), False)


@pytest.mark.parametrize("dataset", [Augmented, Replayed, Resetting])
def test_drop_last_spares_batchnorm_a_single_row(dataset):
    summary = fit(None, network(noisy=True), dataset(), batch_size=11, epochs=3, drop_last=True)
    assert (summary["steps"], summary["tokens"], summary["epochs"]) == (6, 66, 3)


def test_a_sigterm_to_every_process_still_saves(tmp_path):
    def signal_all():
        for worker in multiprocessing.active_children():
            os.kill(worker.pid, signal.SIGTERM)
        time.sleep(0.3)
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        fit(tmp_path, steps=9, workers=1, callbacks=[At(3, signal_all)])
    assert fit(tmp_path, steps=9)["resumed_from"] == 3


def test_structured_and_strided_examples_reach_the_model_as_they_are(device):
    pair, table = collections.namedtuple("Pair", "x y"), torch.randn(5, 9).T

    class Nested(Returning):
        def forward(self, row):
            return super().forward(row.x, row.y)

    data = [(pair(row[:4], row[4:]),) for row in table]
    model, expected = Nested(lambda output, loss: loss), network()
    settings = {"train.device": device.type}
    assert fit(None, model, data, loss=None, set=settings)["steps"] == 2
    fit(None, expected, [(row[:4].clone(), row[4:].clone()) for row in table], set=settings)
    torch.testing.assert_close(model.inner.state_dict(), expected.state_dict())


def test_validation_halves_the_micro_batch_too(capsys):
    model = with_room_for(3)
    summary = fit(None, model, DATA[:2], DATA)
    assert "Out of device memory" in capsys.readouterr().err
    losses = [F.mse_loss(model(x[None]), y[None]).item() for x, y in DATA]
    assert summary["val_loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_resuming_late_reads_no_more_than_resuming_early(tmp_path):
    class Counting(Augmented):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    datasets = {10: Counting(), 300: Counting()}
    for step, data in datasets.items():
        interrupt(step, tmp_path / str(step), data=Augmented(), steps=step + 1)
        assert fit(tmp_path / str(step), data=data, steps=step + 1)["resumed_from"] == step
    assert datasets[10].reads == datasets[300].reads
