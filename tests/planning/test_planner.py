from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lmkiln.data.store.store import Tokens, TokenStore
from lmkiln.models.table import config_from_hf
from lmkiln.objectives.recipes import read_recipe
from lmkiln.ops.machine import compilation, hardware, memory, native
from lmkiln.planning.planner import Planner
from lmkiln.tokenizer.build import build_characters
from lmkiln.train.backend import Backend


@pytest.fixture(autouse=True)
def a_large_machine(monkeypatch):
    monkeypatch.setattr(memory, "total_bytes", lambda device: 2**36)


def tokens(length):
    return Tokens(np.broadcast_to(np.uint8(0), length + 1), 1, length, 0)


def plan(corpus=10**10, held=10**5, overrides=None, **flags):
    recipe = read_recipe("causal", flags, overrides or {})
    parts = {"train": tokens(corpus), "validation": tokens(held)}
    store = TokenStore(Path(), build_characters(["abc"], None), parts)
    planned = Planner(recipe, Backend(torch.device("cpu"), "fp32")).plan(store)
    config = config_from_hf(planned.recipe.model.config, "the plan")
    return SimpleNamespace(**vars(planned), **vars(planned.recipe.train), config=config)


def weights(planned):
    return planned.config.hidden_weights


@pytest.mark.parametrize("budget", [1, 1e3, 307_200, 10**7, 10**10])
def test_a_budget_in_tokens_is_met_to_within_a_step(budget):
    planned = plan(tokens=budget)
    a_step = planned.batch_size * planned.config.context
    assert budget <= planned.steps * a_step < budget + a_step


def test_a_budget_in_epochs_is_met_to_within_a_step():
    assert plan(corpus=64_000, epochs=2.5, context=64, batch_size=100).steps == 25


def test_more_budget_gives_a_larger_model_batch_and_context_until_the_corpus_limits_it():
    small, medium, large = (plan(tokens=10**power) for power in (5, 8, 10))
    for size in (weights, lambda p: p.config.context, lambda p: p.batch_size * p.config.context):
        assert size(small) < size(medium) < size(large)
    assert weights(plan(corpus=10**6, tokens=10**9)) < weights(medium)


@pytest.mark.parametrize("budget", [10**7, 10**8, 10**9, 10**10])
def test_a_model_has_about_a_weight_for_ten_tokens(budget):
    assert 6 < budget / weights(plan(tokens=budget)) < 15


@pytest.mark.parametrize(
    "other", [{"model.family": "llama"}, {"model.tied": True}, {"model.layers": 1}]
)
def test_only_a_decoder_that_copies_gets_longer_rows(other):
    gpt2 = plan(tokens=10**6, overrides={"model.family": "gpt2"}).config.context
    assert (
        plan(tokens=10**6, overrides=other).config.context
        == gpt2
        < plan(tokens=10**6).config.context
    )


@pytest.mark.parametrize(("tokens", "size"), [(10**6, 2048), (2 * 10**6, 4096), (10**9, 32768)])
def test_the_vocabulary_grows_with_the_budget(tokens, size):
    recipe = read_recipe("causal", {"tokens": tokens}, {})
    assert Planner(recipe, Backend(torch.device("cpu"), "fp32")).vocab_size(10**10) == size


def test_minutes_buy_a_larger_model_on_a_faster_machine(monkeypatch):
    sizes = []
    for flops in (1e11, 1e12):
        monkeypatch.setattr(hardware, "measure_flops", lambda *_, flops=flops: flops)
        sizes.append(weights(plan(minutes=5)))
    assert sizes[0] < sizes[1]


def test_only_minutes_consult_a_timer(monkeypatch):
    monkeypatch.delattr(hardware, "measure_flops")
    assert plan(steps=1000) == plan(steps=1000)


def test_only_a_long_run_without_kernels_is_compiled(monkeypatch):
    monkeypatch.setattr(compilation, "obstacle", lambda device: None)
    monkeypatch.setattr(native, "obstacle", lambda: None)
    assert not plan(tokens=10**8).recipe.train.compile
    monkeypatch.setattr(native, "obstacle", lambda: "there are none")
    assert not plan(tokens=300_000).recipe.train.compile
    assert plan(tokens=10**8).recipe.train.compile


def test_what_the_user_gives_is_kept():
    overrides = {"model.width": 100, "optimizer.weight_decay": 0, "schedule.warmup": 0}
    planned = plan(steps=7, context=48, batch_size=5, lr=0.04, dropout=0.2, overrides=overrides)
    config, optimizer = planned.config, planned.recipe.optimizer
    assert (planned.steps, planned.batch_size, config.context, config.width) == (7, 5, 48, 100)
    assert (optimizer.lr, optimizer.weight_decay, config.residual_dropout) == (0.04, 0, 0.2)
    assert planned.recipe.schedule.warmup == 0


def test_a_large_batch_is_split_into_equal_passes():
    planned = plan(tokens=10**8, batch_size=960)
    assert planned.micro_batch < 960
    assert 960 % planned.micro_batch == 0


def test_validation_is_whole_unless_it_would_dwarf_the_run():
    assert plan(tokens=300_000, context=64, held=64_000).validation_rows == 1000
    assert plan(tokens=300_000, context=64, held=64 * 10**7).validation_rows < 10**5


def test_many_epochs_bring_more_validations_but_no_larger_batch():
    few, many = (plan(corpus=10**6, epochs=epochs) for epochs in (8, 100))
    assert (few.batch_size, few.config) == (many.batch_size, many.config)
    assert (few.validations, many.validations) == (20, 100)


@pytest.mark.parametrize("epochs", [4, 16])
def test_a_new_decoder_forgets_at_one_pace_an_epoch_whatever_their_number(epochs):
    planned = plan(corpus=10**6, epochs=epochs)
    optimizer, an_epoch = planned.recipe.optimizer, planned.steps / epochs
    assert optimizer.weight_decay * optimizer.lr * an_epoch == pytest.approx(1, rel=0.05)
    assert optimizer.table_decay * an_epoch == pytest.approx(1.5, rel=0.05)
