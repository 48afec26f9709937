import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

from lmkiln import TrainConfig, Trainer

DATA = [(x, x.sum(0, keepdim=True)) for x in torch.randn(8, 4)]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def compiled(module):
    return torch.compile(module, backend="eager")


def with_a_compiled_layer(net):
    return nn.Sequential(compiled(net[0]), *net[1:])


def fit(model, out, steps):
    config = TrainConfig(out=out, steps=steps, set={"train.device": "cpu"})
    return Trainer(model, DATA, DATA, config, loss=F.mse_loss).fit()


@pytest.mark.parametrize(
    "wrap",
    [compiled, with_a_compiled_layer, nn.DataParallel, lambda x: compiled(nn.DataParallel(x))],
)
def test_the_plain_network_loads_what_a_wrapped_one_saved(tmp_path, monkeypatch, wrap):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # For DataParallel.
    trained, expected, loaded = network(), network(), network()
    fit(wrap(trained), tmp_path / "run", steps=2)
    fit(expected, None, steps=2)
    loaded.load_state_dict(load_file(tmp_path / "run/model/model.safetensors"))
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict())
    torch.testing.assert_close(trained.state_dict(), expected.state_dict())
    assert fit(wrap(loaded), tmp_path / "run", steps=4)["resumed_from"]


def test_a_layer_that_is_only_called_module_keeps_its_name(tmp_path):
    model = nn.Sequential()
    model.add_module("module", nn.Linear(4, 1))
    fit(model, tmp_path / "run", steps=1)
    assert load_file(tmp_path / "run/model/model.safetensors").keys() == model.state_dict().keys()


def test_a_run_that_was_saved_with_the_wrappers_keys_resumes(tmp_path):
    model, path = compiled(network()), tmp_path / "run/model/model.safetensors"
    fit(model, tmp_path / "run", steps=2)
    save_file(model.state_dict(), path)
    assert fit(compiled(network()), tmp_path / "run", steps=4)["resumed_from"]
    assert load_file(path).keys() == network().state_dict().keys()
