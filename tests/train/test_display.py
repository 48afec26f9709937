import pytest

from lmkiln.train.display import OverfitWarning
from lmkiln.train.progress import Progress


@pytest.mark.parametrize(
    ("train", "validation", "epoch", "warnings"),
    [
        ([3, 2, 1, 0.5], [3, 2.5, 2.7, 3.0], 2, 1),
        ([3, 2, 1, 0.5], [3, 2.5, 2.7, 3.0], 0.9, 0),
        ([3, 2, 1, 0.5], [3, 2.5, 2.51, 2.4], 2, 0),
        ([3, 2, 4, 5], [3, 2.5, 4, 5], 2, 0),
    ],
    ids=["overfits", "first epoch", "noise", "diverges"],
)
def test_overfitting_is_told_from_noise_and_divergence(capsys, train, validation, epoch, warnings):
    callback = OverfitWarning()
    for step, (loss, held) in enumerate(zip(train, validation, strict=True)):
        best = min(validation[: step + 1])
        scores = {"metrics": {"loss": loss}, "validation": {"loss": held}, "best": {"loss": best}}
        callback.after_step(Progress(step, epoch=epoch, best_step=validation.index(best), **scores))
    assert capsys.readouterr().err.count("overfit") == warnings
