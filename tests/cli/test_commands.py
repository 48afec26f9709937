import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest
from cyclopts import Parameter

import lmkiln
from lmkiln.cli.app import app
from lmkiln.cli.flags import print_cells

LMKILN = [sys.executable, "-m", "lmkiln"]


@pytest.mark.parametrize("name", [[], ["train"], ["generate"], ["eval"], ["demo"]])
def test_help_answers_without_importing_torch(process, name):
    result = process(*name, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "Usage" in result.stdout
    assert "cyclopts" in imported
    assert "torch" not in imported


def test_train_eval_and_generate_print_json_alone(command, corpus, prose, tmp_path):
    run, held = tmp_path / "a [b] run", tmp_path / "held.txt"
    held.write_text(prose(100, seed=1000), encoding="utf-8")
    flags = ["--steps", 40, "--vocab", "char", "--context", 16, "--val", held, "--json"]
    flags += ["--set", "model.width=32", "--set", "train.validations=2"]
    result = command("train", corpus, "--out", run, *flags)
    summary = json.loads(result.stdout)
    assert summary.items() > json.loads((run / "summary.json").read_text()).items()
    assert "\x1b" not in result.stderr
    assert re.search(r"step 40 +loss [\d.]+ +lr \S+ +[\d,]+ tokens/s +0:00:00 left", result.stderr)
    for expected in [f"{summary['parameters']:,}", "bits per byte", "sample", str(run / "model")]:
        assert expected in result.stderr

    scores = json.loads(command("eval", run, held, "--json").stdout)
    assert scores["bits_per_byte"] == pytest.approx(summary["val_bits_per_byte"], rel=0.01)
    assert scores["context"] == 16

    flags = ["--prompt", "-Ω The", "--max-tokens", 50, "--temperature", 0]
    result = command("generate", run, *flags, "--json")
    generated = json.loads(result.stdout)
    assert generated["text"].startswith("-Ω The")
    assert generated["tokens"] == 50 == len(generated["text"]) - 6
    assert (generated["prompt_tokens"], generated["truncated_tokens"]) == (6, 0)
    assert generated["finish_reason"] == "length"
    assert re.search("unknown characters.*Ω", result.stderr)
    assert command("generate", run, *flags).stdout == generated["text"] + "\n"


def test_several_prompts_get_what_each_gets_alone_up_to_a_stop_string(command, trained):
    model, prompts = lmkiln.load(trained), ["The potter", "A baker. Her", "-The"]
    whole = [model.generate(prompt, seed=3) for prompt in prompts]
    assert model.generate(iter(prompts), seed=3) == whole
    expected = [
        prompt + re.split(r"e |\.", text[len(prompt) :])[0]
        for prompt, text in zip(prompts, whole, strict=True)
    ]
    assert expected != whole
    assert model.generate(prompts, seed=3, stop=["e ", "."]) == expected
    words = [trained.path, *prompts[:2], "--prompt", "-The", "--seed", 3]
    words += ["--stop", "e ", "--stop", "."]
    assert command("generate", *words).stdout == "\n---\n".join(expected) + "\n"
    lines = command("generate", *words, "--json").stdout.splitlines()
    assert [json.loads(line)["text"] for line in lines] == expected


def test_a_cell_that_a_spreadsheet_would_compute_stays_text(capsys):
    texts = ["=1+1", "+1", "-1+1", "-x", "@SUM(A1)", '"=1"', "'a", " =1", "\uff1d1"]
    plain = ["-3", "-0.250000", "-1e-05", "007", "a=b", "0x1f", ""]
    print_cells([*texts, "\t=1", "\r=1", *plain])
    guarded = [f"'{text}" for text in [*texts, r"\t=1", r"\x0d=1"]]
    assert capsys.readouterr().out == "\t".join([*guarded, *plain]) + "\n"


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nope.txt --out run", "nope.txt: no such file"),
        ("train empty.txt --out run", "empty.txt: the file is empty"),
        (
            "train blank.txt --out run",
            "blank.txt: no documents: it is empty, apart from white space",
        ),
        ("train tiny.txt --out run --steps 1", "too small to split"),
        ("train tiny.txt --out run --steps 1 --val good.txt", "do not fill one sequence"),
        ("train good.txt --out run --val bad.jsonl", "bad.jsonl, line 2"),
        ("train good.txt --out taken", "already holds thesis.txt"),
        ("train good.txt --out good.txt/run", "good.txt is not a folder"),
        ("train good.txt --out run --stepz 3", "--stepz"),
        ("train good.txt --out run --steps many", "--steps"),
        ("train good.txt --out run --set layers", "expected section.key=value"),
        ("train good.txt --out run --set model.widht=8", 'Did you mean "model.width"'),
        ("train good.txt --out run --set model.family=gpt2 --set model.heads=7", "into 7 heads"),
        ("train good.txt", "--out"),
        ("generate taken", "not a run folder or a model folder"),
    ],
)
def test_a_mistake_gets_status_2_and_changes_nothing(
    command, prose, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    files = {"empty.txt": "", "blank.txt": " \n", "tiny.txt": "Hello, kiln.", "good.txt": prose(99)}
    for name, text in (files | {"bad.jsonl": '"a"\n{', "taken/thesis.txt": "years"}).items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    before = snapshot(tmp_path)
    result = command(*arguments.split(), status=2)
    assert message in result.stderr
    assert not result.stdout
    assert snapshot(tmp_path) == before


def test_a_bad_sampling_flag_is_named(trained):
    with pytest.raises(lmkiln.UserError, match="--top-p: expected a number from 0 to 1"):
        lmkiln.load(trained).generate(top_p=2)


def test_a_terminal_gets_a_bar_and_the_corpus_cannot_command_it(command, tmp_path):
    (tmp_path / "a.txt").write_text("\x1b]0;x\x07[red]" * 400)
    arguments = ["train", "a.txt", "--out", "run", "--steps", "260", "--vocab", "char"]
    arguments += ["--batch-size", "2", "--context", "32", "--set", "model.width=32"]
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([*LMKILN, *arguments], stderr=theirs, cwd=tmp_path, env=env) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # How Linux reports that the other side has closed.
            while block := os.read(ours, 65536):
                shown += block
    os.close(ours)
    assert process.returncode == 0
    assert re.search(r"━.*100%.*tokens/s.*left", shown.decode())
    for text in (shown.decode(), command("generate", tmp_path / "run", "--prompt", "\x1b]").stdout):
        assert r"\x1b]0;x\x07[red]" in text
        assert "\x1b]" not in text


def test_generation_streams_and_ends_quietly_when_its_reader_leaves(prose, tmp_path):
    (tmp_path / "a.txt").write_text(prose(500), encoding="utf-8")
    run = lmkiln.pretrain(tmp_path / "a.txt", out=tmp_path / "run", steps=10)
    arguments = [
        "generate",
        run,
        "--prompt",
        "A",
        "--max-tokens",
        "999999999",
        "--temperature",
        "0",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*LMKILN, *arguments], **pipes) as process:
        assert len(process.stdout.read(20)) == 20
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def commands(parent=app, words=()):
    for name in (name for name in parent if not name.startswith("-")):
        if parent[name].default_command:
            found = parent[name].assemble_argument_collection(
                default_parameter=Parameter.combine(
                    app.default_parameter, parent.default_parameter
                ),
                parse_docstring=True,
            )
            yield " ".join([*words, name]), [argument for argument in found if argument.show]
        yield from commands(parent[name], (*words, name))


def test_every_flag_has_help_that_gives_its_default():
    found = dict(commands())
    assert "--steps" in [argument.name for argument in found["train"]]
    assert "--top-k" in [argument.name for argument in found["asm search"]]
    for name, arguments in found.items():
        for argument in arguments:
            text, default = argument.parameter.help or "", argument.field_info.default
            is_unsaid = default is None and "default" not in text
            assert text, (name, argument.name)
            assert not is_unsaid, (name, argument.name)
