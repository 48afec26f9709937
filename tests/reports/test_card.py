import json
import re
import shutil
from pathlib import Path

import gguf
import pytest
from huggingface_hub import metadata_load

import lmkiln
from lmkiln.models.io.folder import save_model
from lmkiln.reports.card import write_card
from lmkiln.reports.history import History
from lmkiln.tokenizer.build import build_characters

RELEASED = Path(__file__).parents[1] / "released/set-1"
LICENCE = {"license": "other", "license_name": "kiln-1.0", "license_link": "LICENSE.md"}


def card_of(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def test_a_card_tells_of_the_run_and_its_lines_load_the_model(trained, monkeypatch):
    card = card_of(trained.path / "model")
    loss = round(trained.summary["val_loss"], 4)
    for expected in (
        f"| loss | {loss} |",
        "muon",
        f"80 steps, {trained.summary['tokens']:,} tokens |",
    ):
        assert expected in card
    monkeypatch.chdir(trained.path / "model")
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1], names := {})
    assert names["model"].num_parameters() == trained.summary["parameters"]


def test_nothing_that_is_shared_names_a_file_or_a_folder(trained, corpus, tmp_path):
    lmkiln.export(trained, out=tmp_path / "a")
    lmkiln.export(trained.path / "checkpoints/step-24", out=tmp_path / "b")
    lmkiln.export(trained, out=tmp_path / "stories.gguf", format="gguf")
    for path in (*trained.path.glob("model/*"), *tmp_path.glob("*/*"), tmp_path / "stories.gguf"):
        for name in (corpus.stem, corpus.parent.name, trained.path.parent.name):
            assert name.encode() not in path.read_bytes(), path


def test_an_export_keeps_the_card_and_a_checkpoint_gets_its_own(trained, tmp_path):
    assert card_of(lmkiln.export(trained, out=tmp_path / "a")) == card_of(trained.path / "model")
    card = card_of(lmkiln.export(trained.path / "checkpoints/step-24", out=tmp_path / "b"))
    assert f"| Training | 24 steps, {trained.summary['tokens'] * 24 // 80:,} tokens |" in card
    assert f"{round(trained.summary['val_loss'], 4)}" not in card


def test_a_card_has_what_was_done_and_not_what_was_planned(tmp_path):
    facts = {
        "Files": "diary.txt",
        "Begun from": "secret-run",
        "A later fact": "secret",
        "Source 1": "50 tokens, 100% of the rows, 7.77 epochs",
        "Validation": "900 tokens, scored 20 time(s) on a fixed sample of 90, to save time",
        "Budget": "777 steps, 7,770 tokens, 7.77 epochs",
        "Vocabulary": "<img src=x>|[a](b)\n# c",
    }
    points = [{"step": 3, "tokens": 30}, {"step": 5, "tokens": 50}]
    settings = '[budget]\nsteps = 777\n[train]\nwandb = "secret"\nseed = 4\n'
    history = History(facts, settings, "stopped", points=points, validations=points)
    history.best, history.samples = {"step": 3, "loss": 1.5}, [(3, "secret text")]
    (tmp_path / "config.json").write_text('{"architectures": ["GPT2LMHeadModel"]}')
    write_card(tmp_path, "gpt2", history)
    card = card_of(tmp_path)
    assert not re.search("diary|secret|77", card)
    for expected in (
        "| Training | 5 steps, 50 tokens; stopped |",
        "| Weights | from step 3, after 30 tokens |",
        "scored 2 time(s)",
        "## Validation, on a sample",
        "seed = 4",
        r"| Vocabulary | \<img src=x\>\|\[a\](b) # c |",
    ):
        assert expected in card


@pytest.mark.parametrize("model", ["t5", "t5/checkpoints/step-4", "alone"])
def test_an_export_of_a_released_run_loses_its_names_and_plans(tmp_path, model):
    shutil.copytree(RELEASED / "t5", tmp_path / "t5")
    shutil.copytree(RELEASED / "t5/model", tmp_path / "alone")
    card = card_of(lmkiln.export(tmp_path / model, out=tmp_path / "out"))
    assert not re.search(r"rows\.txt|8 steps|steps = 8|scored 2", card)
    assert "| loss | 2.4054 |" in card
    assert ("| Training | 4 steps, 80 tokens" in card) == (model != "alone")


@pytest.fixture
def base(random_model, prose, tmp_path):
    folder = tmp_path / "private-base"
    save_model(folder, random_model(), build_characters([prose(99)], None))
    metadata = LICENCE | {"base_model": ["acme/tiny", "/home/me/base", "runs/first"]}
    lines = [f"{key}: {json.dumps(value)}" for key, value in metadata.items()]
    (folder / "README.md").write_text("\n".join(["---", *lines, "---", "# Ours"]))
    (folder / "LICENSE.md").write_text("Terms.")
    (folder / "NOTICE").write_text("By us.")
    return folder


def assert_licensed(folder):
    metadata = metadata_load(folder / "README.md")
    assert metadata.items() >= (LICENCE | {"base_model": "acme/tiny"}).items()
    assert [(folder / x).read_text() for x in ("LICENSE.md", "NOTICE")] == ["Terms.", "By us."]
    assert not re.search("private-base|first", card_of(folder))


def test_a_licence_follows_a_chain_of_runs_and_exports(base, corpus, tmp_path):
    def continued(start, name):
        return lmkiln.pretrain(corpus, from_=start, out=tmp_path / name, steps=1).path

    first = continued(base, "first")
    shutil.rmtree(base)
    second = continued(first / "checkpoints/step-1", "second")
    shutil.rmtree(first)
    assert_licensed(second / "model")
    assert_licensed(lmkiln.export(second / "checkpoints/step-1", out=tmp_path / "a"))
    assert_licensed(lmkiln.export(tmp_path / "a", out=tmp_path / "b"))
    path = lmkiln.export(tmp_path / "b", out=tmp_path / "c.gguf", format="gguf")
    fields = {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}
    assert [fields[f"general.{key.replace('_', '.')}"] for key in LICENCE] == [*LICENCE.values()]
    assert fields["general.license.text"] == "Terms.\n\nBy us."
    assert fields["general.base_model.0.name"] == "acme/tiny"


def test_a_released_run_gets_the_licence_of_the_model_that_it_began_from(base, tmp_path):
    run = shutil.copytree(RELEASED / "qwen3", tmp_path / "run")
    config = (run / "config.toml").read_text()
    start = f"[model]\nstart = {json.dumps(str(base))}\n"
    (run / "config.toml").write_text(config.replace("[model]\n", start))
    card = card_of(run / "model").replace("| Budget", "| Begun from | private-base |\n| Budget")
    (run / "model/README.md").write_text(card + "\nA note of the owner's.\n")
    assert_licensed(out := lmkiln.export(run, out=tmp_path / "out"))
    assert "A note of the owner's." in card_of(out)


def test_a_licence_that_cannot_be_read_is_not_dropped(base, tmp_path):
    (base / "README.md").write_text("---\nlicense: [mit\n---\n")
    lmkiln.load(base)
    with pytest.raises(lmkiln.UserError, match=r"README\.md: cannot read the licence"):
        lmkiln.export(base, out=tmp_path / "out")
