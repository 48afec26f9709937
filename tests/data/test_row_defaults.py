"""What the seq2seq recipe chooses by the kind of rows."""

import json
import random

import pytest

import lmkiln
from lmkiln.data.store.store import open_store

SMALL = {"model.layers": 1, "model.width": 32}


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def prepared(tmp_path, rows):
    lmkiln.prepare(write(tmp_path / "a.jsonl", rows), recipe="seq2seq", out=tmp_path / "store")
    return open_store(tmp_path / "store")


def test_prose_gets_subwords_so_that_no_rare_string_is_published(tmp_path, prose):
    lines = prose(400).splitlines()
    rows = [{"input": f"{n} {line}", "output": line} for n, line in enumerate(lines)]
    for n in range(0, 40, 10):  # One of them at least is not held out.
        rows[n]["output"] += f" Bill card 411111111111{n:04} of ann{n}@example.org."
    run = lmkiln.pretrain(
        write(tmp_path / "a.jsonl", rows), recipe="seq2seq", out=tmp_path / "r", steps=1, set=SMALL
    )
    published = b"".join(path.read_bytes() for path in (run.path / "model").iterdir())
    assert b"411111111111" not in published
    assert b"@example" not in published


def test_numbers_that_never_recur_are_not_published_as_words(tmp_path):
    draw = random.Random(0)
    rows = [{"input": str(draw.randrange(10**15, 10**16)), "output": n % 2} for n in range(400)]
    assert prepared(tmp_path, rows).tokenizer.kind == "bpe"


def test_chinese_rows_have_no_unknown_token(tmp_path):
    draw, characters = random.Random(0), [chr(0x4E00 + n) for n in range(300)]
    texts = ["".join(draw.choices(characters, k=12)) + "。" for _ in range(400)]
    store = prepared(tmp_path, [{"input": text, "output": text[::-1]} for text in texts])
    columns = (x for split in store.splits.values() for x in (split, split.columns["inputs"]))
    assert [column.unknown for column in columns] == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("words", "separator"),
    [([f"B00{n}X" for n in range(500)], "#"), (["jump", "left", "twice", "I_RUN", "after"], " ")],
    ids=["ids", "commands"],
)
def test_ids_and_commands_stay_whole(tmp_path, words, separator):
    draw = random.Random(0)
    fields = (separator.join(draw.choices(words, k=5)) for _ in range(4000))
    store = prepared(
        tmp_path, [{"input": x, "output": y} for x, y in zip(fields, fields, strict=True)]
    )
    assert store.tokenizer.kind == "words"
    assert [store.tokenizer.decode(store.tokenizer.encode(x)) for x in words] == words
    assert {len(store.tokenizer.encode(word)) for word in words} == {1}


def test_an_instruction_is_part_of_the_input(tmp_path):
    rows = [
        {"instruction": f"Double {n}.", "input": "In words." * (n % 2), "output": f"{2 * n}"}
        for n in range(50)
    ]
    store = prepared(tmp_path, rows)
    parts = (store.splits[name].columns["inputs"] for name in ("train", "validation"))
    inputs = "".join(store.tokenizer.decode(part.ids[:].tolist()) for part in parts)
    assert (inputs.count("Double"), inputs.count("In words.")) == (50, 25)


@pytest.mark.parametrize(("context", "seen"), [(None, {0, 599}), (64, {599})])
def test_the_context_fits_the_rows_and_a_history_keeps_its_end(tmp_path, context, seen):
    draw = random.Random(0)
    histories = [[str(draw.randrange(100, 140)) for _ in range(601)] for _ in range(40)]
    data = write(tmp_path / "a.jsonl", [{"input": x[:-1], "output": x[-1]} for x in histories])
    options = {"steps": 1, "batch_size": 2, "context": context, "set": SMALL}
    run = lmkiln.pretrain(data, recipe="seq2seq", out=tmp_path / "run", **options)
    model, items = lmkiln.load(run, precision="fp32"), histories[0][:-1]

    def scores(history):
        (row,) = model.predict(write(tmp_path / "b.jsonl", [{"input": history}]), top_k=5)
        return row["top"]

    def changed(place):
        return [*items[:place], "101" if items[place] == "100" else "100", *items[place + 1 :]]

    assert {n for n in (0, 599) if scores(changed(n)) != scores(items)} == seen
