import csv
import json
import math
import random
import tomllib
from datetime import datetime

import numpy as np
import openpyxl
import pandas
import peft
import pytest
import torch
import transformers
from scipy import stats
from sklearn import metrics

import lmkiln
from lmkiln.reports.history import read_history

QUICK = {"steps": 60, "lr": 3e-3, "batch_size": 16, "set": {"train.validations": 3}}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory, tickets, table):
    return table(
        tmp_path_factory.mktemp("data") / "tickets.csv", [("text", "label"), *tickets(600)]
    )


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, stock_encoder, labelled):
    out = tmp_path_factory.mktemp("classifier") / "run"
    return lmkiln.finetune(stock_encoder(), labelled, out=out, **QUICK)


def pipeline_of(run, **options):
    return transformers.pipeline("text-classification", str(run.path / "model"), **options)


def close(results):
    return [x | {"score": pytest.approx(x["score"], abs=1e-4, rel=1e-4)} for x in results]


@pytest.mark.parametrize("base", ["bert", "roberta", "distilbert", "qwen3", "gpt2", None])
def test_the_pipeline_gives_the_users_labels_with_the_same_scores(
    stock_encoder, trained_once, labelled, tickets, tmp_path, base
):
    if base is None:
        run = lmkiln.pretrain(labelled, recipe="classify", out=tmp_path / "run", steps=80)
    else:
        decoders = {"qwen3": "bpe", "gpt2": "char"}
        model = trained_once(base, decoders[base]).path if base in decoders else stock_encoder(base)
        flags = {"steps": 5} if base in decoders else QUICK
        run = lmkiln.finetune(model, labelled, out=tmp_path / "run", **flags)
    texts, labels = zip(*tickets(30, seed=1), strict=True)
    texts = [*texts, "my [SEP] </s> <|endoftext|> parcel", "refund " * 400]
    found = list(lmkiln.load(run.path).predict(texts))
    assert found == close(pipeline_of(run, batch_size=8)(texts, truncation=True))
    assert {x["label"] for x in found} <= set(labels)
    if base in ("bert", "roberta", "distilbert", None):
        assert sum(x["label"] == y for x, y in zip(found, labels, strict=False)) >= 27


@pytest.mark.parametrize("base", ["bert", "roberta", "qwen3"])
def test_two_texts_are_read_as_the_pipeline_reads_them(
    stock_encoder, trained_once, tickets, tmp_path, base
):
    pairs = zip(tickets(120), tickets(120, seed=1), strict=True)
    rows = [{"premise": x, "hypothesis": y, "label": a == b} for (x, a), (y, b) in pairs]
    model = trained_once("qwen3", "bpe").path if base == "qwen3" else stock_encoder(base)
    run = lmkiln.finetune(model, rows, out=tmp_path / "run", steps=5)
    asked = [{"text": row["premise"], "text_pair": row["hypothesis"]} for row in rows[:9]]
    wanted = pipeline_of(run, batch_size=4)(asked, truncation=True)
    assert list(lmkiln.load(run.path).predict(rows[:9])) == close(wanted)
    assert {x["label"] for x in wanted} <= {"True", "False"}


def test_several_labels(stock_encoder, tickets, table, tmp_path):
    def rows(count, seed):
        pairs = zip(tickets(count, seed), tickets(count, seed + 1), strict=True)
        return [(f"{x} {y}", "|".join(sorted({a, b}))) for (x, a), (y, b) in pairs]

    data = table(tmp_path / "a.csv", [("text", "tags"), *rows(600, 0)])
    run = lmkiln.finetune(stock_encoder(), data, out=tmp_path / "run", **QUICK | {"steps": 120})
    texts, cells = zip(*(new := rows(40, 5)), strict=True)
    found = list((model := lmkiln.load(run.path)).predict(texts))
    for own, scores in zip(found, pipeline_of(run, top_k=None)(list(texts)), strict=True):
        chosen = [x for x in scores if x["score"] > 0.5]
        assert own["label"] == [x["label"] for x in chosen]
        assert own["score"] == pytest.approx([x["score"] for x in chosen], abs=1e-4)
    names = ["Billing", "Delivery", "账户"]
    true = [[name in cell.split("|") for name in names] for cell in cells]
    predicted = [[name in x["label"] for name in names] for x in found]
    scores = model.evaluate(table(tmp_path / "b.csv", [("text", "tags"), *new]))
    assert scores["accuracy"] == metrics.accuracy_score(true, predicted) > 0.7
    assert scores["f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    assert scores["micro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="micro"))


