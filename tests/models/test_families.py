import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, Qwen3Config

from lmkiln import UserError
from lmkiln.models.io.folder import save_model
from lmkiln.models.packed import Packed
from lmkiln.ops.cached_attention import SlotCache
from lmkiln.run.saved_model import find_model
from lmkiln.tokenizer.build import build_characters

TOKENIZER = build_characters(["abc"], None)
ROPE = {"rope_type": "default", "rope_theta": 500.0}
ROPE_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "qwen3": {"family": "qwen3"},
    "qwen3, grouped and tied": {
        "config": Qwen3Config(
            vocab_size=50,
            num_key_value_heads=2,
            head_dim=12,
            intermediate_size=40,
            tie_word_embeddings=True,
            rms_norm_eps=1e-3,
            rope_parameters=ROPE,
        ).to_dict()
    },
    "llama": {"family": "llama"},
    "llama 3": {
        "config": LlamaConfig(
            vocab_size=50,
            num_key_value_heads=1,
            head_dim=16,
            intermediate_size=40,
            rope_parameters=ROPE | ROPE_SCALING,
        ).to_dict()
    },
    "qwen2": {"family": "qwen2"},
    "mistral": {"family": "mistral"},
    "gemma 3": {"family": "gemma3_text"},
    "gpt2": {"family": "gpt2"},
    "gpt2, exact and untied": {
        "config": GPT2Config(
            vocab_size=50, n_inner=40, activation_function="gelu", tie_word_embeddings=False
        ).to_dict()
    },
}


@pytest.fixture(params=VARIANTS)
def model(request, random_model):
    return random_model(**VARIANTS[request.param])


def test_logits_loss_and_gradients_are_those_of_transformers(model, logits, tmp_path):
    save_model(tmp_path / "model", model, TOKENIZER)
    stock, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(report.values())
    ids = torch.randint(2, 50, (3, 16))  # transformers gives the padding row no gradient.
    expected = stock(ids, labels=ids)
    torch.testing.assert_close(logits(model, ids), expected.logits, atol=1e-4, rtol=0)

    loss = model(Packed.of_rows(ids[:, :-1]), ids[:, 1:].flatten()) / ids[:, 1:].numel()
    torch.testing.assert_close(loss, expected.loss)
    loss.backward()
    expected.loss.backward()
    weights = model.state_dict(keep_vars=True)
    ours = model.hf_views({model.stored_name(name): p.grad for name, p in weights.items()})
    torch.testing.assert_close(ours, {name: p.grad for name, p in stock.named_parameters()})


def test_a_folder_saved_again_by_transformers_loads_the_same(model, tmp_path):
    save_model(tmp_path / "model", model, TOKENIZER)
    AutoModelForCausalLM.from_pretrained(tmp_path / "model").save_pretrained(tmp_path / "again")
    TOKENIZER.save(tmp_path / "again")
    loaded = find_model(tmp_path / "again").build()
    assert loaded.config == model.config
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_config_file_decides_the_architecture(random_model):
    config = random_model(**VARIANTS["qwen3, grouped and tied"]).config
    assert (config.kv_heads, config.head_size, config.rope_theta, config.tied) == (2, 12, 500, True)


@torch.no_grad()
def test_the_cache_gives_the_logits_of_a_whole_pass(model, logits, device):
    model, ids = model.to(device), torch.randint(50, (2, 16), device=device)
    whole, cache = logits(model, ids), SlotCache(2, model.config.context)
    for start, end in [(0, 5), (5, 6), (6, 15), (15, 16)]:
        cache.prepare(torch.arange(2, device=ids.device), end)
        hidden = model.backbone(Packed.of_rows(ids[:, start:end], start=start), cache)
        got = model.head(hidden).unflatten(0, (2, -1))
        torch.testing.assert_close(got, whole[:, start:end], atol=1e-4, rtol=0)


@pytest.mark.parametrize("dropout", [0.0, 1e-12], ids=["fused", "explicit"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_an_isolated_document_has_the_logits_that_it_has_alone(
    random_model, logits, family, dropout
):
    model, ids = random_model(family=family, dropout=dropout), torch.randint(50, (2, 16))
    cuts, begins = [[5, 1, 10], [16]], torch.zeros(2, 16, dtype=torch.bool)
    begins[0, [5, 6]] = True
    alone = [
        [logits(model, part[None])[0] for part in row.split(n)]
        for row, n in zip(ids, cuts, strict=True)
    ]
    expected = torch.cat([torch.cat(parts) for parts in alone])
    torch.testing.assert_close(model(Packed.of_rows(ids, begins)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("width", [64, 512])
def test_the_first_loss_is_near_the_log_of_the_vocabulary_size(random_model, family, tied, width):
    model = random_model(1000, family=family, tied=tied, width=width)
    model.initialise()
    ids = torch.randint(1000, (16, 17))
    loss = model(Packed.of_rows(ids[:, :-1]), ids[:, 1:].flatten())
    assert loss.item() / 256 == pytest.approx(math.log(1000), abs=0.2)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_dropout_acts_only_in_training(random_model, logits, family):
    model, ids = random_model(family=family, dropout=0.3), torch.randint(50, (2, 16))
    assert not torch.equal(logits(model, ids), logits(model, ids))
    assert torch.equal(logits(model.eval(), ids), logits(model, ids))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "no model_type 'mamba'"),
        ({"hidden_act": "relu"}, "only hidden_act = 'silu'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "only rope_type"),
        ({"hidden_size": "wide"}, "hidden_size: expected a whole number"),
        ({"hidden_size": None}, '"hidden_size" is missing'),
        ({"hidden_size": 64}, "does not match config.json"),
        ({"num_hidden_layers": 1}, "does not match config.json"),
        ({"num_hidden_layers": 3}, "does not match config.json"),
        ({"lmkiln_format": 2}, "Upgrade lmkiln"),
    ],
)
def test_a_model_that_would_compute_wrongly_is_refused(random_model, tmp_path, change, message):
    save_model(tmp_path / "model", random_model(), TOKENIZER)
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        find_model(tmp_path / "model").build()


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_cut_file_is_named(random_model, tmp_path, name):
    save_model(tmp_path / "model", random_model(), TOKENIZER)
    path = tmp_path / "model" / name
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match=name):
        find_model(tmp_path / "model").build()
