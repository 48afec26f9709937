"""The token store on disk: its columns, shards and checksums, and version 1."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import lmkiln
from lmkiln import UserError
from lmkiln.data.store.index import StoreIndex
from lmkiln.data.store.store import open_store
from lmkiln.data.store.writer import store_writer
from lmkiln.tokenizer.build import build_characters

RELEASED = Path(__file__).parents[1] / "released/set-1"
BLOCK = 2**16  # Bytes under one checksum.
TINY = {"model.layers": 1, "model.width": 32}
EOS = "<|endoftext|>"


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def zero(content, start):
    content[start : start + BLOCK] = bytes(len(content[start : start + BLOCK]))


def flip(content, start):
    content[start + 5] ^= 1


def damage(path, block=0, how=flip):
    content = bytearray(path.read_bytes())
    how(content, block * BLOCK)
    path.unlink()  # Whoever has mapped it keeps the old one.
    path.write_bytes(content)


def index_of(folder):
    return json.loads((folder / "store.json").read_text())


@pytest.fixture
def written(tmp_path):
    """A store of two sources with every layout of column, and the examples that went into it."""
    draw, tokenizer = np.random.default_rng(0), build_characters(["abcdefgh"], None)
    ids = [draw.integers(3, 11, length) for length in draw.integers(0, 30, 36_000)]
    masks = [example % 2 == 0 for example in ids]
    scores = draw.random(len(ids), np.float32)
    with store_writer(tmp_path, tokenizer) as writer:
        for source in (range(0, 20_000, 4000), range(20_000, 36_000, 4000)):
            for start in source:
                batch = slice(start, start + 4000)
                ends = np.cumsum(list(map(len, ids[batch])))
                writer.column("train").append(np.concatenate(ids[batch]), ends)
                writer.column("train", "mask", dtype="?").append(np.concatenate(masks[batch]), ends)
                writer.column("train", "score", "scalar", "<f4").append(scores[batch])
            writer.end_source()
    tokenizer.save(tmp_path)
    StoreIndex("key", "scored", writer.splits).save(tmp_path)
    return tmp_path, ids, masks, scores


def test_ragged_and_scalar_columns_read_back_as_they_were_written(written):
    folder, ids, masks, scores = written
    split, examples = open_store(folder).splits["train"], np.r_[:50, 19_950:20_050, 35_950:36_000]
    for column, expected in [(split, ids), (split.columns["mask"], masks)]:
        assert column.documents == 36_000
        assert np.array_equal(column.ids, np.concatenate(expected))
        assert np.diff(column.ends, prepend=0).tolist() == list(map(len, expected))
        found = column.sequences(examples)
        assert [x.tolist() for x in found] == [expected[n].tolist() for n in examples]
    np.testing.assert_array_equal(split.scalars["score"][:], scores, strict=True)
    assert split.columns["mask"].ids[:].dtype == bool


@pytest.mark.parametrize("how", [zero, flip])
@pytest.mark.parametrize("name", ["train.bin", "train-mask.bin", "train-score.bin"])
def test_a_damaged_block_is_an_error_when_it_is_first_read(written, name, how):
    damage(written[0] / name, block=1, how=how)
    split = open_store(written[0]).splits["train"]
    columns = {
        "train.bin": split.ids,
        "train-mask.bin": split.columns["mask"].ids,
        "train-score.bin": split.scalars["score"],
    }
    damaged = columns.pop(name)
    for other in columns.values():
        assert len(other[:]) == len(other)
    values_a_block = BLOCK // damaged[:1].itemsize
    assert len(damaged[:values_a_block]) == values_a_block
    with pytest.raises(UserError, match=f"{name}: damaged.*lmkiln prepare"):
        damaged[values_a_block]


@pytest.mark.parametrize("how", [zero, flip])
@pytest.mark.parametrize("name", ["train.ends", "train.1.ends", "train-mask.ends"])
def test_damaged_ends_are_an_error_on_opening_which_reads_them(written, name, how):
    damage(written[0] / name, block=1, how=how)
    with pytest.raises(UserError, match=f"{name}: damaged"):
        open_store(written[0])


@pytest.mark.parametrize("name", ["train.1.bin", "train.bin.sums", "train-mask.ends"])
def test_a_file_that_is_cut_short_or_missing_is_named(written, name):
    path = written[0] / name
    path.write_bytes(path.read_bytes()[:-8])
    for _ in range(2):
        with pytest.raises(UserError, match=f"{name}: missing, or not of the size"):
            open_store(written[0])
        path.unlink(missing_ok=True)


def test_a_zeroed_store_does_not_train(corpus, tmp_path):
    lmkiln.prepare(corpus, out=tmp_path / "store", vocab="char")
    damage(tmp_path / "store/train.bin", how=zero)
    with pytest.raises(UserError, match=r"train\.bin: damaged"):
        lmkiln.pretrain(tmp_path / "store", out=tmp_path / "run", steps=2, set=TINY)
    assert not (tmp_path / "run/model").exists()


@pytest.mark.parametrize("name", ["train.bin", "validation.bin", "train.ends"])
def test_a_damaged_store_in_the_cache_is_remade_by_the_next_launch(
    corpus, tmp_path, monkeypatch, outcome, name
):
    def train(out):
        settings = TINY | {"data.pack": False}
        return lmkiln.pretrain(corpus, out=tmp_path / out, vocab="char", steps=2, set=settings).path

    monkeypatch.setenv("LMKILN_CACHE", str(tmp_path / "cache"))
    expected = outcome(train("whole"))
    (path,) = (tmp_path / "cache").rglob(name)
    content = path.read_bytes()
    damage(path, how=zero)
    if path.suffix == ".bin":  # Ends are read before the run begins, and remade at once.
        with pytest.raises(UserError, match=f"{name}: the cached tokens are damaged"):
            train("again")
    assert outcome(train("again")) == expected
    assert path.read_bytes() == content


def sources(tmp_path, record):
    """Three files, each in letters of its own, and their texts."""
    draw, texts = random.Random(0), []
    for letters, count in {"abc": 60, "def": 3, "ghi": 25}.items():
        texts.append(["".join(draw.choices(letters, k=draw.randint(12, 30))) for _ in range(count)])
    paths = [write_records(tmp_path / f"{n}.jsonl", map(record, x)) for n, x in enumerate(texts)]
    return paths, texts


def shard_texts(folder, column):
    """Decoded from the files, without the store's reader."""
    tokenizer, index = open_store(folder).tokenizer, index_of(folder)["splits"]["train"][column]
    shards = (np.fromfile(folder / shard["file"], index["dtype"]) for shard in index["shards"])
    return [tokenizer.decode(ids.tolist()) for ids in shards]


