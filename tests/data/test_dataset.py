"""Preparing, inspecting, mixing and holding out, through the public functions."""

import gzip
import hashlib
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln
from lmkiln import UserError
from lmkiln.data.store.store import open_store
from lmkiln.objectives.text.windows import training_windows
from lmkiln.ops.loss import IGNORED

TINY = {"model.layers": 1, "model.width": 32}
SMALL = {"steps": 6, "context": 16, "batch_size": 4, "set": TINY}


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def documents(folder, part):
    store = open_store(folder)
    return store.tokenizer.decode(store.splits[part].ids[:].tolist()).split("<|endoftext|>")[1:-1]


def test_a_store_trains_as_its_files_do_after_they_are_gone(corpus, tmp_path, outcome):
    copy, store = shutil.copy(corpus, tmp_path / "a.jsonl"), tmp_path / "store"
    result = lmkiln.prepare(copy, out=store, vocab_size=300)
    assert lmkiln.prepare(copy, out=store, vocab_size=300) == result
    with pytest.raises(UserError, match="not a store of this data and these settings"):
        lmkiln.prepare(copy, out=store, vocab_size=301)
    with pytest.raises(UserError, match="is not a run"):
        lmkiln.pretrain(copy, out=store)
    copy.unlink()
    stock = AutoTokenizer.from_pretrained(store)
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    assert result["tokens"] == sum(len(stock.encode(text)) + 1 for text in texts)
    direct = lmkiln.pretrain(corpus, out=tmp_path / "direct", vocab_size=300, **SMALL)
    assert outcome(lmkiln.pretrain(store, out=tmp_path / "run", **SMALL).path) == outcome(
        direct.path
    )


def test_duplicates_go_on_request_and_validation_documents_always(tmp_path):
    texts = [hashlib.sha512(bytes(n)).hexdigest() for n in range(20)]  # None is like another.
    train, val = write(tmp_path / "a.jsonl", texts + texts[:6]), write(tmp_path / "b", texts[4:8])
    lmkiln.prepare(train, out=tmp_path / "all", val=val)
    assert documents(tmp_path / "all", "train") == texts[:4] + texts[8:] + texts[:4]
    result = lmkiln.prepare(train, out=tmp_path / "once", val=val, deduplicate=True)
    assert documents(tmp_path / "once", "train") == texts[:4] + texts[8:]
    assert documents(tmp_path / "once", "validation") == texts[4:8]
    assert result["duplicates"] == 6


def test_long_documents_that_differ_only_at_the_end_are_not_duplicates(tmp_path):
    for name, end in {"a": "x", "b": "y", "c": "x"}.items():
        (tmp_path / f"{name}.txt").write_text("kiln " * 900_000 + end)
    options = {"vocab": "char", "deduplicate": True, "set": {"data.held_out": 0}}
    result = lmkiln.prepare(tmp_path / "*.txt", out=tmp_path / "store", **options)
    assert (result["duplicates"], result["tokens"]) == (1, 2 * 4_500_002)


@pytest.mark.parametrize("pack", [True, False])
def test_sources_have_their_weights_fraction_of_every_step(tmp_path, pack):
    sizes = {"a": 400, "b": 1, "c": 30}
    paths = [write(tmp_path / c, [c * (40 + n) for n in range(size)]) for c, size in sizes.items()]
    options = {"vocab": "char", "weights": [1, 5, 2], "set": {"data.pack": pack}}
    lmkiln.prepare(paths, out=tmp_path / "store", **options)
    store = open_store(tmp_path / "store")
    windows = training_windows(store, 8, seed=0)
    for start in (0, 16, 8 * 10**9):
        ids = windows.batch(range(start, start + 16)).ids
        rows = [store.tokenizer.decode([max(row[:2])]) for row in ids.tolist()]
        assert Counter(rows) == {"a": 2, "b": 10, "c": 4}
        assert torch.equal(ids[5:9], windows.batch(range(start + 5, start + 9)).ids)
    with pytest.raises(UserError, match=r"3 weight\(s\) for 2 source"):
        lmkiln.prepare(paths[:2], out=tmp_path / "other", **options)


def test_documents_that_are_not_packed_give_each_target_once_and_no_padding(tmp_path):
    rows = [[5, 6, 7, 0, 0, 0, 0, 0], [1, 0, 2, 3, 4, 8, 9, 10], [11, 0, 0, 0, 0, 0, 0, 0]]
    np.save(tmp_path / "a.npy", rows)
    settings = {"data.pack": False, "data.padding": 0, "data.held_out": 0}
    lmkiln.prepare(tmp_path / "a.npy", out=tmp_path / "store", set=settings)
    windows = training_windows(open_store(tmp_path / "store"), 4, seed=0)
    ids, targets, _ = windows.batch(range(len(windows)))
    pairs = sorted(zip(*(x[targets != IGNORED].tolist() for x in (ids, targets)), strict=True))
    assert pairs == [(0, 2), (1, 0), (2, 3), (3, 4), (4, 8), (5, 6), (6, 7), (8, 9), (9, 10)]


def test_token_ids_get_one_eos_each_and_lose_their_padding(corpus, tmp_path):
    lmkiln.prepare(corpus, out=tmp_path / "own", vocab="char")  # Its EOS is 0, its padding 1.
    np.save(tmp_path / "a.npy", [[5, 6, 0, 1], [0, 7, 8, 9], [1, 1, 3, 4], [4, 0, 0, 0]])
    options = {"vocab": tmp_path / "own", "set": {"data.held_out": 0}}
    lmkiln.prepare(tmp_path / "a.npy", out=tmp_path / "store", **options)
    ids = open_store(tmp_path / "store").splits["train"].ids[:].tolist()
    assert ids == [0, 5, 6, 0, 7, 8, 9, 0, 3, 4, 0, 4, 0]
    np.save(tmp_path / "a.npy", [[5, 6], [7, 999]])
    with pytest.raises(UserError, match=r"a\.npy, record 2: holds the id 999"):
        lmkiln.prepare(tmp_path / "a.npy", out=tmp_path / "other", **options)


