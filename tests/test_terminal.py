"""Messages go through the logger "lmkiln", so the calling program decides what is shown."""

import logging
from logging.handlers import BufferingHandler

import pytest

import lmkiln

LOGGER = logging.getLogger("lmkiln")


@pytest.fixture
def train(corpus, tmp_path):
    """A run with a warning, progress lines, validations and samples."""
    settings = {"model.layers": 1, "model.width": 16, "task.noise": 0.3}
    flags = {"steps": 4, "context": 16, "batch_size": 4, "set": settings}
    return lambda: lmkiln.pretrain(corpus, out=tmp_path / "run", **flags)


@pytest.fixture
def errors_only():
    level = LOGGER.level
    LOGGER.setLevel(logging.ERROR)
    yield
    LOGGER.setLevel(level)


def test_a_handler_gets_all_that_is_printed_with_its_level(train, monkeypatch, capfd, caplog):
    caplog.set_level(logging.INFO, "lmkiln")
    handler = BufferingHandler(capacity=1000)
    monkeypatch.setattr(LOGGER, "handlers", [*LOGGER.handlers, handler])
    train()
    records = [(record.levelname, record.getMessage()) for record in handler.buffer]
    assert ("WARNING", "task.noise has no effect on the task causal.") in records
    assert any(level == "INFO" and text.startswith("Trained 4 steps") for level, text in records)
    lines = [f"Warning: {text}" if level == "WARNING" else text for level, text in records]
    printed = capfd.readouterr()
    assert printed.err.split() == " ".join(lines).split()
    assert not printed.out


@pytest.mark.parametrize("is_terminal", [False, True], ids=["file", "terminal"])
def test_the_level_error_silences_a_whole_run(train, errors_only, monkeypatch, capfd, is_terminal):
    monkeypatch.setattr("lmkiln.terminal.console.is_interactive", is_terminal)
    monkeypatch.setattr("lmkiln.terminal.console._force_terminal", is_terminal)
    assert train().summary["steps"] == 4
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("level", [logging.INFO, logging.WARNING])
def test_after_basic_config_its_level_and_format_apply(train, monkeypatch, capfd, caplog, level):
    caplog.set_level(level)  # It puts the root logger's level back afterwards.
    monkeypatch.setattr(logging.root, "handlers", [])  # With pytest's there, it would do nothing.
    logging.basicConfig(level=level)
    train()
    printed = capfd.readouterr().err
    assert printed.count("Trained 4 steps") == printed.count("INFO:lmkiln:Trained 4 steps")
    assert printed.count("Trained 4 steps") == (level == logging.INFO)
    assert printed.count("task.noise") == printed.count("WARNING:lmkiln:task.noise") == 1
