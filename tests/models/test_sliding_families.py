"""Qwen2, Mistral and Gemma 3, from checkpoints that transformers wrote. Each text is longer than
the window.
"""

import json
import shutil

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln
from lmkiln import UserError, hub
from lmkiln.models.packed import Packed
from lmkiln.ops.cached_attention import SlotCache
from lmkiln.ops.machine import native
from lmkiln.run.saved_model import find_model
from lmkiln.tokenizer.build import build_characters

TOKENIZER = build_characters(["abcdefghijklmnopqrstuvwxyz "], None)
SIZES = {
    "vocab_size": len(TOKENIZER),
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "eos_token_id": TOKENIZER.eos_id,
    "pad_token_id": None,
}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 5, "sliding_window": 7}
GEMMA_ROPE = {
    "rope_theta": 300.0,
    "rope_local_base_freq": 20.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
VARIANTS = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "sliding_window": 3}),
    "qwen2, windowed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 12}),
    "mistral, windowed": ("mistral", {"sliding_window": 6}),
    "gemma 3": ("gemma3_text", GEMMA | GEMMA_ROPE | {"sliding_window_pattern": 2}),
}


def open_stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {}
    for name, (family, keys) in VARIANTS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES, **json.loads(json.dumps(keys)))
        stock = AutoModelForCausalLM.from_config(config)
        for weight in stock.parameters():
            torch.nn.init.normal_(weight, mean=0.5 if weight.ndim == 1 else 0, std=0.2)
        folders[name] = tmp_path_factory.mktemp(family)
        stock.save_pretrained(folders[name])
        TOKENIZER.save(folders[name])
    return folders


@pytest.fixture(params=VARIANTS)
def folder(request, checkpoints):
    return checkpoints[request.param]


