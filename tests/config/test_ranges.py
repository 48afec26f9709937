import json
import re
import shutil
from dataclasses import fields
from pathlib import Path
from typing import Annotated, get_args, get_origin

import pytest

import lmkiln
from lmkiln.api.trainer.config import recipe_of
from lmkiln.asm.extraction import Extractor
from lmkiln.compat.gpt2_chinese import Numbers
from lmkiln.config import ranges, values
from lmkiln.config.generation import Matching, Sampling, Scoring, Search
from lmkiln.config.recipe import SECTIONS
from lmkiln.models.llama import Llama3Scaling
from lmkiln.models.table import FAMILIES, config_from_hf
from lmkiln.objectives.recipes import read_recipe
from lmkiln.objectives.table import OBJECTIVES, settings_class

CLASSES = [
    *SECTIONS.values(),
    *map(settings_class, OBJECTIVES),
    *(family.config for family in FAMILIES.values()),
    *(Llama3Scaling, Sampling, Search, Scoring, Matching, Extractor, Numbers),
]


def numbers_in(kind):
    if (get_args(kind)[0] if get_origin(kind) is Annotated else kind) in (int, float):
        return [kind]
    return [number for part in get_args(kind) for number in numbers_in(part)]


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_every_number_has_a_range_that_is_stated_and_holds(kind):
    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text(encoding="utf-8")
    for field in fields(kind):
        for number in numbers_in(field.type):
            stated = re.search(r"from \S+ to (below )?(\S+)$", values.meaning(number))
            assert stated, field.name
            assert stated[0] in manual
            most = json.loads(stated[2].replace(",", ""))
            assert most < 2**63 - 1 or most == 1e30 or field.name == "seed"
            count = 2 if field.name == "betas" else 1
            for value in (2 * most + 1, -1, 10**400, float("inf"), float("nan")):
                with pytest.raises(lmkiln.UserError, match=re.escape(stated[0])):
                    values.check(kind, {field.name: [value] * count if count > 1 else value})
            if not stated[1]:
                assert values.check(kind, {field.name: most})[field.name] in (most, (most,))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train DATA --out OUT --batch-size 1000000000", "--batch-size: .* 1 to 4,194,304"),
        ("prepare DATA --out OUT --vocab-size 4000000000", "--vocab-size: .* 268,435,456"),
        ("inspect DATA --vocab bpe --vocab-size 4000000000", "--vocab-size: .* 268,435,456"),
        ("plan DATA --lr 1e300", r"--lr: .* 1e-300 to 1e\+30"),
        ("plan DATA --lr 1e-320", r"--lr: .* 1e-300 to 1e\+30"),
        ("train DATA --out OUT --set model.layers=1000000", "model.layers: .* 1 to 4,096"),
        ("train DATA --out OUT --model-config CONFIG", "num_hidden_layers: .* 1 to 4,096"),
        ("train DATA --out OUT --devices 100000", "--devices 100000: each is a process"),
        ("export MODEL --out OUT --model-config CONFIG", "num_hidden_layers: .* 1 to 4,096"),
        ("predict MODEL DATA --beams 1000000", "--beams: .* 1 to 1,024"),
        ("predict MODEL DATA --max-tokens 1000000000", "--max-tokens: .* 1 to 1,048,576"),
        ("eval MODEL DATA --context 1000000000", "--context: .* 1 to 16,777,216"),
        ("compat gpt2-prepare --n_ctx 1000000000", "--n_ctx: .* 1 to 16,777,216"),
        ("compat gpt2-generate --length 10000000000", "--length: .* 0 to 1,000,000,000"),
        ("asm extract DATA --min-instructions 0", "--min-instructions: .* from 1 to"),
    ],
)
def test_a_command_refuses_with_the_range(
    command, corpus, trained_once, tmp_path, arguments, message
):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_type": "qwen3", "num_hidden_layers": 10**9}))
    model = trained_once("qwen3", "bpe").path
    paths = {"DATA": corpus, "OUT": tmp_path / "out", "CONFIG": config, "MODEL": model}
    result = command(*(paths.get(word, word) for word in arguments.split()), status=2)
    assert re.search(message, result.stderr)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", [x.name for x in fields(lmkiln.TrainConfig) if numbers_in(x.type)])
def test_every_number_of_a_trainer_has_a_range(name):
    with pytest.raises(lmkiln.UserError, match=f"TrainConfig.{name}: expected .* from .* to"):
        recipe_of(lmkiln.TrainConfig(**{name: 10**31 if name in ("lr", "seed") else 10**13}))


def test_the_largest_real_uses_are_in_range():
    flags = {"vocab_size": 30_000_000, "context": 2**20, "batch_size": 2**16, "devices": 2**14}
    assert read_recipe("causal", flags | {"tokens": 4 * 10**13}, {}).vocab.size == 30_000_000
    llama_405b = {
        "model_type": "llama",
        "vocab_size": 128_256,
        "max_position_embeddings": 131_072,
        "num_hidden_layers": 126,
        "hidden_size": 16_384,
        "num_attention_heads": 128,
        "num_key_value_heads": 8,
        "intermediate_size": 53_248,
    }
    config = config_from_hf(llama_405b, "config.json", exempt=values.none_exempt)
    assert config.hidden_weights == pytest.approx(4e11, rel=0.02)


def test_a_run_with_values_over_todays_limits_resumes_and_loads(corpus, tmp_path, monkeypatch):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_type": "qwen3", "max_position_embeddings": 10**9}))
    options = {"context": 16, "model_config": config, "save_every": 10**15}
    options["set"] = {"train.clip": 1e300, "train.micro_batch": 10**9}
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(values, "_is_within_limit", lambda *_: True)
        run = lmkiln.pretrain(corpus, out=tmp_path / "run", steps=2, batch_size=2, **options)
    assert lmkiln.pretrain(corpus, out=run, steps=4, batch_size=2, **options).summary["steps"] == 4
    assert lmkiln.load(run).generate("The", max_tokens=2).startswith("The")
    with pytest.raises(lmkiln.UserError, match="expected a"):
        lmkiln.pretrain(corpus, out=tmp_path / "new", steps=2, batch_size=2, **options)


def test_a_model_whose_sizes_cannot_fit_together_is_not_built(trained_once, tmp_path):
    model = shutil.copytree(trained_once("qwen3", "bpe").path / "model", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["num_hidden_layers"] = values.limit_of(ranges.Layers).most
    config["hidden_size"] = values.limit_of(ranges.Width).most
    (model / "config.json").write_text(json.dumps(config | {"intermediate_size": 2**20}))
    with pytest.raises(lmkiln.UserError, match=r"4,096 layers .* of memory, and this machine has"):
        lmkiln.load(model)
