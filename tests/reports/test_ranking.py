import csv
from pathlib import Path

import pytest

from lmkiln.reports import tables
from lmkiln.reports.comparison import Basis
from lmkiln.reports.history import History
from lmkiln.reports.ranking import Group, Member, Ranking, label_of


def group(losses, tokenizer=None, **settings):
    histories = (
        History(status="finished", best={"loss": x, "bits_per_byte": 9 - x}) for x in losses
    )
    members = [Member(Path("run"), history, Basis(tokenizer=tokenizer)) for history in histories]
    return Group(label_of(settings), settings, members)


@pytest.mark.parametrize(("seeds", "critical"), [(2, 4.303), (3, 2.776), (6, 2.228)])
def test_a_lead_is_beyond_the_noise_from_students_critical_value_on(seeds, critical):
    losses = [1 + n / 100 for n in range(seeds)]
    error = (2 * seeds * (seeds + 1) / 12 / seeds) ** 0.5 / 100
    for factor in (0.999, 1.001):
        worse = [x + factor * critical * error for x in losses]
        winner, _ = Ranking([group(worse, lr=2), group(losses, lr=1)]).rows()
        assert winner["p_value"] == pytest.approx(0.05, abs=0.001)
        assert winner["beyond_noise"] == (factor > 1)


@pytest.mark.parametrize(("best", "edge"), [(0, []), (0.1, []), (0.2, ["dropout"])])
def test_only_a_side_that_could_be_widened_is_an_edge(best, edge):
    groups = [group([1 + abs(x - best)], dropout=x, tied=True) for x in (0, 0.1, 0.2)]
    assert Ranking(groups).rows()[0]["at_edge"] == edge


def test_runs_that_paused_at_one_rung_are_ranked_by_their_scores():
    def paused(done, loss):
        history = History(status="stopped", done=done, best={"loss": loss})
        return Group("", {}, [Member(Path("run"), history, Basis())])

    groups = [paused(0.26, 3), paused(0.25, 2), paused(0.13, 1), paused(0.5, 4)]
    assert [row["mean"] for row in Ranking(groups).rows()] == [4, 2, 3, 1]


def test_other_tokenizers_are_ranked_by_bits_per_byte():
    rows = Ranking([group([1], "a", vocab="char"), group([3], "b", vocab="bpe")]).rows()
    assert [(row["settings"]["vocab"], row["mean"]) for row in rows] == [("bpe", 6), ("char", 8)]


def test_classifiers_are_ranked_by_their_brier_score_whatever_their_tokenizers():
    def classifier(loss, brier, tokenizer):
        history = History(status="finished", best={"loss": loss, "brier": brier})
        return Group("", {}, [Member(Path("run"), history, Basis(tokenizer=tokenizer))])

    rows = Ranking([classifier(0.3, 0.12, "a"), classifier(0.4, 0.1, "b")]).rows()
    assert [(row["metric"], row["mean"]) for row in rows] == [("brier", 0.1), ("brier", 0.12)]


def test_a_settings_text_stays_text():
    rows = Ranking([group([1], separator="=1|<b>"), group([2], separator="\x1b[2J")]).rows()
    assert list(csv.reader(tables.as_csv(rows).splitlines()))[1][1] == "'=1|<b>"
    assert r"=1\|\<b\>" in tables.as_markdown(rows, [])
    assert "\x1b" not in tables.as_text(rows)
