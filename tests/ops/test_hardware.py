from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from lmkiln import UserError
from lmkiln.config.plan import OptimizerPlan
from lmkiln.data.store.store import Tokens
from lmkiln.objectives.causal import CausalTask, NextTokens
from lmkiln.objectives.text.windows import ShuffledWindows
from lmkiln.ops.attention import causal_attention
from lmkiln.ops.linear import linear
from lmkiln.ops.machine import hardware, native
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


def test_only_a_copy_to_cuda_does_not_wait():
    tensor = SimpleNamespace(to=lambda device, non_blocking: non_blocking)
    waits = {kind: not hardware.moved(tensor, torch.device(kind)) for kind in ("cuda", "mps")}
    assert waits == {"cuda": False, "mps": True}
    sources = Path(hardware.__file__).parents[2].rglob("*.py")
    assert [path.name for path in sources if "non_blocking" in path.read_text()] == ["hardware.py"]


def test_off_the_cpu_attention_is_given_a_key_for_each_head(monkeypatch):
    """With groups, only FlashAttention avoids keeping every score, and a T4 lacks it."""
    calls = []

    def attend(q, k, *_, enable_gqa, **__):
        calls.append((k.size(1), enable_gqa))
        return q

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    q, k = (torch.empty(2, 9, heads, 8, device="meta") for heads in (6, 2))
    causal_attention(q, k, k)
    assert calls == [(6, False)]


def test_a_fake_tensor_never_reaches_the_kernels():
    assert native.takes(torch.ones(4, 8)) == (not native.obstacle())
    with FakeTensorMode():
        assert linear(torch.ones(40, 8), torch.ones(3, 8)).shape == (40, 3)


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
