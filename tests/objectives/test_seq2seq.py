import json
import math
import random
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import lmkiln

RELEASED = Path(__file__).parents[1] / "released/set-1"
SMALL = {"model.layers": 1, "model.width": 32}
SPARSE = {**SMALL, "tables.sparse": True, "tables.samples": 16, "tables.type": "bf16"}


def write_rows(path, count, seed=0, **more):
    """The output is the input, sorted."""
    draw, rows = random.Random(seed), []
    for n in range(count):
        words = [f"{x:03}" for x in draw.sample(range(12), draw.randint(1, 4))]
        rows.append({"id": n, "input": "#".join(words), "output": "#".join(sorted(words)), **more})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_rows(path := tmp_path_factory.mktemp("rows") / "train.jsonl", 3000)
    return path


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """For tests in which the model need not learn."""
    write_rows(path := tmp_path_factory.mktemp("rows") / "few.jsonl", 200)
    return path


@pytest.fixture(scope="module")
def run(data):
    options = {"recipe": "seq2seq", "steps": 300, "batch_size": 32, "dropout": 0}
    return lmkiln.pretrain(
        data, out=data.with_name("run"), set=SMALL | {"model.width": 64}, **options
    )


def test_the_model_learns_and_transformers_gives_its_outputs(run, tmp_path, column, command):
    assert column(run.path)[0] == pytest.approx(math.log(15), abs=0.3)
    rows = write_rows(tmp_path / "a.jsonl", 100, seed=1)
    lines = command("predict", run.path, tmp_path / "a.jsonl", "--key-field", "id", "--json").stdout
    found = [json.loads(line) for line in lines.splitlines()]
    assert [row["id"] for row in found] == list(range(100))
    right = sum(a["output"] == b["output"] for a, b in zip(found, rows, strict=True))
    assert right >= 90

    stock, hf_tokenizer = (
        x.from_pretrained(run.path / "model") for x in (AutoModelForSeq2SeqLM, AutoTokenizer)
    )
    inputs, wanted = (
        hf_tokenizer([row[side] for row in rows], padding=True, return_tensors="pt")
        for side in ("input", "output")
    )
    outputs = hf_tokenizer.batch_decode(
        stock.generate(**inputs, max_new_tokens=10), skip_special_tokens=True
    )
    assert outputs == [row["output"] for row in found]
    labels = wanted["input_ids"].masked_fill(wanted["attention_mask"] == 0, -100)
    scores = lmkiln.load(run).evaluate(tmp_path / "a.jsonl")
    assert scores["loss"] == pytest.approx(stock(**inputs, labels=labels).loss.item(), abs=1e-5)
    assert (scores["exact_match"], scores["hit@10"], scores["rows"]) == (right / 100, 1, 100)
    assert lmkiln.load(run).generate(rows[0]["input"]) == found[0]["output"]


def test_a_ranking_has_distinct_real_words(run, tmp_path):
    (tmp_path / "a.txt").write_text("007#003#never\n")
    model, words = lmkiln.load(run), {f"{n:03}" for n in range(12)}
    ((top,),) = (row.values() for row in model.predict(tmp_path / "a.txt", top_k=50))
    scores = [entry["score"] for entry in top]
    assert sorted(entry["word"] for entry in top) == sorted(words)
    assert scores == sorted(scores, reverse=True)
    assert 0.9 < sum(scores) <= 1 + 1e-6
    (rest,) = model.predict(tmp_path / "a.txt", top_k=50, exclude_input=True)
    assert rest["top"] == [entry for entry in top if entry["word"] not in ("007", "003")]


def test_an_unknown_target_is_a_miss(run, tmp_path, capsys):
    write_rows(tmp_path / "a.jsonl", 5, output="never")
    scores = lmkiln.load(run).evaluate(tmp_path / "a.jsonl", beams=3)
    assert [scores[name] for name in ("exact_match", "bleu", "hit@10", "ndcg@10")] == [0] * 4
    assert "5 of the outputs' tokens (100.00%) are unknown" in capsys.readouterr().err


def test_a_longer_list_keeps_old_ids_and_rows(run, data, tmp_path):
    (tmp_path / "words.txt").write_text("new\n" + "".join(f"{n:03}\n" for n in range(14)))
    options = {"recipe": "seq2seq", "steps": 1, "lr": 1e-12, "vocab": tmp_path / "words.txt"}
    grown = lmkiln.pretrain(data, out=tmp_path / "run", from_=run, **options)
    old, new = ((x.path / "model/words.txt").read_text() for x in (run, grown))
    assert new == old + "new\n012\n013\n"
    old, new = (
        load_file(x.path / "model/model.safetensors")["shared.weight"] for x in (run, grown)
    )
    torch.testing.assert_close(new[:-3], old)


