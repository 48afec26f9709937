"""JSON in the shapes that programs write."""

import json
import tracemalloc
from collections import deque

import pandas as pd
import pytest

from lmkiln import UserError
from lmkiln.config.reading import Reading
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.sources.source import Source

TEXTS = ["The lid came loose.", "Cheap, and it works.", "It hums at night."]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]


@pytest.mark.parametrize("orient", ["records", "values", "split", "index", "columns", "table"])
@pytest.mark.parametrize("name", ["text", "verdict"])
@pytest.mark.parametrize("index", [None, ["x", "y", "z", "w"]])
@pytest.mark.parametrize("indent", [0, 2])
def test_every_orient_of_pandas_gives_the_same_documents(read, orient, name, index, indent):
    frame = pd.DataFrame({"stars": [1, 2, 3, 4], name: [None, *TEXTS]}, index=index)
    assert read("a.json", frame.to_json(orient=orient, indent=indent)) == TEXTS
    assert read.skipped == 1


@pytest.mark.parametrize("orient", ["records", "split", "index", "table"])
def test_a_series_is_read_too(read, orient):
    assert read("a.json", pd.Series(TEXTS, name="verdict").to_json(orient=orient)) == TEXTS


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "value",
    [
        {"version": "1.0", "data": RECORDS},
        {"data": RECORDS, "next": None, "tags": ["a", "b", "c", "d"]},
        {"status": "ok", "result": {"count": 3, "items": RECORDS}},
        {"name": "kettles", "sentences": TEXTS},
        {"id": [0, 1, 2], "text": TEXTS},
        {"text": TEXTS},
        {"hits": {"total": 3, "hits": RECORDS}},
        {"users": [{"bio": "word " * 99}], "posts": RECORDS},
        {f"post-{record['id']}": record for record in RECORDS},
    ],
)
def test_records_are_found_inside_an_object(read, value, indent):
    assert read("a.json", json.dumps(value, indent=indent)) == TEXTS


@pytest.mark.parametrize(
    "record",
    [
        {"title": "Kettles", "paragraphs": TEXTS},
        {"text": "\n".join(TEXTS), "comments": [{"text": "A long comment. " * 99}]},
        {"id": 3, "essay": "\n".join(TEXTS), "tags": ["a", "b"]},
        {"story": "\n".join(TEXTS), "comments": [{"text": "Nice"}]},
    ],
)
def test_an_object_with_a_text_of_its_own_is_one_record(read, record):
    assert read("a.json", json.dumps(record)) == ["\n".join(TEXTS)]


def test_records_under_several_keys_are_asked_for_with_advice_that_works(read):
    content = json.dumps({"train": RECORDS, "test": RECORDS[::-1]})
    with pytest.raises(UserError, match=r"under train and test.*--records-key train"):
        read("a.json", content)
    assert read("a.json", content, records_key="test") == TEXTS[::-1]
    with pytest.raises(UserError, match=r'no records under "dev" \(found: train, test\)'):
        read("a.json", content, records_key="dev")


@pytest.mark.parametrize("records", [TEXTS, [{"msg": text} for text in TEXTS]])
def test_the_smaller_of_two_lists_is_not_lost(read, records):
    with pytest.raises(UserError, match="under pos and neg"):
        read("a.json", json.dumps({"pos": records * 99, "neg": records}))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("between", ["", " ", ",", ",\n"])
def test_objects_may_follow_each_other(read, name, between):
    assert read(name, between.join(map(json.dumps, RECORDS))) == TEXTS


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        (["It is ", {"type": "bold", "text": "very"}, " loud."], "It is very loud."),
        ([{"type": "text", "text": "A cat."}, {"type": "image_url", "image_url": {}}], "A cat."),
        ([{"heading": "I", "text": "One."}, {"heading": "II", "text": "Two."}], "One.\nTwo."),
        ([{"type": "heading", "text": "I"}, {"type": "paragraph", "text": "One."}], "I\nOne."),
        ({"content_type": "text", "parts": ["One.", "Two."]}, "One.\nTwo."),
    ],
)
def test_the_parts_of_a_text_are_joined(read, parts, text):
    assert read("a.json", json.dumps([{"text": "First."}, {"text": parts}])) == ["First.", text]


def test_records_before_a_cut_can_be_kept(read):
    content = json.dumps({"data": RECORDS})[:-12]
    with pytest.raises(UserError, match="record 3: not valid JSON"):
        read("a.json", content)
    assert read("a.json", content, skip_bad=True) == TEXTS[:2]


@pytest.mark.parametrize("orient", ["columns", "index", "table"])
def test_a_large_object_is_never_held_in_memory(tmp_path, orient, monkeypatch):
    monkeypatch.setattr("lmkiln.readers.detection._HEAD_CHARACTERS", 2**16)
    path = tmp_path / "a.json"
    pd.DataFrame({"n": range(4000), "text": "word " * 1000}).to_json(path, orient=orient)
    corpus = Corpus((Source.of(path),), Reading())
    tracemalloc.start()
    ((count, _),) = deque(enumerate(corpus, start=1), maxlen=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000
    assert peak < path.stat().st_size / 4
