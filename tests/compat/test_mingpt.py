import copy
import logging
import math

import pytest
import torch
from torch import nn

from lmkiln import UserError
from lmkiln.compat.mingpt import Trainer, TrainerConfig


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok_emb, self.pos_emb = nn.Embedding(7, 8), nn.Parameter(torch.randn(1, 3, 8))
        self.ln_f, self.head = nn.LayerNorm(8), nn.Linear(8, 7)

    def forward(self, x, y):
        logits = self.head(self.ln_f(self.tok_emb(x) + self.pos_emb))
        return logits, nn.functional.cross_entropy(logits.mT, y)


class Seen(list):
    """A dataset that notes what is read, and can fail like a machine."""

    def __init__(self, count):
        super().__init__(
            (x, torch.tensor([-100, x[0], x[1]])) for x in torch.randint(7, (count, 3))
        )
        self.read, self.fail_after = [], math.inf

    def __getitem__(self, index):
        self.read.append(index)
        if len(self.read) > self.fail_after:
            raise RuntimeError("power cut")
        return super().__getitem__(index)


def test_it_is_the_originals_recipe_with_its_bugs_fixed(tmp_path, caplog):
    model, train, test = Model(), Seen(10), Seen(5)
    plain = copy.deepcopy(model)
    options = {"lr_decay": True, "warmup_tokens": 20, "final_tokens": 50, "weight_decay": 0.5}
    config = TrainerConfig(
        max_epochs=4,
        batch_size=4,
        learning_rate=0.05,
        ckpt_path=tmp_path / "m.pt",
        mine=1,
        **options,
    )
    trainer = Trainer(model, train, test, config)
    with caplog.at_level(logging.INFO):
        trainer.train()

    epochs = [train.read[-40:][n : n + 10] for n in range(0, 40, 10)]
    assert all(sorted(order) == list(range(10)) for order in epochs)
    assert len({tuple(order) for order in epochs}) == 4

    rest = [weight for weight in plain.parameters() if weight is not plain.head.weight]
    groups = [{"params": [plain.head.weight]}, {"params": rest, "weight_decay": 0}]
    optimizer, tokens = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.5), 0
    for rows in (order[n : n + 4] for order in epochs for n in (0, 4, 8)):
        tokens += 2 * len(rows)
        cosine = max(0.1, (1 + math.cos(math.pi * min(1, (tokens - 20) / 30))) / 2)
        for group in optimizer.param_groups:
            group["lr"] = 0.05 * (tokens / 20 if tokens < 20 else cosine)
        optimizer.zero_grad()
        plain(*torch.utils.data.default_collate([train[n] for n in rows]))[1].backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
    saved = torch.load(tmp_path / "m.pt", map_location="cpu")
    torch.testing.assert_close(saved, plain.state_dict(), atol=1e-4, rtol=0)
    assert not model.training
    assert (trainer.tokens, trainer.config.mine, trainer.model) == (80, 1, model)

    logged = [record.args[0] for record in caplog.records if "test loss" in record.msg]
    assert len(logged) == 4
    whole = plain(*torch.utils.data.default_collate(list(test)))[1].item()
    assert logged[-1] == pytest.approx(whole, abs=1e-4)


def test_a_run_resumes_and_other_settings_begin_a_new_one(tmp_path, capsys):
    data, first = Seen(200), Model()

    def train(name, epochs=3, **options):
        model = copy.deepcopy(first)
        config = TrainerConfig(
            max_epochs=epochs, batch_size=50, ckpt_path=tmp_path / name, **options
        )
        Trainer(model, data, list(data)[:9], config).train()
        return model.state_dict()

    expected = train("whole.pt")
    data.read, data.fail_after = [], 550
    with pytest.raises(RuntimeError, match="power cut"):
        train("cut.pt")
    data.fail_after = math.inf
    torch.testing.assert_close(train("cut.pt"), expected, atol=0, rtol=0)
    assert "Resuming from step 8" in capsys.readouterr().err

    assert not torch.equal(
        train("cut.pt", 4, learning_rate=0.1)["head.bias"], expected["head.bias"]
    )
    assert "now it is 0.1. Beginning a new run" in capsys.readouterr().err


