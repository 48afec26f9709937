"""`--from RUN` on a corpus that has grown, and the figures for each source."""

import json
import random
import re
import shutil
import string
import tomllib

import pytest

import lmkiln
from lmkiln.api.arguments import open_data, recipe_for
from lmkiln.objectives.text.windows import training_windows
from lmkiln.readers.sources.inputs import inputs_of
from lmkiln.tokenizer.load import saved_tokenizer

FLAGS = {"steps": 4, "batch_size": 4, "precision": "fp32", "device": "cpu"}


def text(seed, words=60):
    """No word of it is in any other."""
    draw = random.Random(seed)
    return " ".join("".join(draw.choices(string.ascii_lowercase, k=9)) for _ in range(words))


def write(path, seeds):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text(seed)}) + "\n" for seed in seeds))


def words_of(*texts):
    return set(re.findall("[a-z]{9}", " ".join(texts)))


@pytest.fixture
def first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data/a.jsonl", range(60))
    (tmp_path / "data/log.txt").write_text(text("log", 3000))
    return lmkiln.pretrain("data", out="first", vocab="char", context=32, **FLAGS)


def parts(base, **flags):
    """The store of a run from `base`, and the words of its old, new and validation text."""
    recipe = recipe_for("causal", inputs_of("data"), {"from_": base, **flags})
    tokenizer = saved_tokenizer(base.path / "model")
    store = open_data("data", None, recipe).store(tokenizer)
    columns = *store.splits["train"].by_source(), store.splits["validation"]
    eos = tokenizer.decode([tokenizer.eos_id])
    return store, *(
        words_of(tokenizer.decode(x.ids[:].tolist()).replace(eos, " ")) for x in columns
    )


def held_out(run):
    lines = (run.path / "ledger/held-out.jsonl").read_text().splitlines()
    return words_of(*(json.loads(line)[0] for line in lines))


def grow(way, folder):
    """Returns the new words."""
    if way == "a new file":
        write(folder / "0.jsonl", range(100, 130))
    elif way == "more records":
        write(folder / "a.jsonl", random.Random(0).sample([*range(60), *range(100, 130)], 90))
    else:
        with (folder / "log.txt").open("a") as stream:
            stream.writelines(f" {text(seed)}" for seed in range(100, 130))
    return words_of(*map(text, range(100, 130)))


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize("way", ["a new file", "more records", "a longer text"])
def test_new_documents_are_trained_on_old_ones_replayed_and_none_held_out_is(
    first, tmp_path, monkeypatch, way, is_cached
):
    if not is_cached:
        monkeypatch.setenv("LMKILN_CACHE", str(tmp_path / "other-cache"))
        monkeypatch.setenv("LMKILN_KERNELS", "0")
    earlier = words_of(text("log", 3000), *map(text, range(60)))
    added, was_held = grow(way, tmp_path / "data"), held_out(first)
    store, old, new, validation = parts(first)
    assert was_held
    assert was_held < validation
    assert not (old | new) & validation
    assert old <= earlier
    assert new <= added
    assert len(old | was_held) > 0.98 * len(earlier)  # A word may be cut in two.
    assert len(added & (new | validation)) > 0.98 * len(added)

    ids = training_windows(store, 40, 0).batch(range(100)).ids
    rows = [words_of(store.tokenizer.decode(row.tolist())) for row in ids]
    assert sum(bool(row & old) for row in rows) == 25


def test_scores_form_a_trend_and_only_new_files_are_tokenized(first, tmp_path, command):
    runs = [first.summary]
    for day, base in enumerate(["first", "day-0/model"]):
        write(tmp_path / f"data/{day}.jsonl", range(300 + 30 * day, 330 + 30 * day))
        done = command(
            "train", "data", "--from", base, "--out", f"day-{day}", "--epochs", 1, "--json"
        )
        assert re.findall(r"Tokenizing ([\d,]+)", done.stderr) == [f"{30 * len(text(0)):,}"]
        runs.append(run := json.loads(done.stdout))
        assert run["val_old_loss_before"] == pytest.approx(runs[-2]["val_loss"], rel=1e-4)
        assert min(run["val_old_loss"], run["val_new_loss"]) < run["val_loss"]
        assert run["tokens"] == pytest.approx(0.9 * 30 * len(text(0)) / 0.75, rel=0.15)
    done = command("train", "data", "--from", "day-1", "--out", "day-2", "--json")
    assert (
        json.loads(done.stdout).items()
        >= {"outcome": "nothing_new", "model": "day-1/model"}.items()
    )
    assert not (tmp_path / "day-2").exists()


def test_the_same_documents_are_not_new_in_other_files(first, tmp_path):
    (tmp_path / "data/a.jsonl").unlink()
    (tmp_path / "data/b.csv").write_text("\n".join(["text", *map(text, range(50))]))
    with (tmp_path / "data/log.txt").open("a") as stream:
        stream.write("\n\n")
    assert lmkiln.pretrain("data", from_=first, out="next", **FLAGS).path == first.path
    for name, flags in {"again": {"incremental": False}, "longer": {"context": 64}}.items():
        assert lmkiln.pretrain("data", from_=first, out=name, **FLAGS, **flags).outcome == "trained"


