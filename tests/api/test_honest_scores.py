"""`eval` charges for unknown text, and tells how much of the data was trained on."""

import json
import math
import random

import pytest

import lmkiln

TINY = {"steps": 2, "context": 16, "set": {"model.layers": 1, "model.width": 32}}


def write(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def sentences(count, seed):
    draw = random.Random(seed)
    words = ("".join(draw.choices("abcdefghij", k=draw.randint(2, 7))) for _ in range(12 * count))
    return [" ".join(next(words) for _ in range(12)) for _ in range(count)]


@pytest.mark.parametrize("vocab", ["words", "char"])
def test_text_that_the_tokenizer_does_not_know_costs_its_spelling(tmp_path, prose, vocab):
    english = write(tmp_path / "a.txt", [prose(300)])
    chinese = write(tmp_path / "b.txt", ["白瓷茶碗" * 20] * 10)
    run = lmkiln.pretrain(english, vocab=vocab, out=tmp_path / "run", **TINY)
    scores = lmkiln.load(run).evaluate(chinese)
    predicted = scores["loss"] * scores["tokens"] / math.log(2) / scores["bytes"]
    assert scores["bits_per_byte"] == pytest.approx(predicted + 8, abs=0.05)


def test_validation_charges_for_unknown_words_as_eval_does(tmp_path, prose):
    train, held = write(tmp_path / "a.txt", [prose(300)]), write(tmp_path / "b", sentences(9, 0))
    options = {"vocab": "words", "precision": "fp32", **TINY}
    run = lmkiln.pretrain(train, val=held, out=tmp_path / "run", **options)
    wanted = lmkiln.load(run).evaluate(held)["bits_per_byte"]
    assert run.summary["val_bits_per_byte"] == pytest.approx(wanted, rel=1e-4)
    assert wanted > 6


@pytest.mark.parametrize("count", [30, 600])
def test_eval_tells_how_much_of_a_text_was_trained_on(tmp_path, count):
    old, later, new = (sentences(count, seed) for seed in range(3))
    options = TINY | {"set": TINY["set"] | {"data.held_out": 0}}
    first = lmkiln.pretrain(write(tmp_path / "old.txt", old), out=tmp_path / "first", **options)
    second = lmkiln.pretrain(
        write(tmp_path / "later.txt", later), from_=first.path, out=tmp_path / "second", steps=1
    )

    def fraction(model, lines):
        return lmkiln.load(model).evaluate(write(tmp_path / "x.txt", lines))["trained_fraction"]

    assert fraction(first, old) == 1
    by_line = lmkiln.load(first).evaluate(tmp_path / "old.txt", documents="lines")
    assert by_line["trained_fraction"] == 1
    assert fraction(first, new) == fraction(first, later) == 0
    assert fraction(first, map(str.upper, old + new)) == pytest.approx(0.5, abs=0.1)
    assert fraction(second.path / "model", old + later) > 0.75
    assert fraction(lmkiln.export(first, out=tmp_path / "shared"), old) is None


def test_eval_takes_a_datasets_test_split_and_counts_its_rows_that_were_trained_on(tmp_path):
    inputs = sentences(140, 0)
    splits = {"train": inputs[:100], "val": inputs[100:110], "test": inputs[90:100] + inputs[110:]}
    for name, texts in splits.items():
        rows = (json.dumps({"input": text, "output": "yes"}) for text in texts)
        write(tmp_path / f"set/{name}.jsonl", rows)
    run = lmkiln.pretrain(tmp_path / "set", recipe="seq2seq", out=tmp_path / "run", **TINY)
    scores = lmkiln.load(run).evaluate(tmp_path / "set", max_tokens=2)
    assert (scores["rows"], scores["trained_fraction"]) == (40, 0.25)
