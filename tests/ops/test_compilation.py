import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor import exc as inductor_errors

from lmkiln.models.packed import Packed
from lmkiln.ops.loss import IGNORED
from lmkiln.ops.machine import compilation, hardware, native


@pytest.fixture(autouse=True)
def fresh_compiler():
    # Scalar C++ compiles far sooner, and PyTorch builds no trial program for each instruction set.
    inductor_config.cpp.vec_isa_ok = False  # For good: undoing a patch hides it in PyTorch 2.11.
    torch.compiler.reset()
    counters.clear()
    compilers = inductor_config.cpp.cxx
    yield
    inductor_config.cpp.cxx = compilers


@pytest.mark.parametrize(
    ("family", "precision", "tolerance"), [("qwen3", "fp32", 1e-4), ("gpt2", "bf16", 5e-2)]
)
def test_compiled_steps_match_the_plain_loss_with_one_graph_for_all_blocks(
    random_model, logits, device, family, precision, tolerance
):
    if obstacle := compilation.obstacle(device):
        pytest.skip(obstacle)
    if precision == "bf16" and device.type == "cuda" and not hardware.has_bf16(device):
        pytest.skip("This GPU has no bf16.")  # A CPU emulates it.
    plain = random_model(family=family, layers=3).to(device)
    compiled = copy.deepcopy(plain)
    compiler = compilation.TrainingCompiler(compiled)
    ids, targets = torch.randint(50, (2, 3, 16), device=device)
    targets[0, :5] = IGNORED

    expected = torch.nn.functional.cross_entropy(logits(plain, ids).mT, targets, reduction="sum")
    expected.backward()
    types = set()
    compiled.backbone.norm.register_forward_hook(lambda _, given, out: types.add(out.dtype))
    with hardware.autocast(device, precision):
        got = compiled(Packed.of_rows(ids), targets.flatten())
    assert types == {hardware.DTYPES[precision]}
    got.backward()
    with torch.no_grad():
        compiled.eval()(Packed.of_rows(ids[:1, :7]), targets[0, :7])

    assert compiler.active
    assert counters["stats"]["unique_graphs"] == 2  # The block and the loss.
    assert not counters["graph_break"]
    assert got.item() == pytest.approx(expected.item(), rel=tolerance)
    for ours, theirs in zip(compiled.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= tolerance * theirs.grad.norm()


@pytest.mark.parametrize("error", ["TritonMissing", "GPUTooOldForTriton"])
def test_a_failure_of_triton_leaves_the_model_running_uncompiled(monkeypatch, error):
    def backend(*_):
        gpu = SimpleNamespace(name="GTX 1080", major=6, minor=1)
        raise getattr(inductor_errors, error)(*[gpu] * (error != "TritonMissing"), None)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    layer, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    expected = layer(x)
    compiler = compilation.TrainingCompiler(layer)
    assert torch.equal(layer(x), expected)
    assert not compiler.active


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"], ids=["absent", "broken"])
def test_without_a_compiler_a_run_says_so_once_and_goes_on(
    command, corpus, column, tmp_path, monkeypatch, compiler
):
    native.obstacle()  # lmkiln's own kernels are built once a process, and later tests need them.
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    inductor_config.cpp.cxx = None, compiler  # It has read CXX already.
    flags = ["--steps", 3, "--set", "train.compile=true", "--set", "train.device=cpu"]
    flags += ["--vocab", "char", "--set", "model.family=gpt2", "--set", "model.width=16"]
    result = command("train", corpus, "--out", tmp_path / "run", *flags)
    assert result.stderr.count("Running uncompiled") == 1
    assert len(column(tmp_path / "run")) == 3
    assert (tmp_path / "run/model/model.safetensors").exists()
