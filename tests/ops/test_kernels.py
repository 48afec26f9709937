"""Each fast path against its plain formula, in values and in gradients."""

import math

import pytest
import torch
from torch.nn import functional as F

from lmkiln.ops import attention, hardware, norm, updates
from lmkiln.ops.loss import IGNORED, OutputLayer

# Of the largest value. bf16 keeps 8 bits, and a result passes through a few roundings.
TOLERANCE = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 3e-3}


def assert_same(fast, plain, inputs, device, precision="fp32"):
    """The plain formula runs on the CPU, in double precision."""
    ours = [x.to(device, copy=True).requires_grad_() for x in inputs]
    exact = [x.double().requires_grad_() for x in inputs]
    got, expected = fast(*ours), plain(*exact)
    upstream = torch.randn(expected.shape)
    got.backward(upstream.to(got))
    expected.backward(upstream.double())
    for a, b in [(got, expected), *((x.grad, y.grad) for x, y in zip(ours, exact, strict=True))]:
        assert a.shape == b.shape
        assert (a.cpu().double() - b).abs().max() <= TOLERANCE[precision] * b.abs().max()


def plain_attention(q, k, v):
    k, v = (x.repeat_interleave(q.size(1) // k.size(1), dim=1) for x in (k, v))
    visible = torch.ones(k.size(2), k.size(2)).tril()[-q.size(2) :].bool()
    return (q @ k.mT / math.sqrt(q.size(3))).where(visible, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("kernel", [attention.fused_attention, attention.explicit_attention])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("queries", "kv_heads"), [(19, 4), (19, 2), (1, 2), (5, 4)])
def test_attention(device, kernel, precision, queries, kv_heads):
    inputs = [torch.randn(2, 4, queries, 8), *torch.randn(2, 2, kv_heads, 19, 8)]

    def fast(*qkv):
        return kernel(*(x.to(hardware.DTYPES[precision]) for x in qkv), 0.0)

    assert_same(fast, plain_attention, inputs, device, precision)


@pytest.mark.parametrize("kernel", [attention.fused_attention, attention.explicit_attention])
def test_attention_dropout_varies_about_the_plain_result(kernel):
    q, k, v = torch.randn(3, 1, 1, 6, 4)
    draws = kernel(*(x.expand(20_000, -1, -1, -1) for x in (q, k, v)), 0.25)
    assert draws.std(0).min() > 0.01
    torch.testing.assert_close(draws.mean(0), plain_attention(q, k, v)[0], atol=0.04, rtol=0)


class Loss(OutputLayer):
    forward = OutputLayer.loss


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("rows", "vocab_size"), [(7, 11), (650, 4100)], ids=["whole", "chunks"])
def test_chunked_loss(device, precision, rows, vocab_size):
    targets = torch.randint(vocab_size, (2, rows))
    targets[0, ::3] = IGNORED

    def fast(hidden, weight):
        with hardware.autocast(device, precision):
            arguments = hidden, targets.to(device)
            return torch.func.functional_call(Loss(8, vocab_size), {"weight": weight}, arguments)

    def plain(hidden, weight):
        return F.cross_entropy(
            (hidden @ weight.T).flatten(0, 1), targets.flatten(), reduction="sum"
        )

    inputs = [torch.randn(2, rows, 8), torch.randn(vocab_size, 8) / 2]
    assert_same(fast, plain, inputs, device, precision)
    with torch.no_grad():
        value = fast(*(x.to(device) for x in inputs)).item()
    assert value == pytest.approx(plain(*inputs).item(), rel=TOLERANCE[precision])


def test_the_loss_never_holds_the_full_logits():
    rows, vocab_size = 4096, 4096
    layer, hidden = OutputLayer(8, vocab_size), torch.randn(rows, 8, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        layer.loss(hidden, torch.zeros(rows, dtype=torch.long)).backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 4 * rows * vocab_size / 8


def test_rms_norm(device):
    def plain(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt() * weight

    inputs = [torch.randn(2, 5, 3, 16), torch.randn(16)]
    assert_same(lambda x, weight: norm.rms_norm(x, weight, 0.01), plain, inputs, device)


def test_rotation_is_multiplying_by_a_unit_complex_number(device):
    angles = 3 * torch.randn(5, 1, 4)

    def plain(x):
        turned = torch.complex(x[..., :4], x[..., 4:]) * torch.exp(1j * angles.double())
        return torch.cat([turned.real, turned.imag], dim=-1)

    tables = norm.rotation(angles.to(device))
    assert_same(lambda x: norm.rotate(x, *tables), plain, [torch.randn(2, 5, 3, 8)], device)


@pytest.mark.parametrize("shape", [(3, 24, 8), (3, 8, 24), (1, 16, 16)])
def test_orthogonalising_applies_the_quintic_to_the_singular_values(device, shape):
    matrices = torch.randn(shape)
    u, s, vh = torch.linalg.svd(matrices.double(), full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    got = updates.orthogonalise(matrices.to(device), torch.float32).cpu()
    torch.testing.assert_close(got, (u * s[:, None] @ vh).float(), atol=1e-4, rtol=0)
    assert not updates.orthogonalise(torch.zeros(shape, device=device), torch.float32).any()


def test_gradient_norm(device):
    tensors = [torch.randn(3000, 1000) / 1000, torch.randn(7), torch.randn(4, 5).T]
    expected = math.sqrt(sum(tensor.double().square().sum() for tensor in tensors))
    got = updates.gradient_norm([tensor.to(device) for tensor in tensors]).item()
    assert got == pytest.approx(expected, rel=1e-5)
