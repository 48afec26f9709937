"""Labelled texts and pairs, from files as people save them to a token store."""

import json
import random
import re
from collections import Counter

import numpy as np
import pytest

import lmkiln
from lmkiln.config.reading import Reading
from lmkiln.data.schemas.texts import LabelledTexts, Matches
from lmkiln.data.store.index import read_index
from lmkiln.data.store.store import open_store
from lmkiln.objectives.detection import detect_objective
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.sources.inputs import inputs_of
from lmkiln.readers.sources.source import Source

TEXTS = ["Where is my card?", "I want a refund, please", "It has not come yet.", "Give it back"]
OTHERS = ["My card is late.", "Nice weather today", "It is still on its way", "Who are you now?"]


@pytest.fixture
def read(tmp_path):
    """The kind of a file's labels, and its rows with their labels' names."""

    def rows_of(name, content, schema=None, **settings):
        (tmp_path / name).write_text(content, encoding="utf-8")
        schema = schema or LabelledTexts()
        rows = schema.rows(Corpus((Source.of(tmp_path / name),), Reading(**settings)))
        if not (labels := schema.labels([rows])):
            return [(*row.input, *row.output) for row in rows]
        parsed = type(rows)(rows.corpus, parse=labels.parse)
        spelt = (lambda x: x) if labels.kind == "number" else labels.names.__getitem__
        return labels.kind, [(*row.input, *map(spelt, row.output)) for row in parsed]

    return rows_of


def lines(header, *columns, mark=","):
    rows = (mark.join(f'"{cell}"' for cell in row) for row in zip(*columns, strict=True))
    return "\n".join([*filter(None, [header]), *rows]) + "\n"


def jsonl(name, labels):
    return "".join(
        json.dumps({"text": x, name: y}) + "\n" for x, y in zip(TEXTS, labels, strict=True)
    )


LABELS = ["card", "refund", "card", "refund"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", lines("text,label", TEXTS, LABELS)),
        ("a.csv", lines(" Intent ;Message", LABELS, TEXTS, mark=";")),
        ("a.csv", "Tickets of May\n\n" + lines("id,utterance,category", range(4), TEXTS, LABELS)),
        ("a.csv", lines("", TEXTS, LABELS)),
        ("a.csv", lines("", LABELS, TEXTS)),
        ("a.csv", lines("what,team", TEXTS, LABELS)),
        ("a.csv", lines("text,label,label_text", TEXTS, [0, 1, 0, 1], LABELS)),
        (
            "a.csv",
            lines("text,label", [*TEXTS, "Not labelled", ""], [" card ", *LABELS[1:], "", "x"]),
        ),
        ("a.txt", "".join(f"{y}\t{x}\n" for x, y in zip(TEXTS, LABELS, strict=True))),
        ("a.jsonl", jsonl("class", [[label] for label in LABELS])),
    ],
)
def test_one_label(read, name, content):
    assert read(name, content) == ("one", list(zip(TEXTS, LABELS, strict=True)))


@pytest.mark.parametrize("word", ["Total", "GRAND TOTAL:", "Average", "合计"])
@pytest.mark.parametrize("values", [[1.5, 2.25, 3.0, 4.5], [0, 1, 1, 1]])
def test_a_last_row_of_totals_is_no_example(read, word, values):
    clean = read("a.csv", lines("text,label", TEXTS, values))
    assert read("b.csv", lines("text,label", [*TEXTS, word], [*values, sum(values)])) == clean
    assert len(read("c.csv", lines("text,label", [word, *TEXTS], [values[0], *values]))[1]) == 5
    assert len(read("d.csv", lines("text,label", [*TEXTS, word], [*LABELS, "card"]))[1]) == 5


def test_a_table_of_labels_alone_is_said_to_lack_its_texts(read):
    with pytest.raises(lmkiln.UserError, match="only label, and no field for the text"):
        read("a.csv", lines("label", LABELS))


