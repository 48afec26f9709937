import copy

import pytest
import torch

from lmkiln.train.optimizers import AdamW, Muon, parameter_kinds


def moves(weights, ours, theirs):
    """How far each optimizer takes a copy of the weights, under changing rates and clipping."""
    mine, stock = copy.deepcopy(weights), copy.deepcopy(weights)
    ours, theirs = ours(mine), theirs(stock)
    for step in range(1, 9):
        clip_scale = 1.0 if step % 2 else 0.05
        for a, b in zip(mine, stock, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad * clip_scale
        ours.step(1 / step, clip_scale)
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
        weights, lambda w: Muon(w, **options, dtype=dtype), lambda w: torch.optim.Muon(w, **options)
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
    assert model.head.weight in set(kinds["head"])
    assert sum(weight.numel() for weight in kinds["matrix"]) == 2 * model.config.block_weights
