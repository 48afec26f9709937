import itertools
import json
import os
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from playwright.sync_api import sync_playwright

import lmkiln
from lmkiln.reports.charts import Line, chart

MARKUP = "</pre><img src=x onerror=alert(1)><script>alert(2)</script>&amp;"


@pytest.fixture(scope="module")
def browser(program):
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as driver:
        chromium = program("chromium")
        yield driver.chromium.launch(
            executable_path=chromium, args=quiet, chromium_sandbox=not is_root
        )


@pytest.fixture
def open_on_phone(browser):
    """Afterwards, it checks that the page fitted the screen and fetched nothing."""
    page, requests = browser.new_page(viewport={"width": 360, "height": 740}, is_mobile=True), []
    page.on("request", lambda request: requests.append(request.url))
    yield lambda path: page.goto(path.as_uri()) and page
    assert requests == [page.url]
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.close()


def charts(page):
    return [chart.get_attribute("aria-label") for chart in page.locator("svg").all()]


def colours(page, title):
    lines = page.locator(f'svg[aria-label="{title}"]').first.locator("polyline").all()
    return len({line.get_attribute("stroke") for line in lines})


def tiles(page):
    return page.locator(".tiles dt").all_inner_texts()


def test_a_runs_page_has_its_curves_samples_and_data(trained, open_on_phone, column):
    page = open_on_phone(trained.path / "report.html")
    assert charts(page)[:4] == ["Loss", "Bits per byte", "Learning rate", "Tokens a second"]
    dots = page.locator("svg").first.locator("circle title").all_text_contents()
    assert [float(dot.split()[0]) for dot in dots] == pytest.approx(
        column(trained.path, "val_loss"), rel=1e-3
    )
    assert page.locator("section h3").all_inner_texts() == [f"Step {n}" for n in (20, 40, 60, 80)]
    text = page.inner_text("body")
    for expected in ("finished", f"{trained.summary['val_loss']:.4f}", "stories.jsonl"):
        assert expected in text


def test_text_from_the_corpus_and_names_stay_text(open_on_phone, tmp_path):
    (data := tmp_path / "&lt;b.txt").write_text((MARKUP + "\x1b" + "w" * 70 + "\x1b") * 200)
    options = {"vocab": "words", "separator": "\x1b", "context": 8, "steps": 8}
    options["set"] = {"data.held_out": 0}  # It is one line over and over, which cannot be split.
    run = lmkiln.pretrain(data, out=tmp_path / "&amp;", **options)
    page = open_on_phone(run.path / "report.html")
    assert rf"\x1b{MARKUP}" in page.locator("section pre").last.inner_text()
    assert page.locator("img, script").count() == 0
    assert page.title() == "&amp;"
    assert "&lt;b.txt" in page.inner_text("body")


