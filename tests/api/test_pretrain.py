import csv
import json
import math
import random
import tomllib
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import lmkiln

SMALL = {"model.layers": 2, "model.width": 32}


def metrics(run):
    with (run.path / "metrics.csv").open() as stream:
        return list(csv.DictReader(stream))


def weights(run):
    return (run.path / "model/model.safetensors").read_bytes()


def stock(run):
    folder = run.path / "model"
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def test_the_loss_starts_at_chance_and_falls(trained):
    rows, chance = metrics(trained), math.log(len(stock(trained)[1]))
    assert float(rows[0]["loss"]) == pytest.approx(chance, abs=0.1)
    assert trained.summary["val_loss"] < chance / 4


def test_the_logs_and_the_summary_agree(trained):
    rows, summary = metrics(trained), json.loads((trained.path / "summary.json").read_text())
    assert summary == trained.summary
    assert list(rows[0])[:6] == ["step", "epoch", "tokens", "lr", "loss", "val_loss"]
    assert [int(row["step"]) for row in rows] == list(range(1, 81))
    assert (summary["steps"], summary["tokens"]) == (80, int(rows[-1]["tokens"]))
    assert summary["parameters"] == stock(trained)[0].num_parameters()
    assert summary["resumed_from"] is None
    assert 0 < summary["step_seconds"] < summary["train_seconds"]
    assert summary["peak_memory_bytes"] > 16 * summary["parameters"]

    validations = {int(row["step"]): float(row["val_loss"]) for row in rows if row["val_loss"]}
    assert validations[summary["best_step"]] == min(validations.values()) == summary["val_loss"]
    board = EventAccumulator(str(trained.path / "tensorboard")).Reload()
    assert {e.step: e.value for e in board.Scalars("val_loss")} == pytest.approx(validations)
    assert board.Scalars("loss")[-1].step == 80


def test_eval_scores_every_token_once_as_transformers_does(trained, prose, tmp_path):
    # Backwards, since the grammar is so small that most of its lines were trained on.
    texts = [prose(7, seed=1000)[::-1], prose(12, seed=1001)[::-1]]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, texts)))
    model, tokenizer = stock(trained)
    end = [tokenizer.eos_token_id]
    documents = [torch.tensor(end + tokenizer(text).input_ids + end) for text in texts]
    nats = sum(
        torch.nn.functional.cross_entropy(model(x[None]).logits[0], y, reduction="sum").item()
        for ids in documents
        for x, y in zip(ids[:-1].split(32), ids[1:].split(32), strict=True)
    )
    size, tokens = len("".join(texts).encode()), sum(len(ids) - 1 for ids in documents)
    expected = {"loss": nats / tokens, "bits_per_byte": nats / math.log(2) / size}
    expected |= {"tokens": tokens, "bytes": size, "documents": 2, "context": 32}
    expected |= {"unknown_tokens": 0, "trained_fraction": 0}
    found = lmkiln.load(trained).evaluate(tmp_path / "a.jsonl")
    assert found.pop("perplexity") == pytest.approx(math.exp(found["loss"]))
    assert all(found.pop(f"{key}_stderr") > 0 for key in ("loss", "perplexity", "bits_per_byte"))
    assert found == pytest.approx(expected, rel=1e-5)


def test_greedy_text_is_that_of_transformers(trained):
    model, tokenizer = stock(trained)
    ids = model.generate(**tokenizer("The potter", return_tensors="pt"), max_new_tokens=20)
    ours = lmkiln.load(trained.path / "model").generate("The potter", max_tokens=20, temperature=0)
    assert ours == tokenizer.decode(ids[0], skip_special_tokens=True)


