import json
import shutil
import tracemalloc
from functools import partial

import pytest
from tokenizers import Tokenizer

from lmkiln import UserError
from lmkiln.data.corpus_stats import Sources
from lmkiln.data.schemas.documents import DocumentDataset, Documents
from lmkiln.data.tokenizer_training import train_tokenizer
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.passages import passages
from lmkiln.readers.sources.source import Source


def prepare(path, kind="bpe", size=400, **options):
    dataset = DocumentDataset(Documents(), Sources((Corpus((Source.of(path),)),), **options))
    return dataset.store(train_tokenizer(dataset, kind, size))


def write_documents(path, texts):
    path.write_text("".join(json.dumps(text) + "\n" for text in texts))
    return path


def documents(store, part):
    text = store.tokenizer.decode(store.splits[part].ids[:].tolist())
    first, *texts, last = text.split("<|endoftext|>")
    assert first == last == ""
    return texts


def test_the_vocabulary_does_not_see_the_held_out_part(tmp_path):
    path = write_documents(tmp_path / "a.jsonl", [f"w{n}" for n in range(500)])
    store = prepare(path, "words", None)
    held = store.splits["validation"]
    assert held.unknown == held.documents == 500 - (len(store.tokenizer) - 3) > 20


def test_no_rare_string_becomes_a_token(tmp_path, prose):
    (tmp_path / "a.txt").write_text(prose(100) + "Call Zwyxqvk on 4111222233334444.", "utf-8")
    tokenizer = prepare(tmp_path / "a.txt", size=5000, held_out=0).tokenizer
    assert len(tokenizer.encode(" potter")) == 1
    assert len(tokenizer.encode(" Zwyxqvk 4111222233334444")) >= 20


@pytest.mark.parametrize("script", ["spaces", "no spaces"])
def test_a_long_document_gets_the_ids_of_tokenizing_it_whole(tmp_path, prose, script):
    text = prose(4000) if script == "spaces" else "满纸荒唐言，一把辛酸泪。。都云作者痴！" * 4000
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    store = prepare(tmp_path / "a.txt", held_out=0)
    whole = Tokenizer.from_file(str(store.folder / "tokenizer.json")).encode(text).ids
    assert store.splits["train"].ids[1:-1].tolist() == whole
    assert "validation" not in store.splits


@pytest.mark.parametrize(("characters", "width"), [(253, 1), (254, 2), (65_534, 4)])
def test_ids_are_as_wide_as_the_vocabulary_needs(tmp_path, characters, width):
    text = "".join(chr(0x10000 + n) for n in range(characters))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    store = prepare(tmp_path / "a.txt", "char", None, held_out=0)
    assert store.splits["train"].ids[:].itemsize == width
    assert documents(store, "train") == [text]


def test_the_cache_goes_by_content_and_settings(tmp_path, prose, capsys):
    path = tmp_path / "a.txt"
    path.write_text(prose(200, seed=123), encoding="utf-8")
    first = prepare(path).folder
    assert "Tokenizing" in capsys.readouterr().err
    assert prepare(shutil.copy(path, tmp_path / "moved.txt")).folder == first
    assert not capsys.readouterr().err
    others = [prepare(path, size=300).folder, prepare(path, held_out=0.3).folder]
    path.write_text(path.read_text("utf-8").replace("jug", "mug"), encoding="utf-8")
    assert len({first, *others, prepare(path).folder}) == 4


@pytest.mark.parametrize(
    "name",
    ["train.bin", "store.json", "tokenizer.json", "../stats.msgpack", "../bpe-*/tokenizer.json"],
)
def test_a_damaged_cache_is_made_again(tmp_path, prose, monkeypatch, name):
    monkeypatch.setenv("LMKILN_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.txt").write_text(prose(200), encoding="utf-8")
    store = prepare(tmp_path / "a.txt")
    expected, (damaged,) = store.splits["train"].ids[:].tolist(), store.folder.glob(name)
    content = damaged.read_bytes()
    damaged.unlink()
    damaged.write_bytes(content[:20])
    assert prepare(tmp_path / "a.txt").splits["train"].ids[:].tolist() == expected
    if name != "tokenizer.json":  # The store's copy is never read, so its damage does no harm.
        assert len(damaged.read_bytes()) == len(content)


def test_a_cache_that_cannot_be_written_names_the_remedy(corpus, monkeypatch):
    monkeypatch.setenv("LMKILN_CACHE", str(corpus))
    with pytest.raises(UserError, match="Set LMKILN_CACHE"):
        prepare(corpus)


def test_memory_does_not_grow_with_an_unbroken_line(tmp_path, monkeypatch):
    """Every buffer is made small, so that a short line is far longer than all of them."""
    monkeypatch.setattr("lmkiln.readers.formats.text.passages", partial(passages, limit=2**16))
    monkeypatch.setattr("lmkiln.readers.formats.text._LONGEST_WHOLE_LINE", 2**14)
    monkeypatch.setattr("lmkiln.data.split.seen._MOST", 2**12)
    monkeypatch.setattr("lmkiln.data.split.overlap._MOST_MARKS", 2**14)
    monkeypatch.setattr("lmkiln.data.encoding._BATCH_LENGTH", 2**15)
    monkeypatch.setattr("lmkiln.data.split.units._CHUNK_LENGTH", 2**16)
    monkeypatch.setattr("lmkiln.data.schemas.documents._MOST_KEPT", 2**16)
    peaks = []
    for millions in (1, 3):
        (tmp_path / "a.txt").write_text("abcdefghij" * 100_000 * millions)
        tracemalloc.start()
        prepare(tmp_path / "a.txt", "char", None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 1_000_000  # Half of what was added.