def test_a_number_is_learnt_alike_in_any_unit(stock_encoder, tickets, tmp_path):
    prices = {"Billing": 1.5, "Delivery": 2.25, "账户": 4.75}
    texts, topics = zip(*tickets(30, seed=1), strict=True)
    found = {}
    for unit in 2.0**-12, 3.0**9:
        rows = [{"text": text, "price": unit * prices[topic]} for text, topic in tickets(400)]
        out = tmp_path / str(unit)
        run = lmkiln.finetune(
            stock_encoder(), rows, out=out, label_field="price", **QUICK | {"steps": 100}
        )
        found[unit] = [x["score"] for x in lmkiln.load(out).predict(texts)]
        assert found[unit] == pytest.approx(
            [x["score"] for x in pipeline_of(run)(list(texts))], 1e-4
        )
        errors = [abs(x / unit - prices[y]) for x, y in zip(found[unit], topics, strict=True)]
        assert np.mean(errors) < 0.3
    true = [unit * prices[topic] for topic in topics]
    scores = lmkiln.load(out).evaluate(
        [{"text": x, "price": y} for x, y in zip(texts, true, strict=True)]
    )
    assert scores["spearman"] == pytest.approx(stats.spearmanr(true, found[unit])[0], abs=1e-6)
    assert scores["pearson"] == pytest.approx(stats.pearsonr(true, found[unit])[0], abs=1e-6)


