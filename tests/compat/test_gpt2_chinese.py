"""The Chinese GPT-2's scripts, against what the originals wrote."""

import io
import json
import math
import pickle
import shutil
import tomllib
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tfrecord.reader import tfrecord_iterator, tfrecord_loader
from transformers import AutoModelForCausalLM

import lmkiln
from lmkiln.compat import gpt2_chinese
from lmkiln.compat.gpt2_folder import ScriptFolder
from lmkiln.compat.gpt2_sampling import script_device
from lmkiln.config.recipe import Recipe
from lmkiln.models.decoder import Decoder
from lmkiln.models.table import config_from_hf
from lmkiln.objectives.recipes import read_recipe
from lmkiln.readers.formats.tfrecord import write_tfrecord


@pytest.fixture(scope="module")
def expected(reference):
    return json.loads((reference / "gpt2/expected.json").read_text())


@pytest.fixture(scope="module")
def small(tmp_path_factory, prose):
    """A vocabulary that the reference model has rows for, and records of 32 of its ids."""
    folder, model = tmp_path_factory.mktemp("small"), io.BytesIO()
    texts = [prose(1 + n % 3, n) for n in range(40)]
    lines = iter([f"丨{text}丨" for text in texts])
    SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=50, minloglevel=2
    )
    (folder / "ch.model").write_bytes(model.getvalue())
    (folder / "news.txt").write_text("".join(json.dumps([text, "label"]) + "\n" for text in texts))
    paths = {"spm_model_path": folder / "ch.model", "raw_data_path": folder / "news.txt"}
    gpt2_chinese.prepare(**paths, save_tfrecord_path=folder, n_ctx=32)
    return folder


def records(path):
    return [row["ids"].tolist() for row in tfrecord_loader(str(path), None)]


def test_preparing_the_news_writes_each_id_once_in_the_records_that_tensorflow_wrote(
    command, shared_data, reference, expected, tmp_path, monkeypatch
):
    spm, news = (shared_data / "gpt2_chinese" / name for name in ("ch.model", "news.txt"))
    flags = ["--spm_model_path", spm, "--raw_data_path", news, "--epochs=2"]
    monkeypatch.chdir(tmp_path)
    command("compat", "gpt2-prepare", *flags)
    path = tmp_path / "data/tokenized/tokenized.tfrecord"
    rows = records(path)
    first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    assert first != second
    assert sorted(first) == sorted(second)
    assert {len(row) for row in rows} == {512}

    written = [int(x) for row in first for x in np.trim_zeros(row, "b")]
    assert len(written) == sum(expected["news"]["tokens_per_line"]) == 21_558
    lines = news.read_text(encoding="utf-8").splitlines()
    articles = SentencePieceProcessor(str(spm)).encode([f"丨{json.loads(x)[0]}丨" for x in lines])
    text = "".join(map(chr, written))
    assert all("".join(map(chr, ids)) in text for ids in articles)

    # All but the original's last window of a long article, which overlapped the one before.
    paths = path, reference / "gpt2/news.tfrecord"
    ours, theirs = ({bytes(record) for record in tfrecord_iterator(str(x))} for x in paths)
    assert len(theirs - ours) == sum(len(ids) > 512 for ids in articles)


def test_an_unknown_piece_at_the_end_of_a_row_is_not_taken_for_padding(small, tmp_path):
    text = "The potter Ω fired a Ω blue jug"
    ids = SentencePieceProcessor(str(small / "ch.model")).encode(f"丨{text}丨")
    (tmp_path / "news.txt").write_text(json.dumps([text]))
    paths = {"spm_model_path": small / "ch.model", "raw_data_path": tmp_path / "news.txt"}
    gpt2_chinese.prepare(**paths, save_tfrecord_path=tmp_path, n_ctx=ids.index(0) + 1)
    rows = records(tmp_path / "tokenized.tfrecord")
    assert [x for row in rows for x in np.trim_zeros(row, "b")] == ids


