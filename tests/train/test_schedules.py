import itertools
import random

import pytest
import torch
import transformers

from lmkiln.train.clock import DeadlineClock, StepClock
from lmkiln.train.config import ScheduleSettings
from lmkiln.train.progress import Progress
from lmkiln.train.schedules import multiplier


def rates(schedule, steps=100):
    return [multiplier(schedule, StepClock(steps).next_span(Progress(n))) for n in range(steps)]


@pytest.mark.parametrize(
    ("schedule", "name", "options"),
    [
        (ScheduleSettings("cosine", 0.1, floor=0.1), "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        (
            ScheduleSettings("wsd", 0.1, decay=0.7, floor=0.05),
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


@pytest.mark.parametrize("name", ["wsd", "cosine"])
@pytest.mark.parametrize(("warmup", "decay", "steps"), [(0, 0, 5), (1, 1, 5), (0.5, 1, 1)])
def test_every_step_has_a_rate_at_the_extremes(name, warmup, decay, steps):
    assert all(0 < rate <= 1 for rate in rates(ScheduleSettings(name, warmup, decay), steps))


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
    progress, spans = Progress(), []
    clock = DeadlineClock(60, expected_steps, 10, now=lambda: sum(progress.step_seconds))
    while progress.done < 1:
        spans.append(clock.next_span(progress))
        progress.step_seconds.append(seconds(progress.step))
        progress.step, progress.done = progress.step + 1, spans[-1].end
    assert sum(progress.step_seconds) + 10 * progress.pace == pytest.approx(60, abs=0.6)
    assert all(a.start < a.end == b.start for a, b in itertools.pairwise(spans))
    assert multiplier(ScheduleSettings(), spans[-1]) < 0.02
