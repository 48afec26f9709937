import numpy as np
import pytest
import torch
from torch.distributed.utils import _to_kwargs

from lmkiln.models.packed import Packed
from lmkiln.models.table import FAMILIES
from lmkiln.ops.machine import native

LENGTHS = [7, 1, 16, 3]
SOURCE_LENGTHS = [2, 16, 5, 1]


@pytest.fixture(params=["kernels", "PyTorch"])
def kernels(request, monkeypatch):
    if request.param == "PyTorch":
        monkeypatch.setattr(native, "_library", lambda: "they are turned off")
    elif reason := native.obstacle():
        pytest.skip(f"There are no kernels here: {reason}.")


def test_sequences_lie_end_to_end_and_each_counts_its_own_positions():
    batch = Packed.of_sequences([np.array([5, 6, 7], np.uint16), np.array([8, 9], np.uint16)])
    assert batch.ids.tolist() == [5, 6, 7, 8, 9]
    assert batch.positions.tolist() == [0, 1, 2, 0, 1]
    assert (batch.starts.tolist(), batch.ends.tolist()) == ([0, 3], [3, 5])
    ids, slots = batch.padded()
    assert ids.tolist() == [[5, 6, 7], [8, 9, 0]]
    assert slots.tolist() == [0, 1, 2, 3, 4]


def test_the_lengths_stay_on_the_host_when_ddp_or_fsdp_moves_a_batch():
    batch = Packed.of_sequences([np.arange(3), np.arange(2)])
    inputs = (batch._replace(source=batch),)
    ((moved,),), _ = _to_kwargs(inputs, {}, torch.device("meta"), False)
    assert moved.ids.is_meta
    assert moved.lengths.tolist() == moved.source.lengths.tolist() == [3, 2]


def test_a_row_is_cut_where_a_sequence_begins():
    begins = torch.tensor([[False, False, True], [True, False, False]])
    batch = Packed.of_rows(torch.ones(2, 3, dtype=torch.long), begins)
    assert batch.positions.tolist() == [0, 1, 0, 0, 1, 2]
    assert batch.ends.tolist() == [2, 3, 6]


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "wanted",
    [None, [0, 7, 8, 24], [6, 7, 23, 26], [26, 3, 3, 9, 0]],
    ids=["all", "firsts", "lasts", "unordered"],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_sequence_has_the_hidden_states_that_it_has_alone(
    random_model, device, family, wanted
):
    backbone = random_model(family=family).backbone.to(device)
    draw = np.random.default_rng(0)
    sequences = [draw.integers(50, size=length) for length in LENGTHS]
    sources = [draw.integers(50, size=length) for length in SOURCE_LENGTHS]

    def hidden_states(which, wanted=None):
        batch = Packed.of_sequences(sequences[which])._replace(wanted=wanted)
        if backbone.config.kind == "encoder-decoder":
            batch = batch._replace(source=Packed.of_sequences(sources[which]))
        return backbone(batch.to(device))

    expected = torch.cat([hidden_states(slice(n, n + 1)) for n in range(len(LENGTHS))])
    assert expected.shape == (sum(LENGTHS), 32)
    if wanted is not None:
        wanted = torch.tensor(wanted)
        expected = expected[wanted]
    torch.testing.assert_close(hidden_states(slice(None), wanted), expected, atol=2e-5, rtol=0)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("family", [x for x in FAMILIES if FAMILIES[x].config.kind == "decoder"])
def test_a_shared_prefix_is_computed_once_and_changes_no_state_or_gradient(
    random_model, device, family
):
    backbone = random_model(family=family).backbone.to(device)
    sequences = [[1, 2, 3, 4], [9, 2, 3], [1, 2, 5, 4, 6], [1, 2], [1, 2, 3, 4], [1, 2, 5, 7]]
    whole = Packed.of_sequences(list(map(np.array, sequences)))
    whole = whole._replace(wanted=torch.tensor([0, 3, 6, 8, 10, 13, 17, 21]))
    shared = whole.sharing_prefixes()
    prefixes = {tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))}
    assert len(shared.distinct) == len(prefixes)
    upstream = torch.randn(8, 32, device=device)

    def results(batch):
        hidden = backbone(batch.to(device))
        return hidden, *torch.autograd.grad(hidden, list(backbone.parameters()), upstream)

    torch.testing.assert_close(results(shared), results(whole), atol=1e-4, rtol=1e-4)


def test_without_the_kernels_no_mask_spans_a_packed_row(random_model, monkeypatch):
    shapes, attend = [], torch.nn.functional.scaled_dot_product_attention

    def recorded(q, k, v, mask, *others, **options):
        shapes.append((q.size(2), mask))
        return attend(q, k, v, mask, *others, **options)

    backbone = random_model(context=256).backbone
    batch = Packed.of_sequences([np.arange(n) % 50 for n in (200, 3, 70, 40, 100)])
    expected = backbone(batch)
    monkeypatch.setattr(native, "_library", lambda: "they are turned off")
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", recorded)
    torch.testing.assert_close(backbone(batch), expected, atol=2e-5, rtol=0)
    assert set(shapes) == {(40, None), (100, None), (200, None)}