def test_a_seed_repeats_a_text(trained):
    model = lmkiln.load(trained)
    texts = [model.generate("A", max_tokens=60, temperature=1.2, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_a_run_repeats_to_the_bit_from_its_flags_or_from_its_config(corpus, tmp_path):
    flags = {
        "steps": 12,
        "context": 16,
        "batch_size": 8,
        "dropout": 0.1,
        "set": SMALL | {"train.device": "cpu", "train.validations": 2},
    }
    first = lmkiln.pretrain(corpus, out=tmp_path / "first", **flags)
    again = lmkiln.pretrain(corpus, out=tmp_path / "again", **flags)
    from_config = lmkiln.pretrain(
        corpus, out=tmp_path / "config", recipe=first.path / "config.toml"
    )
    other = lmkiln.pretrain(corpus, out=tmp_path / "other", seed=1, **flags)
    assert weights(first) == weights(again) == weights(from_config) != weights(other)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_accumulation_does_not_change_the_losses(corpus, tmp_path, optimizer):
    losses = []
    for rows in (12, 5):
        overrides = SMALL | {"train.micro_batch": rows, "optimizer.name": optimizer}
        overrides["train.validations"] = 1
        flags = {"steps": 25, "batch_size": 12, "precision": "fp32", "set": overrides}
        run = lmkiln.pretrain(corpus, out=tmp_path / str(rows), context=16, **flags)
        losses.append([float(row["loss"]) for row in metrics(run)])
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert losses[0][-1] < losses[0][0] - 0.5


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_half_precision_follows_fp32(corpus, tmp_path, device, family, half):
    overrides = {"model.family": family, "model.width": 32, "train.device": device.type}
    overrides["train.validations"] = 1
    flags = {"steps": 15, "context": 16, "batch_size": 8, "set": overrides}
    wide, narrow = (
        lmkiln.pretrain(corpus, out=tmp_path / precision, precision=precision, **flags)
        for precision in ("fp32", half)
    )
    assert weights(wide) != weights(narrow)
    assert narrow.summary["val_loss"] == pytest.approx(wide.summary["val_loss"], rel=0.02)


def test_overfitting_is_announced_and_the_best_weights_are_kept(tmp_path, capsys):
    for name, seed in [("train.txt", 0), ("val.txt", 1)]:
        (tmp_path / name).write_text("".join(random.Random(seed).choices("abcdefgh ", k=500)))
    flags = {"steps": 80, "vocab": "char", "precision": "fp32", "set": {"train.validations": 10}}
    run = lmkiln.pretrain(tmp_path, val=tmp_path / "val.txt", out=tmp_path / "run", **flags)
    shown = capsys.readouterr().err
    assert shown.count("starting to overfit") == 1
    assert "1 file(s) of --val are left out of the data" in shown
    assert run.summary["val_loss"] < float(metrics(run)[-1]["val_loss"])
    kept = lmkiln.load(run).evaluate(tmp_path / "val.txt")
    assert kept["loss"] == pytest.approx(run.summary["val_loss"], rel=1e-5)


def test_without_validation_the_last_weights_are_kept(corpus, tmp_path):
    settings = SMALL | {"data.held_out": 0}
    run = lmkiln.pretrain(corpus, out=tmp_path / "a/b", steps=20, context=16, set=settings)
    assert run.summary["val_loss"] is None
    assert lmkiln.load(run).evaluate(corpus)["loss"] < float(metrics(run)[10]["loss"])


def test_a_config_file_keeps_its_rows_and_positions(corpus, tmp_path):
    config = GPT2Config(vocab_size=700, n_positions=128, n_embd=24, n_layer=1, n_head=2)
    config.to_json_file(tmp_path / "config.json")
    flags = {"steps": 2, "context": 16, "model_config": tmp_path / "config.json"}
    run = lmkiln.pretrain(corpus, out=tmp_path / "run", **flags)
    assert run.summary["parameters"] == AutoModelForCausalLM.from_config(config).num_parameters()
    resolved = tomllib.loads((run.path / "config.toml").read_text())
    assert run.summary["tokens"] == 2 * 16 * resolved["train"]["batch_size"]
    assert stock(run)[0].config.resid_pdrop == 0.1


def test_a_budget_in_minutes_completes_its_schedule_on_time(corpus, clock, tmp_path):
    rows = metrics(lmkiln.pretrain(corpus, out=tmp_path / "run", minutes=0.1, set=SMALL))
    assert clock.now == pytest.approx(6, abs=0.1)
    lrs = [float(row["lr"]) for row in rows]
    assert lrs[-1] < 0.2 * max(lrs)
    assert rows[-1]["val_loss"]


def test_tiny_shakespeare_reaches_nanogpts_loss_in_a_fifth_of_its_tokens(
    shared_data, tmp_path, logits
):
    text = (shared_data / "english/tinyshakespeare.txt").read_text()
    cut = int(0.9 * len(text))
    (tmp_path / "train.txt").write_text(text[:cut])
    (tmp_path / "val.txt").write_text(text[cut:])
    flags = {"val": tmp_path / "val.txt", "vocab": "char", "context": 64, "tokens": 307_200}
    run = lmkiln.pretrain(tmp_path / "train.txt", out=tmp_path / "run", **flags)
    assert run.summary["tokens"] == 307_200
    assert run.summary["val_loss"] <= 1.88

    model, tokenizer = stock(run)
    ours = lmkiln.load(run, device="cpu")
    ids = tokenizer(text[cut : cut + 64], return_tensors="pt").input_ids
    assert ids[0].tolist() == ours._tokenizer.encode(text[cut : cut + 64])
    torch.testing.assert_close(logits(ours._model, ids), model(ids).logits, atol=1e-4, rtol=0)


def test_a_run_that_diverges_ends_with_advice(corpus, tmp_path):
    with pytest.raises(lmkiln.UserError, match="lower learning rate"):
        lmkiln.pretrain(corpus, out=tmp_path, steps=12, lr=1e30, precision="fp32")


def test_table_decay_shrinks_a_row_that_no_step_reads(corpus, tmp_path):
    rows = []
    for decay in (0, 0.1):
        settings = {"optimizer.table_decay": decay, "data.held_out": 0, "schedule.warmup": 0}
        settings["schedule.name"] = "constant"
        run = lmkiln.pretrain(
            corpus, out=tmp_path / f"{decay}", steps=3, vocab="char", set=settings
        )
        table = load_file(run.path / "model/model.safetensors")["model.embed_tokens.weight"]
        rows.append(table[1])  # Padding.
    torch.testing.assert_close(rows[1], 0.9**3 * rows[0])


def test_a_stream_is_the_text_in_pieces(trained):
    model, options = lmkiln.load(trained), {"max_tokens": 5, "temperature": 0}
    pieces = list(stream := model.stream("The potter", **options))
    assert (pieces[0], stream.tokens) == ("The potter", 5)
    assert "".join(pieces) == model.generate("The potter", **options)
    with pytest.raises(TypeError, match="max_tokens"):
        model.stream(max_token=5)


def test_bf16_writes_and_scores_nearly_as_fp32_does(trained, corpus):
    exact, rough = (lmkiln.load(trained, precision=name) for name in ("fp32", "bf16"))
    texts = [x.generate("The old miller carr", max_tokens=3, temperature=0) for x in (exact, rough)]
    assert texts[0] == texts[1]
    assert 0 < abs(rough.evaluate(corpus)["loss"] - exact.evaluate(corpus)["loss"]) < 0.01


def test_a_setting_without_effect_is_warned_of(corpus, capsys):
    lmkiln.plan(corpus, minutes=1, set={"task.noise": 0.3, "model.decoder_layers": 2})
    said = " ".join(capsys.readouterr().err.split())
    assert "task.noise has no effect on the task causal" in said
    assert "model.decoder_layers has no effect on a qwen3" in said


def test_another_tokenizer_than_the_models_own_is_warned_of(trained_once, capsys):
    run, other = trained_once("qwen3", "bpe"), trained_once("gpt2", "char")
    lmkiln.load(run, vocab=run.path / "model")
    assert "own tokenizer" not in capsys.readouterr().err
    lmkiln.load(run, vocab=other.path / "model")
    assert "own tokenizer" in capsys.readouterr().err


def test_minutes_end_at_the_limit_of_epochs_with_the_schedule_complete(
    corpus, tmp_path, column, capsys
):
    few = tmp_path / "few.jsonl"
    few.write_text("".join(corpus.read_text().splitlines(keepends=True)[:15]))
    settings = {"model.layers": 1, "model.width": 16, "train.validations": 3}
    flags = {"context": 64, "batch_size": 32, "set": settings}
    train = partial(lmkiln.pretrain, few, out=tmp_path / "run", **flags)
    summary = train(minutes=30).summary
    assert summary["reached_epoch_limit"]
    assert 59 < summary["epochs"] <= 60
    assert column(tmp_path / "run", "lr")[-1] < 0.05 * max(column(tmp_path / "run", "lr"))
    assert "more would only overfit" in capsys.readouterr().err
    assert train(minutes=60).summary == summary
    assert "more minutes add nothing" in capsys.readouterr().err
    assert train(steps=summary["steps"] + 5).summary["steps"] == summary["steps"] + 5
