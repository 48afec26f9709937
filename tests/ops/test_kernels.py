"""Each fast path against its plain formula, in values and in gradients."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from lmkiln.models.packed import Packed
from lmkiln.ops import attention, norm, updates
from lmkiln.ops.activation import activate
from lmkiln.ops.cached_attention import SlotCache
from lmkiln.ops.dropout import dropout, residual
from lmkiln.ops.int8 import Int8Matrix
from lmkiln.ops.linear import Linear, linear
from lmkiln.ops.lora import LoRALinear
from lmkiln.ops.loss import IGNORED, OutputLayer
from lmkiln.ops.machine import hardware, native
from lmkiln.ops.relative import View
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.optim.optimizers import AdamW, Muon

# Of the largest value. bf16 keeps 8 bits, and a result passes through a few roundings.
TOLERANCE = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 3e-3}


pytestmark = pytest.mark.usefixtures("kernels")


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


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


def rounded(tensors, precision):
    return [x.to(hardware.DTYPES[precision]) for x in tensors]


def formula(q, k, v, seen, scale, bias=0):
    """Of attention, for [B, T, H, D]."""
    k, v = (x.repeat_interleave(q.size(2) // k.size(2), dim=2) for x in (k, v))
    scores = torch.einsum("bthd,bshd->bhts", q, k) * scale + bias
    return torch.einsum("bhts,bshd->bthd", scores.where(seen, -torch.inf).softmax(-1), v)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("length", "kv_heads", "size", "isolated"),
    [(19, 4, 8, False), (70, 2, 43, True), (64, 1, 64, False), (2, 2, 8, False)],
)
def test_causal_attention_is_the_softmax_over_earlier_keys(
    device, precision, length, kv_heads, size, isolated
):
    inputs = [torch.randn(2, length, 4, size), *torch.randn(2, 2, length, kv_heads, size)]
    positions = torch.arange(length)
    firsts = (positions * (torch.rand(2, length) < 0.05)).cummax(1).values * isolated
    seen = (positions <= positions[:, None]) & (positions >= firsts[:, None, :, None])

    def fast(*qkv):
        given = firsts.to(device) if isolated else None
        return attention.causal_attention(*rounded(qkv, precision), 0.0, given)

    assert_same(fast, lambda *qkv: formula(*qkv, seen, size**-0.5), inputs, device, precision)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("kv_heads", "size", "window"), [(4, 16, None), (2, 75, 20), (1, 80, 20)])
def test_attention_through_a_cache_is_that_over_the_whole_sequences(
    device, precision, kv_heads, size, window, monkeypatch
):
    monkeypatch.setattr("lmkiln.ops.cached_attention._LEAST_ROOM", 4)
    qkv = [torch.randn(2, 60, heads, size) for heads in (4, kv_heads, kv_heads)]
    behind = torch.arange(60)[:, None] - torch.arange(60)
    expected = formula(*qkv, (behind >= 0) & (behind < (window or 60)), 0.2)
    cache, slots, starts = (
        SlotCache(slots=3, capacity=60),
        torch.tensor([2, 0]),
        torch.tensor([0, 0]),
    )
    for rows, length in [([0], 11), ([0, 1], 3), ([1, 0], 1), ([0, 1], 37), ([1], 1), ([0, 1], 8)]:
        positions = starts[rows, None] + torch.arange(length)
        starts[rows] += length
        at = torch.tensor(rows)[:, None], positions
        cache.prepare(slots[rows].to(device), int(starts[rows].max()))
        given = tuple(x[at].to(device) for x in rounded(qkv, precision))
        found = cache.attend("layer", given, positions.to(device), window, 0.2).cpu()
        assert (found - expected[at]).abs().max() <= TOLERANCE[precision] * expected.abs().max()


@pytest.mark.parametrize(("queries", "biased"), [(37, True), (1, True), (50, False)])
def test_a_bias_by_distance_is_added_to_the_scores(device, queries, biased):
    inputs = [torch.randn(3, queries, 2, 8), *torch.randn(2, 3, 37, 2, 8), torch.randn(2, 73)]
    stops, positions = torch.tensor([[37], [1], [20]]), torch.arange(37)

    def fast(q, k, v, bias):
        view = View.of(q.flatten(2), 37, stops.to(device), bias if biased else None)
        return view.attend(q, k, v, 0.0) + bias.sum()

    def plain(q, k, v, bias):
        added = bias[:, 36 + positions[-queries:, None] - positions] if biased else 0
        return formula(q, k, v, positions < stops[:, None, :, None], 1, added) + bias.sum()

    assert_same(fast, plain, inputs, device)


def attended_with_dropout():
    torch.manual_seed(0)
    return attention.causal_attention(*torch.randn(3, 2, 12, 2, 4), 0.25)


@pytest.fixture(scope="module")
def attended_by_this_cpu():
    return attended_with_dropout()


def test_attention_drops_the_same_weights_at_any_width_of_vector(attended_by_this_cpu):
    """So a run goes on alike when it resumes on another processor."""
    if native.obstacle():
        pytest.skip("PyTorch draws masks of its own.")
    torch.testing.assert_close(attended_with_dropout(), attended_by_this_cpu)


@pytest.mark.large
def test_attention_dropout_varies_about_the_plain_result_and_has_its_gradient():
    q, k, v = torch.randn(3, 1, 40, 2, 4)
    draws = attention.causal_attention(*(x.expand(4000, -1, -1, -1) for x in (q, k, v)), 0.25)
    assert draws.std(0).median() > 0.05
    wanted = attention.causal_attention(q, k, v)[0]
    torch.testing.assert_close(draws.mean(0), wanted, atol=0.07, rtol=0)

    def dropped(*qkv):
        torch.manual_seed(1)
        return attention.causal_attention(*qkv, 0.25)

    kept = dropped(q * 0, k, torch.eye(40)[None, :, None].expand(1, 40, 2, 40)[..., :4].clone())
    assert 0.1 < (kept[0, 4:] == 0).float().mean() < 0.4
    inputs, direction = [x.requires_grad_() for x in (q, k, v)], torch.randn(q.shape)
    gradients = torch.autograd.grad((dropped(*inputs) * direction).sum(), inputs)
    for n, gradient in enumerate(gradients):
        change = 1e-2 * gradient / gradient.norm()
        ends = [dropped(*inputs[:n], inputs[n] + x, *inputs[n + 1 :]) for x in (change, -change)]
        slope = ((ends[0] - ends[1]) * direction).sum() / 2e-2
        assert slope.item() == pytest.approx(gradient.norm().item(), rel=1e-2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (24, 64, 32), (37, 51, 43), (9, 17, 801), large((600, 290, 801)), (1700, 40, 9)],
    ids=str,
)
def test_linear_is_that_of_pytorch(device, precision, sizes):
    rows, outputs, width = sizes

    def fast(*given):
        with hardware.autocast(device, precision):
            return linear(*given)

    inputs = [torch.randn(1, rows, width), torch.randn(outputs, width), torch.randn(outputs)]
    assert_same(fast, F.linear, inputs, device, precision)
    with torch.no_grad():
        few = [inputs[0][:, :3], *inputs[1:]]
        found = linear(*(x.to(device) for x in few)).cpu()
        torch.testing.assert_close(found, F.linear(*few), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("held", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize(("outputs", "width"), [(37, 128), (5, 75), (3, 898)])
def test_a_frozen_matrix_is_multiplied_in_any_type(device, precision, held, outputs, width):
    given, bias = (torch.randn(outputs, width) * torch.rand(width)).to(device), torch.randn(outputs)
    if held == "int8":
        (weight := Int8Matrix.empty_like(given)).fill(given)
    else:
        weight = given.to(hardware.DTYPES[held])
    for rows in (1, 2, 7, 70):
        x = torch.randn(rows, width)
        with torch.no_grad(), hardware.autocast(device, precision):
            found = linear(x.to(device), weight, bias.to(device)).cpu()
        expected = F.linear(x.double(), weight.to(torch.float32).cpu().double(), bias.double())
        assert (found - expected).abs().max() <= TOLERANCE[precision] * expected.abs().max()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "sizes",
    [(5, 7, 9, 1), (37, 51, 44, 3), large((261, 330, 1600, 16)), (530, 40, 32, 40)],
    ids=str,
)
def test_lora_adds_its_scaled_update_to_the_frozen_layer(device, precision, sizes):
    rows, outputs, width, rank = sizes
    frozen = Linear(width, outputs).requires_grad_(False)
    weight, bias = (x.normal_().double() for x in frozen.parameters())
    layer = LoRALinear(frozen, rank, 0.5, quantises=False).to(device)

    def fast(x, a, b):
        with hardware.autocast(device, precision):
            return torch.func.functional_call(layer, {"lora_a": a, "lora_b": b}, x)

    def plain(x, a, b):
        return F.linear(x, weight, bias) + 0.5 * F.linear(F.linear(x, a), b)

    x, a, b = torch.randn(1, rows, width), torch.randn(rank, width), torch.randn(outputs, rank)
    assert_same(fast, plain, [x, a, b], device, precision)
    for count in (1, 3, 5):  # As in decoding.
        with torch.no_grad():
            found = fast(*(part.to(device) for part in (x[:, :count], a, b))).cpu()
        expected = plain(x[:, :count].double(), a.double(), b.double())
        assert (found - expected).abs().max() <= TOLERANCE[precision] * expected.abs().max()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("curve", "function"),
    [("silu", F.silu), ("gelu", F.gelu), ("gelu_tanh", torch.nn.GELU("tanh")), ("relu", F.relu)],
)
def test_activations_are_those_of_pytorch(device, precision, gated, curve, function):
    inputs = [3 * torch.randn(5, 4099), torch.randn(5, 4099)][: 1 + gated]

    def plain(x, other=1):
        return function(x) * other

    assert_same(
        lambda *x: activate(curve, *rounded(x, precision)), plain, inputs, device, precision
    )
    far = torch.tensor([-1e4, -100, -30, 0, 30, 100, 1e4, torch.nan])
    torch.testing.assert_close(activate(curve, far), function(far), equal_nan=True)


def test_dropout_drops_its_fraction_anew_each_time_and_the_same_on_the_way_back(device):
    base, x = torch.ones(2, 300, 1001, device=device).unbind()
    ways = (
        dropout,
        lambda x, probability: residual(base, x, probability) - 1,
        lambda x, probability: activate("relu", x, None, probability),
    )
    for way in ways:
        y, other = (way(x := x.detach().requires_grad_(), 0.2) for _ in range(2))
        other.sum().backward()
        assert torch.equal(x.grad, other)
        assert y.unique().tolist() == [0, 1.25]
        for first, second in [(y, other), (y[1:], y[:-1]), (y[:, 1:], y[:, :-1])]:
            assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.04, abs=0.002)


class Loss(OutputLayer):
    forward = OutputLayer.loss


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("rows", "vocab_size"), [(7, 11), large(650, 4100)], ids=["whole", "chunks"]
)
def test_the_chunked_loss_is_the_cross_entropy(device, precision, rows, vocab_size):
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


def test_label_smoothing_has_pytorchs_gradient_and_the_plain_loss(device):
    layer = OutputLayer(8, 37).to(device)
    torch.nn.init.normal_(layer.weight, std=0.5)
    layer.softmax.label_smoothing = 0.2
    hidden = torch.randn(9, 8, device=device, requires_grad=True)
    targets = torch.tensor([IGNORED, 0, 36, 5, 5, 20, IGNORED, 1, 2], device=device)
    loss, logits = layer.loss(hidden, targets), hidden @ layer.weight.T
    smoothed = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=0.2)
    torch.testing.assert_close(loss, F.cross_entropy(logits, targets, reduction="sum"))
    gradients = [torch.autograd.grad(x, [hidden, layer.weight]) for x in (loss, smoothed)]
    torch.testing.assert_close(*gradients)


class LogProbs(OutputLayer):
    forward = OutputLayer.log_probs


def plain_log_probs(logits, targets):
    return -F.cross_entropy(logits, targets, reduction="none")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("biased", [False, True], ids=["plain", "biased"])
@pytest.mark.parametrize("rows", [1, 16, 41], ids=["one token", "one chunk", "three chunks"])
def test_log_probs_are_the_log_softmax_at_the_targets(device, precision, biased, rows, monkeypatch):
    monkeypatch.setattr("lmkiln.ops.loss.chunk_rows", lambda *_: 16)
    targets = torch.randint(67, (rows,))
    targets[1::3] = IGNORED

    def fast(hidden, *weights):
        named = dict(zip(["weight", "bias"], weights, strict=False))
        layer, arguments = LogProbs(8, 67, bias=biased), (hidden, targets.to(device))
        with hardware.autocast(device, precision):
            found = torch.func.functional_call(layer, named, arguments)
        assert found.dtype == torch.float32
        assert not found[1::3].any()
        return found

    inputs = [torch.randn(rows, 8), torch.randn(67, 8) / 2, torch.randn(67)][: 2 + biased]
    assert_same(fast, lambda *x: plain_log_probs(F.linear(*x), targets), inputs, device, precision)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_log_probs_take_an_lm_head_that_is_stored_in_bf16(device, precision, monkeypatch):
    monkeypatch.setattr("lmkiln.ops.loss.chunk_rows", lambda *_: 16)
    targets = torch.randint(67, (41,))

    def fast(hidden, weight):
        arguments = hidden.to(hardware.DTYPES[precision]), targets.to(device)
        with hardware.autocast(device, precision):
            named = {"weight": weight.bfloat16()}
            return torch.func.functional_call(LogProbs(8, 67), named, arguments)

    inputs = [torch.randn(41, 8), torch.randn(67, 8) / 2]
    assert_same(fast, lambda *x: plain_log_probs(F.linear(*x), targets), inputs, device, "bf16")


@pytest.mark.parametrize(
    "terms", [["log_probs"], ["log_probs", "loss"], ["loss", "log_probs"]], ids="+".join
)
def test_a_tied_embedding_gets_the_gradient_of_log_probs_and_of_a_loss_beside_them(
    random_model, terms
):
    model, scales = random_model(family="gpt2"), torch.randn(40)
    ids, targets = torch.randint(50, (2, 40))
    weight = model.backbone.embedding.weight

    hidden = model.backbone.embedding(ids)
    found = sum(
        model.head(hidden, targets)
        if term == "loss"
        else scales @ model.head(hidden, targets, by_token=True)
        for term in terms
    )
    plain = plain_log_probs(weight[ids] @ weight.T, targets)
    expected = sum(-plain.sum() if term == "loss" else scales @ plain for term in terms)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(total, weight)[0] for total in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kernels", ["this CPU", "PyTorch"], indirect=True)
@pytest.mark.parametrize("method", ["loss", "log_probs"])
def test_the_full_logits_are_never_held(method):
    rows, vocab_size = 4096, 4096
    layer, hidden = OutputLayer(8, vocab_size), torch.randn(rows, 8, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        getattr(layer, method)(hidden, torch.zeros(rows, dtype=torch.long)).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 4 * rows * vocab_size / 8


def unit(x):
    return x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("shape", [(2, 5, 3, 16), (700, 75)], ids=str)
def test_norms_scale_each_row_to_a_mean_square_of_one(device, precision, shape):
    def fast(layer, x, *weights):
        with hardware.autocast(device, precision):
            return torch.func.functional_call(
                layer, dict(zip(["weight", "bias"], weights, strict=False)), x
            )

    def centred(x, weight, bias):
        return unit(x - x.mean(-1, keepdim=True)) * weight + bias

    inputs = [torch.randn(shape) + 3, *torch.randn(2, shape[-1])]
    assert_same(partial(fast, norm.LayerNorm(shape[-1], 0.01)), centred, inputs, device, precision)
    rms = partial(fast, norm.RMSNorm(shape[-1], 0.01))
    assert_same(rms, lambda x, weight: unit(x) * weight, inputs[:2], device, precision)


@pytest.mark.parametrize(("rows", "half", "normed"), [(1, 4, False), (2, 20, True), (1, 32, True)])
def test_rotation_is_multiplying_by_a_unit_complex_number(device, rows, half, normed):
    angles, layer = 3 * torch.randn(rows, 5, 1, half), norm.RMSNorm(2 * half, 0.01)
    rotate = norm.Rotation(angles.cos().to(device), angles.sin().to(device))
    del layer.weight

    def fast(x, weight=None):
        layer.weight = weight
        return rotate(x, layer if normed else None)

    def plain(x, weight=None):
        x = unit(x) * weight if normed else x
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles.double())
        return torch.cat([turned.real, turned.imag], dim=-1)

    inputs = [torch.randn(2, 5, 3, 2 * half), torch.randn(2 * half)]
    assert_same(fast, plain, inputs[: 1 + normed], device)


@pytest.mark.parametrize(
    "shape", [(3, 24, 8), (3, 8, 24), (1, 16, 16), large((2, 37, 601)), large((2, 520, 259))]
)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.08)])
def test_orthogonalising_applies_the_quintic_to_the_singular_values(device, shape, dtype, error):
    if dtype == torch.bfloat16 and not hardware.has_bf16(device):
        pytest.skip("This device has no bf16.")
    matrices = torch.randn(shape)
    u, s, vh = torch.linalg.svd(matrices.double(), full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    got, wanted = updates.orthogonalise(matrices.to(device), dtype).cpu(), u * s[:, None] @ vh
    assert (got - wanted).norm() < error * wanted.norm()
    assert (got - wanted).abs().max() < error
    assert not updates.orthogonalise(torch.zeros(shape, device=device), dtype).any()


@pytest.mark.parametrize("losses", [0, 1, 2])
def test_a_tied_embedding_gets_the_gradient_of_each_lookup_and_each_loss(random_model, losses):
    model, ids = random_model(family="gpt2"), torch.randint(50, (3, 40))
    weight = model.backbone.embedding.weight

    def gradient(look_up, loss):
        hidden = look_up(ids[0]) * look_up(ids[1])
        total = hidden.sum() + sum(loss(hidden * n + 1, ids[2]) for n in range(losses))
        return torch.autograd.grad(total, weight)[0]

    got = gradient(model.backbone.embedding, model.head.output.loss)
    plain = gradient(weight.__getitem__, lambda x, y: F.cross_entropy(x @ weight.T, y) * len(y))
    torch.testing.assert_close(got, plain, atol=1e-4, rtol=1e-4)


def test_adamw_and_muon_move_weights_as_pytorchs_do(device):
    shapes, divisor = [(24, 8), (8, 37), (129, 131)], torch.tensor(4.0, device=device)
    for name, error in (("AdamW", 1e-5), ("Muon", 0.03)):  # PyTorch's Muon is always in bf16.
        starts = [torch.randn(shape, device=device) for shape in shapes[: 2 + (name == "AdamW")]]
        own, stock = ([x.clone() for x in starts] for _ in range(2))
        if name == "AdamW":
            ours = AdamW(dict(enumerate(own)), 0.1, (0.8, 0.9), 1e-3, 0.2)
            theirs = torch.optim.AdamW(stock, 0.1, (0.8, 0.9), 1e-3, 0.2)
        else:
            ours = Muon(dict(enumerate(own)), 0.1, 0.9, 0.2, torch.float32, Ranks())
            theirs = torch.optim.Muon(stock, 0.1, 0.2, 0.9)
        for _ in range(3):
            for a, b in zip(own, stock, strict=True):
                b.grad = torch.randn_like(b)
                a.grad = b.grad * divisor
            ours.step(1.0, divisor)
            theirs.step()
        for a, b, start in zip(own, stock, starts, strict=True):
            assert (a - b).norm() < error * (b - start).norm()


def test_the_gradient_norm_is_that_of_all_values_together(device):
    tensors = [torch.randn(300, 1000) / 100, torch.randn(7), torch.randn(4, 5)]
    expected = math.sqrt(sum(tensor.double().square().sum() for tensor in tensors))
    for last in (tensors[2], tensors[2].T):
        got = updates.gradient_norm([x.to(device) for x in (*tensors[:2], last)]).item()
        assert got == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kernels", ["three threads"], indirect=True)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "t5"])
def test_no_result_depends_on_which_thread_takes_which_task(random_model, family, precision):
    model = random_model(500, family=family, layers=1, width=128, context=96, dropout=0.1)
    ids, targets = torch.randint(500, (2, 5, 96))
    batch = Packed.of_rows(ids)._replace(source=Packed.of_rows(targets))

    def step():
        torch.manual_seed(1)
        with hardware.autocast(model.device, precision):
            loss = model(batch, targets.flatten())
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    first = step()
    for _ in range(3):
        torch.testing.assert_close(step(), first, atol=0, rtol=0)