def test_spellings_of_one_label_are_one(read):
    _, rows = read("a.csv", lines("text,label", TEXTS, ["Spam", "SPAM", "Spam", "None"]))
    assert [label for _, label in rows] == ["Spam", "Spam", "Spam", "None"]
    _, rows = read("a.jsonl", jsonl("label", [1.0, 1, "1", 0.0]))
    assert [label for _, label in rows] == ["1", "1", "1", "0"]
    names = ["Food, drink", "Travel", "Food, drink", "Home; garden"]
    assert read("a.jsonl", jsonl("category", names)) == (
        "one",
        list(zip(TEXTS, names, strict=True)),
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl("labels", [["a"], ["b", "a"], [], ["b"]])),
        ("a.csv", lines("text,tags", TEXTS, ["a", "b|a", "", "b"])),
        ("a.csv", lines("text,labels", TEXTS, ["a", "a, b", "", "b"])),
        ("a.csv", lines("text,labels", TEXTS, [["a"], ["a", "b"], [], ["b"]])),
        (
            "a.csv",
            lines("id,text,a,b", range(4), TEXTS, [1, 1, 0, 0], ["FALSE", "TRUE", "", "TRUE"]),
        ),
    ],
)
def test_several_labels(read, name, content):
    wanted = [(x, *y) for x, y in zip(TEXTS, ["a", "ab", "", "b"], strict=True)]
    assert read(name, content) == ("several", wanted)


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (["a|b", "a", "c"], "several"),
        (["Yes, often", "Yes, never", "No, often", "No, never", "Yes, once", "No, once"], "one"),
        (list(range(25)), "one"),
        (list(range(100, 3000, 100)), "number"),
    ],
)
def test_the_kind_follows_from_the_labels(read, labels, kind):
    texts = [f"This is the text number {n}" for n in range(3 * len(labels))]
    assert read("a.csv", lines("text,target", texts, 3 * labels))[0] == kind


def test_names_beside_numbers_keep_their_order(tmp_path):
    content = lines("text,label,label_text", TEXTS, [1, 0, 1, 0], LABELS)
    (path := tmp_path / "a.csv").write_text(content)
    assert detect_objective(inputs_of(path), Reading(), "encoder") == "classify"
    rows = LabelledTexts().rows(Corpus((Source.of(path),)))
    assert LabelledTexts().labels([rows]).names == ("refund", "card")


def test_lists_of_zeros_and_ones_are_flags(read):
    _, rows = read("a.jsonl", jsonl("labels", [[1, 0, 0], [1, 0, 1], [0, 0, 0], [0, 1, 0]]))
    assert [row[1:] for row in rows] == [("0",), ("0", "2"), (), ("1",)]


def test_numbers(read):
    wanted = "number", list(zip(TEXTS[:3], [3.5, 1, -0.25], strict=True))
    assert (
        read("a.csv", lines("text;price", TEXTS, ["3,5", "1", "-0,25", "N/A"], mark=";")) == wanted
    )
    stars = lines("text,label", TEXTS, [1, 5, 1, 3])
    assert read("a.csv", stars)[0] == "one"
    assert read("a.csv", stars, label_kind="number")[1][1] == (TEXTS[1], 5.0)
    with pytest.raises(lmkiln.UserError, match="line 4: its label is 'many'"):
        read("a.csv", lines("text,label", TEXTS, [1, 2, "many", 4]), label_kind="number")


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-2", "1e3", "0.25"],
        ["1,234.50", "−2", "1,000", ".25"],
        ["1.234,5", "-2", "1.000", "0,25"],
        ["1\u202f234,5 €", "-2 €", "1 000 €", "0,25 €"],
        ["$1,234.5", "-$2", "$1,000", "０．２５"],
    ],
)
def test_numbers_as_spreadsheets_show_them(read, cells):
    wanted = list(zip(TEXTS, [1234.5, -2, 1000, 0.25], strict=True))
    assert read("a.csv", lines("text,price", TEXTS, cells)) == ("number", wanted)


def test_a_comma_that_may_mark_thousands_or_decimals_is_refused(read):
    with pytest.raises(lmkiln.UserError, match="the comma of 1,250 may mark"):
        read("a.csv", lines("text,price", TEXTS, ["1,250", "900", "12,000", "7"]))


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (lines("text,category,intent", TEXTS, LABELS, LABELS), "--label-field category or"),
        (lines("asked,answered,label", TEXTS, OTHERS, LABELS), "--text-field asked,answered"),
        (lines("text", TEXTS), "which field is the label"),
    ],
)
def test_doubts_name_the_flag_that_settles_them(read, content, advice):
    with pytest.raises(lmkiln.UserError, match=advice):
        read("a.csv", content)


