"""The loop, on a regression: nothing in it is about text."""

import copy

import pytest
import torch

from lmkiln.config.training import ScheduleSettings
from lmkiln.train.backend import Backend
from lmkiln.train.batches import SeekableBatches
from lmkiln.train.clock import StepClock
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.divergence import DivergenceCheck
from lmkiln.train.loop import Loop, Validation
from lmkiln.train.optim.optimizers import AdamW
from lmkiln.train.optim.updater import Updater
from lmkiln.train.progress import Callback
from lmkiln.train.task import Outputs, Task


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
        return {"tokens": len(batch), "all": len(batch), "positive": int((batch[:, 0] > 0).sum())}

    def forward(self, model, batch, device):
        error = model(batch[:, 1:])[:, 0] - batch[:, 0]
        positive = error[batch[:, 0] > 0]
        return Outputs({"all": error.square().sum(), "positive": positive.abs().sum()})


class Record(Callback):
    def __init__(self):
        self.steps, self.closed = [], False

    def after_step(self, progress):
        self.steps.append(copy.copy(progress))

    def close(self):
        self.closed = True


def make_loop(model, rows, record):
    replica = Replica(model, Backend.choose("cpu", "fp32"))
    optimizer = AdamW(replica.weights, 0.1, (0.9, 0.99), eps=0.1)
    return Loop(
        replica=replica,
        task=TwoTerms(),
        batches=SeekableBatches(Rows(rows), batch_size=10),
        micro_batch=3,
        validation=Validation(TwoTerms(), SeekableBatches(Rows(rows), 10), times=3),
        updater=Updater(replica, [optimizer], clip=0.5),
        lr=0.1,
        schedule=ScheduleSettings(decay=1),
        clock=StepClock(8),
        seed=0,
        divergence=DivergenceCheck(replica),
        callbacks=[record],
    )


def mean_loss(model, rows):
    error = model(rows[:, 1:])[:, 0] - rows[:, 0]
    return error.square().mean() + error[rows[:, 0] > 0].abs().mean()


def test_the_loop_matches_a_plain_one_with_clipping_and_a_schedule():
    rows, model, record = torch.randn(40, 4), torch.nn.Linear(3, 1), Record()
    plain = copy.deepcopy(model)
    loop = make_loop(model, rows, record)
    assert loop.fit() == 0
    assert record.closed
    progress = loop.progress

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
