"""Stores that were prepared apart."""

import json

import numpy as np
import pytest

import lmkiln
from lmkiln.data.store.parts import open_parts, seen_by
from lmkiln.data.store.store import open_store
from lmkiln.tokenizer.load import saved_tokenizer


@pytest.fixture
def prepare(tmp_path, prose, trained_once):
    """Three files, each by itself and then all together."""

    def run(record, **flags):
        files = [tmp_path / f"{number}.jsonl" for number in range(3)]
        for number, path in enumerate(files):
            records = (record(prose(9, 100 * number + n), n) for n in range(40))
            path.write_text("".join(json.dumps(x) + "\n" for x in records))
        flags["vocab"] = trained_once("qwen3", "bpe").path
        parts = [tmp_path / "parts" / path.stem for path in files]
        for data, out in [*zip(files, parts, strict=True), (files, tmp_path / "whole")]:
            lmkiln.prepare(data, out=out, **flags)
        return parts, tmp_path / "whole"

    return run


def document(text, _):
    return {"text": text}


@pytest.mark.parametrize(
    ("record", "recipe", "settings"),
    [
        (document, "causal", {}),
        (document, "causal", {"data.pack": False}),
        (lambda text, n: {"prompt": text, "completion": text[:n] + "."}, "seq2seq", {}),
        (lambda text, n: {"prompt": text, "completion": text[:n] + "."}, "sft", {}),
    ],
)
def test_together_they_hold_what_one_store_of_all_would(prepare, record, recipe, settings):
    parts, whole = prepare(record, recipe=recipe, set=settings | {"data.held_out": 0})
    ours = open_parts(parts, saved_tokenizer(parts[0])).splits["train"]
    one = open_store(whole).splits["train"]
    for found, expected in zip(*([x, *x.columns.values()] for x in (ours, one)), strict=True):
        positions = np.random.default_rng(0).permutation(len(expected.ids))
        assert np.array_equal(found.ids[:], expected.ids[:])
        assert np.array_equal(found.ids.take(positions), expected.ids.take(positions))
        assert np.array_equal(found.ends, expected.ends)
        assert (found.documents, found.bytes) == (expected.documents, expected.bytes)


def test_train_takes_them_by_name_by_glob_or_by_their_folder(prepare, command, tmp_path):
    parts, _ = prepare(document)
    stores = list(map(open_store, parts))
    flags = "--out", tmp_path / "run", "--epochs", 1, "--context", 16, "--json"
    summary = json.loads(command("train", *parts, *flags).stdout)
    assert summary["tokens"] >= sum(len(x.splits["train"]) for x in stores)
    assert summary["val_tokens"] == sum(len(x.splits["validation"]) for x in stores)
    for data in (tmp_path / "parts", tmp_path / "parts/*"):
        assert "already finished" in command("train", data, *flags).stderr
    command("train", *parts[:2], *flags, status=2)
    seen = seen_by(open_parts(parts, stores[0].tokenizer)).array
    assert all(np.isin(seen_by(store).array, seen).all() for store in stores)


def test_parts_that_do_not_belong_together_are_refused(prepare, tmp_path):
    (first, *_), _ = prepare(document)
    cases = {
        "Prepare it again, with --vocab": (1, {"vocab": "char"}),
        "packing": (1, {"vocab": first, "set": {"data.pack": False}}),
        "the same data": (0, {"vocab": first}),
    }
    for number, (message, (file, flags)) in enumerate(cases.items()):
        lmkiln.prepare(tmp_path / f"{file}.jsonl", out=tmp_path / f"other-{number}", **flags)
        with pytest.raises(lmkiln.UserError, match=message):
            lmkiln.pretrain([first, tmp_path / f"other-{number}"], out=tmp_path / "run", steps=1)
    with pytest.raises(lmkiln.UserError, match="a token store"):
        lmkiln.pretrain([first, tmp_path / "1.jsonl"], out=tmp_path / "run", steps=1)
