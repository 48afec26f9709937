"""What a steady step must not do, since a GPU would wait for it."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn import functional as F

from lmkiln.api.arguments import open_data, recipe_for
from lmkiln.objectives.table import OBJECTIVES
from lmkiln.readers.sources.inputs import inputs_of
from lmkiln.run.job import updater_for
from lmkiln.run.setup import set_up
from lmkiln.train.backend import Backend
from lmkiln.train.clock import StepClock
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.divergence import DivergenceCheck
from lmkiln.train.loop import Loop

CPU = Backend.choose("cpu", "fp32")


def stepper(flags, backend, settings):
    """Gives a function that makes the next step of that run, and its model."""
    flags = flags | {"steps": 100, "set": flags["set"] | settings}
    data = inputs_of(flags.pop("data"))
    recipe = recipe_for(flags.pop("recipe"), data, flags)
    setup = set_up(recipe, open_data(data, None, recipe), CPU, float)
    model, plan = setup.model(), setup.plan
    model.initialise()
    if backend.device.type == "meta":  # `to` would make new parameters, and untie them.
        for weight in model.parameters():
            torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.to("meta")))
    training = setup.training(model, Ranks())
    updater = updater_for(model, plan, backend, shapes_vary=not setup.objective.fills_context)
    loop = Loop(
        replica=updater.replica,
        task=training.task,
        batches=training.batches,
        micro_batch=plan.train.micro_batch,
        validation=None,
        updater=updater,
        lr=plan.optimizer.lr,
        schedule=plan.schedule,
        clock=StepClock(plan.steps),
        seed=0,
        divergence=DivergenceCheck(updater.replica),
    )
    return lambda: loop._step(loop._first_span()), model


@pytest.fixture
def reads(objective_jobs, monkeypatch):
    """Lets a step run on the meta device, and lists its reads from there."""
    reads, tolist, is_enabled = [], torch.Tensor.tolist, torch.is_autocast_enabled

    def counted(tensor):
        reads.extend([tensor.shape] * tensor.is_meta)
        return tolist(torch.full(tensor.shape, 99.0) if tensor.is_meta else tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", counted)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda x="cpu": x != "meta" and is_enabled(x))
    monkeypatch.setattr(torch, "get_device_module", lambda _: torch.random)  # To seed it.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    return reads


@pytest.mark.parametrize(
    ("objective", "settings"),
    [*((name, {}) for name in OBJECTIVES), ("similarity", {"optimizer.name": "radam"})],
    ids=str,
)
def test_a_step_reads_from_the_device_once(objective_jobs, objective, settings, reads):
    """The meta device has no values, so any other read of one fails, as does any shape that
    depends on them.
    """
    step, _ = stepper(objective_jobs[objective], Backend(torch.device("meta"), "fp32"), settings)
    step()
    reads.clear()
    for _ in range(2):
        step()
    assert len(reads) == 2


@pytest.mark.usefixtures("reads")
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_attention_can_use_a_fused_kernel_that_compiles_nothing(
    objective_jobs, objective, monkeypatch
):
    """The fused kernels need masks whose rows are contiguous. cuDNN compiles for each shape."""
    attend, cudnn_shapes, strides = F.scaled_dot_product_attention, set(), set()

    def watched(q, k, v, mask, *others, **options):
        strides.add(1 if mask is None else mask.stride(-1))
        cudnn_shapes.update([q.shape] * torch.backends.cuda.cudnn_sdp_enabled())
        return attend(q, k, v, mask, *others, **options)

    step, _ = stepper(objective_jobs[objective], Backend(torch.device("meta"), "fp32"), {})
    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    for _ in range(3):
        step()
    assert strides == {1}
    assert len(cudnn_shapes) == (objective == "causal")


@pytest.fixture
def counter(monkeypatch):
    """As on a GPU, there are none of lmkiln's kernels."""
    torch.compiler.reset()
    counter, compile_ = CompileCounter(), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, dynamic: compile_(f, dynamic=dynamic, backend=counter)
    )
    monkeypatch.setattr("lmkiln.ops.machine.native._library", lambda: "they are turned off")
    yield counter
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("objective", "settings"),
    [*((name, {}) for name in OBJECTIVES), ("causal", {"model.isolate_documents": True})],
    ids=str,
)
def test_a_steady_step_compiles_nothing(objective_jobs, counter, objective, settings):
    step, _ = stepper(objective_jobs[objective], CPU, {"train.compile": True, **settings})
    for _ in range(4):
        step()
    graphs = counter.frame_count
    for _ in range(8):
        step()
    assert 0 < graphs == counter.frame_count


def test_adaptive_dropout_changes_without_compiling(objective_jobs, counter):
    settings = {"train.compile": True, "model.adaptive_dropout": True}
    step, model = stepper(objective_jobs["span"], CPU, settings)
    graphs = []
    for probability in (0.0, 0.05, 0.1, 0.15, 0.3):
        model.backbone.set_dropout(probability)
        step()
        graphs.append(counter.frame_count)
    assert graphs[1] == graphs[-1] > 0
