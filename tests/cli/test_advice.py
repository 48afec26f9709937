import shlex

import pytest

import lmkiln
from lmkiln.config.merging import parse_override
from lmkiln.config.recipe import FLAGS
from lmkiln.config.synonyms import _SYNONYMS
from lmkiln.objectives.recipes import read_recipe, setting_types

TRAIN = "train a.txt --out run"


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (f"{TRAIN} --layers 4", "Use --set model.layers=4."),
        (f"{TRAIN} --n_embd=64 --steps 1", "Use --set model.width=64."),
        (f"{TRAIN} --model.heads 2", "Use --set model.heads=2."),
        (f"{TRAIN} --optimizer adamw", "Use --set optimizer.name=adamw."),
        (f"{TRAIN} --noise 0.2", "Use --set task.noise=0.2."),
        (f"{TRAIN} --compile b.txt", "Use --set train.compile=true."),
        (f"{TRAIN} --no-pack", "Use --set data.pack=false."),
        (f"{TRAIN} --warmup-steps 9", "Use --set schedule.warmup=9 --set schedule.unit=steps."),
        (f"{TRAIN} --learning-rate 0.1", "Did you mean --lr?"),
        (f"{TRAIN} -lr 0.1", "Did you mean --lr?"),
        (f"{TRAIN} --init-from gpt2", "Did you mean --from?"),
        (f"{TRAIN} --stepz 2", "Did you mean --steps?"),
        (f"{TRAIN} --bf16", "Use --precision bf16."),
        (f"{TRAIN} --resume", "The same command again resumes"),
        (f"{TRAIN} --set n_layer=4", 'Did you mean "model.layers"?'),
        ("train a.txt --output-dir run", "Did you mean --out?"),
        ("prepare a.txt --out store --layers 4", "See lmkiln prepare --help."),
        ("eval run a.txt --batch-size 4", "Use --set train.batch_size=4."),
        ("generate run --max-new-tokens 4", "Did you mean --max-tokens?"),
        ("predict run a.csv --num-beams 4", "Did you mean --beams?"),
        ("export run model --out a", "model: more arguments than export takes."),
    ],
)
def test_an_argument_that_is_not_taken_gets_the_one_that_was_meant(command, arguments, advice):
    assert advice in command(*arguments.split(), status=2).stderr


def test_the_advice_works_as_it_is_printed(command):
    message = command(*TRAIN.split(), "--warmup-steps", 9, status=2).stderr
    words = shlex.split(message.partition("Use ")[2].rstrip(".\n"))
    schedule = read_recipe("causal", {}, dict(map(parse_override, words[1::2]))).schedule
    assert (schedule.warmup, schedule.units) == (9, "steps")


def test_every_synonym_is_of_a_real_setting():
    assert {key for key in _SYNONYMS if "." in key} <= set(setting_types())
    assert not set(FLAGS) & {name for names in _SYNONYMS.values() for name in names.split()}


def test_python_gets_the_same_advice():
    with pytest.raises(TypeError, match=r"Pass set=\{'model.layers': 4\}"):
        lmkiln.pretrain("a.txt", out="run", layers=4)
    with pytest.raises(TypeError, match='Did you mean "lr"'):
        lmkiln.pretrain("a.txt", out="run", learning_rate=0.1)
