import errno
import os
import resource
from contextlib import contextmanager
from unittest import mock

import pytest

import lmkiln
from lmkiln.data.schemas.records import RecordDataset
from lmkiln.files import explaining_writes


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # Python would keep a cut .pyc file.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("arguments", "size"),
    [
        ("prepare DATA --vocab char --out", 20_000),
        ("report MODEL --out", 1000),
        ("export MODEL --out", 1000),
        ("export MODEL --format gguf --out", 1000),
        ("export MODEL --format gguf --out", 100_000),  # Among the tensors, which NumPy writes.
    ],
)
def test_a_failed_write_is_explained_leaves_nothing_and_can_be_repeated(
    command, corpus, trained_once, tmp_path, arguments, size
):
    paths = {"DATA": corpus, "MODEL": trained_once("qwen3", "bpe").path}
    words = [*(paths.get(word, word) for word in arguments.split()), tmp_path / "out"]
    with files_of_at_most(size):
        message = command(*words, status=2).stderr
    assert f"{tmp_path / 'out'}: a file would be larger than `ulimit -f`" in message
    assert "Raise that limit" in message
    assert not list(tmp_path.iterdir())
    command(*words)


def test_an_index_keeps_what_it_had_when_a_write_fails(builds, tmp_path):
    run = lmkiln.pretrain(builds, out=tmp_path / "run", recipe="similarity", steps=1)
    model, index = lmkiln.load(run), tmp_path / "index"
    assert model.index(builds / "clay/O0", index)["functions"] == 24
    with files_of_at_most(2000), pytest.raises(lmkiln.UserError, match="index: a file would be"):
        model.index(builds / "glaze/O0", index)
    counts = model.index([builds / "clay/O0", builds / "glaze/O0"], index)
    assert (counts["unchanged"], counts["added"]) == (24, 60)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (errno.ENOSPC, "the disk is full .* Free some space"),
        (errno.EACCES, "writing is not allowed .* Change its permissions"),
        (errno.EROFS, "its disk is read-only"),
    ],
)
def test_a_cause_is_named_with_the_target_and_not_its_draft(tmp_path, code, message):
    with pytest.raises(lmkiln.UserError, match=f"out: {message}"):  # noqa: SIM117
        with explaining_writes(tmp_path / "out"):
            raise OSError(code, os.strerror(code), str(tmp_path / ".out.1a2b3c4d.tmp/train.bin"))


def test_data_that_cannot_be_read_is_not_taken_for_a_failed_write(tmp_path):
    with pytest.raises(PermissionError), explaining_writes(tmp_path / "out"):
        raise OSError(errno.EACCES, "Permission denied", str(tmp_path / "data.txt"))


@pytest.mark.parametrize("others_vocab", ["char", "words"])
def test_of_two_prepares_that_share_a_folder_the_first_to_finish_keeps_it(
    corpus, tmp_path, monkeypatch, others_vocab
):
    out, write, first = tmp_path / "store", RecordDataset.write_store, {}

    def overtaken(*arguments):
        monkeypatch.undo()
        first.update(lmkiln.prepare(corpus, out=out, vocab=others_vocab))
        write(*arguments)

    monkeypatch.setattr(RecordDataset, "write_store", overtaken)
    if others_vocab == "char":
        assert lmkiln.prepare(corpus, out=out, vocab="char") == first
    else:
        with pytest.raises(lmkiln.UserError, match=r"store: another process .* another --out"):
            lmkiln.prepare(corpus, out=out, vocab="char")
    assert lmkiln.prepare(corpus, out=out, vocab=others_vocab) == first
    assert list(tmp_path.iterdir()) == [out]


def test_the_working_folder_is_filled_and_not_replaced(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lmkiln.prepare(corpus, out=".", vocab="char")
    assert "store.json" in os.listdir()
