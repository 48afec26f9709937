import json
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

import lmkiln
from lmkiln import UserError
from lmkiln.config.recipe import ModelSettings
from lmkiln.models.io.folder import save_model
from lmkiln.models.table import FAMILIES, build_model, config_from_hf
from lmkiln.planning.architecture import Architecture
from lmkiln.tokenizer.build import build_characters

TOKENIZER = build_characters(["abc"], None)


def described(config, **settings):
    """The model that --model-config describes."""
    model = ModelSettings(config=config, **settings)
    return Architecture(model, "qwen3").config(1e5, 1e5, 50)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_transformers_writes_by_default_is_accepted(family):
    stock = transformers.AutoConfig.for_model(family)
    for use_diff in (True, False):
        config = described(json.loads(stock.to_json_string(use_diff)))
        assert (config.width, config.layers) == (stock.hidden_size, stock.num_hidden_layers)


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 576),
        ("openai-community/gpt2", 768),
        ("distilbert/distilgpt2", 768),
        ("google-t5/t5-small", 512),
        ("google/flan-t5-small", 512),
        ("google-bert/bert-base-uncased", 768),
    ],
)
def test_a_published_config_is_accepted(hub, name, width):
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    assert described(config).width == width


def test_the_originals_configs_are_accepted(shared_data, reference):
    paths = [shared_data / "gpt2_chinese/model_config_small.json"]
    paths += [reference / name / "config.json" for name in ("gpt2", "uniasm")]
    configs = [config_from_hf(json.loads(x.read_text()), "", strict=True) for x in paths]
    assert [config.width for config in configs] == [768, 24, 24]


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", {"hiden_size": 64}, '"hiden_size" for llama. Did you mean "hidden_size"'),
        ("llama", {"sliding_window": 8}, "no sliding_window"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"rope_parameters": {"rope_thetta": 5}}, 'Did you mean "rope_theta"'),
        ("llama", {"rope_parameters": {"type": "linear", "factor": 2}}, "not 'linear'"),
        ("llama", {"rope_theta": 5, "rope_parameters": {"rope_theta": 6}}, "given twice"),
        ("qwen3", {"sliding_window": 8}, "no sliding_window"),
        ("qwen3", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("gpt2", {"n_layers": 2}, 'Did you mean "n_layer"'),
        ("gpt2", {"n_ctx": 8, "n_positions": 16}, "n_ctx"),
        ("gpt2", {"n_embd": 8, "hidden_size": 16}, "another name of n_embd"),
        ("gpt2", {"rope_theta": 5}, "rope_theta"),
        ("t5", {"initializer_factor": 0.1}, "initializer_factor"),
        ("t5", {"dense_act_fn": "silu"}, "dense_act_fn"),
        ("bert", {"hidden_dropout": 0.1}, 'Did you mean "hidden_dropout_prob"'),
    ],
)
def test_a_key_that_would_be_passed_over_is_refused_by_name(family, keys, message):
    with pytest.raises(UserError, match=message):
        described({"model_type": family, **keys})


def test_a_misspelt_key_stops_training_and_exporting(corpus, reference, tmp_path):
    config = json.loads((reference / "gpt2/config.json").read_text()) | {"n_heads": 2}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="n_heads"):
        lmkiln.pretrain(corpus, out=tmp_path / "out", model_config=path, steps=1)
    with pytest.raises(UserError, match="n_heads"):
        lmkiln.export(reference / "gpt2", out=tmp_path / "out", model_config=path)
    assert not (tmp_path / "out").exists()


def test_another_name_of_a_key_is_honoured():
    assert described({"model_type": "gpt2", "hidden_size": 48, "n_head": 2}).width == 48
    assert described({"model_type": "t5", "num_hidden_layers": 7}).layers == 7


@pytest.mark.parametrize("family", ["llama", "qwen3", "bert"])
def test_initializer_range_is_the_deviation_of_every_matrix(family):
    config = {"model_type": family, "initializer_range": 0.3}
    model = build_model(described(config, layers=2, width=128, heads=2))
    model.initialise()
    deviations = [weight.std().item() for weight in model.parameters() if weight.ndim == 2]
    assert deviations == pytest.approx([0.3] * len(deviations), rel=0.15)


@pytest.fixture
def checkpoint(random_model, tmp_path):
    def save(family, keys):
        save_model(folder := tmp_path / "model", random_model(family=family), TOKENIZER)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | keys))
        return folder

    return save


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"trained_by": "us", "rope_interleaved": True, "partial_rotary_factor": 0.5}),
        ("llama", {"sliding_window": 16, "initializer_range": 0.5}),
        ("llama", {"rope_scaling": {"rope_type": "default", "rope_theta": 50.0}}),
        ("qwen3", {"sliding_window": 2, "max_window_layers": 0}),
        ("gpt2", {"n_ctx": 2}),
    ],
)
def test_a_checkpoint_opens_with_keys_that_transformers_ignores(checkpoint, logits, family, keys):
    folder, ids = checkpoint(family, keys), torch.randint(50, (2, 16))
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    torch.testing.assert_close(logits(lmkiln.load(folder)._model, ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("keys", [{"sliding_window": 2}, {"is_causal": False}], ids=str)
def test_a_checkpoint_is_refused_for_a_key_that_transformers_obeys(checkpoint, keys):
    def last_logits(folder):
        stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
        cache = stock(torch.arange(8)[None]).past_key_values
        return stock(torch.tensor([[8]]), past_key_values=cache).logits

    plain = last_logits(checkpoint("llama", {}))
    torch.manual_seed(0)  # For the same weights.
    folder = checkpoint("llama", keys)
    assert not torch.allclose(last_logits(folder), plain, atol=1e-3)
    with pytest.raises(UserError, match=min(keys)):
        lmkiln.load(folder)


def test_a_bert_with_a_head_of_its_own_is_refused(checkpoint):
    path = checkpoint("bert", {}) / "model.safetensors"
    save_file(load_file(path) | {"cls.predictions.decoder.weight": torch.randn(50, 32)}, path)
    with pytest.raises(UserError, match=r"decoder\.weight is not tied"):
        lmkiln.load(path.parent)