def test_runs_of_other_objectives_share_no_chart_of_scores(
    trained, builds, command, open_on_phone, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    flags = {"recipe": "similarity", "steps": 4, "set": {"model.layers": 1, "model.width": 32}}
    other = lmkiln.pretrain(builds, out=tmp_path / "run", **flags)
    command("report", trained.path, other.path)
    page = open_on_phone(tmp_path / "report.html")
    assert {"Recall@1", "Recall@5", "Bits per byte"} <= set(charts(page))
    assert "similarity loss" not in page.locator("body").inner_text().lower()  # It is the loss.
    assert "Loss" not in charts(page)
    assert (colours(page, "Bits per byte"), colours(page, "Learning rate")) == (1, 2)
    assert "different objectives" in page.inner_text("body")
    assert str(other.path) in page.inner_text("body")  # Both are named "run".


def test_runs_with_other_tokenizers_are_compared_by_bits_per_byte_alone(
    trained_once, open_on_phone, tmp_path
):
    runs = [trained_once("qwen3", "bpe"), trained_once("gpt2", "char")]
    page = open_on_phone(lmkiln.report(runs, out=tmp_path / "both.html"))
    assert charts(page) == ["Bits per byte", "Learning rate", "Gradient norm"]
    assert colours(page, "Bits per byte") == 2
    assert "tokens" not in page.locator("svg text").all_text_contents()
    assert tiles(page) == ["Validation bits per byte", "Steps", "Time"] * 2
    text = page.inner_text("body")
    for run in runs:
        assert f"{run.summary['val_bits_per_byte']:.4f}" in text
        assert f"{run.summary['val_loss']:.4f}" not in text
    assert "cannot be ranked" not in text


def test_runs_are_ranked_only_on_the_same_validation_data(prose, open_on_phone, tmp_path):
    for seed, name in enumerate("abcd"):
        (tmp_path / f"{name}.txt").write_text(prose(100, seed), encoding="utf-8")

    def train(data, val, vocab="char"):
        options = {"val": tmp_path / f"{val}.txt", "vocab": vocab, "steps": 2, "context": 8}
        return lmkiln.pretrain(tmp_path / f"{data}.txt", out=tmp_path / (data + val), **options)

    first = train("a", "c")
    tokenizer = first.path / "vocabulary"
    first, same, other = train("d", "c", tokenizer), train("b", "c", tokenizer), train("a", "d")
    notice = "different data (dc and bc; ad), so their scores cannot be ranked"
    assert notice in lmkiln.report([first, same, other], out=tmp_path / "3.html").read_text("utf-8")
    page = open_on_phone(lmkiln.report([first, same], out=tmp_path / "2.html"))
    assert page.locator(".notice").count() == 0
    assert charts(page)[:2] == ["Bits per byte", "Loss"]
    assert tiles(page)[:2] == ["Validation bits per byte", "Validation loss"]
    assert colours(page, "Loss") == 2


def test_released_runs_are_compared_in_a_shared_unit(open_on_phone, tmp_path):
    runs = [Path(__file__).parents[1] / "released/set-1" / name for name in ("qwen3", "gpt2")]
    page = open_on_phone(lmkiln.report(runs, out=tmp_path / "both.html"))
    assert colours(page, "Bits per byte") == 2
    assert "Loss" not in charts(page)


def test_the_page_is_kept_current_and_a_resumed_run_keeps_its_past(tmp_path, monkeypatch):
    monkeypatch.setattr("lmkiln.run.reporter._INTERVAL_SECONDS", 0)
    monkeypatch.setattr("lmkiln.run.reporter._WAIT_FACTOR", 0)
    pages, data = [], [(torch.ones(2) * n, torch.ones(1)) for n in range(8)]

    class Reader(lmkiln.Callback):
        def after_step(self, progress):
            pages.append((tmp_path / "report.html").read_text(encoding="utf-8"))
            if len(pages) == 6:
                raise KeyboardInterrupt

    def fit():
        torch.manual_seed(0)
        config = lmkiln.TrainConfig(out=tmp_path, steps=10, batch_size=2, save_every=4)
        options = {"loss": torch.nn.MSELoss(), "callbacks": [Reader()]}
        lmkiln.Trainer(torch.nn.Linear(2, 1), data, data, config, **options).fit()

    with pytest.raises(KeyboardInterrupt):
        fit()
    assert "running at 30%" in pages[2]
    assert "refresh" in pages[2]
    assert "stopped at 60%" in (tmp_path / "report.html").read_text(encoding="utf-8")
    fit()
    history = json.loads((tmp_path / "history.json").read_text())
    assert [point["step"] for point in history["points"]] == list(range(1, 11))
    assert "refresh" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_report_replaces_only_a_report(trained, tmp_path):
    (tmp_path / "thesis.html").write_text("years")
    with pytest.raises(lmkiln.UserError, match="is not a report"):
        lmkiln.report(trained, out=tmp_path / "thesis.html")
    with pytest.raises(lmkiln.UserError, match="not a run folder"):
        lmkiln.report([trained, tmp_path])
    run = shutil.copytree(trained, tmp_path / "run")
    assert lmkiln.report(run) == run / "report.html"
    (run / "history.json").write_text('{"points": 3}')
    with pytest.raises(lmkiln.UserError, match="damaged"):
        lmkiln.report(run)


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems allow no such name.")
def test_an_svg_file_gets_the_charts_and_other_types_are_refused(trained, tmp_path):
    for _ in range(2):  # The second replaces the first.
        root = ElementTree.parse(lmkiln.report(trained, out=tmp_path / "all.svg")).getroot()
    assert root.tag == "{http://www.w3.org/2000/svg}svg"
    assert {"Loss", "Learning rate", "■ run"} <= set(root.itertext())
    assert root.findall(".//{*}polyline")
    with pytest.raises(lmkiln.UserError, match=r"all\.png: a report is HTML or SVG"):
        lmkiln.report(trained, out=tmp_path / "all.png")


def test_a_file_name_that_is_not_utf_8_is_spelt_out(prose, tmp_path):
    (tmp_path / os.fsdecode(b"\xba\xec.txt")).write_text(prose(200), encoding="utf-8")
    run = lmkiln.pretrain(tmp_path, out=tmp_path / "run", steps=1)
    assert r"\udcba\udcec.txt" in (run.path / "report.html").read_text(encoding="utf-8")


def test_a_run_that_diverged_does_not_flatten_the_others():
    curves = [(1, 8), (50, 5), (100, 4)], [(1, 8), (100, 2e10)]
    drawing = chart("Loss", "step", [Line(points, "red") for points in curves])
    assert ">4.2<" in drawing


def test_forty_runs_are_one_table_with_a_band_for_each_group(trained_once, tmp_path, open_on_phone):
    run = trained_once("qwen3", "bpe").path
    history, config = json.loads((run / "history.json").read_text()), run / "config.toml"
    for group, seed in itertools.product(range(10), range(4)):
        copy = tmp_path / f"{group}/{seed}"
        shutil.copytree(run, copy, ignore=shutil.ignore_patterns("checkpoints", "model"))
        given = f"[run.given.optimizer]\nlr = {group + 1}.0\n"
        text = config.read_text().replace("[run.given.optimizer]\n", given)
        text = text.replace(
            "[run.given.data]\n", f"[run.given.data]\ntext_field = '{MARKUP}{group}'\n"
        )
        (copy / "config.toml").write_text(text.replace("seed = 0", f"seed = {seed}"))
        best = {"loss": 1 + abs(group - 4) / 10 + seed / 100}
        (copy / "history.json").write_text(json.dumps(history | {"best": best}))
    page = open_on_phone(lmkiln.report(tmp_path))
    assert page.locator("tr").count() == 11
    first = page.locator("tr").nth(1).locator("td").all_inner_texts()
    assert first == ["1", f"{MARKUP}4", "5.0", "1.0150", "0.0129", "4", "finished"]
    assert "beyond the noise" in page.locator(".notice").inner_text()
    assert charts(page)[:4] == [
        f"Validation loss by {axis}" for axis in ("steps", "tokens", "FLOPs", "seconds")
    ]
    assert page.locator("svg").first.locator("polygon").count() == 10


def test_a_classifiers_page_has_its_labels_and_mistakes_as_text(
    stock_encoder, tickets, open_on_phone, tmp_path
):
    rows = [
        {"text": text, "label": label.replace("Billing", MARKUP)} for text, label in tickets(90)
    ]
    twins = [{"text": MARKUP, "label": label} for label in (MARKUP, "Delivery")]
    run = lmkiln.finetune(
        stock_encoder(), rows[:60], val=rows[60:] + twins, out=tmp_path / "run", steps=2
    )
    page = open_on_phone(run.path / "report.html")
    assert page.locator("img, script").count() == 0
    assert page.locator(".matrix th[scope=row]").all_inner_texts() == [MARKUP, "Delivery", "账户"]
    assert sum(int(cell or 0) for cell in page.locator(".matrix td").all_inner_texts()) == 32
    assert MARKUP in page.locator(".prose td:first-child").all_inner_texts()
    assert {"Accuracy", "F1"} <= set(charts(page))