@pytest.mark.parametrize("path", [None, "m.pt"])
def test_each_call_trains_more_in_another_order(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    model, data, biases, orders = Model(), Seen(10), set(), set()
    for _ in range(3):
        Trainer(model, data, None, TrainerConfig(max_epochs=1, ckpt_path=path)).train()
        biases.add(model.head.bias[0].item())
        orders.add(tuple(data.read[-10:]))
    assert len(biases) == len(orders) == 3
    assert len(list(tmp_path.glob("*/summary.json"))) == (3 if path else 0)


def same(state, other):
    return all(torch.equal(state[name], other[name]) for name in state)


def test_no_call_deletes_an_earlier_calls_weights(tmp_path):
    model, data, states = Model(), Seen(10), []
    torch.save(model.state_dict(), tmp_path / "m.pt")  # The user's own.
    for _ in range(4):
        states.append(copy.deepcopy(model.state_dict()))
        Trainer(model, data, None, TrainerConfig(max_epochs=1, ckpt_path=tmp_path / "m.pt")).train()
    kept = [torch.load(path) for path in tmp_path.glob("m.pt*") if path.is_file()]
    assert all(any(same(state, found) for found in kept) for state in states)
    assert same(torch.load(tmp_path / "m.pt"), model.state_dict())


def train_until_a_power_cut(model, data, config):
    data.read, data.fail_after = [], 550
    with pytest.raises(RuntimeError, match="power cut"):
        Trainer(model, data, list(data)[:9], config).train()
    data.fail_after = math.inf


@pytest.mark.parametrize("finished", [False, True])
def test_another_model_with_the_same_ckpt_path_trains_as_if_alone(tmp_path, finished):
    data, options = Seen(200), {"batch_size": 50, "ckpt_path": tmp_path / "m.pt"}
    config = TrainerConfig(max_epochs=3, **options)
    if finished:
        Trainer(Model(), data, list(data)[:9], TrainerConfig(max_epochs=1, **options)).train()
    else:
        train_until_a_power_cut(Model(), data, config)
    model = Model()
    alone = copy.deepcopy(model)
    Trainer(alone, data, list(data)[:9], TrainerConfig(max_epochs=3, batch_size=50)).train()
    Trainer(model, data, list(data)[:9], config).train()
    assert same(model.state_dict(), alone.state_dict())
    assert list(tmp_path.glob("m.pt.previous-run/checkpoints/step-*"))


@pytest.mark.parametrize("loads", [False, True], ids=["unseeded", "from-ckpt-path"])
def test_a_script_that_is_run_again_resumes(tmp_path, capsys, loads):
    data = Seen(200)
    config = TrainerConfig(max_epochs=3, batch_size=50, ckpt_path=tmp_path / "m.pt")
    torch.manual_seed(2**60)  # As PyTorch seeds itself.
    train_until_a_power_cut(Model(), data, config)
    torch.manual_seed(2**61)
    model = Model()
    if loads:
        model.load_state_dict(torch.load(config.ckpt_path))
    Trainer(model, data, list(data)[:9], config).train()
    assert "Resuming from step" in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"m.pt", "m.pt.run"}


def test_an_overfitted_model_keeps_its_last_weights_and_is_told_so(capsys, caplog):
    model, train, test = Model(), Seen(4), Seen(50)
    with caplog.at_level(logging.INFO):
        Trainer(model, train, test, TrainerConfig(max_epochs=20, learning_rate=0.05)).train()
    logged = [record.args[0] for record in caplog.records if "test loss" in record.msg]
    loss = model(*torch.utils.data.default_collate(list(test)))[1].item()
    assert min(logged) < logged[-1] == pytest.approx(loss, rel=1e-5)
    assert "The last weights, not the best, are kept" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("given", "same"),
    [
        ({"grad_norm_clip": math.inf}, {"grad_norm_clip": 1e9}),
        ({"learning_rate": torch.tensor(0.5)}, {"learning_rate": 0.5}),
        ({"betas": torch.tensor([0.5, 0.75]).numpy()}, {"betas": (0.5, 0.75)}),
        ({"lr_decay": True, "warmup_tokens": 0, "final_tokens": math.inf}, {}),
        ({"lr_decay": True, "warmup_tokens": 0, "final_tokens": 0}, {"learning_rate": 3e-5}),
        ({"lr_decay": True, "warmup_tokens": math.inf}, {"max_epochs": 0}),
        ({"learning_rate": 0}, {"max_epochs": 0}),
    ],
)
def test_it_takes_the_values_that_the_original_takes(given, same):
    model, data = Model(), Seen(6)
    expected = copy.deepcopy(model)
    Trainer(model, data, [], TrainerConfig(**{"max_epochs": 2} | given)).train()
    Trainer(expected, data, None, TrainerConfig(**{"max_epochs": 2} | same)).train()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("name", ["grad_norm_clip", "learning_rate", "num_workers", "betas"])
def test_an_error_names_the_field_that_the_user_wrote(name):
    with pytest.raises(UserError, match=f"^TrainerConfig.{name}: expected"):
        Trainer(Model(), Seen(2), None, TrainerConfig(**{name: -1})).train()


def test_a_parallel_model_is_saved_bare(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model, config = Model(), TrainerConfig(max_epochs=1, ckpt_path=tmp_path / "m.pt")
    Trainer(nn.DataParallel(model), Seen(2), None, config).train()
    torch.testing.assert_close(torch.load(tmp_path / "m.pt"), model.state_dict())


def test_idle_gpus_are_pointed_out(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    Trainer(Model(), Seen(10), None, TrainerConfig(max_epochs=1)).train()
    assert "3 of 4 GPUs are idle" in capsys.readouterr().err
