import itertools
import json
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import lmkiln
from lmkiln.infer.beams import beam_search
from lmkiln.models.io.folder import save_model
from lmkiln.models.packed import Packed
from lmkiln.models.table import build_model
from lmkiln.objectives.seq2seq.batches import teacher_forced
from lmkiln.ops.machine import native
from lmkiln.tokenizer.build import build_words

NOTHING = torch.tensor([], dtype=torch.long)


def batch(size=50, length=150):
    """Long enough for every bucket of positions."""
    inputs, outputs = torch.randint(3, size, (2, 3, length))
    return inputs, torch.arange(length) < torch.tensor([[length], [5], [1]]), outputs


def unpadded(inputs, real):
    return Packed.of_lengths(inputs[real].numpy(), real.sum(1).numpy())


def packed(inputs, real, outputs):
    return Packed.of_rows(outputs)._replace(source=unpadded(inputs, real))


def logits_of(model, inputs, real, outputs):
    return model(packed(inputs, real, outputs)).unflatten(0, outputs.shape)


def assert_same_logits(ours, stock, *parts):
    inputs, real, outputs = parts
    with torch.no_grad():
        expected = stock.eval()(inputs, real.long(), decoder_input_ids=outputs).logits
        torch.testing.assert_close(logits_of(ours.eval(), *parts), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("activation", ["relu", "gated-gelu"])
def test_logits_survive_the_way_to_transformers_and_back(random_model, tmp_path, tied, activation):
    ours = random_model(family="t5", tied=tied, activation=activation, decoder_layers=1)
    save_model(tmp_path / "ours", ours, build_words([list(map(str, range(47)))], None, None))
    stock = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "ours")
    assert_same_logits(ours, stock, *batch())
    stock.save_pretrained(tmp_path / "stock")
    again = lmkiln.load(tmp_path / "stock")._model
    assert again.config.tied == tied
    assert_same_logits(again, stock, *batch())


@pytest.mark.parametrize("has_kernels", [True, False])
def test_pairs_of_any_lengths_have_the_gradients_that_each_has_alone_in_transformers(
    random_model, tmp_path, monkeypatch, has_kernels
):
    ours = random_model(family="t5").eval()
    save_model(tmp_path / "ours", ours, build_words([list(map(str, range(47)))], None, None))
    stock = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "ours").eval()
    if not has_kernels:
        monkeypatch.setattr(native, "takes", lambda *_: False)
    lengths = (3, 70), (1, 1), (150, 2), (9, 4), (66, 30)
    pairs = [[torch.randint(3, 50, (n,)) for n in pair] for pair in lengths]
    inputs, outputs = (Packed.of_sequences([x[side].numpy() for x in pairs]) for side in (0, 1))
    loss = ours(*teacher_forced(inputs, outputs, ours.config.start_id))
    expected = sum(len(y) * stock(x[None], labels=y[None]).loss for x, y in pairs)
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    gradients = {ours.stored_name(name): x.grad for name, x in ours.named_parameters()}
    for name, gradient in ours.hf_views(gradients).items():
        torch.testing.assert_close(gradient, stock.get_parameter(name).grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("made_by", "places"), [("lmkiln", 12), ("transformers", 24)])
def test_only_a_t5_from_transformers_has_dropout_inside_its_layers(
    random_model, tmp_path, monkeypatch, made_by, places
):
    """Two embeddings and ten layers add to the residual stream. T5 also drops inside each layer,
    and from the last states of both stacks.
    """
    ours = random_model(family="t5", dropout=0.5)
    save_model(tmp_path / "t5", ours, build_words([list(map(str, range(47)))], None, None))
    if made_by == "transformers":
        config = json.loads((tmp_path / "t5/config.json").read_text())
        del config["residual_dropout_only"]
        (tmp_path / "t5/config.json").write_text(json.dumps(config))
    model = lmkiln.load(tmp_path / "t5", device="cpu")._model.train()
    drawn, draw = [], native.dropout_draw
    monkeypatch.setattr(native, "dropout_draw", lambda p: drawn.append(p) or draw(p))
    logits_of(model, *batch(length=9))
    assert drawn.count(0.5) == places


def test_in_fp16_a_feed_forward_output_past_its_range_stays_finite(random_model):
    model, parts = random_model(family="t5").eval(), batch(length=9)
    with torch.no_grad():
        model.backbone.encoder.blocks[0].feed_forward.wo.weight *= 1e6
        expected = logits_of(model, *parts)
        with torch.autocast("cpu", torch.float16):
            found = logits_of(model, *parts)
    assert (found - expected).abs().max() < 0.02 * expected.abs().max()


def test_a_fresh_stock_model_that_is_tied_but_not_scaled_keeps_its_logits(tmp_path):
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1}
    config = transformers.T5Config(**sizes, tie_word_embeddings=False)
    stock = AutoModelForSeq2SeqLM.from_config(config)
    stock.save_pretrained(tmp_path / "stock")
    ours = lmkiln.load(tmp_path / "stock")._model
    assert_same_logits(ours, stock, *batch())
    out = lmkiln.export(tmp_path / "stock", out=tmp_path / "ours")
    assert_same_logits(ours, AutoModelForSeq2SeqLM.from_pretrained(out), *batch())


EMBEDDINGS = {
    "s": "shared.weight",
    "e": "encoder.embed_tokens.weight",
    "d": "decoder.embed_tokens.weight",
    "h": "lm_head.weight",
}


def with_embeddings(random_model, folder, stored):
    """A checkpoint that has those of `EMBEDDINGS`, each with values of its own."""
    save_model(folder, random_model(10, family="t5"), build_words([list("abcdefg")], None, None))
    tensors = load_file(folder / "model.safetensors")
    shape = tensors.pop("shared.weight").shape
    tensors |= {EMBEDDINGS[letter]: torch.randn(shape) for letter in stored}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return AutoModelForSeq2SeqLM.from_pretrained(folder)


