"""Which field is the text, records that lack it, and token ids in other guises."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest

import lmkiln
from lmkiln import UserError

TEXTS = ["The lid came loose.", "Cheap, and it works.", "It hums at night."]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_null_missing_and_blank_texts_are_passed_over_and_counted(tmp_path, capsys):
    empty = [{"text": None}, {"id": 8}, {"text": float("nan")}, {"text": " "}, {"text": []}, None]
    (path := tmp_path / "a.jsonl").write_text(lines(*empty, {"Text": "a"}, {"text": 1984}))
    found = lmkiln.inspect(path)
    assert (found["documents"], found["characters"], found["skipped"]) == (2, 5, 6)
    assert "6 empty record(s)" in capsys.readouterr().err


def test_a_named_field_may_be_missing_from_the_first_records(read):
    content = lines(*[{"id": 1}] * 500, {"id": 2, "body": "At last."})
    assert read("a.jsonl", content, text_field="body") == ["At last."]


LABELS = {
    "user": ["alice", "bob", "carol"],
    "who": ["u_83aa01", "u_11", "u_9f"],
    "ref": ["6f1c2a9e-0b1d-4c55-9d0e-7a3b1f2e4d6c"] * 3,
    "when": ["Monday, 2 March 2026 10:15 AM", "3rd March 2026", "2026-03-04T10:00:00Z"],
    "Unnamed: 0": ["0", "1", "2"],
    "page": ["https://example.org/a/long/way/down"] * 3,
    "verb": ["click", "click", "click"],
}


@pytest.mark.parametrize("name", LABELS)
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_row_numbers_ids_and_dates_are_never_the_text(read, name, suffix):
    def saved(frame):
        is_csv = suffix == "csv"
        return frame.to_csv(index=False) if is_csv else frame.to_json(orient="records", lines=True)

    events = pd.DataFrame({name: LABELS[name], "item": [5, 6, 7], "time": [1.5, 2.5, 3.5]})
    with pytest.raises(UserError, match="None of them holds text") as error:
        read(f"a.{suffix}", saved(events))
    assert "--text-field" not in str(error.value)
    assert read(f"a.{suffix}", saved(events.assign(verdict=TEXTS))) == TEXTS


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"id": "x" * 99 + "1", "en": TEXTS[0], "de": "Der Deckel."}, TEXTS[0]),
        ({"scores": [0.5] * 99, "page": {"lang": "en", "main text": TEXTS[0]}}, TEXTS[0]),
        ({"n": 1, "turns": [{"role": "user", "say": text} for text in TEXTS]}, "\n".join(TEXTS)),
        ({"text": {"rendered": TEXTS[0]}, "n": 2}, TEXTS[0]),
    ],
)
@pytest.mark.parametrize("given", [None, "nothing", "n"])
def test_a_suggested_field_is_one_that_works(read, record, text, given):
    with pytest.raises(UserError, match="Pass --text-field") as error:
        read("a.jsonl", lines(record, record), text_field=given)
    (suggested,) = shlex.split(re.search(r"--text-field (.*)\.$", str(error.value))[1])
    assert read("a.jsonl", lines(record, record), text_field=suggested) == [text, text]


IDS = [[101, 7592, 102], [101, 70000, 5, 102]]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("tokens", IDS),
        ("input_ids", list(map(np.array, IDS))),
        ("Input IDs", [" ".join(map(str, row)) for row in IDS]),
        ("ids", [",".join(map(str, row)) for row in IDS]),
    ],
)
def test_lists_of_ids_in_a_tables_cells_are_ids(read, name, cells):
    frame = pd.DataFrame({name: cells, "attention_mask": [[1] * len(row) for row in IDS]})
    assert read("a.csv", frame.to_csv()) == IDS
    assert read("a.jsonl", frame.to_json(orient="records", lines=True)) == IDS


def test_ids_that_numpy_has_shortened_are_refused(read):
    frame = pd.DataFrame({"input_ids": [np.arange(9), np.arange(9), np.arange(2000)]})
    with pytest.raises(UserError, match="NumPy has cut short"):
        read("a.csv", frame.to_csv())


@pytest.mark.parametrize("dtype", ["<u2", "<i4", "<i8"])
@pytest.mark.parametrize("size", [3, 65, 50_257, 256_000])
@pytest.mark.parametrize("count", [40, 201, 9000])
def test_ids_in_a_bin_have_the_width_that_they_were_saved_with(read, dtype, size, count):
    ids = np.random.default_rng(0).integers(size, size=count).astype(dtype)
    assert read("a.bin", ids.tobytes(), padding="none") == [ids.tolist()]


@pytest.mark.parametrize("content", ["5 6 7 8", "5,6,\n7,8\n", "[5, 6, 7, 8]"])
def test_decimal_text_is_ids_where_there_is_a_tokenizer_of_words(tmp_path, content):
    (vocab := tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", "##s", *"abcdefg", *"5678"]))
    (path := tmp_path / "ids.txt").write_text(content)
    found = lmkiln.inspect(path, vocab=vocab)
    assert (found["ids"], found["characters"], found["tokens"]) == (4, 0, 4)
    assert lmkiln.inspect(path, vocab=vocab, format="text")["ids"] == 0
    assert lmkiln.inspect(path)["ids"] == 0


def test_numbers_stay_words_for_a_list_of_items(tmp_path):
    (vocab := tmp_path / "items.txt").write_text("\n".join(map(str, range(20, 0, -1))))
    (path := tmp_path / "a.txt").write_text("5 6 7 18")
    found = lmkiln.inspect(path, vocab=vocab)
    assert (found["ids"], found["tokens"], found["unknown_rate"]) == (0, 4, 0)
