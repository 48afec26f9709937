"""A checkpoint's weights go out in the type in which they came in."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import lmkiln
from lmkiln import UserError
from lmkiln.ops import embeddings
from lmkiln.ops.tensor_files import write_weights
from lmkiln.tokenizer.build import build_characters

TOKENIZER = build_characters(["abcdefghijklmnopqrstuvwxyz "], None)
TOKENS = {"vocab_size": len(TOKENIZER), "eos_token_id": TOKENIZER.eos_id, "bos_token_id": None}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
MORE = {
    "gpt2": {},
    "gemma3_text": {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8},
    "t5": {"d_ff": 24, "d_kv": 8, "decoder_start_token_id": 0},
}


def save_stock(folder, family, dtype):
    """As `transformers` loads it in that type, which leaves some of a T5 in fp32."""
    auto = transformers.AutoModelForCausalLM
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else auto
    model = auto.from_config(
        transformers.AutoConfig.for_model(family, **TOKENS, **SIZES, **MORE[family])
    )
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder / "wide")
    auto.from_pretrained(folder / "wide", dtype=dtype).save_pretrained(folder / "base")
    TOKENIZER.save(folder / "base")
    return folder / "base"


def weights(folder):
    return load_file(folder / "model.safetensors")


def stated_type(folder):
    return getattr(torch, json.loads((folder / "config.json").read_bytes())["dtype"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("family", MORE)
def test_an_export_has_the_very_bits(tmp_path, family, dtype):
    base = save_stock(tmp_path, family, dtype)
    exported = lmkiln.export(base, out=tmp_path / "out")
    torch.testing.assert_close(weights(exported), weights(base), atol=0, rtol=0)
    assert stated_type(exported) == dtype


@pytest.mark.parametrize(
    ("asked", "dtype"), [(None, torch.bfloat16), ("fp32", torch.float32), ("fp16", torch.float16)]
)
def test_a_run_trains_in_fp32_and_saves_its_model_in_the_type(tmp_path, asked, dtype):
    base = save_stock(tmp_path, "gemma3_text", torch.bfloat16)
    (tmp_path / "a.txt").write_text("the potter fired the bowl " * 9)
    settings = {"data.held_out": 0} | ({"model.weight_type": asked} if asked else {})
    flags = {"from_": base, "steps": 2, "context": 16, "batch_size": 1, "set": settings}
    run = lmkiln.pretrain(tmp_path / "a.txt", out=tmp_path / "run", **flags).path
    trained = load_file(run / "checkpoints/step-2/rank-0.safetensors")["model.embedding.weight"]
    assert trained.dtype == torch.float32
    assert not torch.equal(trained, trained.bfloat16().float())
    for folder in (run / "model", lmkiln.export(run / "checkpoints/step-2", out=tmp_path / "out")):
        assert {tensor.dtype for tensor in weights(folder).values()} == {stated_type(folder), dtype}
        assert torch.equal(weights(folder)["model.embed_tokens.weight"], trained.to(dtype))


@pytest.mark.parametrize(("outtype", "dtype"), [("f32", torch.float32), ("f16", torch.float16)])
def test_an_export_takes_another_type(tmp_path, outtype, dtype):
    base = save_stock(tmp_path, "gpt2", torch.bfloat16)
    exported = lmkiln.export(base, out=tmp_path / "out", outtype=outtype)
    expected = {name: tensor.to(dtype) for name, tensor in weights(base).items()}
    torch.testing.assert_close(weights(exported), expected, atol=0, rtol=0)
    assert stated_type(exported) == dtype


def test_tensors_are_converted_block_by_block(tmp_path, monkeypatch):
    monkeypatch.setattr(embeddings, "_BLOCK_VALUES", 12)
    tensors = {"turned": torch.randn(5, 9).T, "odd": torch.randn(31), "wide": torch.randn(3, 3)}
    types = {"turned": torch.bfloat16, "odd": torch.float16, "wide": torch.float32}
    write_weights(tmp_path / "model.safetensors", tensors, types)
    expected = {name: tensor.to(types[name]) for name, tensor in tensors.items()}
    torch.testing.assert_close(weights(tmp_path), expected, atol=0, rtol=0)
    with pytest.raises(UserError, match="odd: has weights that are too large for fp16"):
        write_weights(tmp_path / "model.safetensors", {"odd": torch.tensor([7e4])}, types)
