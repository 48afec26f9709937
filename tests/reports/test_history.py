import math

import pytest

from lmkiln.reports.history import History


@pytest.mark.parametrize("steps", [1, 399, 400, 401, 1600, 2777])
def test_points_stay_few_and_each_is_the_mean_of_its_steps(steps):
    history = History()
    for step in range(1, steps + 1):
        history.add_step({"step": step, "tokens": 9 * step, "seconds": step, "loss": step**0.5})
    assert min(steps, 200) <= len(history.points) <= 400
    ends = [0, *(int(point["step"]) for point in history.points)]
    assert ends[-1] == steps
    for first, point in zip(ends, history.points, strict=False):
        own = range(first + 1, int(point["step"]) + 1)
        assert point["loss"] == pytest.approx(sum(n**0.5 for n in own) / len(own))
        assert point["tokens"] == 9 * own[-1]


def test_a_loss_that_is_not_finite_is_left_out():
    history = History(stride=2)
    for step, loss in enumerate([math.nan, 3.0, 5.0, math.inf], start=1):
        history.add_step({"step": step, "tokens": step, "seconds": step, "loss": loss})
    assert [point["loss"] for point in history.points] == [3.0, 5.0]
