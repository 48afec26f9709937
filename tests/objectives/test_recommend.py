import json
import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import lmkiln
from lmkiln.data.store.store import Tokens
from lmkiln.errors import UserError
from lmkiln.objectives.recommend.batches import ShuffledWindows

CONTEXT = 8


@pytest.fixture(scope="module")
def run(events, tmp_path_factory):
    out = tmp_path_factory.mktemp("recommend") / "run"
    return lmkiln.pretrain(events, out=out, steps=60, context=CONTEXT, precision="fp32")


@pytest.fixture(scope="module")
def table(events):
    return pd.read_csv(events, dtype=str).sort_values("time")


@pytest.fixture(scope="module")
def stock(run):
    """The probability of each item after a history, by `transformers`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(run.path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")

    @torch.no_grad()
    def odds(history):
        ids = tokenizer.convert_tokens_to_ids([tokenizer.bos_token, *history])[-CONTEXT:]
        found = model(torch.tensor([ids])).logits[0, -1].softmax(0)
        return {x: found[n].item() for x, n in tokenizer.vocab.items() if x.startswith("item")}

    return odds


def test_each_user_gets_what_transformers_ranks_first_among_new_items(
    run, events, table, stock, command
):
    lines = command("predict", run.path, events, "--top-k", 10, "--exclude-input", "--json").stdout
    results = {x["user"]: x["top"] for x in map(json.loads, lines.splitlines())}
    histories = table.groupby("user")["item"].agg(list)
    assert list(results) == list(histories.index)
    for user, history in histories[:25].items():
        odds = Counter({x: p for x, p in stock(history).items() if x not in history})
        assert {x["word"]: x["score"] for x in results[user]} == pytest.approx(
            dict(odds.most_common(10)), rel=1e-3
        )
    assert command("predict", run.path, events).stdout.split("\n")[0].count("\t") == 10


def test_it_learns_the_order_of_an_unsorted_table_and_shows_the_baseline(run):
    assert run.summary["val_hit@10"] > 0.8 > 0.4 > run.summary["val_popular_hit@10"]


def test_eval_on_the_training_table_scores_only_what_was_held_out(run, events, command):
    scores = lmkiln.load(run.path).evaluate(events)
    assert (scores["users"], scores["trained_fraction"]) == (30, 0)
    for name in ("loss", "hit@10", "ndcg@10"):
        assert scores[name] == pytest.approx(run.summary[f"val_{name}"], rel=1e-4)
    assert "most popular" in command("eval", run.path, events).stdout


def test_trained_events_are_recognised_in_an_export_that_has_dropped_old_ones(run, table):
    scores = lmkiln.load(run.path).evaluate(table.groupby("user").tail(2))
    assert scores["users"] == 30


def test_fields_that_were_named_for_training_are_read_again(table, tmp_path):
    visits = table.rename(columns={"user": "visit", "item": "kind"}).assign(user="x", item="y")
    trained = lmkiln.pretrain(visits, out=tmp_path, steps=1, user_field="visit", item_field="kind")
    model = lmkiln.load(trained.path)
    assert list(model.predict(visits)) == list(model.predict(table))
    assert model.evaluate(visits) == model.evaluate(table)
    assert [x["user"] for x in model.predict(visits, user_field="user")] == ["x"]


@pytest.mark.parametrize("exclude_input", [False, True])
def test_the_scores_are_those_of_ranking_by_hand(run, table, stock, exclude_input):
    new = table[table["user"] < "040"].assign(user=lambda x: "new " + x["user"])
    new.iloc[-1, 1] = "unheard of"
    histories = new.groupby("user")["item"].agg(list)
    popularity = Counter(x for history in histories for x in history[:-1])
    listed = (run.path / "model/words.txt").read_text().split("\n")[3:-1]
    popular = {x: popularity[x] - n / 100 for n, x in enumerate(listed)}
    draw, expected = np.random.default_rng(0), Counter()
    for *history, target in histories:
        for prefix, odds in {"": stock(history), "popular_": popular}.items():
            if target not in odds:
                continue
            own = history if exclude_input else []
            rank = sum(odds[x] > odds[target] for x in odds if x not in own)
            is_hit = rank < 10 and target not in own
            others = [odds[x] for x in odds if x not in (*history, target)]
            sampled = (draw.choice(others, (2000, 100)) >= odds[target]).sum(1)
            expected[f"{prefix}hit@10"] += is_hit / 40
            expected[f"{prefix}ndcg@10"] += is_hit / math.log2(rank + 2) / 40
            expected[f"{prefix}sampled_hit@10"] += (sampled < 10).mean() / 40
    scores = lmkiln.load(run.path).evaluate(new, exclude_input=exclude_input)
    assert (scores["users"], scores["unknown_targets"]) == (40, 1)
    for name, value in expected.items():
        assert scores[name] == pytest.approx(value, abs=0.003 if "sampled" in name else 1e-9)


def test_the_histories_of_a_test_file_are_in_the_training_file_beside_it(run, table, tmp_path):
    table.to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "test.csv").write_text("user,item,time\n000,item 1,2030-01-01\n")
    assert lmkiln.load(run.path).evaluate(tmp_path)["users"] == 30 + 1


def test_a_user_with_only_unknown_items_still_gets_a_ranking(run, stock):
    (found,) = lmkiln.load(run.path).predict([{"user": 5, "item": "?", "time": 1}], top_k=999)
    assert found["user"] == 5
    assert {x["word"]: x["score"] for x in found["top"]} == pytest.approx(stock([]), rel=1e-3)


@pytest.mark.parametrize("history", [[], ["item 3", "item 4"]])
def test_one_history_needs_no_table(run, stock, history):
    top = lmkiln.load(run.path).recommend([*history, 77], top_k=5, exclude_input=True)
    odds = Counter({x: p for x, p in stock(history).items() if x not in history})
    assert {x["word"]: x["score"] for x in top} == pytest.approx(
        dict(odds.most_common(5)), rel=1e-3
    )


def test_new_items_are_appended_when_a_model_is_continued(run, table, tmp_path):
    later = pd.DataFrame({"user": ["001", "002"], "item": "novelty", "time": "2030-01-01"})
    grown = lmkiln.pretrain(pd.concat([table, later]), out=tmp_path, from_=run.path, steps=2)
    old, new = ((x.path / "model/words.txt").read_text() for x in (run, grown))
    assert new == old + "novelty\n"


def test_records_of_an_input_and_an_output_get_the_baseline_too(tmp_path):
    rows = [{"input": f"1000#{1001 + n % 40}#{1001 + n % 7}", "output": "1000"} for n in range(200)]
    histories = {"task.truncation": "keep_last"}
    run = lmkiln.pretrain(rows, recipe="seq2seq", out=tmp_path, steps=1, set=histories)
    rows = [{"input": "1000#1002", "output": "1000"}, {"input": "1000#1001", "output": "1039"}]
    scores = lmkiln.load(run.path).evaluate(rows)
    assert scores["popular_hit@10"] == scores["popular_ndcg@10"] == 0.5
    assert lmkiln.load(run.path).evaluate(rows, exclude_input=True)["popular_hit@10"] == 0


def test_sparse_embeddings_learn_too(events, tmp_path):
    run = lmkiln.pretrain(events, out=tmp_path, steps=60, set={"tables.sparse": True})
    assert run.summary["val_hit@10"] > 0.8


def test_a_model_of_text_is_not_continued_on_events(events, trained_once, tmp_path):
    with pytest.raises(UserError, match="reads text, not items"):
        lmkiln.finetune(trained_once("qwen3", "bpe").path, events, out=tmp_path / "run")


def test_an_epoch_has_every_item_as_a_target_once_after_its_own_predecessor():
    ends = np.cumsum([2, 5, 6, 13, 9])
    windows = ShuffledWindows(Tokens(np.arange(ends[-1]), 5, 0, 0, ends), context=4, seed=0)
    inputs, targets = windows.batch(range(len(windows)))
    assert sorted(targets.tolist()) == sorted(set(range(1, ends[-1])) - set(ends))
    assert (inputs.ids + 1 == targets).all()
    assert inputs.lengths.max() == 4
