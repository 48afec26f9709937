"""What a first program passes to `Trainer` works, or is answered with what to pass."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from lmkiln import Callback, TrainConfig, Trainer, UserError

X, Y = torch.randn(8, 4), torch.arange(8) % 3
DATA = TensorDataset(X, Y)


class Scoring(nn.Linear):
    def forward(self, x, y):
        return F.cross_entropy(super().forward(x), y)


class Faulty(nn.Linear):
    def forward(self, x):
        return super().forward(x, x)


def fit(**given):
    usual = {"model": nn.Linear(4, 3), "train_set": DATA, "loss": F.cross_entropy}
    return Trainer(**(usual | given)).fit()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loss": None}, r"Linear.forward cannot take 2 .* pass a loss"),
        ({"loss": None, "train_set": [{"input": X[0], "labels": 0}]}, "input, labels .* a loss"),
        ({"model": Scoring(4, 3)}, "'y'.* leave loss= out"),
        ({"loss": nn.CrossEntropyLoss}, r"Pass loss=CrossEntropyLoss\(\)"),
        ({"loss": "mse"}, "expected a function of the model's output and the target"),
        ({"loss": lambda output: output.sum()}, "expected a function"),
        ({"loss": lambda output, target: output.sum().item()}, r"without \.item"),
        ({"loss": lambda output, target: (output.argmax(1) != target).float()}, "no gradient"),
        ({"callbacks": [Callback]}, r"Pass Callback\(\)"),
        ({"callbacks": [lambda: None]}, "a function of one argument"),
        ({"callbacks": [object()]}, "subclass of lmkiln.Callback"),
        ({"model": nn.Linear}, "Pass an instance"),
        ({"model": "gpt2"}, "not a torch.nn.Module"),
        ({"model": nn.LazyLinear(3)}, "Call it once on a batch"),
        ({"val_set": TrainConfig()}, "Pass it as config="),
        ({"config": {"epochs": 2}}, r"TrainConfig\(\*\*config\)"),
        ({"train_set": X, "val_set": Y}, "TensorDataset"),
        ({"train_set": (X, Y)}, "TensorDataset"),
        ({"train_set": {"input": X, "labels": Y}}, "TensorDataset"),
        ({"train_set": "rows.csv"}, "is a path"),
        ({"train_set": [(X[0], 0), (X[0, :2], 1)]}, "Pass collate="),
    ],
)
def test_a_mistake_is_answered_with_what_to_pass(given, message):
    with pytest.raises(UserError, match=message):
        fit(**given)


def test_an_error_inside_the_model_is_left_as_it_is():
    with pytest.raises(TypeError, match="positional arguments"):
        fit(model=Faulty(4, 3))


@pytest.mark.parametrize("in_list", [True, False])
def test_a_function_is_called_after_each_step(tmp_path, in_list):
    steps = []

    def note(progress):
        steps.append(progress.step)
        progress.stop = progress.step == 3

    fit(config=TrainConfig(out=tmp_path / "run", steps=9), callbacks=[note] if in_list else note)
    assert steps == [1, 2, 3]
