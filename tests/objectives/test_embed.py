import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

import lmkiln
from lmkiln.objectives.embed.loss import EmbedTask

TEXTS = [
    "Where is my parcel?",
    "help",
    "",
    "my old password " * 30,
    "  the invoice is wrong\n",
    "help",
]
PROMPTS = {"query": "query: ", "document": "the new ", "other": "why why "}


@pytest.fixture(scope="module")
def published(tmp_path_factory, stock_encoder):
    """Makes a model with sentence-transformers."""

    def make(mode="mean", family="bert", include_prompt=True, after=(), **options):
        encoder = modules.Transformer(str(stock_encoder(family, "")), max_seq_length=24)
        pooling = modules.Pooling(32, mode, include_prompt=include_prompt)
        folder = tmp_path_factory.mktemp("published")
        model = SentenceTransformer(modules=[encoder, pooling, *after], **options)
        model.save(str(folder), create_model_card=False)
        return folder

    return make


def vectors_of(folder, texts, **flags):
    return np.array([x["embedding"] for x in lmkiln.load(folder).embed(texts, **flags)])


def assert_same_vectors(folder, texts=TEXTS, **flags):
    wanted = SentenceTransformer(str(folder), device="cpu").encode(texts, **flags)
    np.testing.assert_allclose(vectors_of(folder, texts, **flags), wanted, atol=2e-5)
    return wanted


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize(
    "mode", ["cls", ("cls", "max", "mean"), ("lasttoken", "weightedmean", "mean_sqrt_len_tokens")]
)
def test_pooling_and_prompts_are_respected_and_exported(published, tmp_path, mode, include_prompt):
    after = [modules.Normalize()] * include_prompt
    folder = published(
        mode, "bert", include_prompt, after, prompts=PROMPTS, default_prompt_name="other"
    )
    exported = lmkiln.export(folder, out=tmp_path / "out")
    for flags in {}, {"prompt_name": "query"}, {"prompt": "please "}:
        wanted = assert_same_vectors(folder, **flags)
        np.testing.assert_array_equal(assert_same_vectors(exported, **flags), wanted)


@pytest.mark.parametrize("family", ["roberta", "distilbert"])
def test_an_encoder_that_names_no_pooling_has_the_mean(stock_encoder, family):
    assert_same_vectors(stock_encoder(family, "ForMaskedLM"), TEXTS[:3])


def test_lower_casing_that_only_sentence_transformers_does(published):
    folder = published(family="roberta")
    settings = {"max_seq_length": 9, "do_lower_case": True}
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    assert_same_vectors(folder)