@pytest.fixture(params=["kernels", "plain"])
def _either_way(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(native, "obstacle", lambda: "they are turned off")


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("lengths", [[70, 70], [70, 1, 3, 41]], ids=["rows", "packed"])
def test_logits_and_gradients_are_those_of_each_sequence_in_transformers(folder, lengths):
    model, stock = find_model(folder).build(), open_stock(folder)
    ids, targets = torch.randint(len(TOKENIZER), (2, sum(lengths)))
    batch = Packed.of_sequences([x.numpy() for x in ids.split(lengths)])
    batch = Packed.of_rows(ids.view(2, -1)) if len(lengths) == 2 else batch
    expected = torch.cat([stock(x[None]).logits[0] for x in ids.split(lengths)])
    torch.testing.assert_close(model(batch), expected, atol=1e-4, rtol=0)

    (model(batch, targets) / len(targets)).backward()
    torch.nn.functional.cross_entropy(expected, targets).backward()
    weights = model.state_dict(keep_vars=True)
    ours = model.hf_views({model.stored_name(name): p.grad for name, p in weights.items()})
    torch.testing.assert_close(ours, {name: p.grad for name, p in stock.named_parameters()})


@pytest.mark.usefixtures("_either_way")
@torch.no_grad()
def test_the_cache_gives_the_logits_and_the_greedy_text_of_transformers(folder):
    model, stock = find_model(folder).build(), open_stock(folder)
    ids = torch.randint(len(TOKENIZER), (2, 32))
    whole, cache = stock(ids).logits, SlotCache(2, 32)
    for start, end in [(0, 4), (4, 5), (5, 16), (16, 17), (17, 32)]:
        cache.prepare(torch.arange(2, device=ids.device), end)
        hidden = model.backbone(Packed.of_rows(ids[:, start:end], start=start), cache)
        got = model.head(hidden).unflatten(0, (2, -1))
        torch.testing.assert_close(got, whole[:, start:end], atol=1e-4, rtol=0)

    prompt = torch.tensor([TOKENIZER.encode("the potter")])
    greedy = stock.generate(prompt, max_new_tokens=20, suppress_tokens=TOKENIZER.unsampled_ids)
    expected = TOKENIZER.decode([n for n in greedy[0].tolist() if n != TOKENIZER.eos_id])
    assert lmkiln.load(folder).generate("the potter", max_tokens=20, temperature=0) == expected


def test_prompts_of_several_lengths_are_continued_in_a_batch_as_they_are_alone(folder):
    prompts, stock = ["a", "the potter fired the bowl", "the kiln"], open_stock(folder)
    expected = []
    for prompt in prompts:
        ids = torch.tensor([TOKENIZER.encode(prompt)])
        greedy = stock.generate(ids, max_new_tokens=12, suppress_tokens=TOKENIZER.unsampled_ids)
        new = greedy[0, len(prompt) :].tolist()
        expected.append(TOKENIZER.decode([n for n in new if n != TOKENIZER.eos_id]))
    results = lmkiln.load(folder).predict([{"prompt": x} for x in prompts], max_tokens=12)
    assert [result["output"] for result in results] == expected


@torch.no_grad()
def test_transformers_computes_the_same_after_a_run(folder, tmp_path):
    (tmp_path / "a.txt").write_text("the potter fired the bowl " * 9)
    flags = {"steps": 1, "lr": 1e-12, "context": 16, "batch_size": 1, "precision": "fp32"}
    with torch.enable_grad():
        run = lmkiln.pretrain(tmp_path / "a.txt", out=tmp_path / "run", from_=folder, **flags)
    before, after = open_stock(folder), open_stock(run.path / "model")
    assert type(after) is type(before)
    assert after.config.sliding_window == before.config.sliding_window
    ids = torch.randint(len(TOKENIZER), (1, 40))
    torch.testing.assert_close(after(ids).logits, before(ids).logits)


@pytest.mark.parametrize(
    ("variant", "removed", "added"),
    [
        ("gemma 3", ["rope_parameters", "layer_types"], GEMMA_ROPE | {"sliding_window_pattern": 3}),
        ("gemma 3", ["rope_parameters", "layer_types", "query_pre_attn_scalar"], {}),
        ("qwen2", ["layer_types"], {"sliding_window": 3, "max_window_layers": 0}),
        ("qwen2, windowed", ["layer_types"], {"max_window_layers": 2}),
        ("mistral", ["sliding_window"], {}),
    ],
)
def test_an_older_config_means_what_it_does_in_transformers(
    checkpoints, tmp_path, logits, variant, removed, added
):
    path = shutil.copytree(checkpoints[variant], tmp_path / "model") / "config.json"
    config = json.loads(path.read_bytes())
    path.write_text(json.dumps({key: config[key] for key in config.keys() - removed} | added))
    model, stock = find_model(path.parent).build(), open_stock(path.parent)
    assert model.config.sliding_window == stock.config.sliding_window
    ids = torch.randint(len(TOKENIZER), (1, 40))
    torch.testing.assert_close(logits(model, ids), stock(ids).logits, atol=1e-4, rtol=0)


def test_a_special_token_that_the_model_has_no_row_for_is_kept_and_gets_none(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["gemma 3"], tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image_soft_token>"]})
    del tokenizer.init_kwargs["lmkiln"]
    tokenizer.save_pretrained(folder)
    assert lmkiln.load(folder).generate("the", max_tokens=3).startswith("the")
    exported = lmkiln.export(folder, out=tmp_path / "out")
    assert AutoTokenizer.from_pretrained(exported).get_vocab() == tokenizer.get_vocab()
    again = find_model(exported).tokenizer
    assert (len(again), len(again.with_special(["<new>"]))) == (len(TOKENIZER), len(tokenizer) + 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "phi3", "architectures": ["Phi3ForCausalLM"]}, "'phi3'.*Phi3ForCausalLM"),
        ({"model_type": "gemma3", "vision_config": {"patch_size": 14}}, "'gemma3'.* multimodal"),
        ({"quantization_config": {"quant_method": "awq"}}, r"Qwen2ForCausalLM is quantised \(awq"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "needs remote code"),
        ({"architectures": ["Qwen2ForTokenClassification"]}, "Classification has the head"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "not 'yarn'"),
        ({"model_type": "mistral"}, "no layer_types"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30}, "no final_logit_softcap"),
    ],
)
def test_an_unsupported_model_is_refused_once_its_config_is_fetched(
    checkpoints, tmp_path, monkeypatch, keys, message
):
    config = json.loads((checkpoints["qwen2"] / "config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(config | keys))
    fetched = []
    monkeypatch.setattr(hub.Repository, "fetch", lambda _, files: fetched.extend(files) or tmp_path)
    with pytest.raises(UserError, match=f"potter/kiln: .*{message}"):
        lmkiln.load("hf://potter/kiln")
    assert fetched == ["config.json"]
