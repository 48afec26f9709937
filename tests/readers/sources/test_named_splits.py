import json
from pathlib import Path

import pytest

import lmkiln
from lmkiln.data.store.store import open_store
from lmkiln.readers.sources import named_splits as splits
from lmkiln.readers.sources.source import Source


def named_splits(paths):
    return {x.path: name for x, name in splits.named_splits(list(map(Source.of, paths))).items()}


PARTS = "train", "validation"
LAYOUTS = [
    ("train.txt", "val.txt", "test.txt"),
    ("Train.CSV", "Dev.CSV", "TEST.CSV"),
    ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
    ("ptb.train", "ptb.valid", "ptb.test"),
    ("train.jsonl.gz", "val.jsonl", "test2016.jsonl"),
    ("train/a.txt", "validation/b.txt", "test/c.txt"),
    ("data/train-00000-of-00002.parquet", "data/validation-00000.parquet", "data/test-0.parquet"),
    ("train.txt", "valid_seen.txt", "test_seen.txt"),
    ("train.en", "val.en", "test.en"),
    ("trainData.txt", "valData.txt", "testData.txt"),
    ("corpus.txt", "val/a.txt", "test/a.txt"),
    ("novel.txt", "validation.txt", "test.txt"),
]


@pytest.mark.parametrize("names", LAYOUTS, ids=lambda names: names[0])
def test_files_are_known_by_their_splits_names(names):
    _, val, test = files = [Path("set", name) for name in names]
    assert named_splits(files) == {val: "validation", test: "test"}


@pytest.mark.parametrize(
    "names",
    [
        ("train.py", "test.py", "eval.py"),
        ("the-night-train.txt", "a-test-of-faith.txt", "latest.txt"),
        ("src/a.txt", "tests/b.txt", "docs/dev.txt"),
        ("test.txt", "val.txt"),
    ],
)
def test_other_names_are_not_taken_for_splits(names):
    assert named_splits([Path("set", name) for name in names]) == {}


@pytest.mark.parametrize("recipe", ["causal", "seq2seq"])
def test_a_datasets_files_are_used_as_their_splits(tmp_path, recipe):
    (folder := tmp_path / "set").mkdir()
    for name, mark in (("train", "甲"), ("val", "乙"), ("test", "丙")):
        texts = (f"{mark} {n}" for n in range(100))
        records = ({"text": x} if recipe == "causal" else {"input": x, "output": x} for x in texts)
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))

    def marks(out, **options):
        lmkiln.prepare(folder, recipe=recipe, out=tmp_path / out, **options)
        store = open_store(tmp_path / out)
        texts = (store.tokenizer.decode(store.splits[x].ids[:].tolist()) for x in PARTS)
        return [set(text) & set("甲乙丙") for text in texts]

    assert marks("named", vocab="bpe") == [{"甲"}, {"乙"}]
    assert marks("all", vocab="bpe", set={"data.named_splits": False})[0] == set("甲乙丙")