@pytest.mark.parametrize("reserved", [3, 6])
def test_a_checkpoint_of_the_original_opens_with_its_word_files(data, tmp_path, capsys, reserved):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = {
        "model_type": "t5",
        "vocab_size": 12 + reserved,
        "tie_word_embeddings": False,
        **sizes,
    }
    stock = AutoModelForSeq2SeqLM.from_config(transformers.T5Config(**config)).eval()
    stock.lm_head.weight = torch.nn.Parameter(torch.randn(12 + reserved, 8))
    (tmp_path / "old").mkdir()
    (tmp_path / "old/config.json").write_text(json.dumps(config))
    torch.save(stock.state_dict(), tmp_path / "old/pytorch_model.bin")
    files, words = [tmp_path / "part-1", tmp_path / "part-0"], [f"{n:03}" for n in range(12)]
    files[0].write_text("\n".join(words[:5]))
    files[1].write_text("\n".join(words[5:]))

    (tmp_path / "a.txt").write_text("000#011\n")
    ids = torch.tensor([[reserved, reserved + 11, 1]])
    odds = stock(ids, decoder_input_ids=torch.tensor([[0]])).logits[0, 0].softmax(0)[reserved:]
    (tmp_path / "more").write_text("new\nnewer\nnewest")
    options = {"recipe": "t5-words", "steps": 1, "lr": 1e-12, "vocab": files}
    (tmp_path / "old/trainer_state.json").write_text('{"global_step": 40000}')
    again = lmkiln.pretrain(data, out=tmp_path / "run", from_=tmp_path / "old", **options)
    assert "only the weights are taken" in capsys.readouterr().err
    card = lmkiln.export(tmp_path / "old", out=tmp_path / "ids") / "README.md"
    assert "tokens (numbers)" in card.read_text()
    card = lmkiln.export(card.parent, out=tmp_path / "words", vocab=files) / "README.md"
    assert "tokens (words)" in card.read_text()
    for model in (lmkiln.load(tmp_path / "old", vocab=files), lmkiln.load(again)):
        (row,) = model.predict(tmp_path / "a.txt", top_k=20)
        found = {entry["word"]: entry["score"] for entry in row["top"]}
        assert [found[word] for word in words] == pytest.approx(odds.tolist(), abs=1e-5)
    options["vocab"] = [*files, tmp_path / "more"]
    longer = lmkiln.pretrain(data, out=tmp_path / "longer", from_=tmp_path / "old", **options)
    assert (longer.path / "model/words.txt").read_text().split()[reserved:][:13] == [*words, "new"]
    with pytest.raises(lmkiln.UserError, match="do not fit"):
        lmkiln.load(tmp_path / "old", vocab=files[0])


def test_a_huge_list_beside_the_data_trains_sparsely(data, tmp_path, column, capsys):
    shutil.copy(data, tmp_path)
    (tmp_path / "words").mkdir()
    (tmp_path / "words/part-0").write_text("".join(f"{n:03}\n" for n in range(100_000)))
    options = {"recipe": "t5-words", "steps": 12, "set": {"model.layers": 1, "schedule.warmup": 2}}
    run = lmkiln.pretrain(tmp_path / "*", out=tmp_path / "run", vocab=tmp_path / "words", **options)
    assert "sparse, in fp32, with a softmax over 8,192 sampled" in capsys.readouterr().err
    losses = column(run.path)
    assert losses[0] == pytest.approx(math.log(100_006), abs=0.1)
    assert losses[-1] < losses[0] / 2
    assert not (run.path / "model/tokenizer.json").exists()
    (tmp_path / "a.txt").write_text("007#003\n")
    (row,) = lmkiln.load(run).predict(tmp_path / "a.txt", top_k=3)
    stock = AutoModelForSeq2SeqLM.from_pretrained(run.path / "model")
    logits = stock(torch.tensor([[13, 9, 1]]), decoder_input_ids=torch.tensor([[0]])).logits[0, 0]
    expected = logits.softmax(0)[6:].topk(3)
    assert [int(entry["word"]) for entry in row["top"]] == expected.indices.tolist()
    assert [entry["score"] for entry in row["top"]] == pytest.approx(
        expected.values.tolist(), rel=1e-3
    )


def flags(settings):
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


def test_a_killed_sparse_run_resumes_to_the_bit(few, assert_resumes_exactly):
    options = "--recipe", "seq2seq", "--save-every", 7, "--dropout", 0.1, "--batch-size", 16
    assert_resumes_exactly(few, *options, *flags(SPARSE), steps=60, killed_after=20)


