import numpy as np
import pytest
import torch
import transformers

import lmkiln
from lmkiln.objectives.mlm.masking import MaskedWindows
from lmkiln.objectives.text.windows import Windows
from lmkiln.run.saved_model import find_model


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory, corpus):
    out = tmp_path_factory.mktemp("mlm") / "run"
    return lmkiln.pretrain(corpus, recipe="mlm", out=out, steps=150, context=32)


def assert_fills_as_the_pipeline(run, text):
    pipeline = transformers.pipeline("fill-mask", str(run.path / "model"))
    wanted = pipeline(text.replace("[MASK]", pipeline.tokenizer.mask_token), top_k=20)
    wanted = [x for x in wanted if x["token"] not in pipeline.tokenizer.all_special_ids][:3]
    (found,) = lmkiln.load(run.path).predict([text], top_k=3)
    assert [x["word"] for x in found["top"]] == [x["token_str"].strip() for x in wanted]
    assert [x["score"] for x in found["top"]] == pytest.approx(
        [x["score"] for x in wanted], abs=1e-4
    )
    return found["output"]


def test_an_encoder_from_scratch_fills_a_mask_in_the_pipeline(pretrained):
    text = "A baker dropped every plate. The old [MASK] glazed a blue jug."
    assert assert_fills_as_the_pipeline(pretrained, text) == text.replace("[MASK]", "miller")


@pytest.mark.parametrize(
    ("family", "head"), [("bert", ""), ("roberta", "ForMaskedLM"), ("distilbert", "ForMaskedLM")]
)
def test_a_published_encoder_is_adapted(stock_encoder, corpus, tmp_path, family, head):
    run = lmkiln.finetune(
        stock_encoder(family, head), corpus, out=tmp_path / "run", steps=20, lr=3e-3
    )
    assert run.summary["val_loss"] < run.summary["val_loss_before"] - 1
    assert_fills_as_the_pipeline(run, "The old [MASK] glazed a blue jug.")


def test_eval_gives_the_loss_of_validation(corpus, prose, tmp_path):
    held = [prose(3 + n, 100 + n) for n in range(12)]
    flags = {"steps": 3, "context": 32, "precision": "fp32"}
    run = lmkiln.pretrain(corpus, recipe="mlm", val=held, out=tmp_path / "run", **flags)
    assert lmkiln.load(run.path).evaluate(held)["loss"] == pytest.approx(
        run.summary["val_loss"], 1e-5
    )


def test_it_goes_on_to_classify(pretrained, tickets, tmp_path):
    rows = [{"text": text, "intent": label} for text, label in tickets(100)]
    run = lmkiln.finetune(pretrained.path, rows, out=tmp_path / "run", steps=3)
    (wanted,) = transformers.pipeline("text-classification", str(run.path / "model"))("a [MASK] b")
    (found,) = lmkiln.load(run.path).predict(["a [MASK] b"])
    assert found == wanted | {"score": pytest.approx(wanted["score"], abs=1e-5)}


def test_each_document_is_framed_and_masked_as_in_bert(stock_encoder):
    tokenizer = find_model(stock_encoder()).tokenizer
    cls, sep, mask = (tokenizer.special[name] for name in ("[CLS]", "[SEP]", "[MASK]"))
    ids = torch.randint(5, len(tokenizer), (400, 102))
    ids[:, 40:42] = torch.tensor([sep, cls])

    class Given:
        def batch(self, positions):
            return Windows(ids[positions], ids[positions])

    inputs, targets = MaskedWindows(Given(), tokenizer, seed=0).batch(list(range(400)))
    assert inputs.lengths.tolist() == [42, 62] * 400
    assert (inputs.ids[inputs.starts] == cls).all()
    assert (inputs.ids[inputs.ends - 1] == sep).all()
    restored = inputs.ids.index_put((inputs.wanted,), targets).view(400, -1)
    assert torch.equal(restored[:, 1:-1], ids)
    given = inputs.ids[inputs.wanted]
    fractions = [
        len(targets) / 40_000,
        *(float(x.float().mean()) for x in (given == mask, given == targets)),
    ]
    np.testing.assert_allclose(fractions, [0.15, 0.8, 0.1], atol=0.015)