def test_ids_without_a_tokenizer_train_a_model_of_ids(tmp_path):
    (np.arange(4000) % 50).astype("<u2").tofile(tmp_path / "train.bin")
    run = lmkiln.pretrain(tmp_path / "train.bin", out=tmp_path / "run", steps=40, context=16)
    model = lmkiln.load(run)
    assert model.generate("47 48", max_tokens=3, temperature=0) == "47 48 49 0 1"
    assert "bits_per_byte" not in model.evaluate(tmp_path / "train.bin")
    with pytest.raises(UserError, match="no tokenizer"):
        model.generate("It was")


def test_isolated_documents_score_as_they_do_alone(corpus, tmp_path):
    settings = {"model.isolate_documents": True, "model.family": "gpt2"}
    run = lmkiln.pretrain(corpus, out=tmp_path / "run", steps=20, context=64, set=settings)
    texts = ["The potter fired the bowl.", "Nobody dropped a blue jug!", "A baker"]
    scores = lmkiln.load(run).evaluate(write(tmp_path / "a.jsonl", texts))
    stock = AutoModelForCausalLM.from_pretrained(run.path / "model")
    tokenizer, total = AutoTokenizer.from_pretrained(run.path / "model"), 0
    for text in texts:
        ids = torch.tensor([[0, *tokenizer.encode(text), 0]])
        total += stock(ids, labels=ids).loss.item() * (ids.numel() - 1)
    assert scores["loss"] == pytest.approx(total / scores["tokens"], abs=1e-5)


@pytest.mark.parametrize("vocab", ["unigram", "words"])
def test_each_kind_of_tokenizer_trains_and_writes_text(corpus, tmp_path, vocab):
    run = lmkiln.pretrain(corpus, out=tmp_path / "run", vocab=vocab, steps=40, context=16)
    text = lmkiln.load(run).generate("The old", max_tokens=9, temperature=0)
    assert text.startswith("The old miller ")
    assert "<|" not in lmkiln.load(run).generate("The", max_tokens=300, temperature=50, seed=0)


def test_inspect_tells_each_file_and_hashes_the_decoded_documents(command, process, tmp_path):
    poem = "满纸荒唐言，一把辛酸泪。\n都云作者痴，谁解其中味？\n" * 3
    (tmp_path / "a.txt").write_bytes(poem.replace("\n", "\r\n").encode("gbk"))
    lines = b'{"id": 1, "body": "\\u001b[2J ab"}\n{\n{"id": 2, "body": "abc"}\n'
    (tmp_path / "b").write_bytes(gzip.compress(lines))
    assert "b, line 2" in command("inspect", tmp_path, status=2).stderr

    flags = ["--skip-bad", "--vocab", "char", "--vocab-size", 26]
    found = json.loads(command("inspect", tmp_path, *flags, "--json").stdout)
    whole = poem + "\x1b[2J ab" + "abc"
    assert found["sha256"] == hashlib.sha256(whole.encode()).hexdigest()
    assert (found["documents"], found["characters"], found["skipped"]) == (3, len(whole), 1)
    assert found["lengths"] == {"min": 3, "median": 7, "p95": len(poem), "max": len(poem)}
    rare = sum(count for _, count in Counter(whole).most_common()[23:])
    assert found["unknown_rate"] == rare / len(whole) > 0
    facts = [
        [file[key] for key in ("format", "encoding", "compression")] for file in found["files"]
    ]
    assert facts == [["text", "gb18030", None], ["jsonl", "utf-8", "gzip"]]

    shown = process("inspect", tmp_path, *flags, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert r"\x1b[2J ab" in shown.stdout
    assert "Skipped 1 bad record" in shown.stderr
    assert " torch\n" not in shown.stderr


def test_a_changed_file_is_hashed_again(tmp_path, monkeypatch):
    monkeypatch.setattr("lmkiln.cache._WORTH_REMEMBERING", 0)
    monkeypatch.setattr("lmkiln.cache._SETTLED_SECONDS", -1)
    for number, text in enumerate(["abcd", "abcde", "abcdd"]):  # The last keeps the size.
        (tmp_path / "a.txt").write_text(text * 100)
        result = lmkiln.prepare(tmp_path / "a.txt", out=tmp_path / f"{number}", vocab="char")
        assert result["vocab_size"] == len(set(text)) + 3


def test_characters_spell_all_of_the_corpus(tmp_path, prose):
    (tmp_path / "a.txt").write_text(prose(200) + "終", encoding="utf-8")
    made = lmkiln.prepare(tmp_path / "a.txt", out=tmp_path / "store", vocab="char")
    assert made["validation_tokens"] > made["unknown_tokens"] == 0


def test_a_source_that_is_all_duplicates_is_refused_by_name(corpus, tmp_path):
    (tmp_path / "again.jsonl").write_bytes(corpus.read_bytes())
    sources = [corpus, tmp_path / "again.jsonl"]
    with pytest.raises(lmkiln.UserError, match=r"again\.jsonl: all of it is a duplicate"):
        lmkiln.prepare(sources, out=tmp_path / "store", weights=[1, 1], deduplicate=True)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_huge_vocabulary_size_is_only_a_limit(corpus, tmp_path, kind):
    found = lmkiln.prepare(corpus, out=tmp_path / "store", vocab=kind, vocab_size=2**28)
    assert 256 < found["vocab_size"] < 1000
