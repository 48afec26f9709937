"""What `eval`, `generate` and `predict` report, against transformers and sacreBLEU."""

import json
import math

import pytest
import sacrebleu
import torch
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import lmkiln
from lmkiln.cli.app import app
from lmkiln.models.io.folder import save_model
from lmkiln.tokenizer.build import build_bpe

TINY = {"model.layers": 1, "model.width": 32, "train.validations": 1}
TEXTS = ["The potter", "A", "Nobody dropped a blue jug! " * 9, "青花", "Her sister", "A baker"]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module", params=["gpt2", "qwen3 with a BOS"])
def decoder(request, tmp_path_factory, random_model, prose):
    folder, tokenizer = tmp_path_factory.mktemp("decoder") / "model", build_bpe([prose(50)], 290)
    if "BOS" in request.param:
        hf_tokenizer = tokenizer.with_special(["<s>"]).hf_tokenizer()
        marks = [("<s>", len(tokenizer))]
        hf_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=marks)
        tokenizer = tokenizer.with_hf_tokenizer(hf_tokenizer)
    torch.manual_seed(0)
    save_model(folder, random_model(len(tokenizer), family=request.param.split()[0]), tokenizer)
    return folder


@pytest.mark.parametrize("context", [None, 7])
@pytest.mark.parametrize("ready", [False, True], ids=["text", "ids"])
@torch.no_grad()
def test_each_document_scores_as_it_does_alone_in_transformers(decoder, tmp_path, context, ready):
    stock, hf_tokenizer = (
        x.from_pretrained(decoder) for x in (AutoModelForCausalLM, AutoTokenizer)
    )
    end, nats, targets = hf_tokenizer.eos_token_id, 0, 0
    for text in TEXTS:
        ids = torch.tensor(
            [*([] if hf_tokenizer.encode("") else [end]), *hf_tokenizer.encode(text), end]
        )
        for x, y in zip(ids[:-1].split(context or 16), ids[1:].split(context or 16), strict=True):
            nats += torch.nn.functional.cross_entropy(stock(x[None]).logits[0], y, reduction="sum")
            targets += len(y)
    records = [hf_tokenizer.encode(text) for text in TEXTS] if ready else TEXTS
    for order in (records, records[::-1]):
        path = write(tmp_path / "a.jsonl", [{"text": record} for record in order])
        scores = lmkiln.load(decoder).evaluate(path, context=context)
        assert (scores["tokens"], scores["context"]) == (targets, context or 16)
        assert scores["loss"] == pytest.approx(float(nats) / targets, rel=1e-5)
        bits = float(nats) / math.log(2) / len("".join(TEXTS).encode())
        assert scores.get("bits_per_byte") == (None if ready else pytest.approx(bits, rel=1e-5))


def test_eval_prints_its_window_and_refuses_one_that_the_model_cannot_take(decoder, corpus, capsys):
    app(["eval", str(decoder), str(corpus), "--context", "9"], exit_on_error=False)
    assert ["context", "9"] in map(str.split, capsys.readouterr().out.splitlines())
    for context, message in ((17, "--context 17: the model has 16 positions"), (0, "--context: ")):
        with pytest.raises(lmkiln.UserError, match=message):
            lmkiln.load(decoder).evaluate(corpus, context=context)


@pytest.mark.parametrize("recipe", ["causal", "span"])
def test_validation_gives_what_eval_gives_in_any_order(corpus, tmp_path, recipe):
    options = {"recipe": recipe, "steps": 20, "context": 16, "precision": "fp32", "set": TINY}
    held = write(tmp_path / "held.jsonl", TEXTS)
    run = lmkiln.pretrain(corpus, out=tmp_path / "run", val=held, **options)
    for path in (held, write(tmp_path / "reversed.jsonl", TEXTS[::-1])):
        scores = lmkiln.load(run).evaluate(path)
        assert scores["loss"] == pytest.approx(run.summary["val_loss"], rel=1e-5)
        bits = run.summary.get("val_bits_per_byte")
        assert scores.get("bits_per_byte") == (bits and pytest.approx(bits, rel=1e-5))
    alone = [lmkiln.load(run).evaluate(write(tmp_path / "one.jsonl", [text])) for text in TEXTS]
    nats = sum(one["loss"] * one["tokens"] for one in alone)
    assert scores["loss"] == pytest.approx(nats / scores["tokens"], rel=1e-5)


def test_a_prompt_that_is_cut_is_told_and_counted(decoder, capsys):
    model = lmkiln.load(decoder)
    length = len(AutoTokenizer.from_pretrained(decoder).encode(TEXTS[2], add_special_tokens=False))
    generation = model.stream(TEXTS[2], max_tokens=1)
    assert (generation.prompt_tokens, generation.truncated_tokens) == (length, length - 16)
    assert f"does not read the first {length - 16}" in capsys.readouterr().err
    assert model.stream(TEXTS[0]).truncated_tokens == 0
    assert not capsys.readouterr().err


OUTPUTS = {
    "pub": "The Mill is a pub, by the river.",
    "cafe": "Try the Blue Jug: it has tea.",
    "茶": "河边有一家青花茶馆。",
}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    """It knows OUTPUTS by heart."""
    folder = tmp_path_factory.mktemp("t5")
    data = write(folder / "rows.jsonl", rows(list(OUTPUTS.items()) * 9))
    options = {"recipe": "seq2seq", "vocab": "char", "steps": 120, "context": 40, "dropout": 0}
    settings = TINY | {"data.held_out": 0}
    return lmkiln.pretrain(data, out=folder / "run", batch_size=6, set=settings, **options)


def rows(pairs):
    return [{"input": given, "output": wanted} for given, wanted in pairs]