def test_pairs_and_triplets(read):
    scores = [4.5, 0, 5, 1]
    scored = list(zip(TEXTS, OTHERS, scores, strict=True))
    for header in "", "sentence1,sentence2,score", "Text A,Text B,label":
        assert read("a.csv", lines(header, TEXTS, OTHERS, scores), Matches()) == scored
    with_commas = "".join(f"{x};{y};{z:.1f}\n".replace(",", "") for x, y, z in scored[2:])
    assert read("a.csv", re.sub(r"(?<=\d)\.", ",", with_commas), Matches()) == scored[2:]
    pairs = list(zip(TEXTS, OTHERS, strict=True))
    assert read("a.csv", lines("positive,id,query", OTHERS, range(4), TEXTS), Matches()) == pairs
    named = {"input_field": "y", "output_field": "x"}
    assert read("a.csv", lines("x,y", OTHERS, TEXTS), Matches(), **named) == pairs
    row = {"query": "a b", "pos": ["c d", "e"], "neg": []}
    assert read("a.jsonl", json.dumps(row), Matches()) == [("a b", "c d", "")]


@pytest.mark.parametrize(
    ("content", "encoder", "decoder"),
    [
        (lines("text,label", TEXTS, LABELS), "classify", "classify"),
        (lines("text,sentiment", TEXTS, LABELS), "classify", "causal"),
        (lines("id,text", range(4), TEXTS), "mlm", "causal"),
        (lines("premise,hypothesis,label", TEXTS, OTHERS, [0, 1, 2, 0]), "classify", "classify"),
        (lines("sentence1,sentence2,score", TEXTS, OTHERS, [0, 1, 2, 0]), "embed", None),
        (lines("", TEXTS, OTHERS, [0.5, 1, 2, 0]), "embed", None),
        (lines("anchor,positive,negative", TEXTS, OTHERS, TEXTS), "embed", None),
        (lines("question,answer", TEXTS, OTHERS), "embed", "sft"),
        (lines("instruction,response,category", TEXTS, OTHERS, LABELS), "classify", "sft"),
    ],
)
def test_the_objective_follows_from_the_fields(tmp_path, content, encoder, decoder):
    (path := tmp_path / "a.csv").write_text(content)
    assert detect_objective(inputs_of(path), Reading(), "encoder") == encoder
    if decoder:
        assert detect_objective(inputs_of(path), Reading(), "decoder") == decoder


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (lines("text,team", TEXTS, LABELS), "--label-field team.*--recipe mlm"),
        (lines("", TEXTS, OTHERS, [0, 1, 1, 0]), "--recipe embed.*--recipe classify"),
    ],
)
def test_two_possible_objectives_are_both_named(tmp_path, content, flags):
    (path := tmp_path / "a.csv").write_text(content)
    with pytest.raises(lmkiln.UserError, match=flags):
        detect_objective(inputs_of(path), Reading(), "encoder")


def test_the_split_is_stratified_and_oddities_are_told(tmp_path, table, command):
    draw, sizes = (
        random.Random(0),
        {"big": 1000, "middling": 200, "small": 20, "tiny": 10, "typo": 2},
    )
    words = ["".join(draw.choices("abcdefgh", k=5)) for _ in range(300)]
    rows = [
        (" ".join(draw.sample(words, 6)), x) for x, count in sizes.items() for _ in range(count)
    ]
    rows[1] = rows[1001][0].upper(), "big"
    data = table(tmp_path / "a.csv", [("text", "label"), *rows])
    told = command("prepare", data, "--recipe", "classify", "--out", tmp_path / "store").stderr
    assert "1 rare label(s) have under 5 examples: typo (2)" in " ".join(told.split())
    assert "1 text(s) come again with different labels" in told
    assert "is big and middling" in " ".join(told.split())
    names, held = (
        read_index(tmp_path / "store").labels,
        open_store(tmp_path / "store").splits["validation"],
    )
    found = Counter(np.array(names)[held.columns["labels"].ids[:]].tolist())
    assert found == pytest.approx({"big": 100, "middling": 20, "small": 2, "tiny": 1}, rel=0.06)


def test_few_pairs_still_have_a_tenth_held_out(tmp_path):
    draw = random.Random(0)
    rows = [
        {x: "".join(draw.choices("abc ", k=40)) for x in ("query", "positive")} for _ in range(80)
    ]
    lmkiln.prepare(rows, recipe="embed", out=tmp_path / "store")
    assert open_store(tmp_path / "store").splits["validation"].documents == 8


def test_inspect_shows_the_fields(tmp_path, table):
    data = table(tmp_path / "a.csv", zip(LABELS, TEXTS, strict=True))
    (file,) = lmkiln.inspect(data, recipe="classify")["files"]
    assert (file["text_field"], file["label_field"], file["documents"]) == ("1", "0", 4)
    assert file["preview"] == f"{TEXTS[0]} → card"
