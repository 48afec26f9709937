"""What a run leaves in `model/`, says in its summary, and sends to a tracker."""

import json
import math
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lmkiln

SETTINGS = {"model.width": 16, "model.layers": 1, "train.device": "cpu"}


def train(data, out, overrides=None, **flags):
    settings = SETTINGS | (overrides or {})
    flags |= {"context": 16, "batch_size": 4, "incremental": False}
    return lmkiln.pretrain(data, out=out, set=settings, **flags)


def weights(folder):
    return {name: x.tolist() for name, x in load_file(folder / "model/model.safetensors").items()}


@pytest.fixture(scope="module")
def base(tmp_path_factory, corpus):
    return train(corpus, tmp_path_factory.mktemp("base"), steps=120)


def test_the_starting_weights_stay_when_training_makes_them_worse(base, corpus, tmp_path, capsys):
    run = train(corpus, tmp_path / "run", from_=base.path, lr=0.5, steps=4)
    assert run.summary["best_step"] == 0
    assert run.summary["val_loss"] == run.summary["val_loss_before"]
    assert run.summary["val_loss"] == pytest.approx(base.summary["val_loss"], abs=1e-5)
    assert weights(run.path) == weights(base.path)
    assert "did not improve on the starting weights" in capsys.readouterr().err


def test_the_model_is_the_best_under_any_of_its_budgets(corpus, clock, column, tmp_path):
    """Each budget goes back to before the decay, and the slow last one gets little further."""
    run = tmp_path / "run"
    first = train(corpus, run, minutes=0.02).summary
    second = train(corpus, run, steps=80).summary
    best = weights(run)
    assert second["val_loss"] < first["val_loss"]
    clock.step_seconds = 1
    third = train(corpus, run, minutes=0.15).summary
    assert min(column(run, "val_loss")) > second["val_loss"]
    assert (third["val_loss"], third["best_step"]) == (second["val_loss"], second["best_step"])
    assert third["best_of_shorter_budget"]
    assert weights(run) == best
    clock.step_seconds = 0.08
    fourth = train(corpus, run, steps=160).summary
    assert fourth["val_loss"] == min(column(run, "val_loss")) < second["val_loss"]
    assert weights(run) != best
    assert not list(run.glob("checkpoints/earlier-*"))


@pytest.mark.parametrize("step_seconds", [4, 17])
def test_steps_far_slower_than_planned_use_the_minutes_and_end_the_schedule(
    corpus, clock, column, tmp_path, step_seconds
):
    clock.step_seconds = step_seconds
    summary = train(corpus, tmp_path / "run", minutes=1.5).summary
    assert abs(clock.now - 90) <= step_seconds
    # The schedule falls over 70% of the run, so this is where a run planned in steps would end.
    last_fraction = 1 / summary["steps"] / 0.7
    settings = json.loads((tmp_path / "run/history.json").read_text())["settings"]
    peak = tomllib.loads(settings)["optimizer"]["lr"]
    assert column(tmp_path / "run", "lr")[-1] <= 1.001 * last_fraction * peak


def test_a_slow_validation_of_the_starting_weights_leaves_a_quarter_for_training(
    base, corpus, clock, tmp_path
):
    clock.step_seconds, clock.validation_seconds = 0.5, 13
    summary = train(corpus, tmp_path / "run", from_=base.path, minutes=0.2).summary
    assert summary["steps"] == 12 / 4 / 0.5


def test_a_diverged_run_fails_each_time_and_has_no_summary(corpus, tmp_path, capsys):
    for _ in range(2):
        with pytest.raises(lmkiln.UserError, match="The run diverged"):
            train(corpus, tmp_path / "run", lr=1000, steps=6)
    assert "Try: lmkiln" not in capsys.readouterr().err
    assert not (tmp_path / "run/summary.json").exists()
    assert json.loads((tmp_path / "run/history.json").read_text())["status"] == "diverged"


def fit_with_bad_steps(out, is_bad):
    class Spoiler(lmkiln.Callback):
        factor = 1.0

        def after_step(self, progress):
            self.factor = math.nan if is_bad(progress.step) else 1.0

    def loss(output, target):
        return spoiler.factor * torch.nn.functional.mse_loss(output, target)

    spoiler, data = Spoiler(), [(torch.randn(3), torch.randn(1)) for _ in range(8)]
    config = lmkiln.TrainConfig(out=out, steps=20, batch_size=8, set={"train.device": "cpu"})
    model = torch.nn.Linear(3, 1)
    return lmkiln.Trainer(model, data, None, config, loss=loss, callbacks=[spoiler]).fit()


def test_skipped_steps_are_counted_in_the_summary_and_the_report(tmp_path):
    assert fit_with_bad_steps(tmp_path, lambda step: step in (3, 4, 11))["skipped_steps"] == 3
    assert "<dt>Skipped steps</dt><dd>3</dd>" in (tmp_path / "report.html").read_text()


def test_a_run_that_skips_most_steps_fails(tmp_path):
    with pytest.raises(lmkiln.UserError, match="16 of its 20 steps were NaN or infinite"):
        fit_with_bad_steps(tmp_path, lambda step: step % 5)


def test_a_sampled_validation_is_told_from_a_whole_one(
    base, corpus, prose, clock, tmp_path, capsys
):
    (held := tmp_path / "held.txt").write_text(prose(5000, seed=77).upper(), encoding="utf-8")
    run = train(corpus, tmp_path / "run", minutes=0.002, val=held)
    assert run.summary["val_sampled"]
    assert f"on a sample of {run.summary['val_tokens']:,} tokens" in capsys.readouterr().err
    assert not base.summary["val_sampled"]


def test_wandb_gets_no_path_or_name_or_text(tmp_path, process):
    data, words = tmp_path / "diaries-of-ada.txt", tmp_path / "private-words.txt"
    data.write_text("zanzibar quixotic " * 3000)
    words.write_text("zanzibar\nquixotic\n")
    env = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    flags = ["--steps=8", "--context=16", "--set=train.wandb=kiln", "--set=data.held_out=0"]
    shown = process("train", data, "--out", tmp_path / "run", "--vocab", words, *flags, env=env)
    (folder,) = tmp_path.glob("run/wandb/offline-run-*")
    uploads = [*folder.glob("*.wandb"), *filter(Path.is_file, folder.glob("files/**/*"))]
    sent = b"".join(path.read_bytes() for path in uploads).decode(errors="replace")
    assert "gradient_norm" in sent
    assert "zanzibar" in shown.stderr or "quixotic" in shown.stderr
    places = [str(tmp_path), sys.prefix, str(Path(lmkiln.__file__).parent), str(Path.cwd())]
    for secret in [*places, data.stem, words.stem, "zanzibar", "quixotic"]:
        assert secret not in sent
