"""The quick ways to scan a corpus give the split of the plain one."""

import json
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmkiln
from lmkiln.data.split import blocks, workers

SPACES = [chr(point) for point in range(sys.maxunicode + 1) if chr(point).isspace()]
PARTS = st.sampled_from([*SPACES, "\r\n", "\n", "@AZ[`az{", "É宝😀", "\u200b", "The potter " * 3])


@given(st.lists(PARTS, max_size=60).map("".join), st.sampled_from([32, 128, 2048]))
def test_the_kernel_chooses_the_same_lines(text, mean):
    found = blocks._native_text_cuts(text, mean)
    if max(map(len, text.splitlines(keepends=True)), default=0) > mean:
        assert found is None
    else:
        assert all(map(np.array_equal, found, blocks._text_cuts(text, mean)))


def test_so_it_does_in_a_book(shared_data):
    text = (shared_data / "english/books/dracula.txt").read_text(encoding="utf-8")
    assert all(
        map(np.array_equal, blocks._native_text_cuts(text, 256), blocks._text_cuts(text, 256))
    )


@pytest.mark.parametrize("has_val", [False, True])
def test_several_processes_write_the_store_of_one(shared_data, tmp_path, monkeypatch, has_val):
    book = (shared_data / "english/books/dracula.txt").read_text(encoding="utf-8")
    texts = [book[:200_000], *(book[n : n + 3000] for n in range(150_000, 400_000, 2500))]
    (data := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": x}) + "\n" for x in texts)
    )
    (val := tmp_path / "b.txt").write_text(book[300_000:320_000])
    monkeypatch.setattr("lmkiln.data.split.units._CHUNK_LENGTH", 50_000)
    monkeypatch.setattr("lmkiln.data.schemas.documents._BYTES_A_WORKER", 1000)
    started, start, stores = [], workers._Worker.__init__, []
    monkeypatch.setattr(workers._Worker, "__init__", lambda *x: started.append(x) or start(*x))
    for threads, kept in ((1, 2**24), (2, 0)):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        monkeypatch.setenv("LMKILN_CACHE", str(tmp_path / f"cache-{threads}"))
        monkeypatch.setattr("lmkiln.data.schemas.documents._MOST_KEPT", kept)
        out = tmp_path / f"store-{threads}"
        lmkiln.prepare(data, out=out, vocab="char", val=val if has_val else None)
        stores.append({path.name: path.read_bytes() for path in out.iterdir()})
        assert bool(started) == (threads > 1)
    assert stores[0] == stores[1]
    assert all(worker._process.poll() is not None for worker, _ in started)
