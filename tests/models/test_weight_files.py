"""A large model's weights, in several files with an index."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import lmkiln


@pytest.fixture
def train(corpus, tmp_path, monkeypatch):
    def run(name, steps, file_bytes):
        monkeypatch.setattr("lmkiln.models.io.weight_files._FILE_BYTES", file_bytes)
        settings = {"model.family": "gpt2", "model.width": 32}
        return lmkiln.pretrain(corpus, out=tmp_path / name, steps=steps, context=16, set=settings)

    return run


def stock_weights(run):
    return AutoModelForCausalLM.from_pretrained(run.path / "model").state_dict()


def test_transformers_and_lmkiln_load_the_same_weights_from_several_files(train):
    one, several = train("one", 3, 2**31), train("several", 3, 50_000)
    assert len(list(several.path.glob("model/model-*-of-*.safetensors"))) > 2
    torch.testing.assert_close(stock_weights(several), stock_weights(one), atol=0, rtol=0)
    texts = [
        lmkiln.load(run).generate("The", temperature=0, max_tokens=8) for run in (one, several)
    ]
    assert texts[0] == texts[1]


def test_several_files_replace_one_and_are_written_again_without_their_index(train):
    train("run", 3, 2**31)
    run = train("run", 20, 50_000)
    expected = stock_weights(run)
    assert not (run.path / "model/model.safetensors").exists()
    (run.path / "model/model.safetensors.index.json").unlink()
    torch.testing.assert_close(stock_weights(train("run", 20, 50_000)), expected, atol=0, rtol=0)
