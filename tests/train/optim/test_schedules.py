import itertools
import math
import random

import pytest
import torch
import transformers

from lmkiln.config.training import ScheduleSettings
from lmkiln.train.clock import DeadlineClock, Span
from lmkiln.train.optim.schedules import multiplier
from lmkiln.train.progress import Progress, Timing


def rates(schedule, steps=100):
    """Of a run with 10 steps an epoch and 50 tokens a step."""
    units = {"run": steps, "steps": 1, "epochs": 10, "tokens": 1 / 50}
    return [
        multiplier(schedule, {unit: Span(n / each, (n + 1) / each) for unit, each in units.items()})
        for n in range(steps)
    ]


@pytest.mark.parametrize(
    ("schedule", "name", "options"),
    [
        (ScheduleSettings("linear", "steps", warmup=10), "linear", {}),
        (ScheduleSettings("cosine", "tokens", warmup=500), "cosine", {}),
        (ScheduleSettings("constant", "epochs", warmup=1), "constant_with_warmup", {}),
        (
            ScheduleSettings("cosine", warmup=0.1, floor=0.1),
            "cosine_with_min_lr",
            {"min_lr_rate": 0.1},
        ),
        (
            ScheduleSettings("wsd", warmup=0.1, decay=0.7, floor=0.05),
            "warmup_stable_decay",
            {"num_decay_steps": 70, "decay_type": "linear", "min_lr_ratio": 0.05},
        ),
    ],
)
def test_schedules_are_those_of_transformers_without_a_first_step_at_zero(schedule, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (stock,) = transformers.get_scheduler(name, optimizer, 10, 100, options).lr_lambdas
    warmup = [n / 10 for n in range(1, 11)]
    assert rates(schedule) == pytest.approx(warmup + [stock(n) for n in range(10, 100)])


@pytest.mark.parametrize("name", ["wsd", "cosine", "linear", "constant"])
@pytest.mark.parametrize(("warmup", "decay", "steps"), [(0, 0, 5), (1, 1, 5), (0.5, 1, 1)])
def test_every_step_has_a_learning_rate_at_the_extremes(name, warmup, decay, steps):
    assert all(
        0 < rate <= 1 for rate in rates(ScheduleSettings(name, warmup=warmup, decay=decay), steps)
    )


@pytest.mark.parametrize(
    "seconds",
    [
        lambda step: 0.1,
        lambda step: 25 if step == 0 else 0.1,
        lambda step: 0.05 if step < 400 else 0.3,
        lambda step: random.Random(step).uniform(0.02, 0.3),
    ],
    ids=["even", "compiles first", "slows down", "noisy"],
)
@pytest.mark.parametrize("expected_steps", [20, 50_000])
def test_a_deadline_completes_the_schedule_on_time_at_any_speed(seconds, expected_steps):
    progress, timing, spans = Progress(), Timing(), []
    clock = DeadlineClock(60, expected_steps, 10)
    while progress.done < 1:
        spans.append(clock.next_span(progress, timing))
        timing.recent.append(seconds(progress.step))
        timing.steps += timing.recent[-1]
        progress.step, progress.done = progress.step + 1, spans[-1].end
    assert timing.steps + 10 * timing.pace == pytest.approx(60, abs=0.6)
    assert all(a.start < a.end == b.start for a, b in itertools.pairwise(spans))
    assert multiplier(ScheduleSettings(), {"run": spans[-1]}) < 0.02


def test_mingpts_cosine_goes_by_tokens_and_stays_at_its_floor():
    def expected(n):
        if n < 400:
            return n / 400
        return max(0.1, (1 + math.cos(math.pi * min(1, (n - 400) / 1600))) / 2)

    got = rates(ScheduleSettings("token_cosine", warmup=400, length=2000))
    assert got == pytest.approx([expected(50 * step) for step in range(1, 101)])


def test_uniasms_ramp_changes_once_an_epoch():
    got = rates(ScheduleSettings("ramp", warmup=4, sustain=2, floor=0.25))
    by_epoch = [1, 1.75, 2.5, 3.25, 4, 4, 4, 1 + 3 * 0.8, 1 + 3 * 0.8**2, 1 + 3 * 0.8**3]
    assert [4 * rate for rate in got] == pytest.approx([x for x in by_epoch for _ in range(10)])
