"""A run is never mistaken for another, and resumes only from a checkpoint that is all its own."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import lmkiln
from lmkiln import cache
from lmkiln.objectives import recipes
from lmkiln.train.checkpoint.checkpoints import seal

SETTINGS = {"model.width": 16, "model.layers": 1, "train.validations": 2, "train.device": "cpu"}


def train(data, out, **flags):
    defaults = {"steps": 8, "context": 16, "batch_size": 4, "set": SETTINGS, "incremental": False}
    return lmkiln.pretrain(data, out=out, **defaults | flags)


@pytest.fixture(scope="module")
def other_corpus(tmp_path_factory, prose):
    path = tmp_path_factory.mktemp("other") / "loud.txt"
    path.write_text(prose(900, seed=99).upper(), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def finished(tmp_path_factory, corpus):
    return train(corpus, tmp_path_factory.mktemp("finished")).path


@pytest.fixture(scope="module")
def other(tmp_path_factory, other_corpus):
    return train(other_corpus, tmp_path_factory.mktemp("other run")).path


@pytest.fixture
def stopped(finished, tmp_path):
    """At step 4."""
    run = shutil.copytree(finished, tmp_path / "run")
    (run / "summary.json").unlink()
    shutil.rmtree(run / "checkpoints/step-8")
    return run


def reseal(path):
    record = path.with_name("checksums.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {path.name: seal(path)}))


def test_without_its_config_a_run_takes_no_other_data(stopped, other_corpus):
    (stopped / "config.toml").unlink()
    before = {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}
    with pytest.raises(lmkiln.UserError, match=r"has trained weights but no config\.toml"):
        train(other_corpus, stopped)
    assert {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("part", "message"),
    [("checkpoints", "another run, with other data"), ("vocabulary", "not the tokenizer")],
)
def test_a_part_of_another_run_is_refused(stopped, corpus, other, part, message):
    shutil.rmtree(stopped / part)
    shutil.copytree(other / part, stopped / part)
    with pytest.raises(lmkiln.UserError, match=message):
        train(corpus, stopped)


@pytest.mark.parametrize("prefix", ["model.", "optimizer."])
@pytest.mark.parametrize("fault", ["lacks", "holds"])
def test_a_missing_or_unused_tensor_is_named(stopped, corpus, prefix, fault):
    path = stopped / "checkpoints/step-4/rank-0.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    if fault == "lacks":
        name = min(name for name in tensors if name.startswith(prefix))
        del tensors[name]
    else:
        name = f"{prefix}stranger"
        tensors[name] = torch.ones(2)
    save_file(tensors, path)
    reseal(path)
    with pytest.raises(lmkiln.UserError, match=f"{fault} the tensor {name}"):
        train(corpus, stopped)


@pytest.mark.parametrize(("fault", "name"), [("lacks", "metrics"), ("holds", "callback Ema 1")])
def test_a_missing_or_unused_state_is_named(stopped, corpus, fault, name):
    path = stopped / "checkpoints/step-4/state.json"
    state = json.loads(path.read_text())
    parts = state["ranks"][0]["parts"]
    if fault == "lacks":
        del parts[name]
    else:
        parts[name] = parts["metrics"]
    path.write_text(json.dumps(state))
    reseal(path)
    with pytest.raises(lmkiln.UserError, match=f"{fault} the state of {name}"):
        train(corpus, stopped)


def test_a_starting_model_is_known_by_its_weights(corpus, finished, other, tmp_path):
    link, run = tmp_path / "latest", tmp_path / "run"
    link.symlink_to(finished)
    summary = train(corpus, run, from_=link).summary
    link.unlink()
    assert train(corpus, run, from_=link).summary == summary
    link.symlink_to(other)
    with pytest.raises(lmkiln.UserError, match=r"--from .*latest holds other weights"):
        train(corpus, run, from_=link)
    assert train(corpus, run, from_=finished / "model").summary == summary


def test_a_default_that_changes_does_not_stop_a_run(stopped, corpus, finished, monkeypatch):
    read = recipes._read_file
    changed = {"optimizer.name": ("adamw", "a later default")}
    monkeypatch.setattr(recipes, "_read_file", lambda name: read(name) | changed)
    assert train(corpus, stopped).summary["resumed_from"] == 4
    weights = "model/model.safetensors"
    assert (stopped / weights).read_bytes() == (finished / weights).read_bytes()


def test_a_run_goes_on_when_data_is_read_in_a_new_way_and_forgets_its_scores(
    stopped, corpus, other_corpus, column, monkeypatch, capsys
):
    path = stopped / "checkpoints/step-4/state.json"
    state = json.loads(path.read_text())
    state["ranks"][0]["progress"]["best"]["loss"] = 0.001  # As if its split had leaked.
    path.write_text(json.dumps(state))
    reseal(path)
    monkeypatch.setattr(cache, "REVISION", cache.REVISION + 1)
    with pytest.raises(lmkiln.UserError, match="other data"):
        train(other_corpus, stopped)
    summary = train(corpus, stopped).summary
    assert (summary["resumed_from"], summary["best_step"]) == (4, 8)
    assert summary["val_loss"] == column(stopped, "val_loss")[-1]
    train(corpus, stopped, steps=12)
    assert capsys.readouterr().err.count("An earlier lmkiln began this run") == 1
