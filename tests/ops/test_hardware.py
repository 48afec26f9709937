import numpy as np
import pytest
import torch

from lmkiln import UserError
from lmkiln.config.plan import OptimizerPlan
from lmkiln.data.store.store import Tokens
from lmkiln.objectives.causal import CausalTask, NextTokens
from lmkiln.objectives.text.windows import ShuffledWindows
from lmkiln.ops.machine import hardware
from lmkiln.train.backend import Backend
from lmkiln.train.batches import SeekableBatches
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.optim.optimizers import build_optimizers
from lmkiln.train.optim.updater import Updater


@pytest.mark.parametrize(
    ("features", "onednn", "precision"),
    [
        ({"avx2": True, "avx512_bf16": False}, False, "fp32"),
        ({"avx512_f": True, "avx512_bf16": False}, True, "fp32"),  # Skylake: oneDNN emulates.
        ({"avx512_bf16": True}, True, "bf16"),
        ({"amx_bf16": True}, True, "bf16"),
        ({"bf16": True}, True, "bf16"),
        ({"bf16": True}, False, "fp32"),  # Apple's CPUs.
    ],
)
def test_a_cpu_uses_bf16_only_where_it_has_the_instructions(
    monkeypatch, features, onednn, precision
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(hardware, "_onednn_takes_bf16", lambda: onednn)
    assert Backend.choose("cpu").precision == precision


def test_onednn_can_be_asked_about_bf16_and_turned_off():
    if {"avx512_bf16", "amx_bf16"} & {x for x, has in torch.cpu.get_capabilities().items() if has}:
        assert hardware._onednn_takes_bf16()
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert not hardware._onednn_takes_bf16()


@pytest.mark.parametrize(("capability", "precision"), [(8, "bf16"), (7, "fp16"), (6, "fp32")])
def test_a_gpu_is_preferred_and_uses_bf16_unless_it_would_be_emulated(
    monkeypatch, capability, precision
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda,
        "is_bf16_supported",
        lambda including_emulation: capability >= 8 or including_emulation,
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    assert Backend.choose() == Backend(torch.device("cuda"), precision)


def test_an_absent_device_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="no mps device"):
        Backend.choose("mps")


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_step_on_a_gpu_never_waits_for_it(random_model, device, family, optimizer):
    """Only CUDA can tell of a wait. On other devices, this shows that the step runs."""
    on_waiting = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
    replica = Replica(random_model(family=family), Backend.choose(device.type))
    learning_rates = dict.fromkeys(["lr", "embedding_lr", "head_lr"], 1e-3)
    settings = OptimizerPlan(name=optimizer, betas=(0.9, 0.95), weight_decay=0.1, **learning_rates)
    updater = Updater(replica, build_optimizers(replica, settings), clip=1.0)
    tokens = Tokens(np.arange(500) % 50, 1, 0, 0)
    batches = SeekableBatches(NextTokens(ShuffledWindows(tokens, 16, 0)), 4)
    task = CausalTask(tokens)
    on_waiting("error")
    try:
        for step in range(2):
            parts = batches.at(step, 2)
            task.accumulate(replica, parts, task.count(parts), updater.loss_scale)
            norm = updater.update(1.0)
            if device.type == "cuda":
                batches.prefetch(step + 1, 2)
    finally:
        on_waiting("default")
    assert norm.isfinite()