def test_text_that_has_left_the_data_is_not_replayed(first, tmp_path):
    (tmp_path / "data/log.txt").unlink()
    grow("a new file", tmp_path / "data")
    _, old, _, _ = parts(first)
    assert old
    assert not old & words_of(text("log", 3000))
    _, only_new, _ = parts(first, replay=0)
    assert not only_new & old


def test_training_on_everything_again_keeps_all_that_was_held_out(first, tmp_path):
    grow("a new file", tmp_path / "data")
    second = lmkiln.pretrain("data", from_=first, out="second", **FLAGS | {"steps": 30})
    assert second.summary["best_step"]
    _, trained, validation = parts(second, incremental=False)
    assert held_out(first) < held_out(second) <= validation
    assert not trained & validation


def test_an_edited_text_is_trained_on_but_gives_no_validation_text(first, tmp_path):
    (tmp_path / "data/log.txt").write_text("Preface. " + text("log", 3000))
    _, _, new, validation = parts(first)
    assert validation == held_out(first)
    assert len(new) > 2000
    run = lmkiln.pretrain("data", from_=first, out="next", lr=0.1, **FLAGS)
    assert run.summary["best_step"] == 4
    assert run.summary["val_loss"] > run.summary["val_loss_before"]


def test_a_log_that_grows_daily_leaves_the_other_files_tokenized(first, tmp_path, command):
    for day, base in enumerate(["first", "day-0"]):
        with (tmp_path / "data/log.txt").open("a") as stream:
            stream.write(f" {text(200 + day)}")
        done = command("train", "data", "--from", base, "--out", f"day-{day}", "--steps", 2)
    sizes = re.findall(r"Tokenizing ([\d,]+)", done.stderr)
    assert sizes == ["600", f"{len(text('log', 3000)) + 600:,}"]


def test_a_stopped_run_finishes_on_its_own_data_without_its_base(first, tmp_path, clock, outcome):
    grow("more records", tmp_path / "data")
    whole = lmkiln.pretrain("data", from_="first", out="whole", **FLAGS)
    clock.interrupt_at = 2
    with pytest.raises(KeyboardInterrupt):
        lmkiln.pretrain("data", from_="first", out="stopped", **FLAGS)
    shutil.rmtree("first")
    write(tmp_path / "data/0.jsonl", range(200, 210))
    resumed = lmkiln.pretrain("data", from_="first", out="stopped", **FLAGS)
    assert outcome(resumed.path) == outcome(whole.path)
    with pytest.raises(lmkiln.UserError, match="pass the run as --from"):
        lmkiln.pretrain("data", from_="first", out="stopped", **FLAGS)
    assert lmkiln.pretrain("data", from_=resumed, out="next", **FLAGS).outcome == "trained"


def test_validation_and_eval_have_a_figure_for_each_source(tmp_path, prose, command, column):
    paths = [tmp_path / "secret.jsonl", tmp_path / "prose.txt"]
    write(paths[0], range(60))
    paths[1].write_text(prose(1500))
    held = [tmp_path / "a.txt", tmp_path / "b.txt"]
    held[0].write_text(text(99))
    held[1].write_text(prose(9, 5))
    flags = {"steps": 30, "context": 32, "vocab": "char", "precision": "fp32"}
    run = lmkiln.pretrain(paths, val=held, out=tmp_path / "given", **flags)
    model = lmkiln.load(run)
    scores, alone = model.evaluate(held), [model.evaluate(path) for path in held]
    for number, (path, own) in enumerate(zip(held, alone, strict=True), start=1):
        assert scores["sources"][str(path)].items() <= own.items()
        assert run.summary[f"val_source_{number}_loss"] == pytest.approx(own["loss"], rel=1e-4)
    for name in ("loss", "bits_per_byte"):
        assert scores[name] == pytest.approx(run.summary[f"val_{name}"], rel=1e-4)
    assert "b.txt: loss" in command("eval", run.path, *held).stdout

    run = lmkiln.pretrain(paths, out=tmp_path / "sampled", **flags)
    assert column(run.path, "val_source_1_loss")[-1] > 2 > column(run.path, "val_source_2_loss")[-1]
    assert "secret" not in (run.path / "model/README.md").read_text()


def test_a_config_as_a_recipe_chooses_anew_but_keeps_what_was_given_or_edited(corpus, tmp_path):
    run = lmkiln.pretrain(corpus, out=tmp_path / "run", steps=2, dropout=0.125)
    recipe = run.path / "config.toml"
    anew, plain = (
        lmkiln.plan(corpus, tokens=10**9, hardware="h100", **flags)
        for flags in ({"recipe": recipe}, {"dropout": 0.125})
    )
    assert anew == plain
    lr = tomllib.loads(recipe.read_text())["optimizer"]["lr"]
    (edited := tmp_path / "edited.toml").write_text(
        recipe.read_text().replace(f"\nlr = {lr}\n", "\nlr = 0.00123\n")
    )
    assert lmkiln.plan(corpus, recipe=edited, hardware="h100")["lr"] == 0.00123
