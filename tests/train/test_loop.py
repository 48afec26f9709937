"""The loop, on a regression: nothing in it is about text."""

import copy

import pytest
import torch

from lmkiln import UserError
from lmkiln.train.backend import Backend
from lmkiln.train.batches import Batches
from lmkiln.train.clock import StepClock
from lmkiln.train.config import ScheduleSettings
from lmkiln.train.display import OverfitWarning
from lmkiln.train.loop import Loop, Validation
from lmkiln.train.optimizers import AdamW
from lmkiln.train.progress import Callback, Progress
from lmkiln.train.task import Task


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def batch(self, positions):
        return self.rows[[n % len(self) for n in positions]]


class TwoTerms(Task):
    """Each term has a count of its own."""

    def counts(self, batch):
        return {"all": len(batch), "positive": int((batch[:, 0] > 0).sum())}

    def sums(self, model, batch, device):
        error = model(batch[:, 1:])[:, 0] - batch[:, 0]
        return {"all": error.square().sum(), "positive": error[batch[:, 0] > 0].abs().sum()}

    def tokens(self, loss):
        return loss["all"].items


class Record(Callback):
    def __init__(self):
        self.steps, self.closed = [], False

    def after_step(self, progress):
        self.steps.append(copy.copy(progress))

    def close(self):
        self.closed = True


def make_loop(model, rows, record):
    return Loop(
        model=model,
        task=TwoTerms(),
        batches=Batches(Rows(rows), batch_size=10, micro_batch=3),
        validation=Validation(TwoTerms(), Batches(Rows(rows), 10, 7), passes=3),
        optimizers=[AdamW(list(model.parameters()), 0.1, (0.9, 0.99), eps=0.1)],
        lr=0.1,
        clip=0.5,
        schedule=ScheduleSettings(decay=1),
        clock=StepClock(8),
        backend=Backend.choose("cpu", "fp32"),
        callbacks=[record],
    )


def mean_loss(model, rows):
    error = model(rows[:, 1:])[:, 0] - rows[:, 0]
    return error.square().mean() + error[rows[:, 0] > 0].abs().mean()


def test_the_loop_matches_a_plain_one_with_clipping_and_a_schedule():
    rows, model, record = torch.randn(40, 4), torch.nn.Linear(3, 1), Record()
    plain = copy.deepcopy(model)
    progress = make_loop(model, rows, record).fit()

    optimizer = torch.optim.Adam(plain.parameters(), betas=(0.9, 0.99), eps=0.1)
    for step, seen in enumerate(record.steps):
        optimizer.zero_grad()
        loss = mean_loss(plain, rows[step % 4 * 10 :][:10])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 8)
        optimizer.step()
        assert seen.metrics == pytest.approx(
            {"loss": loss.item(), "gradient_norm": norm.item()}, 1e-4
        )
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert (progress.step, progress.epoch, progress.tokens) == (8, 2, 80)
    assert [seen.step for seen in record.steps if seen.validation] == [3, 6, 8]
    assert progress.validation["loss"] == pytest.approx(mean_loss(plain, rows).item(), rel=1e-5)


def test_a_gradient_that_is_not_finite_stops_the_run_before_it_reaches_a_weight():
    rows, model, record = torch.randn(40, 4), torch.nn.Linear(3, 1), Record()
    rows[15, 2] = torch.inf
    with pytest.raises(UserError, match="Step 2: the gradient is not finite"):
        make_loop(model, rows, record).fit()
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert record.closed


@pytest.mark.parametrize(
    ("train", "validation", "warnings"),
    [
        ([3, 2, 1, 0.5], [3, 2.5, 2.7, 3.0], 1),
        ([3, 2, 1, 0.5], [3, 2.5, 2.51, 2.4], 0),
        ([3, 2, 4, 5], [3, 2.5, 4, 5], 0),
    ],
    ids=["overfits", "noise", "diverges"],
)
def test_overfitting_is_told_from_noise_and_divergence(capsys, train, validation, warnings):
    callback = OverfitWarning()
    for step, (loss, held) in enumerate(zip(train, validation, strict=True)):
        best = min(validation[: step + 1])
        scores = {"metrics": {"loss": loss}, "validation": {"loss": held}, "best": {"loss": best}}
        callback.after_step(Progress(step, best_step=validation.index(best), **scores))
    assert capsys.readouterr().err.count("overfit") == warnings
