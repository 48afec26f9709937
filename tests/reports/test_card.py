import re

import lmkiln
from lmkiln.reports.card import write_card
from lmkiln.reports.history import History


def test_a_card_tells_of_the_run_and_its_lines_load_the_model(trained, monkeypatch):
    card = (trained.path / "model/README.md").read_text(encoding="utf-8")
    loss = round(trained.summary["val_loss"], 4)
    for expected in ("stories.jsonl", f"| loss | {loss} |", "muon"):
        assert expected in card
    assert str(trained.path.parent.parent) not in card
    monkeypatch.chdir(trained.path / "model")
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1], names := {})
    assert names["model"].num_parameters() == trained.summary["parameters"]


def test_an_export_keeps_the_card_and_a_checkpoint_gets_its_own_scores(trained, column, tmp_path):
    card = lmkiln.export(trained, out=tmp_path / "a") / "README.md"
    assert card.read_bytes() == (trained.path / "model/README.md").read_bytes()
    card = lmkiln.export(trained.path / "checkpoints/step-24", out=tmp_path / "b") / "README.md"
    assert "stories.jsonl" in card.read_text(encoding="utf-8")
    assert f"{round(trained.summary['val_loss'], 4)}" not in card.read_text(encoding="utf-8")


def test_a_file_name_stays_text(tmp_path):
    write_card(tmp_path, "gpt2", History({"Files": "<img src=x>|[a](b)\n# c"}))
    assert r"| Files | \<img src=x\>\|\[a\](b) # c |" in (tmp_path / "README.md").read_text()
