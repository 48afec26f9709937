import pytest

from lmkiln.train.display import OverfitWarning, ProgressDisplay
from lmkiln.train.progress import Progress, Timing


@pytest.mark.parametrize(
    ("train", "validation", "epoch", "warnings"),
    [
        ([3, 2, 1, 0.5], [3, 2.5, 2.7, 3.0], 2, 1),
        ([3, 2, 1, 0.5], [3, 2.5, 2.7, 3.0], 0.9, 0),
        ([3, 2, 1, 0.5], [3, 2.5, 2.51, 2.4], 2, 0),
        ([3, 2, 1, 0.5], [2.5, 2.7, 2.6, 2.4], 2, 0),
        ([3, 2, 1, 0.5], [2.5, 2.7, 2.8, 2.4], 2, 1),
        ([3, 2, 1, 0.5], [3, 2.5, 2.7, 2.4], 2, 0),
        ([3, 2, 1, 0.5], [3, 2.5, 2.4, 2.45], 2, 1),
        ([3, 2, 4, 5], [3, 2.5, 4, 5], 2, 0),
    ],
    ids=[
        "overfits",
        "first epoch",
        "noise",
        "wanders",
        "lasts",
        "recovers",
        "at the end",
        "diverges",
    ],
)
@pytest.mark.parametrize("metric", ["loss", "brier"])
def test_overfitting_is_told_from_noise_and_divergence(
    capsys, train, validation, epoch, warnings, metric
):
    callback = OverfitWarning(metric=metric)
    for step, (loss, held) in enumerate(zip(train, validation, strict=True)):
        best = min(validation[: step + 1])
        scores = {"metrics": {"loss": loss}, "validation": {"loss": held}, "best": {"loss": best}}
        place = {"done": step / 3, "epoch": epoch, "best_step": validation.index(best)}
        callback.after_step(Progress(step, **place, **scores))
    assert capsys.readouterr().err.count("overfit") == warnings * (metric == "loss")


def test_the_speed_shown_is_that_of_several_steps(capsys):
    display, tokens = ProgressDisplay(Timing(recent=[9.0, 0.5, 0.5]), None, 0), 0
    for step in range(1, 12):
        tokens += 1900 if step % 2 else 100
        display.after_step(Progress(step, step / 11, tokens=tokens, metrics={"loss": 1.0}))
    assert " 2,000 tokens/s  0:00:00 left" in capsys.readouterr().err


@pytest.mark.parametrize(("deadline", "left"), [(0, "0:00:04"), (120, "0:01:30")])
def test_the_time_left_is_by_the_pace_or_by_the_deadline(capsys, monkeypatch, deadline, left):
    monkeypatch.setattr("lmkiln.train.display._LINE_SECONDS", 0)
    display = ProgressDisplay(Timing(startup=30, recent=[9.0, 0.5]), None, deadline)
    for step in (1, 2):
        display.after_step(Progress(step, step / 10, metrics={"loss": 1.0}))
    assert f"{left} left" in capsys.readouterr().err


def test_the_pace_counts_slow_steps_but_hardly_a_stall():
    assert Timing(recent=[50, 1, 1, 4]).pace == 2
    assert Timing(recent=[50, 1, 1, 3600]).pace == 2