def test_a_published_model_gives_the_same_vectors(hub):
    assert_same_vectors("sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, "青花 vase " * 200])


def test_a_module_that_lmkiln_lacks_is_refused_by_name(published):
    with pytest.raises(lmkiln.UserError, match="has Dense"):
        lmkiln.load(published(after=[modules.Dense(32, 8)]))


@pytest.mark.parametrize("texts", [2, 3, "scored"])
def test_the_losses_are_those_of_sentence_transformers(published, texts):
    stock, vectors = SentenceTransformer(str(published())), torch.randn(7, 3, 8)
    if texts == "scored":
        contents, vectors = torch.tensor([0.0, 3, 1, 1, 5, 2, 4]), vectors[:, :2]
        loss = losses.CosineSimilarityLoss(stock)
    else:
        contents, vectors = 1 + torch.arange(7 * texts).view(7, texts), vectors[:, :texts]
        loss = losses.MultipleNegativesRankingLoss(stock)
    wanted = loss.compute_loss_from_embeddings(list(vectors.unbind(1)), contents / 5)
    task = EmbedTask(20.0, (0, 5) if texts == "scored" else None)
    torch.testing.assert_close(task.contrast(vectors, contents).losses["rows"] / 7, wanted)


def test_no_positive_of_an_anchor_is_its_negative():
    vectors = torch.eye(8)[torch.tensor([[0, 0, 5], [0, 0, 6], [1, 1, 1]])]
    # The first two share an anchor. The third has no negative, whose vector then means nothing.
    hashes = torch.tensor([[1, 2, 3], [1, 4, 5], [6, 7, 0]])
    assert EmbedTask(20.0, None).contrast(vectors, hashes).losses["rows"] < 1e-6


def examples(tickets, kind, count, seed):
    rows = zip(*(tickets(count, seed + n) for n in range(2)), strict=True)
    if kind == "scored":
        return [
            {"sentence1": x, "sentence2": y, "score": 4.5 * (a == b)} for (x, a), (y, b) in rows
        ]
    made = [
        {"query": x, "positive": " ".join(x.split()[::-1][1:]), "negative": y}
        for (x, _), (y, _) in rows
    ]
    return made if kind == "triplets" else [dict(list(row.items())[:2]) for row in made]


@pytest.mark.parametrize("kind", ["scored", "pairs", "triplets"])
def test_tuning_helps_and_sentence_transformers_loads_the_result(
    published, tickets, tmp_path, kind
):
    base = published("mean", after=[modules.Normalize()], prompts=PROMPTS, include_prompt=False)
    held, settings = examples(tickets, kind, 60, seed=5), {"train.validations": 2}
    data = examples(tickets, kind, 400, seed=0)
    run = lmkiln.finetune(
        base, data, val=held, out=tmp_path / "run", steps=40, lr=3e-3, set=settings
    )
    metric = "spearman" if kind == "scored" else "mrr"
    assert run.summary[f"val_{metric}"] > run.summary[f"val_{metric}_before"]
    assert run.summary["val_loss"] < run.summary["val_loss_before"]
    assert_same_vectors(run.path / "model", prompt_name="query")

    stock, scores = (
        SentenceTransformer(str(run.path / "model")),
        lmkiln.load(run.path).evaluate(held),
    )
    columns = [[row[name] for row in held] for name in held[0]]
    if kind == "scored":
        cosines = (stock.encode(columns[0]) * stock.encode(columns[1])).sum(1)
        wanted = stats.spearmanr(cosines, columns[2])[0]
        assert 0 < scores["spearman_stderr"] < 0.2
    else:
        pool = list(dict.fromkeys(itertools.chain(*columns[1:])))
        order = (-stock.encode_query(columns[0]) @ stock.encode_document(pool).T).argsort(1)
        ranks = [1 + list(x).index(pool.index(y)) for x, y in zip(order, columns[1], strict=True)]
        wanted = np.mean(1 / np.array(ranks))
        assert scores["mrr_stderr"] == pytest.approx(stats.sem(1 / np.array(ranks)), abs=1e-4)
    assert scores[metric] == pytest.approx(wanted, abs=1e-4)
    assert run.summary[f"val_{metric}"] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("flags", [{}, {"lora": 4}], ids=["scratch", "lora"])
def test_other_ways_to_train_give_models_that_load(stock_encoder, tickets, tmp_path, flags):
    data, base = examples(tickets, "pairs", 100, 0), stock_encoder("roberta") if flags else None
    run = lmkiln.pretrain(data, recipe="embed", out=tmp_path / "run", steps=4, from_=base, **flags)
    assert np.linalg.norm(assert_same_vectors(run.path / "model"), axis=1) == pytest.approx(1, 1e-5)


def test_the_command_writes_an_array(published, table, tmp_path, command):
    folder, texts = published(), [text for text in TEXTS if text]
    data = table(tmp_path / "a.csv", [("id", "text"), *enumerate(texts)])
    printed = command("embed", folder, data, "--out", tmp_path / "a.npy", "--json").stdout
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), vectors_of(folder, texts))
    lines = [json.loads(line)["embedding"] for line in printed.splitlines()]
    assert lines == np.load(tmp_path / "a.npy").tolist()
    first = command("embed", folder, data, "--key-field", "id").stdout.splitlines()[0].split("\t")
    assert list(map(float, first)) == pytest.approx([0, *lines[0]], abs=1e-5)


