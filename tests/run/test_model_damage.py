import json
import shutil

import pytest

import lmkiln


def truncate(path):
    path.write_bytes(path.read_bytes()[:50])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def run(trained_once, tmp_path):
    return shutil.copytree(trained_once("qwen3", "bpe").path, tmp_path / "run")


@pytest.fixture
def train_again(corpus, run):
    settings = {"model.family": "qwen3"}
    return lambda: lmkiln.pretrain(corpus, out=run, steps=80, vocab="bpe", context=32, set=settings)


@pytest.mark.parametrize(
    ("name", "damage", "has_checksums"),
    [
        ("model.safetensors", truncate, True),
        ("model.safetensors", truncate, False),
        ("model.safetensors", flip_a_bit, True),
        ("config.json", truncate, True),
        ("tokenizer.json", truncate, False),
        ("generation_config.json", lambda path: path.unlink(), True),
    ],
)
def test_a_finished_runs_damaged_model_is_written_again(
    run, train_again, capsys, name, damage, has_checksums
):
    whole = files(run / "model")
    damage(run / "model" / name)
    damaged = files(run / "model")
    if not has_checksums:  # As an earlier version left it.
        (run / "model-checksums.json").unlink()
    train_again()
    assert name in capsys.readouterr().err
    assert files(run / "model") == whole
    assert files(run / "damaged-model") == damaged
    train_again()
    assert "written again" not in capsys.readouterr().err


def test_a_users_edits_of_a_model_stay(run, train_again):
    (run / "model/generation_config.json").write_text(json.dumps({"temperature": 0.5}))
    (run / "model/README.md").write_text("Mine.")
    edited = files(run / "model")
    train_again()
    assert files(run / "model") == edited


def test_only_a_run_with_a_checkpoint_is_advised_to_train_again(run, train_again):
    truncate(run / "model/model.safetensors")
    with pytest.raises(lmkiln.UserError, match="its train command writes it again"):
        lmkiln.load(run)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(lmkiln.UserError, match="There is no checkpoint"):
        train_again()
    with pytest.raises(lmkiln.UserError, match=r"cannot read the weights \(.*\)\.$"):
        lmkiln.load(run)