@pytest.mark.parametrize(
    "division",
    [{"train.micro_batch": 2}, {"train.devices": 2}, {"train.devices": 2, "train.shard": True}],
    ids=["micro-batches", "ddp", "fsdp"],
)
def test_sparse_embeddings_do_not_depend_on_how_a_step_is_divided(few, tmp_path, column, division):
    options = {"recipe": "seq2seq", "steps": 12, "batch_size": 7, "dropout": 0, "precision": "fp32"}
    settings = SPARSE | {"tables.type": "fp32", "tables.samples": 8, "train.device": "cpu"}
    settings |= {"model.tied": "train.shard" in division, "train.validations": 1}
    one, divided = (
        lmkiln.pretrain(few, out=tmp_path / str(len(more)), set=settings | more, **options).path
        for more in ({}, division)
    )
    for name in ("loss", "val_loss", "gradient_norm"):
        assert column(divided, name) == pytest.approx(column(one, name), rel=1e-4)


def test_a_decoder_takes_the_sparse_path_too(corpus, tmp_path, column, prose):
    run = lmkiln.pretrain(
        corpus, out=tmp_path / "run", vocab="words", steps=60, context=16, set=SPARSE
    )
    assert run.summary["val_loss"] < column(run.path)[0] / 2
    (tmp_path / "a.txt").write_text(text := prose(2), encoding="utf-8")
    ids = torch.tensor([[0, *AutoTokenizer.from_pretrained(run.path / "model").encode(text), 0]])
    loss = AutoModelForCausalLM.from_pretrained(run.path / "model")(ids, labels=ids).loss.item()
    assert lmkiln.load(run).evaluate(tmp_path / "a.txt")["loss"] == pytest.approx(loss, abs=1e-5)
    assert lmkiln.load(run).generate("The", max_tokens=5, seed=0).startswith("The ")


def test_spans_are_learnt_and_the_model_goes_on_with_rows(corpus, data, tmp_path, column):
    run = lmkiln.pretrain(
        corpus, out=tmp_path / "span", recipe="span", steps=80, context=32, set=SMALL
    )
    assert run.summary["val_loss"] < column(run.path)[0] / 2
    model = lmkiln.load(run)
    assert model.evaluate(corpus)["loss"] == pytest.approx(run.summary["val_loss"], rel=0.2)
    assert model.generate("The potter <extra_id_0> the bowl.").startswith("<extra_id_0>")
    stock = AutoTokenizer.from_pretrained(run.path / "model")
    assert stock("<extra_id_0>")["input_ids"] == [model._tokenizer.sentinel_ids[0], 0]
    tuned = lmkiln.pretrain(data, out=tmp_path / "rows", recipe="seq2seq", from_=run, steps=2)
    assert "bleu" in lmkiln.load(tuned).evaluate(data, max_tokens=1)


def test_a_store_of_rows_trains_as_its_files_do(data, tmp_path, outcome):
    made = lmkiln.prepare(data, out=tmp_path / "store", recipe="seq2seq")
    assert (made["documents"], made["vocab_size"]) == (3000, 15)
    for name, source in (("a", data), ("b", tmp_path / "store")):
        lmkiln.pretrain(source, out=tmp_path / name, recipe="seq2seq", steps=3, set=SMALL)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
    with pytest.raises(lmkiln.UserError, match="another task"):
        lmkiln.pretrain(tmp_path / "store", out=tmp_path / "c", steps=3)


def test_a_model_of_the_wrong_kind_is_told_what_to_do(run, data, corpus, tmp_path):
    with pytest.raises(lmkiln.UserError, match="needs --recipe seq2seq"):
        lmkiln.pretrain(corpus, out=tmp_path / "run", from_=run, steps=1)
    with pytest.raises(lmkiln.UserError, match="--top-k ranks the first words of a T5"):
        lmkiln.load(RELEASED / "qwen3/model").predict(data, top_k=3)


def test_a_list_that_does_not_suit_the_rows_or_has_changed_is_refused(data, tmp_path):
    words, options = (
        tmp_path / "words.txt",
        {"recipe": "seq2seq", "out": tmp_path / "run", "set": SMALL},
    )
    words.write_text("".join(f"{n:03}\t5\n" for n in range(12)))
    with pytest.raises(lmkiln.UserError, match=r"unknown to the tokenizer.*'007\\t5'"):
        lmkiln.pretrain(data, vocab=words, steps=1, **options)
    words.write_text("".join(f"{n:03}\n" for n in range(6)))
    lmkiln.pretrain(data, vocab=words, steps=1, **options)
    words.write_text("".join(f"{n:03}\n" for n in range(12)))
    with pytest.raises(lmkiln.UserError, match=r"--vocab .*words\.txt holds other tokens"):
        lmkiln.pretrain(data, vocab=words, steps=2, **options)
    words.unlink()
    assert lmkiln.pretrain(data, vocab=words, steps=2, **options).summary["steps"] == 2