def test_a_decoder_gives_no_vectors(trained_once):
    with pytest.raises(lmkiln.UserError, match="Only an encoder"):
        lmkiln.load(trained_once("qwen3", "bpe").path).embed(["a text"])


@pytest.fixture
def notes(tmp_path, tickets, table):
    (folder := tmp_path / "notes").mkdir()
    paragraphs = [f"{text}." for text, _ in tickets(40)]
    (folder / "a.md").write_text("\n" + "\n\n".join(paragraphs[:30]) + "\n")
    (folder / "counts.csv").write_text("year,count\n2023,5\n2024,7\n")
    (folder / "long.txt").write_text(" ".join(paragraphs) + " help" * 100)
    table(
        folder / "b.csv", [("id", "text"), *((f"T-{n}", x) for n, x in enumerate(paragraphs[30:]))]
    )
    return folder


def test_search_finds_the_nearest_passages_of_all_the_text(published, notes, tmp_path, command):
    folder, index = published(prompts=PROMPTS), notes / "index"
    model = lmkiln.load(folder)
    count = model.index(notes, index, key_field="id")["passages"]
    (found,) = model.search("where is my parcel", index, top_k=1000)
    top = found["top"]
    assert len(top) == count
    stock = SentenceTransformer(str(folder))
    texts = [hit["text"] for hit in top]
    wanted = stock.similarity(
        stock.encode_query(["where is my parcel"]), stock.encode_document(texts)
    )
    assert [hit["score"] for hit in top] == pytest.approx(
        sorted(wanted[0].tolist())[::-1], abs=1e-5
    )
    assert max(len(stock.tokenizer(PROMPTS["document"] + text).input_ids) for text in texts) <= 24
    for name in "a.md", "long.txt", "b.csv":
        own = [hit for hit in top if hit["file"] == str(notes / name)]
        whole = (notes / name).read_text()
        assert all(x["text"].split("\n")[0] in whole.split("\n")[x["line"] - 1] for x in own)
        if name == "b.csv":
            assert sorted(hit["key"] for hit in own) == [f"T-{n}" for n in range(10)]
        else:
            assert sorted(" ".join(hit["text"] for hit in own).split()) == sorted(whole.split())
    shown = command("search", folder, "where is my parcel", "--index", index, "--top-k", 1).stdout
    assert f"{top[0]['file']}:{top[0]['line']}" in shown
    assert model.index(notes, index, key_field="id")["unchanged"] == count  # Nor is it itself data.


def test_an_index_follows_its_files_and_embeds_only_what_is_new(published, notes, tmp_path):
    model, index = lmkiln.load(published()), tmp_path / "index"
    model.index(notes, index)
    with (notes / "a.md").open("a") as stream:
        stream.write("\nthe potter glazed seven cups today\n")
    (notes / "b.csv").unlink()
    sequences = []
    model._model.backbone.register_forward_hook(lambda _, x, y: sequences.append(len(x[0].ends)))
    assert model.index(notes, index)["forgotten"] == 10
    assert sum(sequences) == 1
    model.index(notes, tmp_path / "fresh")
    (tmp_path / "queries.txt").write_text("the potter glazed seven cups\nmy invoice\n")
    old, new = (
        list(model.search(tmp_path / "queries.txt", x)) for x in (index, tmp_path / "fresh")
    )
    assert old[0]["top"][0]["text"].endswith("the potter glazed seven cups today")
    for before, after in zip(old, new, strict=True):
        assert before["top"] == [
            x | {"score": pytest.approx(x["score"], 1e-5)} for x in after["top"]
        ]
    with pytest.raises(lmkiln.UserError, match='no "nope" field'):
        model.index(notes / "counts.csv", index, text_field="year", key_field="nope")
    with pytest.raises(lmkiln.UserError, match="another model"):
        next(lmkiln.load(published("cls")).search("help", index))
    with pytest.raises(lmkiln.UserError, match="no such file"):
        next(model.search("querys.txt", index))
    shutil.rmtree(index)
    with pytest.raises(lmkiln.UserError, match="not an index"):
        next(model.search("help", index))