def test_trailing_zeros_of_the_original_records_are_no_targets(reference, expected, tmp_path):
    result = lmkiln.prepare(reference / "gpt2/news.tfrecord", out=tmp_path, recipe="gpt2-chinese")
    lengths = expected["news"]["tokens_per_line"]
    assert result["tokens"] == sum(n - 1 if n < 512 else 511 * -(-n // 512) for n in lengths)


@pytest.mark.parametrize("prefix", ["tfgpt2lm_head_model", "tfgp_t2lm_head_model"])
def test_keras_weights_give_the_original_logits(reference, expected, logits, tmp_path, prefix):
    folder = tmp_path / "keras"
    shutil.copytree(reference / "gpt2", folder, copy_function=shutil.copyfile)
    with h5py.File(folder / "tf_model.h5", "r+") as file:
        group = file["transformer"]
        group.move("tfgpt2lm_head_model", prefix)
        names = [
            name.replace("tfgpt2lm_head_model", prefix) for name in group.attrs["weight_names"]
        ]
        group.attrs["weight_names"] = names
    ids, original = torch.tensor(expected["input_ids"]), torch.tensor(expected["logits"])
    stock = AutoModelForCausalLM.from_pretrained(lmkiln.export(folder, out=tmp_path / "hf"))
    torch.testing.assert_close(stock(ids).logits, original, atol=3e-5, rtol=0)
    torch.testing.assert_close(logits(lmkiln.load(folder)._model, ids), original, atol=3e-5, rtol=0)
    (tmp_path / "ids.json").write_text(json.dumps(expected["input_ids"]))
    scores = lmkiln.load(folder).evaluate(tmp_path / "ids.json", set={"data.padding": "none"})
    assert scores["loss"] == pytest.approx(expected["cross_entropy"], abs=3e-5)


def test_the_recipe_is_the_original_model(shared_data):
    original = json.loads((shared_data / "gpt2_chinese/model_config_small.json").read_text())
    ours = config_from_hf(read_recipe("gpt2-chinese", {}, {}).model.config, "the recipe")
    assert ours == config_from_hf(original, "the original")


def test_a_step_has_the_cross_entropy_of_the_rows_without_their_padding(
    reference, small, tmp_path, column
):
    rows = [row["ids"] for row in tfrecord_loader(str(small / "tokenized.tfrecord"), None)]
    options = {"from_": reference / "gpt2", "context": 32, "batch_size": len(rows), "dropout": 0}
    run = lmkiln.pretrain(
        small / "tokenized.tfrecord",
        out=tmp_path / "run",
        recipe="gpt2-chinese",
        steps=1,
        precision="fp32",
        **options,
    )
    stock = AutoModelForCausalLM.from_pretrained(
        lmkiln.export(reference / "gpt2", out=tmp_path / "hf")
    )
    ids = torch.stack([torch.tensor(row) for row in rows])
    padding = ids.flip(1).cumsum(1).flip(1) == 0
    assert padding.any()
    loss = stock(ids, labels=ids.masked_fill(padding, -100)).loss.item()
    assert column(run.path) == [pytest.approx(loss, abs=1e-5)]


def test_the_scripts_train_then_generate(
    command, reference, small, tmp_path, column, capsys, monkeypatch
):
    flags = {"n_ctx": 32, "batch_size": 8, "lr": 0.03, "epochs": 2, "steps_per_epoch": 30}
    flags |= {"model_config": reference / "gpt2/config.json", "tfrecord_path": small / "*.tfrecord"}
    monkeypatch.chdir(tmp_path)
    command("compat", "gpt2-train", *(f"--{k}={v}" for k, v in flags.items()))
    model = tmp_path / "model"
    losses, rates = column(model), column(model, "lr")
    assert (len(losses), rates[0], rates[5], rates[-1]) == pytest.approx((60, 0.005, 0.03, 1e-6))
    assert losses[-1] < math.log(50) < losses[0]  # Of a uniform guess among the pieces.
    assert any((tmp_path / "tensorboard_summary").glob("events.*"))
    assert tomllib.loads((model / "config.toml").read_text())["optimizer"]["name"] == "radam"

    # Past the context, and with the mended penalty, which is that of transformers.
    pieces, stock = (
        SentencePieceProcessor(str(small / "ch.model")),
        AutoModelForCausalLM.from_pretrained(model),
    )
    ids = pieces.encode("丨The")
    for _ in range(30):
        logits = stock(torch.tensor([ids[-9:]])).logits[0, -1, :50].detach()
        logits[ids] = torch.where(logits[ids] < 0, logits[ids] * 1.1, logits[ids] / 1.1)
        ids.append(3 + int(logits[3:].argmax()))
    paths = {"model_path": model, "spm_model_path": small / "ch.model"}
    gpt2_chinese.generate(**paths, prefix="丨The", length=30, topk=1, n_ctx=10, samples=2)
    assert capsys.readouterr().out == 2 * f"{pieces.decode(ids)}\n"


def test_training_where_the_original_left_a_model_overwrites_nothing(
    tmp_path, monkeypatch, command, column
):
    monkeypatch.chdir(tmp_path)
    model = Path("model")
    model.mkdir()
    config = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_head": 2, "n_layer": 1}
    (model / "config.json").write_text(json.dumps(config))
    (model / "tf_model.h5").write_bytes(b"the original's weights")
    with open("records.tfrecord", "wb") as stream:
        write_tfrecord(stream, [{"ids": np.arange(1, 9)}] * 4)
    flags = {"n_ctx": 8, "steps_per_epoch": 4, "lr": 0.1, "tfrecord_path": "records.tfrecord"}

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = files()
    gpt2_chinese.train(**flags, model_config=model / "config.json")
    assert before.items() < files().items()

    before = files()
    gpt2_chinese.train(**flags, pretrained_model="model/")
    assert column(model / "run-2")[0] < column(model / "run-1")[0] - 0.1
    (model / "run-2/summary.json").unlink()  # As if it had been stopped.
    gpt2_chinese.train(**flags, pretrained_model="model/")
    assert not (model / "run-3").exists()
    gpt2_chinese.train(**flags, pretrained_model="model/")
    assert before.items() < files().items()
    assert "run-3" in command("compat", "gpt2-generate", "--prefix=1", "--length=2").stderr


def test_errors_name_the_scripts_own_flags(reference, small):
    paths = {"model_path": reference / "gpt2", "spm_model_path": small / "ch.model"}
    with pytest.raises(lmkiln.UserError, match=r"^--topk: expected"):
        gpt2_chinese.generate(**paths, topk=-1)
    with pytest.raises(lmkiln.UserError, match=r"^--save_interval: expected"):
        gpt2_chinese.train(save_interval=0)


def test_a_topp_outside_its_range_filters_nothing(reference, small, capsys):
    paths = {"model_path": reference / "gpt2", "spm_model_path": small / "ch.model"}
    for topp in (1.0, 0.0, -1.0, 1.5):
        gpt2_chinese.generate(**paths, topp=topp, topk=0, length=8, samples=1, seed=0)
    assert len(set(capsys.readouterr().out.splitlines())) == 1


def test_the_scripts_folder_reaches_other_ranks_whole():
    folder = pickle.loads(pickle.dumps(ScriptFolder(Path("my model"), writer_dir=Path("logs"))))
    assert (folder.model, folder.tensorboard) == (Path("my model"), Path("logs"))
    assert folder.try_command(Recipe()) == "compat gpt2-generate --model_path 'my model'"


@pytest.mark.parametrize(
    ("name", "found"), [("0", "cuda:0"), ("1,0", "cuda:1"), ("cuda:1", "cuda:1"), ("cpu", "cpu")]
)
def test_a_device_is_named_as_in_the_original_or_as_in_pytorch(monkeypatch, name, found):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert script_device(name) == torch.device(found)


def test_generation_runs_on_the_device_that_is_named(reference, small, device, monkeypatch):
    used, forward = set(), Decoder.forward

    def watched(model, batch, cache):
        used.add(batch.ids.device.type)
        return forward(model, batch, cache)

    monkeypatch.setattr(Decoder, "forward", watched)
    paths = {"model_path": reference / "gpt2", "spm_model_path": small / "ch.model"}
    gpt2_chinese.generate(**paths, device=device.type, length=2, samples=1)
    assert used == {device.type}
    for name in ("cuda:99", "99", "tpu"):
        with pytest.raises(lmkiln.UserError, match=f"^--device {name}: "):
            gpt2_chinese.generate(**paths, device=name)
