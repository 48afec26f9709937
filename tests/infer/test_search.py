import math

import pytest
import torch
from torch.nn import functional as F

import lmkiln
from lmkiln.evaluation.retrieval import scores_of, tf_idf
from lmkiln.infer import index as indexes
from lmkiln.objectives.similarity.function_index import PLACES


def test_ties_count_against_the_search():
    pool = torch.eye(4)[[0, 1, 1, 2]]
    queries = F.normalize(torch.tensor([[1.0, 0, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0], [3, 2, 1, 0]]))
    scores = {name: values.mean() for name, values in scores_of(queries, pool).items()}
    assert [scores[f"recall@{k}"] for k in (1, 2, 3, 4)] == [0.25, 0.75, 0.75, 1]
    assert scores["mrr"] == pytest.approx((1 + 1 / 2 + 1 / 2 + 1 / 4) / 4)


def test_tf_idf_has_sublinear_counts():
    queries, _ = tf_idf([["a", "a", "a", "b"]], [["b", "c"]])
    wanted = torch.tensor([[(1 + math.log(3)) * (1 + math.log(2)), 1, 0]])
    torch.testing.assert_close(queries.to_dense(), F.normalize(wanted))


def add(index, path, vectors):
    places = [{"file": path, "name": f"f{n}", "address": 2**63 + n} for n in range(len(vectors))]
    index.add([indexes.IndexedFile(path, "", len(vectors))], places, vectors)


def test_a_search_over_parts_and_blocks_is_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(indexes, "_BLOCK_SCORES", 64)
    index, vectors = (
        indexes.Index(tmp_path / "index", "m", PLACES),
        F.normalize(torch.randn(4, 50, 8), dim=-1),
    )
    for path, part in zip("abac", vectors, strict=True):  # The second "a" replaces the first.
        add(index, path, part)
    queries = vectors[0, :5]
    scores, rows = (queries @ vectors[1:].flatten(0, 1).T).sort(descending=True)
    for count in (3, 1000):
        found = indexes.Index(index.folder, "m", PLACES).nearest(queries, count)
        assert [[(x["file"], x["address"] - 2**63) for x in top] for top in found] == [
            [("bac"[n // 50], n % 50) for n in top[:count]] for top in rows.tolist()
        ]
        assert [x["score"] for x in found[0]] == pytest.approx(scores[0, :count].tolist(), abs=1e-6)


@pytest.mark.parametrize("name", ["vectors.npy", "places.arrow", "sources.json"])
def test_a_damaged_part_is_named(tmp_path, name):
    add(indexes.Index(tmp_path / "index", "m", PLACES), "a", torch.eye(8))
    (path,) = tmp_path.glob(f"index/*/{name}")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(lmkiln.UserError, match=f"{path.parent.name}: this part .* is damaged"):
        indexes.Index(tmp_path / "index", "m", PLACES).nearest(torch.eye(8), 1)
