"""Plans are judged by what the user asked for and by published facts, not by the sizing rule."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from lmkiln.config.plan import Hardware, Plan
from lmkiln.config.recipe import dotted
from lmkiln.data.store.store import Tokens, TokenStore
from lmkiln.models.table import config_from_hf
from lmkiln.objectives.recipes import read_recipe
from lmkiln.objectives.recommend.batches import HistorySize, LastItemSize
from lmkiln.objectives.table import OBJECTIVES, objective_of
from lmkiln.planning.architecture import Architecture
from lmkiln.planning.dataset_size import EstimatedSize, TokenizedSize
from lmkiln.planning.planner import Planner
from lmkiln.tokenizer.build import build_characters

CPU = Hardware(
    device="cpu", precision="fp32", memory_bytes=2**36, nominal_flops=1e11, measured_flops=1e11
)
GPU = Hardware(
    device="cuda",
    precision="bf16",
    memory_bytes=80 * 2**30,
    nominal_flops=4e14,
    measured_flops=6e14,
)


def planner(recipe="causal", hardware=CPU, overrides=None, **flags):
    recipe = read_recipe(recipe, flags, overrides or {})
    family = OBJECTIVES[recipe.task.name].family
    return Planner(recipe, Architecture(recipe.model, family, objective_of(recipe.task)), hardware)


def text(corpus=10**10, held=10**5, vocab_size=256, is_word_list=False):
    held = EstimatedSize(held) if held else None
    return TokenizedSize(EstimatedSize(corpus), held, vocab_size, is_word_list)


def plan(data=None, **options):
    return planner(**options).plan(data or text())[0]


def config(planned):
    return config_from_hf(planned.model.config, "the plan")


def weights(planned):
    return config(planned).hidden_weights


def step_tokens(planned):
    return planned.train.batch_size * config(planned).context


@pytest.mark.parametrize("budget", [1, 1e3, 307_200, 10**7, 10**10])
def test_a_budget_in_tokens_is_met_to_within_a_step(budget):
    planned = plan(tokens=budget)
    assert budget <= planned.steps * step_tokens(planned) < budget + step_tokens(planned)


def test_a_budget_in_epochs_is_met_to_within_a_step():
    assert plan(text(corpus=64_000), epochs=2.5, context=64, batch_size=100).steps == 25


@pytest.mark.parametrize("hardware", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("minutes", [1, 60])
def test_minutes_buy_less_than_the_peak_flops_but_not_far_less(hardware, minutes):
    """A token costs 6 FLOPs a weight (Kaplan et al., 2020)."""
    planned = plan(text(corpus=10**12), minutes=minutes, hardware=hardware)
    flops = 6 * weights(planned) * planned.steps * step_tokens(planned)
    assert planned.seconds == 60 * minutes
    assert 0.05 < flops / (hardware.measured_flops * planned.seconds) < 1


def test_a_slow_start_still_leaves_time_to_train_and_is_told_of():
    late, warnings = replace(planner(minutes=1), spent=100).plan(text())
    assert late.seconds > 100
    assert "will be late" in warnings[0]
    assert replace(planner(minutes=1), spent=5).plan(text())[1] == []


def test_the_model_the_context_and_the_batch_grow_with_the_budget():
    plans = [plan(tokens=10**power) for power in range(5, 11)]
    for size in (weights, lambda planned: config(planned).context, step_tokens):
        sizes = list(map(size, plans))
        assert sizes == sorted(sizes)
        assert sizes[0] < sizes[3] < sizes[5]


def test_a_small_corpus_limits_the_model_whatever_the_budget():
    assert weights(plan(text(corpus=10**6), tokens=10**9)) < weights(plan(tokens=10**8))
    some, many = (plan(text(corpus=10**6), epochs=epochs) for epochs in (30, 100))
    assert (some.train.batch_size, config(some)) == (many.train.batch_size, config(many))
    assert some.train.validations < many.train.validations


@pytest.mark.parametrize("budget", [10**7, 10**8, 10**9, 10**10])
def test_a_model_is_near_the_compute_optimal_size(budget):
    """That is 20 tokens a weight (Hoffmann et al., 2022). transformers counts the weights."""
    with torch.device("meta"):
        stock_config = transformers.AutoConfig.for_model(**plan(tokens=budget).model.config)
        stock = transformers.AutoModelForCausalLM.from_config(stock_config)
    assert 5 < budget / stock.num_parameters() < 40


@pytest.mark.parametrize(
    "other", [{"model.family": "llama"}, {"model.tied": True}, {"model.layers": 1}]
)
def test_only_a_decoder_with_induction_heads_gets_a_longer_context(other):
    def context(overrides):
        return config(plan(tokens=10**6, overrides=overrides)).context

    assert context(other) == context({"model.family": "gpt2"}) < context({})


def test_the_vocabulary_grows_with_the_budget_and_the_corpus():
    sizes = [planner(tokens=tokens).vocab_size(10**10) for tokens in (10**6, 10**8, 10**10)]
    assert 256 < sizes[0] < sizes[1] < sizes[2]  # Byte-level BPE begins with 256.
    assert 256 < planner(tokens=10**10).vocab_size(10**5) < sizes[0]


def test_minutes_buy_a_larger_model_on_a_faster_machine_and_on_more_of_them():
    machines = [CPU, replace(CPU, measured_flops=1e12), replace(CPU, measured_flops=1e12, ranks=8)]
    slow, fast, many = (weights(plan(minutes=5, hardware=x)) for x in machines)
    assert slow < fast < many


@pytest.mark.parametrize("budget", [{"steps": 1000}, {"tokens": 10**8}, {"epochs": 0.01}])
def test_only_minutes_let_the_hardware_decide_what_is_trained(budget):
    def trained(planned):
        return planned.model, planned.optimizer, planned.steps, planned.train.batch_size

    assert plan(**budget) == plan(hardware=replace(CPU, measured_flops=0), **budget)
    assert trained(plan(**budget)) == trained(plan(hardware=replace(GPU, ranks=8), **budget))


def test_a_plan_for_a_gpu_needs_neither_a_gpu_nor_a_clock(monkeypatch):
    expected = plan(minutes=10, hardware=GPU)
    ready = planner(minutes=10, hardware=GPU)
    with monkeypatch.context() as patch:
        for name in ("time", "monotonic", "perf_counter"):
            patch.delattr(time, name)
        for name in ("cuda", "get_num_threads"):
            patch.setattr(torch, name, None)
        found = ready.plan(text())
    assert found == (expected, [])
    assert expected.train.precision == "bf16"


def test_only_a_long_run_without_kernels_is_compiled():
    assert plan(tokens=10**8).train.compile
    assert not plan(tokens=300_000).train.compile
    assert not plan(tokens=10**8, hardware=replace(CPU, has_kernels=True)).train.compile


def test_a_run_that_cannot_be_compiled_is_told_why():
    hardware = replace(CPU, compiler_obstacle="there is no compiler")
    planned, (warning,) = planner(tokens=10**8, hardware=hardware).plan(text())
    assert not planned.train.compile
    assert "there is no compiler" in warning


def test_what_the_user_gives_is_kept():
    given = {
        "model.width": 100,
        "model.context": 48,
        "model.dropout": 0.2,
        "model.adaptive_dropout": True,
        "train.batch_size": 5,
        "train.micro_batch": 2,
        "train.validations": 3,
        "train.compile": True,
        "optimizer.lr": 0.04,
        "optimizer.head_lr": 0.3,
        "optimizer.betas": (0.5, 0.6),
        "optimizer.weight_decay": 0,
        "optimizer.table_decay": 0,
        "schedule.warmup": 0,
    }
    planned = plan(steps=7, overrides=given)
    settings, model = dotted(planned.as_recipe()), config(planned)
    assert {key: settings[key] for key in given} == given
    assert (planned.steps, model.context, model.width, model.residual_dropout) == (7, 48, 100, 0.2)


def test_a_large_batch_is_split_into_equal_micro_batches():
    micro_batch = plan(tokens=10**8, batch_size=960).train.micro_batch
    assert micro_batch < 960
    assert 960 % micro_batch == 0


def test_a_gpu_with_less_memory_gets_smaller_micro_batches_of_the_same_batch():
    large, small = (
        plan(tokens=10**9, hardware=replace(GPU, memory_bytes=gib * 2**30)).train for gib in (80, 8)
    )
    assert small.batch_size == large.batch_size
    assert small.micro_batch < large.micro_batch


def test_validation_is_whole_unless_it_would_dwarf_the_run():
    assert plan(text(held=64_000), tokens=300_000, context=64).validation_rows == 1000
    assert plan(text(held=64 * 10**7), tokens=300_000, context=64).validation_rows < 10**5
    assert plan(text(held=0), tokens=300_000).train.validations == 0


def test_validating_among_millions_of_items_costs_one_softmax_a_user_however_long_the_history():
    def users(history):
        train = HistorySize(ragged(10**5, history))
        data = TokenizedSize(train, LastItemSize(10**4), 30 * 10**6, is_word_list=True)
        sized = {"model.width": 96, "model.layers": 2}
        return plan(data, recipe="recommend", overrides=sized, minutes=10).validation_rows

    assert users(40) == pytest.approx(users(4), rel=0.02)
    assert users(40) > 100


def test_an_epoch_decays_the_weights_as_much_whatever_the_number_of_epochs():
    def decays(epochs):
        planned = plan(text(corpus=10**6), epochs=epochs)
        optimizer, steps = planned.optimizer, planned.steps / epochs
        return [optimizer.weight_decay * optimizer.lr * steps, optimizer.table_decay * steps]

    assert min(decays(4)) > 0
    assert decays(16) == pytest.approx(decays(4), rel=0.1)


def ragged(examples, length, **more):
    ends = length * np.arange(1, examples + 1)
    return Tokens(np.ones(ends[-1], np.uint8), examples, 0, 0, ends, **more)


@pytest.mark.parametrize("validates", [True, False])
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("recipe", ["causal", "seq2seq", "span", "similarity"])
def test_a_plan_is_repeated_by_its_recipe(recipe, sparse, validates):
    overrides = {"tables.sparse": sparse and recipe != "similarity"}
    first = planner(recipe, overrides=overrides, steps=500)
    split = ragged(400, 20, columns={"inputs": ragged(400, 30)}, groups=np.arange(2, 401, 2))
    store = TokenStore(Path(), build_characters(["abc"], None), {"train": split})
    size = first.architecture.defaults.size(store, "train")
    data = TokenizedSize(size, size if validates else None, 1000, is_word_list=False)
    planned, _ = first.plan(data)

    recorded = planned.as_recipe()
    assert Plan.of(recorded, **planned.numbers) == planned
    architecture = replace(first.architecture, settings=recorded.model)
    again, _ = Planner(recorded, architecture, replace(GPU, precision="fp32")).plan(data)
    assert again.as_recipe() == recorded
    assert again.steps == planned.steps