@pytest.mark.parametrize("pack", [True, False])
def test_weighted_documents_get_a_shard_a_source_and_read_as_one_column(tmp_path, pack):
    paths, texts = sources(tmp_path, lambda text: {"text": text})
    settings = {"data.pack": pack, "data.held_out": 0}
    lmkiln.prepare(paths, out=tmp_path / "store", vocab="char", weights=[1, 2, 3], set=settings)
    opening = "" if pack else EOS
    expected = ["".join(opening + text + EOS for text in own) for own in texts]
    in_shards = [EOS + expected[0], *expected[1:]] if pack else expected
    assert shard_texts(tmp_path / "store", "ids") == in_shards

    store = open_store(tmp_path / "store")
    split, decode = store.splits["train"], store.tokenizer.decode
    assert decode(split.ids[:].tolist()) == "".join(in_shards)
    by_source = [decode(source.ids[:].tolist()) for source in split.by_source()]
    assert by_source == ([EOS + text for text in expected] if pack else expected)
    assert (split.documents, store.weights) == (88, (1, 2, 3))
    if not pack:
        found = [decode(ids.tolist()) for ids in split.sequences(np.arange(88))]
        assert found == [EOS + text + EOS for own in texts for text in own]


def test_weighted_pairs_get_a_shard_a_source_and_read_as_one_column(tmp_path):
    paths, texts = sources(tmp_path, lambda text: {"input": text, "output": text[:4]})
    options = {"vocab": "char", "weights": [1, 2, 3], "set": {"data.held_out": 0}}
    lmkiln.prepare(paths, out=tmp_path / "store", recipe="seq2seq", **options)
    store = open_store(tmp_path / "store")
    split = store.splits["train"]
    for name, column, length in [("inputs", split.columns["inputs"], None), ("ids", split, 4)]:
        expected = [[text[:length] + EOS for text in own] for own in texts]
        assert shard_texts(tmp_path / "store", name) == list(map("".join, expected))
        found = [store.tokenizer.decode(x.tolist()) for x in column.sequences(np.arange(88))]
        assert found == [text for own in expected for text in own]
        assert [len(source.ends) for source in column.by_source()] == [60, 3, 25]


