import copy
import json

import pytest
import torch

from lmkiln.config.training import OptimizerSettings, ScheduleSettings
from lmkiln.ops.mixing import Mixing
from lmkiln.train.backend import Backend
from lmkiln.train.clock import Span
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.optim import schedules
from lmkiln.train.optim.optimizers import AdamW, MixedAdam, Muon, RectifiedAdam
from lmkiln.train.optim.parameters import parameter_kinds
from lmkiln.train.optim.updater import Updater


def moves(weights, ours, theirs):
    """How far each optimizer moves the weights, under changing learning rates and clipping."""
    mine, stock = copy.deepcopy(weights), copy.deepcopy(weights)
    ours, theirs = ours(dict(enumerate(mine))), theirs(stock)
    for step in range(1, 9):
        clip_scale = 1.0 if step % 2 else 0.05
        for a, b in zip(mine, stock, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad * clip_scale
        if step == 3:  # As for a layer that this step did not use.
            mine[0].grad = stock[0].grad = None
        ours.step(1 / step, torch.tensor(1 / clip_scale, device=mine[0].device))
        theirs.param_groups[0]["lr"] = theirs.defaults["lr"] / step
        theirs.step()
    return [(a - start, b - start) for a, b, start in zip(mine, stock, weights, strict=True)]


def test_adamw_is_pytorchs(device):
    weights = [torch.randn(shape, device=device) for shape in [(5, 40), (3,)]]
    options = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.2}
    pairs = moves(weights, lambda w: AdamW(w, **options), lambda w: torch.optim.AdamW(w, **options))
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_is_pytorchs_up_to_its_bf16_rounding(device, dtype):
    weights = [torch.randn(shape, device=device) for shape in [(48, 16), (16, 48), (48, 16)]]
    options = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}
    pairs = moves(
        weights,
        lambda w: Muon(w, **options, dtype=dtype, ranks=Ranks()),
        lambda w: torch.optim.Muon(w, **options),
    )
    for ours, theirs in pairs:
        assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize(
    ("family", "expected"),
    [("qwen3", (14, 1, 1, 9)), ("gpt2", (8, 0, 2, 18))],
)
def test_parameters_are_sorted_by_what_they_are(random_model, family, expected):
    model = random_model(family=family)
    kinds = parameter_kinds(model)
    assert tuple(len(kinds[k]) for k in ("matrix", "embedding", "head", "vector")) == expected
    assert model.head.output.weight in set(kinds["head"].values())
    assert sum(weight.numel() for weight in kinds["matrix"].values()) == model.config.hidden_weights


def test_only_the_weights_of_matmuls_are_matrices_whatever_they_are_called():
    model = torch.nn.Module()
    model.positions = torch.nn.Parameter(torch.zeros(5, 4))
    model.bias = torch.nn.Linear(4, 4)
    model.dense = torch.nn.LayerNorm((4, 4))
    model.linear = torch.nn.Embedding(4, 4)
    model.conv = torch.nn.Conv1d(4, 4, 3)
    model.attention = torch.nn.MultiheadAttention(4, 2)
    model.frozen = torch.nn.Linear(4, 4).requires_grad_(False)
    expected = [
        "bias.weight",
        "conv.weight",
        "attention.in_proj_weight",
        "attention.out_proj.weight",
    ]
    assert list(parameter_kinds(model)["matrix"]) == expected


def rectified_path(start, gradients, lr, schedule):
    weight = torch.nn.Parameter(torch.tensor(start))
    optimizer, path = RectifiedAdam({"w": weight}, lr, (0.9, 0.999), 1e-7), []
    for step, gradient in enumerate(gradients):
        weight.grad = torch.tensor(gradient)
        run = Span(step / len(gradients), (step + 1) / len(gradients))
        optimizer.step(schedules.multiplier(schedule, {"run": run}), torch.ones(()))
        path.append(weight.tolist())
    return torch.tensor(path)


def test_rectified_adam_and_its_schedule_follow_tensorflow_addons(reference):
    expected = json.loads((reference / "radam.json").read_text())
    schedule = ScheduleSettings("radam", warmup=0.1, floor=1e-6 / 0.1)
    path = rectified_path(expected["start"], expected["gradients"], 0.1, schedule)
    torch.testing.assert_close(path, torch.tensor(expected["parameters"]), atol=1e-5, rtol=0)


def test_rectified_adam_decays_weights_at_the_full_learning_rate():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = RectifiedAdam({"w": weight}, 0.1, (0.9, 0.999), 1e-7, weight_decay=0.5)
    for _ in range(10):
        weight.grad = torch.zeros(2)
        optimizer.step(1.0, torch.ones(()))
    assert weight.tolist() == pytest.approx([0.95**10] * 2)


@pytest.mark.parametrize("skipped", [0, 2, 7])
def test_rectified_adam_goes_on_as_if_a_skipped_step_had_not_been(skipped):
    gradients, ends = torch.randn(12, 3, 1), []
    for path in (gradients, [*gradients[:skipped], gradients[0] * torch.nan, *gradients[skipped:]]):
        layer = torch.nn.Linear(1, 3, bias=False)
        torch.nn.init.ones_(layer.weight)
        optimizer = RectifiedAdam({"w": layer.weight}, 0.1, (0.9, 0.999), 1e-7)
        updater = Updater(Replica(layer, Backend.choose("cpu", "fp32")), [optimizer], clip=0)
        for step, gradient in enumerate(path):
            layer.weight.grad = gradient.clone()
            updater.review(step, 1.0, float(updater.update(1.0)))
        ends.append(layer.weight)
    assert torch.equal(*ends)


def test_mixed_adam_trains_an_embedding_as_adam_trains_its_parts():
    mixing = Mixing([{"a": 3.0, "b": 4.0}, {"b": 1.0}, {"c": 2.0, "a": 2.0, "d": 1.0}])
    matrix = torch.tensor([[0.6, 0.8, 0, 0], [0, 1, 0, 0], [2 / 3, 0, 2 / 3, 1 / 3]])
    parts, target = torch.randn(4, 5, requires_grad=True), torch.randn(3, 5)
    table = mixing.mix(parts.detach()).requires_grad_()
    settings = OptimizerSettings(embedding_lr=0.1, betas=(0.8, 0.95))
    ours = MixedAdam(table, mixing, Ranks(), settings)
    theirs = torch.optim.Adam([parts], 0.1, (0.8, 0.95))
    for _ in range(5):
        table.grad = parts.grad = None
        for rows in (table, matrix @ parts):
            (rows - target).square().sum().backward()
        ours.step(1, torch.ones(()))
        theirs.step()
    torch.testing.assert_close(table, matrix @ parts)


@pytest.mark.parametrize("divisor", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", [AdamW, RectifiedAdam, Muon])
def test_a_divisor_that_is_not_finite_changes_nothing(device, kind, divisor):
    weights = {name: torch.randn(6, 4, device=device, requires_grad=True) for name in "ab"}
    settings = (0.9, 0.1, torch.float32, Ranks()) if kind is Muon else ((0.9, 0.99), 1e-8, 0.1)
    optimizer = kind(weights, 0.1, *settings)
    for value in (2.0, divisor):
        before = copy.deepcopy(weights | optimizer.state())
        for weight in weights.values():
            weight.grad = value * torch.randn_like(weight)
        optimizer.step(1.0, torch.tensor(value, device=device))
        now = weights | optimizer.state()
        assert {torch.equal(before[name], now[name]) for name in now} == {value != 2}
