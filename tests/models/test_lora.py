"""LoRA against PEFT, on small random models."""

import peft
import pytest
import torch
import transformers
from torch.nn import functional as F

from lmkiln.models.io.adapter import save_adapter
from lmkiln.models.lora import add_lora, merged_state
from lmkiln.models.narrow import hold_matrices_in
from lmkiln.models.packed import Packed
from lmkiln.models.table import build_model
from lmkiln.ops import linear
from lmkiln.run.saved_model import find_model
from lmkiln.tokenizer.lists import number_list
from lmkiln.train.optim.parameters import stored_parameters

SIZES = {"vocab_size": 50, "num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
LLAMA = {**SIZES, "intermediate_size": 48, "num_key_value_heads": 2}
CONFIGS = {
    "tied": lambda: transformers.LlamaConfig(**LLAMA, tie_word_embeddings=True),
    "untied": lambda: transformers.Qwen3Config(**LLAMA, head_dim=8, tie_word_embeddings=False),
    "gpt2": lambda: transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0),
}
TOKENS, RANK, ALPHA = [3, 49], 4, 12


@pytest.fixture(params=CONFIGS)
def base(request, tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[request.param]())
    model.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def adapted(base, held="fp32"):
    saved = find_model(base)
    model = build_model(saved.config)
    if held != "fp32":
        hold_matrices_in(model, torch.bfloat16)
    saved.load_into(model)
    torch.manual_seed(1)
    add_lora(model, RANK, ALPHA / RANK, TOKENS, quantises=held == "int8")
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.05 * torch.randn_like(weight)
    return model.eval()


def learnt(model, gradients=False):
    weights = stored_parameters(model).items()
    found = {name: x.grad if gradients else x.detach() for name, x in weights if x.requires_grad}
    return found | {
        model.stored_name(name): x for name, x in model.named_buffers() if "ids" in name
    }


def in_peft(model, base, folder, tensors):
    save_adapter(folder, model, number_list(50, False), tensors, {"r": RANK, "lora_alpha": ALPHA})
    plain = transformers.AutoModelForCausalLM.from_pretrained(base)
    return peft.PeftModel.from_pretrained(plain, folder, is_trainable=True).eval()


@pytest.fixture
def ids():
    return torch.cat([torch.randint(50, (2, 9)), torch.tensor([TOKENS, TOKENS])], 1)


@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize("kernels", [True, False])
def test_loss_and_gradients_equal_those_of_peft(
    base, tmp_path, ids, by_token, kernels, monkeypatch
):
    if not kernels:
        monkeypatch.setattr("lmkiln.ops.machine.native.obstacle", lambda: "turned off")
    model, targets = adapted(base), ids.roll(1, 1).flatten()
    theirs = in_peft(model, base, tmp_path / "adapter", learnt(model))
    expected = F.cross_entropy(theirs(ids).logits.flatten(0, 1), targets, reduction="sum")
    found = model(Packed.of_rows(ids), targets, by_token=by_token)
    loss = -found.sum() if by_token else found
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    assert all(x.grad is None for x in model.parameters() if not x.requires_grad)
    # Saved as an adapter, our gradients get PEFT's names.
    ours = dict(in_peft(model, base, tmp_path / "grads", learnt(model, True)).named_parameters())
    trained = {name: x for name, x in theirs.named_parameters() if x.requires_grad}
    assert len(trained) == sum(x.requires_grad for x in model.parameters())
    for name, weight in trained.items():
        torch.testing.assert_close(ours[name].detach(), weight.grad, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("held", ["fp32", "bf16", "int8"])
@torch.no_grad()
def test_the_merged_model_computes_what_the_adapted_one_does(base, ids, held):
    model, batch = adapted(base, held), Packed.of_rows(ids)
    plain = find_model(base).build()
    before = plain(batch)
    merged = merged_state(model, learnt(model), ALPHA / RANK)
    targets = plain.hf_views(plain.stored_state())
    for name, view in model.hf_views(merged).items():
        targets[name].copy_(torch.cat([view[:7], view[7:]]))
    tolerance = 1e-5 if held == "fp32" else 2e-3  # The head's trained rows are rounded as it is.
    torch.testing.assert_close(plain(batch), model(batch), atol=tolerance, rtol=0)
    assert (plain(batch) - before).abs().max() > 0.1


@pytest.mark.parametrize(("held", "size"), [("bf16", 2), ("int8", 1)])
@pytest.mark.parametrize("kernels", [True, False])
def test_a_base_in_fewer_bits_gives_nearly_the_same_gradients(
    base, ids, held, size, kernels, monkeypatch
):
    if not kernels:
        monkeypatch.setattr("lmkiln.ops.machine.native.obstacle", lambda: "turned off")
        monkeypatch.setattr(linear, "_LARGEST_COPY", 99)
        monkeypatch.setattr("lmkiln.ops.embeddings._BLOCK_VALUES", 500)
    gradients = []
    for model in (adapted(base), adapted(base, held)):
        model(Packed.of_rows(ids), ids.flatten()).backward()
        gradients.append(
            torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])
        )
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[0].norm()
    matrices = [
        x for x in model.backbone.blocks.parameters() if x.ndim == 2 and not x.requires_grad
    ]
    assert {matrix.element_size() for matrix in matrices} == {size}
