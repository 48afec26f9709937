"""Encoders compute as in transformers, and go out with all that they had."""

import json
import shutil

import pytest
import torch
import transformers
from transformers import AutoModelForMaskedLM, AutoTokenizer

import lmkiln
from lmkiln.infer.encoding import input_of, packed
from lmkiln.models.classifier import for_classifier
from lmkiln.run.saved_model import find_model

FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert"]
PAIRS = [
    ("where is my parcel", "the courier is wrong again today"),
    ("help", "my old password " * 20),
    ("why " * 30, "invoice " * 31),
    ("refund my charge " * 12, "please"),
]


def both_batches(folder, pairs):
    saved = find_model(folder)
    tokenizer, context = saved.tokenizer, saved.config.context
    texts = (tokenizer.encode_batch(list(pair)) for pair in pairs)
    ours = packed([input_of(x, tokenizer.template("pair"), context, 0) for x in texts])
    theirs = AutoTokenizer.from_pretrained(folder)(
        *map(list, zip(*pairs, strict=True)),
        padding=True,
        truncation=True,
        max_length=context,
        return_tensors="pt",
    )
    assert ours.ids.tolist() == theirs.input_ids[theirs.attention_mask.bool()].tolist()
    return ours, theirs


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("head", ["ForMaskedLM", "ForSequenceClassification"])
def test_logits_and_gradients_of_unpadded_pairs(stock_encoder, device, family, head):
    folder = stock_encoder(family, head)
    stock = getattr(transformers, f"AutoModel{head}").from_pretrained(folder)
    model = find_model(folder).build().to(device)
    ours, theirs = both_batches(folder, PAIRS)
    assert ours.lengths.max() == (32 if family.endswith("roberta") else 34)
    wanted = stock(**theirs).logits
    if head == "ForMaskedLM":
        wanted = wanted[theirs.attention_mask.bool()]
    else:
        ours = for_classifier(ours, model.config)
    found, direction = model(ours.to(device)).cpu(), torch.randn_like(wanted) / len(wanted)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)

    for logits in found, wanted:
        (logits * direction).sum().backward()
    stored = {model.stored_name(name): x.grad.cpu() for name, x in model.named_parameters()}
    gradients = model.hf_views(stored)
    for name, gradient in gradients.items():
        rows = slice(2, None) if "word_embeddings" in name else slice(None)  # Padding gets none.
        wanted = stock.get_parameter(name).grad
        torch.testing.assert_close(gradient[rows], wanted[rows], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("head", ["ForMaskedLM", "ForSequenceClassification", ""])
def test_a_round_trip_keeps_the_weights_and_the_ids(stock_encoder, tmp_path, family, head):
    folder, auto = stock_encoder(family, head), getattr(transformers, f"AutoModel{head}")
    exported = lmkiln.export(folder, out=tmp_path / "out")
    after, loading = auto.from_pretrained(exported, output_loading_info=True)
    assert not any(loading.values())
    before = auto.from_pretrained(folder)
    assert after.config.architectures == before.config.architectures
    torch.testing.assert_close(after.state_dict(), before.state_dict(), atol=0, rtol=0)
    old, new = (both_batches(place, PAIRS)[1] for place in (folder, exported))
    torch.testing.assert_close(dict(new), dict(old))


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
    ],
)
@torch.no_grad()
def test_a_published_encoder_has_the_logits_of_transformers(hub, name):
    pairs = [("In 1984,  the potter's 青花 vase\n\tbroke.", "Qué pena!"), ("Paris is", "big.")]
    ours, theirs = both_batches(name, pairs)
    wanted = AutoModelForMaskedLM.from_pretrained(name)(**theirs).logits
    found = find_model(name).build()(ours)
    torch.testing.assert_close(found, wanted[theirs.attention_mask.bool()], atol=1e-3, rtol=0)


def test_a_published_reranker_scores_as_its_pipeline_does(hub):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How hot is a kiln?"
    passages = ["A kiln reaches 1,200 degrees.", "Cats sleep a lot."]
    found = lmkiln.load(name).predict([{"query": query, "passage": x} for x in passages])
    pipeline = transformers.pipeline("text-classification", name)
    wanted = pipeline([{"text": query, "text_pair": x} for x in passages])
    assert list(found) == [x | {"score": pytest.approx(x["score"], rel=1e-3)} for x in wanted]


def test_a_tokenizer_that_is_only_a_list_gets_berts_marks(stock_encoder, tmp_path):
    source = stock_encoder("bert", "ForSequenceClassification")
    folder = shutil.copytree(source, tmp_path / "model")
    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(ids) + "\n", encoding="utf-8")
    rows = [{"sentence1": first, "sentence2": second} for first, second in PAIRS]
    assert list(lmkiln.load(folder).predict(rows)) == list(lmkiln.load(source).predict(rows))


def test_a_checkpoint_that_lacks_its_own_head_is_refused(stock_encoder, tmp_path):
    folder = shutil.copytree(stock_encoder("bert", "ForMaskedLM"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = ["BertForSequenceClassification"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(lmkiln.UserError, match="is missing"):
        lmkiln.load(folder)