def test_inspect_shows_a_row_as_its_input_and_output(tmp_path, command):
    (path := tmp_path / "a.csv").write_text("input,output\nx#y#z,w\nx,y\nx#new,z\nx,\n")
    (tmp_path / "words.txt").write_text("w\nx\ny\nz\n")
    found = lmkiln.inspect(path, recipe="seq2seq", vocab=tmp_path / "words.txt")
    assert (found["documents"], found["tokens"], found["unknown_rate"]) == (3, 9, 1 / 9)
    assert found["empty"] == 1
    shown = command("inspect", path, "--recipe", "seq2seq").stdout
    assert 'field "input", field "output"' in shown
    assert "x#y#z → w" in shown


def test_what_would_have_no_effect_is_refused(run, data):
    with pytest.raises(lmkiln.UserError, match="--beams and --max-tokens do not apply"):
        lmkiln.load(run).predict(data, top_k=3, beams=2)
    with pytest.raises(lmkiln.UserError, match=r"model\.layers: has no effect on eval"):
        lmkiln.load(run).evaluate(data, set={"model.layers": 2})
    with pytest.raises(lmkiln.UserError, match=r"train\.seed: has no effect on inspect"):
        lmkiln.inspect(data, set={"train.seed": 2})


def test_bf16_predicts_and_scores_nearly_as_fp32_does(run, tmp_path):
    write_rows(path := tmp_path / "a.jsonl", 20, seed=2)
    exact, rough = (lmkiln.load(run, precision=name) for name in ("fp32", "bf16"))
    assert list(rough.predict(path, beams=2)) == list(exact.predict(path, beams=2))
    for wanted, found in zip(*(x.predict(path, top_k=1) for x in (exact, rough)), strict=True):
        assert not torch.is_autocast_enabled("cpu")
        assert found["top"][0]["score"] == pytest.approx(wanted["top"][0]["score"], abs=0.03)
    assert 0 < abs(rough.evaluate(path)["loss"] - exact.evaluate(path)["loss"]) < 0.01


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_model_remembers_its_fields_and_predict_honours_the_reading_flags(tmp_path, is_prepared):
    records = [{"en": f"a{n % 9} b", "de": f"b a{n % 9}", "note": "b " * 9} for n in range(99)]
    data, flags = records, {"input_field": "en", "output_field": "de", "vocab": "words"}
    if is_prepared:
        lmkiln.prepare(records, out=tmp_path / "store", recipe="seq2seq", **flags)
        data, flags = tmp_path / "store", {}
    run = lmkiln.pretrain(data, out=tmp_path / "run", recipe="seq2seq", steps=1, **flags)
    model = lmkiln.load(run.path / "model")

    def predicted(data, **reading):
        return list(model.predict(data, top_k=2, **reading))

    expected = predicted(["a0 b", "a1 b"])
    assert expected != predicted(["b " * 9] * 2) == predicted(records[:2], text_field="note")
    assert predicted(records[:2]) == predicted([{"prompt": "a0 b"}, {"prompt": "a1 b"}]) == expected
    (path := tmp_path / "new.txt").write_text("a0\nb\n\na1 b\n")
    assert predicted(path, documents="paragraphs") == expected
    assert [len(predicted(path)), len(predicted(path, documents="file"))] == [4, 1]
    assert model.evaluate(records, max_tokens=1)["rows"] == 99


def test_only_a_new_model_of_text_that_repeats_its_data_gets_noise(few, tmp_path):
    def chosen(name, settings=None, **flags):
        settings = SMALL | {"train.batch_size": 200} | (settings or {})
        run = lmkiln.pretrain(few, out=tmp_path / name, recipe="seq2seq", set=settings, **flags)
        task = tomllib.loads((run.path / "config.toml").read_text())["task"]
        return task["label_smoothing"], task["word_dropout"], run.summary["val_loss"]

    *noise, loss = chosen("text", vocab="bpe", epochs=16)
    assert noise == [0.1, 0.1]
    for n, name in enumerate(["label_smoothing", "word_dropout"]):
        *noise, other_loss = chosen(name, {f"task.{name}": 0}, vocab="bpe", epochs=16)
        assert (noise[n], noise[1 - n]) == (0, 0.1)
        assert other_loss != loss
    assert chosen("brief", vocab="bpe", epochs=1)[:2] == (0, 0)
    assert chosen("words", epochs=16)[:2] == (0, 0)
    assert chosen("tuned", from_=tmp_path / "text", epochs=16)[:2] == (0, 0)
