import sys

import pytest
import torch

import lmkiln
from lmkiln.infer import top_words
from lmkiln.infer.top_words import WordIndex
from lmkiln.ops.softmax import likeliest

NONE = torch.empty(0, dtype=torch.long)


@pytest.fixture(scope="module", params=[(torch.float32, 16), (torch.bfloat16, 15)], ids=str)
def head(request):
    """Clustered rows whose norms fall with their id, and queries near the clusters."""
    dtype, width = request.param
    draw = torch.Generator().manual_seed(0)
    centres = torch.randn(50, width, generator=draw)
    rows = centres.repeat(200, 1) + 0.5 * torch.randn(10_000, width, generator=draw)
    queries = centres.repeat(4, 1) + 0.5 * torch.randn(200, width, generator=draw)
    return (rows * torch.linspace(0.5, 0.2, 10_000)[:, None]).to(dtype), *queries.chunk(2)


def test_the_index_finds_the_exact_top_with_its_probabilities(head):
    weight, calibration, queries = head
    index = WordIndex(weight, lambda: calibration)
    first = likeliest(queries, weight, 2, NONE)[1]
    barred = first[:3, 0], torch.stack([torch.arange(100), first[:, 1]])
    exact_scores, exact = likeliest(queries, weight, 10, *barred)
    scores, found = index(queries, 10, *barred)
    assert (exact[:, :, None] == found[:, None]).any(2).float().mean() >= 0.95
    assert not torch.isin(found, barred[0]).any()
    assert not (found == first[:, 1:]).any()
    torch.testing.assert_close(
        scores[exact == found], exact_scores[exact == found], atol=0.1, rtol=0
    )
    assert index._index.nprobe < index._index.nlist


def test_an_index_is_built_once_and_again_if_it_is_damaged(head, tmp_path, monkeypatch):
    monkeypatch.setenv("LMKILN_CACHE", str(tmp_path))
    weight, queries, _ = head
    asked = []

    def search():
        return WordIndex(weight, lambda: asked.append(1) or queries)(queries, 10, NONE, None)[1]

    first = search()
    assert search().equal(first)
    assert len(asked) == 1
    (path,) = tmp_path.rglob("*.faiss")
    path.write_bytes(path.read_bytes()[:999])
    assert search().equal(first)
    assert len(asked) == 2


@pytest.mark.parametrize("recipe", ["recommend", "seq2seq"])
def test_predict_uses_an_index_for_many_words_unless_it_is_told_not_to_or_lacks_faiss(
    recipe, events, tmp_path, monkeypatch, command
):
    monkeypatch.setattr(top_words, "INDEXED_WORDS", 3000)
    (tmp_path / "items.txt").write_text("".join(f"item {n}\n" for n in range(3000)))
    pairs = [{"input": f"item {n}#item 9", "output": f"item {n + 1}"} for n in range(50)]
    data = events if recipe == "recommend" else pairs
    run = lmkiln.pretrain(
        data, recipe=recipe, vocab=tmp_path / "items.txt", out=tmp_path / "run", steps=5
    )

    def words(**flags):
        results = lmkiln.load(run.path).predict(data, top_k=3, exclude_input=True, **flags)
        return [[x["word"] for x in result["top"]] for result in results]

    built = []
    monkeypatch.setattr(top_words, "_keep", lambda *_: built.append(1))
    exact = words(exact=True)
    assert not built
    found = sum(len({*x} & {*y}) for x, y in zip(words(), exact, strict=True))
    assert found >= 0.95 * 3 * len(exact)
    assert len(built) == 1
    monkeypatch.setitem(sys.modules, "faiss", None)
    monkeypatch.setattr(top_words, "_has_faiss", top_words._has_faiss.__wrapped__)
    assert words() == exact
    assert len(built) == 1
