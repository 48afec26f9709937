"""Data that is in no file: Python's objects, standard input and pipes."""

import io
import json
import os
import subprocess
import sys
import threading

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lmkiln
from lmkiln import UserError
from lmkiln.readers.sources.inputs import inputs_of

TEXTS = ["The lid came loose.", "Why?", "满纸荒唐言，\n一把辛酸泪。"]
COLUMNS = {"id": [1, 2, 3, 4], "text": [None, *TEXTS]}
TABLE = pd.DataFrame(COLUMNS).to_csv(index=False)

OBJECTS = {
    "list": lambda: TEXTS,
    "iterator": lambda: iter(TEXTS),
    "dicts": lambda: ({"text": text.encode(), "n": np.int8(1)} for text in TEXTS),
    "columns": lambda: COLUMNS,
    "array": lambda: np.array(TEXTS),
    "pandas": lambda: pd.DataFrame(COLUMNS).assign(mixed=[1, "a", pd.NA, pd.NaT]),
    "series": lambda: pd.DataFrame(COLUMNS)["text"],
    "arrow": lambda: pa.table(COLUMNS),
    "arrow column": lambda: pa.table(COLUMNS)["text"],
    "dataset": lambda: datasets.Dataset.from_dict(COLUMNS),
    "selection": lambda: datasets.Dataset.from_dict({"text": ["no", *TEXTS[::-1]]}).select(
        [3, 2, 1]
    ),
    "dataset column": lambda: datasets.Dataset.from_dict(COLUMNS)["text"],
    "transformed": lambda: datasets.Dataset.from_dict({"n": [0, 1, 2]}).with_transform(
        lambda batch: {"text": [TEXTS[n] for n in batch["n"]]}
    ),
    "stream": lambda: datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset(),
    "open file": lambda: io.StringIO(TABLE),
    "chunks": lambda: pd.read_csv(io.StringIO(TABLE), chunksize=2),
    "parquet file": lambda: pq.ParquetFile(io.BytesIO(pd.DataFrame(COLUMNS).to_parquet())),
    "dataset column by name": lambda: {"text": datasets.Dataset.from_dict(COLUMNS)["text"]},
    "values by name": lambda: {"text": dict(enumerate(TEXTS)).values()},
    "pandas, a name twice": lambda: pd.DataFrame([[x, "No"] for x in TEXTS], columns=["text"] * 2),
    "arrow, a name twice": lambda: pa.table([TEXTS, ["No"] * 3], names=["text"] * 2),
    "several": lambda: [pd.DataFrame(COLUMNS)[:2], pa.table(COLUMNS)[2:]],
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_data_in_memory_gives_its_documents(texts, kind):
    assert texts(OBJECTS[kind]()) == TEXTS


def test_a_list_of_paths_stays_one_and_a_typo_in_it_is_no_text(lay_out, texts, monkeypatch):
    monkeypatch.chdir(lay_out({"a.txt": "One.", "my notes": "Two.", "sub/b.txt": "Three."}))
    assert texts(["a.txt", "my notes", "s?b"]) == texts(iter(["a.txt", "my*", "sub"]))
    typos = ["a.txt", "my nots"], ["b.txt"], ["sbu/b"], ["my file.csv"]
    for mistaken in (*typos, ["sbu"], ["sub", "my nots", "sbu"]):
        with pytest.raises(UserError, match="no such file"):
            texts(mistaken)
    for words in (["sbu", "is a word", "1/2"], ["sub", *"abcdefghijklmnopqrstuvwxyz"]):
        assert texts(words) == words


@pytest.mark.parametrize("words", [["hello"], ["yes/no", "km/h"], ["what?", "ls *.txt"]])
def test_texts_that_are_taken_for_paths_get_advice_that_works(texts, words):
    with pytest.raises(UserError, match=r'{"text": …}'):
        texts(words)
    assert texts([{"text": word} for word in words]) == words


def test_a_prompt_may_be_one_word(texts):
    assert texts(inputs_of(["hello"], are_prompts=True)) == ["hello"]
    with pytest.raises(UserError, match=r'{"input": …}'):
        inputs_of(["cat a.txt", "ls /tmp"], are_prompts=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [([], "No data"), (7, "DATA is int"), ("A long text. " * 99, "put it in a list")],
    ids=["empty", "number", "text"],
)
def test_what_is_no_data_is_refused_clearly(data, message):
    with pytest.raises(UserError, match=message):
        lmkiln.inspect(data)


def test_an_iterators_own_error_is_not_hidden():
    def records():
        yield from TEXTS * 99
        raise FileNotFoundError("my file")

    with pytest.raises(FileNotFoundError, match="my file"):
        lmkiln.inspect(records())


def test_a_run_on_an_iterator_resumes_and_is_scored_as_one_on_a_file(tmp_path, corpus):
    records = list(map(json.loads, corpus.read_text().splitlines()))
    flags = {"steps": 2, "vocab": "char", "context": 16}
    from_file = lmkiln.pretrain(corpus, out=tmp_path / "a", **flags)
    run = lmkiln.pretrain(iter(records), out=tmp_path / "b", **flags)
    assert run.summary["val_loss"] == from_file.summary["val_loss"]
    assert lmkiln.pretrain(records, out=run.path, **flags) == run
    with pytest.raises(UserError, match="<data> has changed"):
        lmkiln.pretrain(records[1:], out=run.path, **flags)
    model = lmkiln.load(run)
    assert model.evaluate(datasets.Dataset.from_list(records)) == model.evaluate(corpus)
    assert lmkiln.inspect(iter(records), vocab="char")["documents"] == len(records)


@pytest.mark.parametrize("saved", [False, True])
def test_a_dataset_dict_keeps_its_splits(tmp_path, prose, saved):
    sizes = {"train": 5, "validation": 2, "test": 3}
    parts = {
        name: {"text": [prose(40, size + n / 9) for n in range(size)]}
        for name, size in sizes.items()
    }
    data = datasets.DatasetDict({name: datasets.Dataset.from_dict(x) for name, x in parts.items()})
    if saved:
        data.save_to_disk(tmp_path / "set")
        datasets.load_from_disk(tmp_path / "set").map(lambda record: {"n": 1})  # It leaves files.
    found = lmkiln.prepare(
        tmp_path / "set" if saved else data, out=tmp_path / "store", vocab="char"
    )
    assert found["documents"] == 5
    assert 0 <= found["validation_tokens"] - len("".join(parts["validation"]["text"])) <= 3


def test_standard_input_is_read_and_its_format_found():
    command = [sys.executable, "-m", "lmkiln", "inspect", "-", "--vocab", "char", "--json"]
    output = subprocess.run(command, input=TABLE.encode(), capture_output=True, check=True).stdout
    assert json.loads(output)["sha256"] == lmkiln.inspect(TEXTS)["sha256"]


def test_an_argument_on_the_command_line_is_never_a_text():
    command = [sys.executable, "-m", "lmkiln", "inspect", "my corpus"]
    error = subprocess.run(command, capture_output=True, text=True).stderr
    assert error == "Error: my corpus: no such file or folder.\n"


def test_standard_input_serves_one_rank_once(texts, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(TABLE))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="cannot share"):
        texts("-")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert texts("-") == TEXTS
    with pytest.raises(UserError, match="only once"):
        texts("-")


def test_a_pipe_is_read_once(tmp_path, texts):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[TABLE], daemon=True).start()
    assert texts(pipe) == TEXTS
