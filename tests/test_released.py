"""What an earlier version stored still opens, and what is stored keeps its names."""

import json
import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import lmkiln
from lmkiln.data.store.store import open_store
from lmkiln.objectives.seq2seq.batches import ShuffledRows
from lmkiln.train.checkpoint.checkpoints import seal

RELEASED = Path(__file__).with_name("released")
STATE = "qwen3/checkpoints/step-4/state.json"
# The order in which the release, which grouped pairs by length, would have gone on.
T5_ROWS = [3, 44, 28, 27, 1, 22, 4, 30, 14, 35, 23, 13, 0, 7, 2, 41, 20, 5, 39, 42, 16, 6, 15, 37]
T5_ROWS += [10, 9, 32, 21, 34, 33, 17, 31]


@pytest.fixture(params=sorted(RELEASED.glob("set-*")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "t5", "bert"])
def test_a_stored_run_loads_and_resumes(stored, column, family, capsys, monkeypatch):
    monkeypatch.setattr(ShuffledRows, "rows_at", lambda _, x: np.take(T5_ROWS, x, mode="wrap"))
    expected, is_first = stored[family], "format = 1" in Path(family, "config.toml").read_text()
    for model in (family, f"{family}/checkpoints/step-4"):
        loss = lmkiln.load(model).evaluate(expected["scored"])["loss"]
        assert loss == pytest.approx(expected["loss"], abs=1e-4)
    assert "stopped at 50%" in lmkiln.report(family).read_text(encoding="utf-8")
    tokenizer = {path: path.read_bytes() for path in Path(family, "vocabulary").iterdir()}
    run = lmkiln.pretrain(out=family, **expected["flags"])
    assert run.summary["resumed_from"] == 4
    # A store is read as it was written. Format 1 split files otherwise, which gave other rows.
    same = 4 if is_first and expected["flags"]["data"] != "store" else 8
    assert column(run.path)[:same] == pytest.approx(expected["losses"][:same], abs=1e-3)
    assert column(run.path, "step") == list(range(1, 9))
    assert tokenizer == {path: path.read_bytes() for path in Path(family, "vocabulary").iterdir()}
    longer = lmkiln.pretrain(out=family, **expected["flags"] | {"steps": 10})
    assert (longer.summary["resumed_from"], longer.summary["steps"]) == (8, 10)
    is_reread = is_first or expected["flags"]["data"] != "store"
    assert capsys.readouterr().err.count("An earlier lmkiln began this run") == is_reread


@pytest.mark.parametrize("stored", [RELEASED / "set-1"], indirect=True)
def test_a_run_of_format_1_resumes_without_a_file_that_is_now_passed_over(stored, capsys):
    files, flags = Path("qwen3/data.json"), stored["qwen3"]["flags"]
    key = {"deploy/id_ed25519": f"{'0' * 32} text utf-8 source 0"}
    files.write_text(json.dumps(key | json.loads(files.read_bytes())), encoding="utf-8")
    with pytest.raises(lmkiln.UserError, match=r"other data: rows\.txt is new"):
        lmkiln.pretrain(out="qwen3", **flags | {"data": ["text.txt", "rows.txt"]})
    assert lmkiln.pretrain(out="qwen3", **flags).summary["resumed_from"] == 4
    assert "without 1 of its files" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["causal", "seq2seq", "similarity"])
def test_a_stored_token_store_of_version_2_opens_whole_and_trains(recipe, tmp_path):
    folder = RELEASED / "stores-2" / recipe
    expected = json.loads((folder.parent / "expected.json").read_bytes())[recipe]
    assert columns_of(folder) == expected
    tiny = {"model.layers": 1, "model.width": 8, "model.heads": 2}
    run = lmkiln.pretrain(folder, out=tmp_path, recipe=recipe, steps=2, batch_size=4, set=tiny)
    assert run.summary["steps"] == 2


def columns_of(folder):
    """A checksum of each column's values, by split."""
    return {
        name: [zlib.crc32(x.ids[:].astype("<i8")) for x in (split, *split.columns.values())]
        for name, split in open_store(folder).splits.items()
    }


def test_a_stored_index_is_searched_and_grows(stored):
    model = lmkiln.load("bert")
    model.index("builds/kiln/O1", "index")
    for found in model.search("builds/clay/O1", "index", top_k=16):
        assert len(found["top"]) == 16
        assert (found["top"][0]["name"], found["top"][0]["score"]) == (
            found["name"],
            pytest.approx(1, abs=1e-5),
        )


