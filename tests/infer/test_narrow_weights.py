"""--precision bf16 and int8."""

import json

import pytest
import torch

import lmkiln
from lmkiln.ops.int8 import Int8Matrix

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def matrix_bytes(model):
    weights = {getattr(x, "weight", None) for x in model._model.modules()} - {None}
    parts = (
        (x.values, x.scales) if isinstance(x, Int8Matrix) else (x,)
        for x in weights
        if len(x.shape) == 2
    )
    return sum(x.nbytes for own in parts for x in own)


def test_each_value_is_within_half_a_step_of_its_group():
    weight = torch.randn(5, 150) * torch.logspace(-3, 3, 150)
    matrix = Int8Matrix.empty_like(weight)
    matrix.fill(weight)
    for found, given in zip(
        *(x.split(64, 1) for x in (matrix.to(torch.float32), weight)), strict=True
    ):
        assert ((found - given).abs() <= given.abs().amax(1, keepdim=True) / 253).all()


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(("precision", "size"), [("bf16", 0.52), ("int8", 0.3)])
def test_a_model_is_smaller_and_writes_and_scores_alike(
    trained, corpus, monkeypatch, precision, size, kernels
):
    if not kernels:
        monkeypatch.setattr("lmkiln.ops.machine.native._library", lambda: "they are turned off")
    whole, narrow = (lmkiln.load(trained, precision=x) for x in ("fp32", precision))
    assert matrix_bytes(narrow) < size * matrix_bytes(whole)
    losses = [model.evaluate(corpus)["loss"] for model in (whole, narrow)]
    assert losses[0] != losses[1] == pytest.approx(losses[0], abs=0.01)
    prompt = "The old miller glazed the 青"
    assert narrow.generate(prompt, max_tokens=2, temperature=0) == whole.generate(
        prompt, max_tokens=2, temperature=0
    )
    for beams in (1, 2):
        found = [list(x.predict([prompt], max_tokens=2, beams=beams)) for x in (whole, narrow)]
        assert found[0] == found[1]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_inference_mode_changes_no_text(trained, precision):
    model = lmkiln.load(trained, precision=precision)
    with torch.inference_mode():
        text = model.generate("The", max_tokens=20, seed=0)
    assert text == model.generate("The", max_tokens=20, seed=0)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_published_models_still_answer(hub, command, precision):
    question = "What is the capital of France?"
    assert "Paris" in lmkiln.load(SMOLLM2, precision=precision).chat(temperature=0).send(question)
    prompt = "Translate to German: My name is Arthur"
    result = command("generate", "google/flan-t5-small", prompt, "--precision", precision, "--json")
    assert json.loads(result.stdout)["text"] == lmkiln.load("google/flan-t5-small").generate(prompt)


def test_an_encoder_is_refused_int8_and_a_wrong_name_lists_it(uniasm, trained):
    with pytest.raises(lmkiln.UserError, match="models that generate"):
        lmkiln.load(uniasm[0], precision="int8")
    with pytest.raises(lmkiln.UserError, match="int8"):
        lmkiln.load(trained, precision="q4")
