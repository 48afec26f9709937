import ctypes
import sys

import pytest
import torch
from safetensors.torch import load_file

import lmkiln
from lmkiln.models.io.folder import save_model
from lmkiln.models.table import FAMILIES
from lmkiln.ops.machine import memory
from lmkiln.tokenizer.build import build_characters

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere memory is left alone.")

TOKENIZER = build_characters(["abc"], None)


def test_weights_on_huge_pages_keep_their_shapes_and_types_and_do_not_overlap():
    layouts = [((3, 5), torch.bfloat16), ((7,), torch.float32), ((2, 33), torch.float32)]
    weights = [torch.empty(shape, dtype=dtype) for shape, dtype in layouts]
    memory.move_to_huge_pages(weights)
    assert [(weight.shape, weight.dtype) for weight in weights] == layouts
    for number, weight in enumerate(weights):
        weight.fill_(number)
    assert [weight.unique().tolist() for weight in weights] == [[0], [1], [2]]


def test_loading_a_model_and_generating_do_not_retune_malloc(random_model, tmp_path, monkeypatch):
    used = set()

    class Watched(ctypes.CDLL):
        def __getitem__(self, name):
            used.add(name)
            return super().__getitem__(name)

    save_model(tmp_path / "model", random_model(), TOKENIZER)
    monkeypatch.setattr(ctypes, "CDLL", Watched)
    lmkiln.load(tmp_path / "model", device="cpu").generate("a", max_tokens=2)
    assert "madvise" in used  # So the calls to the C library are seen.
    assert not used & {"mallopt", "malloc_trim"}


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_that_share_one_block_are_exported_unchanged(random_model, tmp_path, family):
    own = {"training_objective": "similarity"} if family == "bert" else {}  # It has that head.
    save_model(tmp_path / "model", random_model(config={"model_type": family} | own), TOKENIZER)
    model = lmkiln.load(tmp_path / "model", device="cpu")._model
    assert len({weight.untyped_storage().data_ptr() for weight in model.parameters()}) == 1
    save_model(tmp_path / "saved", model, TOKENIZER)
    lmkiln.export(tmp_path / "model", out=tmp_path / "exported")
    expected = load_file(tmp_path / "model/model.safetensors")
    for name in ("saved", "exported"):
        found = load_file(tmp_path / name / "model.safetensors")
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