@pytest.mark.parametrize(
    ("path", "use"),
    [
        ("qwen3/config.toml", lambda x: lmkiln.pretrain(out="qwen3", **x["qwen3"]["flags"])),
        (STATE, lambda x: lmkiln.pretrain(out="qwen3", **x["qwen3"]["flags"])),
        (STATE, lambda _: lmkiln.load("qwen3/checkpoints/step-4")),
        ("qwen3/model/config.json", lambda _: lmkiln.load("qwen3")),
        ("qwen3/history.json", lambda _: lmkiln.report("qwen3")),
        ("store/store.json", lambda _: lmkiln.pretrain("store", out="new", steps=1)),
        ("index/index.json", lambda _: lmkiln.load("bert").index("builds/kiln/O1", "index")),
    ],
)
def test_a_later_format_is_refused(stored, path, use):
    text = Path(path).read_text(encoding="utf-8")
    later, changes = re.subn(r'((?:format|lmkiln_index)"? ?[:=] ?)\d+', r"\g<1>99", text, count=1)
    assert changes == 1
    Path(path).write_text(later, encoding="utf-8")
    if (record := Path(path).with_name("checksums.json")).exists():
        sums = json.loads(record.read_bytes()) | {Path(path).name: seal(Path(path))}
        record.write_text(json.dumps(sums), encoding="utf-8")
    with pytest.raises(lmkiln.UserError, match="Upgrade lmkiln"):
        use(stored)


def stored_names(checkpoint):
    """The shape of each tensor by its name, and the path of each key in state.json."""

    def keys(value, path):
        if isinstance(value, dict) and list(value) == ["dict"]:  # How a part's state is packed.
            value = dict(value["dict"])
        if isinstance(value, dict):
            for key, item in value.items():
                yield f"{path}/{key}"
                yield from keys(item, f"{path}/{key}")
        elif isinstance(value, list):
            for item in value:
                yield from keys(item, path)

    tensors = load_file(checkpoint / "rank-0.safetensors")
    return {
        "files": {path.name for path in checkpoint.iterdir()},
        "tensors": {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()},
        "state": set(keys(json.loads((checkpoint / "state.json").read_bytes()), "")),
    }


@pytest.mark.parametrize("stored", [RELEASED / "set-2"], indirect=True)
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "t5", "bert"])
def test_a_new_checkpoint_has_the_names_of_a_released_one(stored, family):
    run = lmkiln.pretrain(out="new", **stored[family]["flags"])
    released = stored_names(Path(family, "checkpoints/step-4"))
    assert "/ranks/parts/updater/loss_scale" in released["state"]
    assert stored_names(run.path / "checkpoints/step-4") == released


LATER = pytest.mark.parametrize("stored", [RELEASED / "runs-2"], indirect=True, ids=["runs-2"])


@LATER
@pytest.mark.parametrize(
    "name", ["sft", "grown", "dpo", "features", "network", "recommend", "mlm", "classify", "embed"]
)
def test_a_stored_run_of_a_later_objective_loads_and_resumes(stored, column, name):
    flags, scored, scores, losses = stored["runs"][name].values()
    found = lmkiln.load(name, model=flags.get("model")).evaluate(scored)
    numbers = {key: value for key, value in scores.items() if isinstance(value, float)}
    assert {key: found[key] for key in numbers} == pytest.approx(numbers, rel=1e-3, abs=1e-4)
    assert "stopped at 50%" in lmkiln.report(name).read_text(encoding="utf-8")
    run = lmkiln.pretrain(out=name, **flags)
    assert run.summary["resumed_from"] == 4
    assert column(run.path) == pytest.approx(losses, abs=1e-3)


@LATER
def test_a_stored_sweep_store_of_labels_and_index_of_passages_open(stored):
    (row,) = lmkiln.sweep(out="sweep", **stored["sweep"]["flags"])
    assert row["mean"] == stored["sweep"]["mean"]
    run = lmkiln.pretrain("store", recipe="classify", out="new", steps=2)
    assert {x["label"] for x in lmkiln.load(run.path).predict("labelled.csv")} <= {"False", "True"}
    lines = Path("more.txt").read_text(encoding="utf-8").splitlines()
    (found,) = lmkiln.load("embed").search([{"text": "jug"}], "index", top_k=1000)
    assert {hit["line"] for hit in found["top"]} == set(range(1, len(lines) + 1))
    assert all(hit["text"] in lines[hit["line"] - 1] for hit in found["top"])