def test_rows_with_one_input_are_references_of_one_output(t5, tmp_path):
    pubs, cafe = ["By the river is a pub, The Mill.", OUTPUTS["pub"]], "The Blue Jug: it has tea!"
    files = [
        write(tmp_path / "a.jsonl", rows([("pub", pubs[0]), ("cafe", cafe)])),
        write(tmp_path / "b.jsonl", rows([("pub", pubs[1])])),
    ]
    scores = lmkiln.load(t5).evaluate(files)
    outputs = [OUTPUTS["pub"], OUTPUTS["cafe"]]
    expected = sacrebleu.corpus_bleu(outputs, [[pubs[0], cafe], [pubs[1], None]]).score
    assert scores["bleu"] == pytest.approx(expected)
    assert (scores["exact_match"], scores["rows"], scores["inputs"]) == (0.5, 3, 2)


def test_chinese_is_scored_by_its_characters(t5, tmp_path):
    wanted = "河边有一家茶馆。"
    scores = lmkiln.load(t5).evaluate(write(tmp_path / "a.jsonl", rows([("茶", wanted)])))
    expected = sacrebleu.corpus_bleu([OUTPUTS["茶"]], [[wanted]], tokenize="zh").score
    assert scores["bleu"] == pytest.approx(expected)
    assert expected > 30


def test_the_words_of_a_list_are_scored_as_they_are(tmp_path):
    data = write(tmp_path / "rows.jsonl", rows([("x", "new york#a,b#c#d#e")] * 8))
    options = {"recipe": "seq2seq", "vocab": "words", "separator": "#", "steps": 40, "dropout": 0}
    run = lmkiln.pretrain(data, out=tmp_path / "run", set=TINY | {"data.held_out": 0}, **options)
    wanted = rows([("x", "new york#a,b#c#d#z"), ("x", "z")])
    scores = lmkiln.load(run).evaluate(write(tmp_path / "a.jsonl", wanted))
    assert scores["bleu"] == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    assert (scores["hit@10"], scores["unknown_tokens"]) == (0.5, 2)


def test_bleu_of_prose_is_the_same_for_a_model_of_whole_words(tmp_path):
    data = write(tmp_path / "rows.jsonl", rows([("pub", OUTPUTS["pub"])] * 8))
    options = {"recipe": "seq2seq", "vocab": "words", "steps": 60, "dropout": 0}
    run = lmkiln.pretrain(data, out=tmp_path / "run", set=TINY | {"data.held_out": 0}, **options)
    wanted = "The Mill is a pub by the river!"
    scores = lmkiln.load(run).evaluate(write(tmp_path / "a.jsonl", rows([("pub", wanted)])))
    expected = sacrebleu.corpus_bleu([OUTPUTS["pub"]], [[wanted]]).score
    assert scores["bleu"] == pytest.approx(expected)


def test_an_output_that_is_cut_is_counted_and_has_no_eos_in_its_loss(t5, tmp_path):
    path = write(tmp_path / "a.jsonl", rows([("pub", OUTPUTS["pub"])]))
    scores = lmkiln.load(t5).evaluate(path, context=8)
    stock, hf_tokenizer = (
        x.from_pretrained(t5.path / "model") for x in (AutoModelForSeq2SeqLM, AutoTokenizer)
    )
    inputs, labels = (torch.tensor([hf_tokenizer.encode(x)]) for x in ("pub", OUTPUTS["pub"]))
    assert scores["loss"] == pytest.approx(
        stock(inputs, labels=labels[:, :8]).loss.item(), abs=1e-5
    )
    counts = "context", "tokens", "truncated_inputs", "truncated_outputs", "unfinished_outputs"
    assert [scores[name] for name in counts] == [8, 8, 0, 1, 1]


def test_a_generation_that_is_cut_at_its_limit_is_no_match(t5, tmp_path):
    model = lmkiln.load(t5)
    for text, is_whole in (("The Mill", False), (OUTPUTS["pub"], True)):
        path, limit = write(tmp_path / "a.jsonl", rows([("pub", text)])), len(text)
        scores = model.evaluate(path, max_tokens=limit)
        assert (scores["exact_match"], scores["unfinished_outputs"]) == (is_whole, not is_whole)
        note = {} if is_whole else {"finish_reason": "length"}
        assert list(model.predict(path, max_tokens=limit)) == [{"output": text, **note}]
        generation = model.stream("pub", max_tokens=limit)
        assert "".join(generation) == text
        assert generation.finish_reason == ("stop" if is_whole else "length")


def test_an_input_that_is_cut_is_told_and_counted(t5, tmp_path, capsys):
    model, long = lmkiln.load(t5), "pub " * 11  # The context holds 39 of these 44, and the EOS.
    generation = model.stream(long)
    assert (generation.prompt_tokens, generation.truncated_tokens) == (44, 5)
    assert "1 input(s) were truncated" in capsys.readouterr().err
    cut, whole = model.predict(write(tmp_path / "a.jsonl", [long, long[:39]]), top_k=1)
    assert cut == whole | {"input_tokens": 44, "truncated_tokens": 5}
    assert list(whole) == ["top"]


def test_a_key_is_text_in_a_table_and_exact_in_json(t5, tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", [{"input": "pub", "id": key} for key in ("=1+1", -3)])
    words = ["predict", str(t5.path), str(path), "--key-field", "id"]
    app(words, exit_on_error=False)
    assert capsys.readouterr().out == f"'=1+1\t{OUTPUTS['pub']}\n-3\t{OUTPUTS['pub']}\n"
    app([*words, "--json"], exit_on_error=False)
    assert [json.loads(x)["id"] for x in capsys.readouterr().out.splitlines()] == ["=1+1", -3]
