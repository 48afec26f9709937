"""Runs what the README and the guides show, on small data and for a few steps."""

import io
import itertools
import json
import math
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import openpyxl
import pytest
import transformers

from lmkiln.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]

CRITERIA = {"val_brier": 1, "val_mrr": -1, "val_loss": 1}  # The lowest product is the best.


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("lmkiln ")]


@pytest.fixture
def users_files(tmp_path, monkeypatch, prose, builds, events, tickets, table):
    monkeypatch.chdir(tmp_path)
    for name, count in {"labelled.csv": 200, "test.csv": 20, "new.csv": 5}.items():
        table(Path(name), [("text", "category"), *tickets(count, seed=count)])
    shutil.copy(events, "events.csv")
    Path("novels").mkdir()
    for seed, name in enumerate(["novels/one.txt", "novels/two.txt", "another_book.txt"]):
        Path(name).write_text(prose(200, seed), encoding="utf-8")
    Path("小说").mkdir()
    scenes = itertools.product(
        ["宝玉", "黛玉", "孔明", "曹操"], ["笑道", "叹道", "問曰"], range(30)
    )
    story = "".join(
        f"却说{who}{did}：“这是第{n}回的事，且听下回分解。”\r\n" for who, did, n in scenes
    )
    Path("小说/故事.txt").write_bytes(story.encode("gbk"))
    pairs = [(f"Who has pot {n}?", prose(1, n).strip()) for n in range(100)]
    records = ({"question": question, "answer": answer} for question, answer in pairs)
    Path("tickets.jsonl").write_text("".join(json.dumps(ticket) + "\n" for ticket in records))
    for name, rows in {"faq.xlsx": pairs[5:], "new-faq.xlsx": pairs[:5]}.items():
        book = openpyxl.Workbook()
        for row in [("Customer asks", "We answer"), *rows]:
            book.active.append(row)
        book.save(name)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Who has pot 3?\n")))
    shutil.copy(ROOT / "examples/decoder.py", ".")
    shutil.copytree(builds, "builds")
    for name in ("other/gcc-O0", "other/aarch64-gcc-O2", "known"):
        shutil.copytree(builds / "clay" / ("O0" if name.endswith("O0") else "O2"), name)
    shutil.copy(builds / "clay/O1/all.o", "firmware.so")


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_runs_from_top_to_bottom_and_leaves_trained_models(
    users_files, page, column, trained_once, stock_encoder
):
    names, small = {}, trained_once("qwen3", "bpe").path
    for language, block in blocks(page):
        block = re.sub(r"minutes([ =])(\d+)", lambda x: f"steps{x[1]}{max(10, int(x[2]))}", block)
        block = block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(small))
        block = block.replace("sentence-transformers/all-MiniLM-L6-v2", str(stock_encoder(head="")))
        if language == "python":
            exec(block, names)
        for words in commands(block) if language == "sh" else ():
            if words != ["demo"]:  # It takes a minute, and has a test of its own.
                app(words, exit_on_error=False)
    runs = [path.parent for path in Path().glob("*/summary.json")]
    assert runs
    for run in runs:
        summary, losses = json.loads((run / "summary.json").read_text()), column(run)
        assert len(losses) == summary["steps"] >= 10
        metric, sign = next((x, y) for x, y in CRITERIA.items() if x in summary)
        assert sign * summary[metric] <= min(sign * x for x in column(run, metric)) < math.inf
        if (run / "model/config.json").exists() and not (run / "network").exists():
            _, info = transformers.AutoModel.from_pretrained(
                run / "model", output_loading_info=True
            )
            assert not info["missing_keys"]
    first = column(min(runs, key=lambda run: (run / "data.json").stat().st_mtime_ns))
    assert statistics.fmean(first[-3:]) < statistics.fmean(first[:3])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for words in (words for _, block in blocks(page) for words in commands(block)):
        app.parse_args(words[: words.index(">") if ">" in words else None], exit_on_error=False)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def test_the_reference_of_settings_is_current():
    written = subprocess.check_output([sys.executable, ROOT / "docs/write_settings.py"], text=True)
    assert written == (ROOT / "docs/settings.md").read_text(encoding="utf-8"), "Run make docs."


def test_bash_completes_commands_and_flags(command, program, tmp_path):
    (tmp_path / "script").write_text(command("completion", "bash").stdout)
    ask = "COMP_WORDS=(lmkiln plan --vocab-s); COMP_CWORD=2; . ./script; _lmkiln; echo $COMPREPLY"
    assert subprocess.check_output([program("bash"), "-c", ask], cwd=tmp_path) == b"--vocab-size\n"


def test_the_script_for_zsh_registers_the_function_that_it_defines(capsys):
    app(["completion", "zsh"], exit_on_error=False)
    script = capsys.readouterr().out
    (name,) = re.findall(r"(?m)^compdef (\w+) lmkiln$", script)
    assert f"\n{name}() {{" in script


def test_a_notebook_gets_plain_lines_and_survives_a_mistake(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    train = f"lmkiln.pretrain({str(corpus)!r}, out='run', steps=12)"
    cells = "import lmkiln", "lmkiln.load('nothing/here/at/all')", train, "lmkiln.load('run')"
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    where = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(book, allow_errors=True, resources=where).execute()
    _, (mistake,), (*shown, run), (model,) = (cell.outputs for cell in book.cells)
    assert mistake.ename == "UserError"
    text = "".join(output.text for output in shown)
    assert re.search(r"step 12 +loss", text)
    assert not re.search(r"\x1b\[[\d?]*[A-Zlh]|\r", text)  # Colours are shown, but not moves.
    assert "val_loss" in run.data["text/plain"]
    assert "qwen3" in model.data["text/plain"]