@pytest.mark.parametrize(
    "stored", ["".join(x) for n in range(1, 5) for x in itertools.combinations(EMBEDDINGS, n)]
)
def test_any_stored_embeddings_are_used_as_transformers_uses_them(random_model, tmp_path, stored):
    stock, parts = with_embeddings(random_model, tmp_path / "stock", stored), batch(10, 9)
    ours = lmkiln.load(tmp_path / "stock")._model
    assert_same_logits(ours, stock, *parts)
    out = lmkiln.export(tmp_path / "stock", out=tmp_path / "out")
    assert_same_logits(ours, AutoModelForSeq2SeqLM.from_pretrained(out), *parts)
    assert_same_logits(lmkiln.load(out)._model, stock, *parts)


@pytest.mark.parametrize(("stored", "sparse"), [("sd", False), ("edh", True)])
def test_a_decoders_own_embedding_is_continued_and_grows(random_model, tmp_path, stored, sparse):
    stock = with_embeddings(random_model, tmp_path / "stock", stored)
    rows = [{"input": f"a {x}", "output": f"{y} new"} for x in "bcdefg" for y in "abcdefg"]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"tables.sparse": sparse, "data.held_out": 0}
    options = {"recipe": "seq2seq", "from_": tmp_path / "stock", "vocab": "words", "set": settings}
    run = lmkiln.pretrain(tmp_path / "a.jsonl", out=tmp_path / "run", steps=2, **options)
    trained = AutoModelForSeq2SeqLM.from_pretrained(run.path / "model")
    before, after = (model.decoder.embed_tokens.weight for model in (stock, trained))
    assert len(after) == 11
    assert 0 < (after[:10] - before).abs().mean() < 0.1
    for model in (run, run.path / "checkpoints/step-2"):
        assert_same_logits(lmkiln.load(model)._model, trained, *batch(11, 9))


def test_flan_t5_gives_the_logits_and_the_outputs_of_transformers(hub, tmp_path):
    name, texts = "google/flan-t5-small", ["translate to German: Good day.", "Is ice hot?"]
    ours, stock = lmkiln.load(name), AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    given = tokenizer(texts, padding=True, return_tensors="pt")
    outputs = stock.generate(**given, max_new_tokens=12)
    parts = given["input_ids"], given["attention_mask"].bool(), outputs
    assert_same_logits(ours._model, stock, *parts)
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"input": x}) + "\n" for x in texts))
    found = [row["output"] for row in ours.predict(tmp_path / "a.jsonl", max_tokens=12)]
    assert found == tokenizer.batch_decode(outputs, skip_special_tokens=True)
    out = lmkiln.export(name, out=tmp_path / "hf")
    assert AutoTokenizer.from_pretrained(out)(texts)["input_ids"] == tokenizer(texts)["input_ids"]
    assert_same_logits(ours._model, AutoModelForSeq2SeqLM.from_pretrained(out), *parts)


@pytest.mark.parametrize("tied", [True, False])
def test_the_first_loss_is_that_of_a_uniform_guess(random_model, tied):
    model = random_model(1000, family="t5", tied=tied, width=64)
    fresh, (inputs, real, outputs) = build_model(model.config), batch(1000)
    fresh.initialise()
    loss = fresh(packed(inputs, real, outputs), outputs.roll(-1, 1).flatten()) / outputs.numel()
    assert loss.item() == pytest.approx(math.log(1000), abs=0.05)


@torch.no_grad()
def test_one_beam_is_the_greedy_search_of_transformers(random_model, tmp_path):
    model = random_model(8, family="t5", tied=False).eval()
    save_model(tmp_path / "hf", model, build_words([list("abcde")], None, None))
    inputs, real = torch.randint(3, 8, (40, 6)), torch.arange(6) < torch.randint(1, 7, (40, 1))
    stock = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "hf")
    rows = stock.generate(inputs, attention_mask=real.long(), max_new_tokens=9, eos_token_id=0)
    expected = [list(itertools.takewhile(lambda n: n != 0, row[1:])) for row in rows.tolist()]
    assert len(set(map(len, expected))) > 1
    memory = model.backbone.encode(unpadded(inputs, real))
    assert beam_search(model, memory, 1, 9, 0, torch.tensor([1, 2])) == expected


@torch.no_grad()
def test_enough_beams_find_the_best_output_of_all(random_model):
    inputs, real = torch.randint(4, (12, 5)), torch.ones(12, 5, dtype=torch.bool)
    paths = [*itertools.product([0, 2, 3], repeat=2)]
    paths = [(1,), (0, 1), (2, 1), (3, 1), *((*path, last) for path in paths for last in range(4))]

    def means(model, path):
        targets = torch.tensor([path] * 12)
        logits = logits_of(model, inputs, real, torch.tensor([(0, *path[:-1])] * 12))
        return logits.log_softmax(-1).gather(2, targets[..., None]).mean((1, 2))

    for _ in range(20):  # Up to the first model on which greedy search is not the best.
        model = random_model(4, family="t5", tied=False).eval()
        model.backbone.embedding.weight.mul_(10)  # So that the last token matters.
        best = [paths[n] for n in torch.stack([means(model, x) for x in paths]).argmax(0)]
        memory = model.backbone.encode(unpadded(inputs, real))
        found = beam_search(model, memory, 40, 3, 1, NOTHING)
        assert found == [[n for n in path if n != 1] for path in best]
        if found != beam_search(model, memory, 1, 3, 1, NOTHING):
            return
    pytest.fail("Greedy search was always the best, so the beams were not tested.")