def test_eval_agrees_with_scikit_learn_and_counts_unknown_labels_as_mistakes(
    classifier, tickets, table, tmp_path, command
):
    draw = random.Random(0)
    rows = [
        (x, y if draw.random() < 0.7 else draw.choice(["Billing", "Other"]))
        for x, y in tickets(400, 2)
    ]
    data = table(tmp_path / "test.csv", [("text", "label"), *rows])
    result = command("eval", classifier.path, data, "--json")
    assert "lacks 1 of the data's labels" in result.stderr
    scores, true = json.loads(result.stdout), [label for _, label in rows]
    predicted = [x["label"] for x in lmkiln.load(classifier.path).predict(data)]
    accuracy = metrics.accuracy_score(true, predicted)
    assert scores["accuracy"] == accuracy
    assert scores["accuracy_stderr"] == pytest.approx(
        math.sqrt(accuracy * (1 - accuracy) / 400), 0.25
    )
    assert scores["f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    wanted = metrics.classification_report(true, predicted, output_dict=True, zero_division=0)
    for own in scores["labels"]:
        figures = [own[name] for name in ("precision", "recall", "f1", "rows")]
        assert figures == pytest.approx(list(wanted[own["label"]].values()))
    assert "Delivery" in command("eval", classifier.path, data).stdout


def test_numbers_stand_for_a_models_labels_in_order(classifier, tickets):
    model, rows = lmkiln.load(classifier.path), tickets(50, 3)
    names = ["Billing", "Delivery", "账户"]
    by_name = model.evaluate([{"text": x, "label": y.upper()} for x, y in rows])
    by_number = model.evaluate([{"text": x, "label": names.index(y)} for x, y in rows])
    assert by_number == by_name
    with pytest.raises(lmkiln.UserError, match="none of the model's"):
        model.evaluate([{"text": x, "label": "spam"} for x, _ in rows])


def test_a_new_head_is_fitted_before_the_first_step(stock_encoder, labelled, tmp_path):
    def before(probe):
        settings = {"task.probe": probe, "train.validations": 1}
        flags = {"steps": 4, "batch_size": 64, "set": settings}
        run = lmkiln.finetune(stock_encoder(), labelled, out=tmp_path / str(probe), **flags)
        return run.summary["val_loss_before"]

    assert before(0.0) == pytest.approx(math.log(3))
    assert before(0.7) < 0.9


def test_label_smoothing_keeps_the_scores_of_learnt_texts_from_certainty(classifier, labelled):
    scores = [x["score"] for x in lmkiln.load(classifier.path).predict(labelled)]
    assert np.median(scores) == pytest.approx(0.9 + 0.1 / 3, abs=0.02)


def test_a_classifier_keeps_its_head_for_labels_that_it_has(classifier, tickets, tmp_path):
    rows = [{"text": x, "label": y.lower()} for x, y in tickets(200, 4) if y != "Billing"]
    run = lmkiln.finetune(classifier.path, rows, out=tmp_path / "same", steps=2)
    assert run.summary["val_accuracy_before"] == 1
    assert list(pipeline_of(run).model.config.label2id) == ["Billing", "Delivery", "账户"]
    rows = [row | {"label": f"new {row['label']}"} for row in rows]
    last = sorted((classifier.path / "checkpoints").glob("step-*"))[-1]
    other = lmkiln.finetune(last, rows, out=tmp_path / "other", steps=5)
    assert list(pipeline_of(other).model.config.label2id) == ["new delivery", "new 账户"]
    assert other.summary["val_accuracy_before"] == 1  # From the first one's backbone.


@pytest.mark.parametrize("base", ["bert", "roberta", "distilbert", "qwen3"])
def test_an_adapter_has_the_head_and_peft_reads_it(
    stock_encoder, trained_once, labelled, tmp_path, base
):
    folder = trained_once("qwen3", "bpe").path / "model" if base == "qwen3" else stock_encoder(base)
    run = lmkiln.finetune(
        folder, labelled, out=tmp_path / "run", lora=4, steps=12, set={"task.probe": 0}
    )
    assert run.summary["best_step"]
    auto, text = transformers.AutoModelForSequenceClassification, "where is my parcel"
    inputs = transformers.AutoTokenizer.from_pretrained(run.path / "adapter")(
        text, return_tensors="pt"
    )
    merged = auto.from_pretrained(run.path / "model")(**inputs).logits
    adapted = peft.PeftModel.from_pretrained(
        auto.from_pretrained(folder, num_labels=3), run.path / "adapter"
    )
    torch.testing.assert_close(adapted(**inputs).logits, merged, atol=1e-4, rtol=1e-4)
    (own,) = lmkiln.load(run.path / f"checkpoints/step-{run.summary['best_step']}").predict([text])
    assert own["score"] == pytest.approx(float(merged.detach().softmax(1).max()), abs=1e-4)


def test_the_report_has_the_mistakes_of_the_best_validation(stock_encoder, tickets, tmp_path):
    rows = [{"text": text, "label": label} for text, label in tickets(330)]
    held = [*rows[300:], {"text": "Where is my INVOICE again", "label": "Delivery"}]
    run = lmkiln.finetune(stock_encoder(), rows[:300], val=held, out=tmp_path / "run", **QUICK)
    report = read_history(run.path / "history.json").labels
    predicted = [x["label"] for x in lmkiln.load(run.path).predict(held)]
    wanted = metrics.confusion_matrix([row["label"] for row in held], predicted)
    assert report.confusion == [(*cell, n) for cell, n in np.ndenumerate(wanted) if n]
    assert ("Where is my INVOICE again", "Delivery", "Billing") in [
        (x.text, x.label, x.predicted) for x in report.mistakes
    ]
    assert "INVOICE" not in (run.path / "model/README.md").read_text(encoding="utf-8")


READERS = {
    "csv": lambda path: pandas.read_csv(path, sep=";", dtype={"id": str}, keep_default_na=False),
    "tsv": lambda path: pandas.read_csv(path, sep="\t", dtype={"id": str}, keep_default_na=False),
    "jsonl": lambda path: pandas.read_json(path, lines=True, dtype=False),
    "parquet": pandas.read_parquet,
    "xlsx": lambda path: pandas.read_excel(path, dtype={"id": str}, keep_default_na=False),
}


@pytest.mark.parametrize("suffix", READERS)
def test_predict_writes_the_table_back(classifier, tmp_path, command, suffix):
    texts = ['"my" parcel;\nis wrong', "", "my refund 退款"]
    with (data := tmp_path / "new.csv").open("w", encoding="utf-8", newline="") as stream:
        rows = [("id", "text", "Label"), *((f"00{n}", x, "?") for n, x in enumerate(texts))]
        csv.writer(stream, delimiter=";").writerows(rows)
    command("predict", classifier.path, data, "--out", out := tmp_path / f"out.{suffix}")
    found, wanted = READERS[suffix](out), list(lmkiln.load(classifier.path).predict(data))
    assert list(found) == ["id", "text", "Label", "predicted_label", "predicted_score"]
    assert (list(found.id), list(found.text)) == (["000", "001", "002"], texts)
    assert list(found.predicted_label.fillna("")) == [x["label"] or "" for x in wanted]
    assert float(found.predicted_score[2]) == pytest.approx(wanted[2]["score"])
    assert wanted[1] == {"label": None, "score": None}
    assert (
        "already exists" in command("predict", classifier.path, data, "--out", out, status=2).stderr
    )


def test_a_formula_stays_text_in_a_table(classifier, tmp_path):
    model, rows = lmkiln.load(classifier.path), [{"text": "=1+1", "@note": "-5"}]
    model.predict(rows, out=tmp_path / "a.csv")
    model.predict(rows, out=tmp_path / "a.xlsx")
    header, row = csv.reader((tmp_path / "a.csv").read_text(encoding="utf-8").splitlines())
    assert (header[:2], row[:2]) == (["text", "'@note"], ["'=1+1", "-5"])
    cell = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


def test_predict_takes_lines_and_ranks_labels(classifier, tmp_path, command):
    (tmp_path / "lines.txt").write_text("where is my parcel\n\nmy invoice is wrong\n")
    lines = command("predict", classifier.path, tmp_path / "lines.txt").stdout.splitlines()
    assert [line.split("\t")[0] for line in lines] == ["Delivery", "", "Billing"]
    (found,) = lmkiln.load(classifier.path).predict(["where is my parcel"], top_k=9)
    assert found["top"][0] == {"label": found["label"], "score": found["score"]}
    assert sum(x["score"] for x in found["top"]) == pytest.approx(1)


def test_a_run_goes_on_to_the_end_of_its_decay(classifier):
    assert (
        tomllib.loads((classifier.path / "config.toml").read_text("utf-8"))["train"]["patience"]
        == 0
    )


def test_a_sheet_keeps_its_numbers_and_dates(classifier, tmp_path):
    book, row = openpyxl.Workbook(), ["007", "my parcel is late", 12, -0.5, datetime(2024, 5, 17)]
    for cells in ["id", "text", "count", "price", "day"], row:
        book.active.append(cells)
    book.save(tmp_path / "a.xlsx")
    lmkiln.load(classifier.path).predict(tmp_path / "a.xlsx", out=tmp_path / "b.xlsx")
    assert [cell.value for cell in openpyxl.load_workbook(tmp_path / "b.xlsx").active[2]][:5] == row


def test_one_label_for_all_rows_is_refused(stock_encoder, tickets, tmp_path):
    rows = [{"text": text, "label": "spam"} for text, _ in tickets(60)]
    with pytest.raises(lmkiln.UserError, match="Every row has the label spam"):
        lmkiln.finetune(stock_encoder(), rows, out=tmp_path / "run", steps=2)
    assert not (tmp_path / "run").exists()