def test_the_key_changes_with_the_chat_template(corpus, tmp_path):
    lmkiln.prepare(corpus, out=tmp_path / "own", vocab="char")
    config = json.loads((tmp_path / "own/tokenizer_config.json").read_text())
    keys = []
    for number, template in enumerate(
        [None, "{{ messages }}", "{{ messages }}!", "{{ messages }}"]
    ):
        (vocab := tmp_path / f"tokenizer-{number}").mkdir()
        shutil.copy(tmp_path / "own/tokenizer.json", vocab)
        own = {"eos_token": config["eos_token"], "chat_template": template}
        (vocab / "tokenizer_config.json").write_text(json.dumps(own))
        lmkiln.prepare(corpus, out=tmp_path / f"store-{number}", vocab=vocab)
        keys.append(index_of(tmp_path / f"store-{number}")["key"])
    assert len(set(keys)) == 3
    assert keys[1] == keys[3]


def as_version_1(store, folder):
    """A copy in the layout that the first release wrote, which had one file a column."""
    shutil.copytree(store, folder, ignore=shutil.ignore_patterns("*.sums"))
    index, parts = index_of(store), {}
    for split, columns in index["splits"].items():
        groups = columns.pop("groups", None)
        if groups:
            (folder / f"{split}-groups.bin").rename(folder / f"{split}.groups")
        for name, column in columns.items():
            parts[split if name == "ids" else f"{split}-{name}"] = {
                "ids": column["shards"][0]["values"],
                "groups": groups["shards"][0]["values"] if groups else 0,
                **{key: column[key] for key in ("documents", "bytes", "unknown", "sources")},
            }
    first = {
        "format": 1,
        "key": index["key"],
        "dtype": column["dtype"],
        "packed": column["layout"] == "packed",
        "parts": parts,
        "weights": [],
        "given_validation": False,
        "paired": index["schema"] == "pairs",
    }
    (folder / "store.json").write_text(json.dumps(first))
    return folder


@pytest.mark.parametrize(
    ("recipe", "data", "settings"),
    [
        ("causal", "text.txt", {"vocab.kind": "char", "data.pack": False}),
        ("seq2seq", "rows.txt", {}),
        ("similarity", "builds", {"vocab.kind": RELEASED / "instructions.txt"}),
    ],
)
def test_a_store_of_version_1_trains_as_one_of_version_2(tmp_path, outcome, recipe, data, settings):
    lmkiln.prepare(RELEASED / data, out=tmp_path / "new", recipe=recipe, set=settings)
    stores = [tmp_path / "new", as_version_1(tmp_path / "new", tmp_path / "old")]
    options = {"recipe": recipe, "steps": 2, "batch_size": 4, "set": TINY}
    new, old = (lmkiln.pretrain(x, out=x.with_suffix(".run"), **options).path for x in stores)
    assert outcome(old) == outcome(new)
    other = "seq2seq" if recipe == "causal" else "causal"
    with pytest.raises(UserError, match="another task"):
        lmkiln.pretrain(stores[1], out=tmp_path / "other", recipe=other, steps=1)


def test_preparing_again_keeps_a_store_of_version_1_and_says_why(tmp_path):
    folder = shutil.copytree(RELEASED / "store", tmp_path / "store")
    with pytest.raises(UserError, match="its runs need it to resume"):
        lmkiln.prepare(RELEASED / "text.txt", vocab="char", out=folder)
    assert (folder / "store.json").read_bytes() == (RELEASED / "store/store.json").read_bytes()


def test_the_released_store_of_version_1_holds_its_text_and_trains(tmp_path):
    store = open_store(RELEASED / "store")
    text = (RELEASED / "text.txt").read_text()
    for name, split in store.splits.items():
        assert np.array_equal(split.ids, np.fromfile(RELEASED / f"store/{name}.bin", "<u1"))
        assert store.tokenizer.decode(split.ids[1:40].tolist()) in text
    run = lmkiln.pretrain(RELEASED / "store", out=tmp_path / "run", steps=2, set=TINY)
    assert run.summary["steps"] == 2
