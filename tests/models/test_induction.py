import math

import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

import lmkiln
from lmkiln.config.recipe import ModelSettings
from lmkiln.models.packed import Packed
from lmkiln.models.table import build_model, config_to_hf
from lmkiln.planning.architecture import Architecture


def fresh(**sizes):
    architecture = Architecture(ModelSettings(**sizes), "qwen3")
    model = build_model(architecture.config(1e6, 1e6, vocab_size=500))
    model.initialise()
    return model


@pytest.mark.parametrize(("width", "context"), [(96, 64), (96, 512), (768, 2048)])
def test_a_new_decoder_looks_at_what_followed_the_token_before(width, context):
    model = fresh(layers=2, width=width, context=context)
    config = Qwen3Config(**config_to_hf(model.config), attn_implementation="eager")
    theirs = Qwen3ForCausalLM(config)
    theirs.load_state_dict(model.hf_views(model.stored_state()))
    ids, positions = torch.randperm(500)[:32].repeat(1, 2), torch.arange(33, 64)
    first, second = (x[0, 0, positions].argmax(1) for x in theirs(ids, output_attentions=True)[-1])
    assert first.tolist() == (positions - 1).tolist()
    assert (second == positions - 31).float().mean() > 0.8


@pytest.mark.parametrize(("width", "heads"), [(2, 1), (8, 4), (8, 1), (16, 8), (33, 3)])
@pytest.mark.parametrize("context", [2, 100_000])
def test_any_size_starts_from_a_uniform_prediction(width, heads, context):
    model, ids = fresh(layers=2, width=width, heads=heads, context=context), torch.arange(3)[None]
    loss = model(Packed.of_rows(ids[:, :-1]), ids[0, 1:])
    assert loss.item() / 2 == pytest.approx(math.log(500))


def test_a_hundred_steps_learn_to_repeat_words_in_an_order_never_seen(tmp_path):
    lines = (" ".join(f"w{n}" for n in torch.randperm(200)[:8].tolist() * 4) for _ in range(2000))
    (data := tmp_path / "lines.txt").write_text("\n".join(lines))
    run = lmkiln.pretrain(data, out=tmp_path / "run", vocab="words", steps=100, context=64)
    # Without copying, every word is one of 200. With it, only about a third are.
    assert run.summary["val_loss"] < 0.65 * math.log(200)
