"""Which launches go on with the run in `out`, and which are another run."""

import copy
import functools
import json
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

from lmkiln import Callback, TrainConfig, Trainer, UserError

RELEASED = Path(__file__).parents[2] / "released"
X = torch.randn(5000, 4, generator=torch.Generator().manual_seed(0))
Y = (X.sum(1) > 0).long()
DATA = TensorDataset(X, Y)
UNSEEDED = 2**60  # And above: such as PyTorch gives itself.


class Stop(Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self, progress):
        if progress.step == self.step:
            signal.raise_signal(signal.SIGINT)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 2))


def fit(out, model=None, data=DATA, loss=F.cross_entropy, stop_at=None, **options):
    config = TrainConfig(out=out, **{"steps": 4, "set": {"train.device": "cpu"}} | options)
    return Trainer(
        model or network(), data, None, config, loss=loss, callbacks=[Stop(stop_at)]
    ).fit()


def stop(out, *arguments, **options):
    with pytest.raises(KeyboardInterrupt):
        fit(out, *arguments, stop_at=2, **options)


def assert_refused(out, model, message, **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UserError, match=message):
        fit(out, model, **options)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("begin", [fit, stop])
def test_other_starting_weights_are_another_run(tmp_path, begin):
    begin(tmp_path)
    assert_refused(tmp_path, network(1), "begun from other weights")
    model = network(1)
    summary = fit(tmp_path, model, resume_despite=["weights"])
    assert (summary["resumed_from"], summary["steps"]) == (2 if begin is stop else None, 4)
    saved = load_file(tmp_path / "model/model.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), saved, atol=0, rtol=0)


def test_the_runs_own_weights_go_on_with_it(tmp_path):
    model, loaded = network(), network(1)
    stop(tmp_path, model)
    assert fit(tmp_path, model)["resumed_from"] == 2
    loaded.load_state_dict(load_file(tmp_path / "model/model.safetensors"))
    longer = fit(tmp_path, loaded, steps=8)
    assert (longer["resumed_from"], longer["steps"]) == (2, 8)  # The decay began in step 2.


def test_an_unseeded_script_resumes_in_a_new_process(tmp_path):
    script = RELEASED / "trainer_run.py"
    names = runpy.run_path(str(script))
    torch.manual_seed(UNSEEDED)
    with pytest.raises(KeyboardInterrupt):
        names["fit"](tmp_path, names["network"](), stop_at=4)
    subprocess.run([sys.executable, script, tmp_path], capture_output=True, check=True)
    assert json.loads((tmp_path / "summary.json").read_text())["resumed_from"] == 4


def test_a_new_unseeded_draw_resumes_a_stopped_run_but_takes_no_finished_runs_weights(
    tmp_path, outcome
):
    fit(tmp_path / "whole", network(UNSEEDED))
    stop(tmp_path / "cut", network(UNSEEDED))
    assert fit(tmp_path / "cut", network(UNSEEDED + 1))["resumed_from"] == 2
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")
    assert_refused(tmp_path / "cut", network(UNSEEDED + 2), "begun from other weights")


def loaded(change):
    """As `from_pretrained` would: the same writes to each tensor, whatever it holds."""
    state = {name: change(x.float()).to(x.dtype) for name, x in network().state_dict().items()}
    model = network(UNSEEDED + 1)
    model.load_state_dict(state)
    return model


@pytest.mark.parametrize(
    "other",
    [
        lambda: loaded(lambda x: x + 0.02 * x.std(correction=0) * torch.randn_like(x)),
        lambda: loaded(lambda x: x + 2 * x.std(correction=0) * torch.randn_like(x)),
        lambda: network(UNSEEDED + 2),
    ],
    ids=["fine-tuned", "far-off", "not-loaded"],
)
def test_chosen_weights_do_not_pass_for_a_draw_in_an_unseeded_script(tmp_path, other):
    stop(tmp_path, loaded(lambda x: x))
    assert_refused(tmp_path, other(), "begun from other weights")


def test_trained_weights_do_not_pass_for_a_draw(tmp_path):
    stop(tmp_path, network(UNSEEDED))
    model = network(UNSEEDED + 1)
    fit(None, model)
    assert_refused(tmp_path, model, "begun from other weights")


class OnDemand(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Stream:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


@pytest.mark.parametrize(
    "kind", [TensorDataset, lambda x, y: list(zip(x, y, strict=True)), OnDemand, Stream]
)
def test_one_changed_label_is_another_run(tmp_path, kind):
    stop(tmp_path, data=kind(X, Y))
    changed = Y.clone()
    changed[1234] ^= 1
    assert_refused(tmp_path, network(), "training examples has changed", data=kind(X, changed))
    assert fit(tmp_path, data=kind(X, Y))["resumed_from"] == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [F.cross_entropy, F.multi_margin_loss][n],
        lambda n: nn.CrossEntropyLoss(label_smoothing=n / 10),
        lambda n: nn.CrossEntropyLoss(torch.tensor([1.0, 1 + n])),
        lambda n: functools.partial(F.cross_entropy, label_smoothing=n / 10),
        lambda n: lambda scores, y: (1 + n) * F.cross_entropy(scores, y),
        lambda n: [lambda s, y: F.nll_loss(s, y), lambda s, y: F.nll_loss(s, y) / 2][n],
    ],
    ids=["function", "setting", "buffer", "partial", "closure", "code"],
)
def test_another_loss_is_another_run(tmp_path, make):
    stop(tmp_path, loss=make(0))
    assert_refused(tmp_path, network(), "begun with another loss", loss=make(1))
    assert fit(tmp_path, loss=make(0))["resumed_from"] == 2


def test_a_loss_may_be_mended_before_anything_is_saved_or_by_saying_so(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, loss=lambda scores, y: 1 / 0)
    stop(tmp_path)
    assert fit(tmp_path, loss=nn.CrossEntropyLoss(), resume_despite=["loss"])["resumed_from"] == 2


def test_a_run_of_version_1_resumes_and_keeps_the_weights_that_it_replaces(tmp_path, column):
    script = runpy.run_path(str(RELEASED / "trainer_run.py"))
    out = shutil.copytree(RELEASED / "trainer-1/stopped", tmp_path / "run")
    model = script["network"]()
    given = copy.deepcopy(model.state_dict())
    assert script["fit"](out, model)["resumed_from"] == 4
    expected = json.loads((RELEASED / "trainer-1/losses.json").read_text())
    assert column(out) == pytest.approx(expected, rel=1e-4)
    (kept,) = out.glob("replaced/*")
    torch.testing.assert_close(load_file(kept), given, atol=0, rtol=0)
    with pytest.raises(UserError, match="begun from other weights"):
        script["fit"](out, script["network"]())
