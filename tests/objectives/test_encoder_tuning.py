"""What holds for every objective that tunes an encoder."""

import tomllib

import pytest

import lmkiln


@pytest.fixture
def data(tickets, table, corpus, tmp_path):
    rows = tickets(200)
    pairs = [(text, " ".join(text.split()[::-1])) for text, _ in rows]
    return {
        "classify": table(tmp_path / "labelled.csv", [("text", "label"), *rows]),
        "embed": table(tmp_path / "pairs.csv", [("anchor", "positive"), *pairs]),
        "mlm": corpus,
    }


@pytest.mark.parametrize("objective", ["classify", "embed", "mlm"])
def test_a_killed_run_resumes_exactly(stock_encoder, data, objective, assert_resumes_exactly):
    base = stock_encoder("bert", "")
    flags = "--recipe", "finetune", "--from", base, "--dropout", 0.1, "--save-every", 5
    assert_resumes_exactly(data[objective], *flags, steps=60, killed_after=12)


@pytest.mark.parametrize(("objective", "lr"), [("classify", 0.06 / 32), ("embed", 0.03 / 32)])
def test_the_learning_rate_is_that_of_the_manual(stock_encoder, data, objective, lr, tmp_path):
    run = lmkiln.finetune(stock_encoder("bert", ""), data[objective], out=tmp_path / "run", steps=1)
    config = tomllib.loads((run.path / "config.toml").read_text(encoding="utf-8"))
    assert config["optimizer"]["lr"] == pytest.approx(lr, rel=0.02)
