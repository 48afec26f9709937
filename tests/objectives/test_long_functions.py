"""Functions that are longer than the model's context."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
import xxhash
from torch.nn import functional as F

import lmkiln

RELEASED = Path(__file__).parents[1] / "released/set-1"
MODEL = RELEASED / "bert/model"
WINDOW = 14  # Its context, less [CLS] and [SEP].
INSTRUCTIONS = "push rbp", "pop rbp", "inc rax", "dec rax", "neg rdi", "not rsi", "ret"
BEGINNING = random.Random(0).choices(INSTRUCTIONS, k=WINDOW)
FUNCTIONS = {
    "short": BEGINNING[3:],
    "fits": BEGINNING,
    "pushes": [*BEGINNING, *["push rbp", "pop rbp"] * 17],
    "counts": [*BEGINNING, *["inc rax", "neg rdi"] * 17],
}


@pytest.fixture
def listing(tmp_path):
    lines = (
        f".name {name}\n.offset {number}\n" + "\n".join(instructions)
        for number, (name, instructions) in enumerate(FUNCTIONS.items())
    )
    (path := tmp_path.resolve() / "functions.txt").write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def stock():
    """Vectors from transformers: by the manual's recipe, and of what fits the context."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    bert = transformers.AutoModel.from_pretrained(MODEL)
    manual = (RELEASED.parents[2] / "docs/binaries.md").read_text(encoding="utf-8")
    recipe = re.search(r"```python\n.*?\n(size = .*?)```", manual, re.S)[1]
    whole, truncated = [], []
    for instructions in FUNCTIONS.values():
        tokens = [instruction.replace(" ", "_") for instruction in instructions]
        names = {"tokens": tokens, "tokenizer": tokenizer, "bert": bert, "torch": torch}
        exec(recipe, names)
        whole.append(names["vector"])
        inputs = tokenizer(" ".join(tokens), truncation=True, return_tensors="pt")
        truncated.append(bert(**inputs).pooler_output[0])
    return torch.stack(whole).detach(), torch.stack(truncated).detach()


def cosines(vectors):
    return F.normalize(vectors) @ F.normalize(vectors).T


def scores(model, queries, index):
    """[query, indexed], in the order of `FUNCTIONS`."""
    tops = [found["top"] for found in model.search(queries, index, top_k=99)]
    assert {len(top) for top in tops} == {len(FUNCTIONS)}
    by_name = [{x["name"]: x["score"] for x in top} for top in tops]
    return torch.tensor([[row[name] for name in FUNCTIONS] for row in by_name])


def test_a_vector_is_the_mean_over_windows_and_one_that_fits_is_the_models(listing, stock):
    whole, truncated = stock
    ours = torch.tensor([x["embedding"] for x in lmkiln.load(MODEL).embed(listing)])
    torch.testing.assert_close(ours, whole, atol=1e-5, rtol=0)
    torch.testing.assert_close(ours[:2], truncated[:2], atol=1e-5, rtol=0)


def test_functions_that_differ_only_past_the_context_are_told_apart(listing, stock, tmp_path):
    model, expected = lmkiln.load(MODEL), cosines(stock[0])
    (pair,) = model.compare(listing, listing, name="pushes", other_name="counts")
    assert pair["score"] == pytest.approx(expected[2, 3].item(), abs=1e-5)
    assert pair["score"] < 0.99
    model.index(listing, tmp_path / "index")
    torch.testing.assert_close(scores(model, listing, tmp_path / "index"), expected)
    assert model.evaluate([listing, shutil.copy(listing, tmp_path / "pool.txt")])["recall@1"] == 1


@pytest.fixture
def old_index(listing, stock, tmp_path):
    """Of format 1, whose vectors are of truncated functions."""
    (part := tmp_path / "old/part-00000001-00000000").mkdir(parents=True)
    shutil.copyfile(RELEASED / "index/index.json", part.with_name("index.json"))
    np.save(part / "vectors.npy", F.normalize(stock[1]).numpy())
    addresses = pa.array(range(len(FUNCTIONS)), pa.uint64())
    places = pa.table({"file": [str(listing)] * 4, "name": list(FUNCTIONS), "address": addresses})
    with pa.ipc.new_file(part / "places.arrow", places.schema) as writer:
        writer.write_table(places)
    source = [str(listing), f"{xxhash.xxh3_128_hexdigest(listing.read_bytes())} 10", 4]
    (part / "sources.json").write_text(json.dumps({"sources": [source]}))
    return part.parent


def test_an_old_index_gives_the_scores_of_a_new_one_and_keeps_them_as_it_grows(
    listing, old_index, stock, tmp_path
):
    model, files = lmkiln.load(MODEL), sorted(old_index.rglob("*"))
    torch.testing.assert_close(scores(model, listing, old_index), cosines(stock[0]))
    assert sorted(old_index.rglob("*")) == files
    counts = model.index(listing, old_index)
    assert counts == {"functions": 4, "added": 0, "replaced": 0, "unchanged": 4, "forgotten": 0}
    assert json.loads((old_index / "index.json").read_text())["lmkiln_index"] == 2
    moved = listing.rename(tmp_path / "moved.txt")
    torch.testing.assert_close(scores(model, moved, old_index), cosines(stock[0]))
    assert model.index(moved, old_index)["functions"] == 4


def test_old_vectors_whose_file_has_changed_are_compared_with_their_like(
    listing, old_index, stock, tmp_path, capsys
):
    queries = shutil.copy(listing, tmp_path / "queries.txt")
    listing.write_text(".name other\n.offset 0\nret")
    torch.testing.assert_close(scores(lmkiln.load(MODEL), queries, old_index), cosines(stock[1]))
    assert "compared by their beginnings" in capsys.readouterr().err
