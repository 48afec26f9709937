import pytest

from lmkiln import UserError
from lmkiln.config.merging import parse_override
from lmkiln.config.training import Budget
from lmkiln.objectives.recipes import read_recipe


def test_set_beats_flags_which_beat_the_file_which_beats_the_default(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text("[budget]\nepochs = 2\n[train]\nseed = 1\nbatch_size = 1\nclip = 3\n")
    recipe = read_recipe(path, {"seed": 2, "batch_size": 2, "lr": None}, {"train.seed": 3})
    assert (recipe.train.seed, recipe.train.batch_size, recipe.train.clip) == (3, 2, 3.0)
    assert recipe.optimizer.name == "muon"
    assert recipe.budget == Budget(epochs=2)
    assert read_recipe(path, {"steps": 5}, {}).budget == Budget(steps=5)


def test_a_file_builds_on_the_recipe_of_its_task(tmp_path):
    (tmp_path / "mine.toml").write_text('[task]\nname = "similarity"\n')
    wanted = read_recipe("similarity", {}, {})
    assert read_recipe(tmp_path / "mine.toml", {}, {}) == wanted
    assert read_recipe("causal", {}, {"task.name": "similarity"}).tables == wanted.tables
    original = read_recipe("uniasm", {}, {})
    assert (original.task.neighbours, original.task.thinning, original.tables.traits) == (1, 0, 0)


@pytest.mark.parametrize(
    ("text", "value"),
    [("a.b=3", 3), ("a.b = 1e-3", 0.001), ("a.b=x=y", "x=y"), ("a.b=[0.9, 0.5]", [0.9, 0.5])],
)
def test_an_override_is_toml_or_a_bare_word(text, value):
    assert parse_override(text) == ("a.b", value)


@pytest.mark.parametrize(
    ("flags", "overrides", "message"),
    [
        (
            {},
            {"model.layrs": 2},
            r'--set model.layrs: no such setting. Did you mean "model.layers"',
        ),
        ({}, {"modle.layers": 2}, 'Did you mean "model.layers"'),
        ({}, {"train.lr": 0.1}, 'Did you mean "optimizer.lr"'),
        ({}, {"layers": 2}, 'Did you mean "model.layers"'),
        ({}, {"optimizer.name": "sgd"}, "expected muon or adamw or radam, not 'sgd'"),
        ({}, {"optimizer.betas": [0.9]}, "expected two numbers"),
        ({}, {"train.compile": "yes"}, "expected true or false"),
        ({"device": "gpu"}, {}, "--device: expected auto or cpu"),
        ({"steps": 0}, {}, "--steps: expected a whole number from 1 to 1,000,000,000,000, not 0"),
        ({"steps": True}, {}, "--steps: expected a whole number"),
        ({"lr": float("nan")}, {}, "--lr: expected a number from 1e-300 to"),
        ({"minutes": float("inf")}, {}, "--minutes: expected a number from 1e-300 to"),
        ({"dropout": 1}, {}, "--dropout: expected a number from 0 to below 1"),
        ({"steps": 1, "epochs": 1}, {}, "--steps and --epochs: give only one budget"),
        ({"model_config": "nope.json"}, {}, "nope.json: No such file"),
    ],
)
def test_a_bad_setting_is_named_as_the_user_gave_it(flags, overrides, message):
    with pytest.raises(UserError, match=message):
        read_recipe("causal", flags, overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nbatchsize = 3", r'mine\.toml, train.batchsize: .* "train.batch_size"'),
        ("steps = 3", '"budget.steps"'),
        ("[train\n", r"mine\.toml: cannot be read as TOML .*line 1"),
    ],
)
def test_a_bad_recipe_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_recipe(tmp_path / "mine.toml", {}, {})


@pytest.mark.parametrize(
    ("recipe", "key", "default", "other"),
    [
        ("causal", "task.noise", 0.15, 0.3),
        ("seq2seq", "task.generation", False, True),
        ("similarity", "task.span_length", 3.0, 5),
    ],
)
def test_a_setting_of_another_objective_is_ignored_with_a_warning_unless_at_its_default(
    recipe, key, default, other, capsys
):
    expected = read_recipe(recipe, {}, {})
    assert read_recipe(recipe, {}, {key: default}) == expected
    assert not capsys.readouterr().err
    assert read_recipe(recipe, {}, {key: other}) == expected
    assert capsys.readouterr().err.count(f"{key} has no effect on the task {recipe}") == 1


def test_a_task_setting_of_no_objective_is_refused():
    with pytest.raises(UserError, match=r'no such setting\. Did you mean "task.noise"'):
        read_recipe("span", {}, {"task.nois": 0.3})


def test_a_misspelt_recipe_gets_a_suggestion():
    with pytest.raises(UserError, match='Did you mean "causal"'):
        read_recipe("casual", {}, {})
