"""Prints settings.md, from the settings' own types, defaults and docstrings."""

import dataclasses
import json
from typing import Any

from lmkiln.api.trainer.config import TrainConfig
from lmkiln.asm.extraction import Extractor
from lmkiln.compat.gpt2_chinese import Numbers
from lmkiln.config import values
from lmkiln.config.generation import ChatSampling, Decoding, Matching, Sampling, Scoring, Search
from lmkiln.config.recipe import SECTIONS
from lmkiln.models.llama import Llama3Scaling
from lmkiln.models.table import FAMILIES
from lmkiln.objectives.table import OBJECTIVES, settings_class
from lmkiln.readers.formats.table import FORMATS

CHOICES = {"task.name": OBJECTIVES, "model.family": FAMILIES, "data.format": FORMATS}
OPENING = """\
# Settings

<!-- `make docs` writes this page from the code. -->

Each layer overrides the one before: the built-in recipe of `task.name`, the recipe or TOML file
given as `--recipe`, the flags, then `--set section.key=value`. In Python, that is
`set={"section.key": value}`. A run's `config.toml` is itself a recipe. It has the settings that
were given, the run's latest budget, and any value that you edit in it. Automatic choices are made
anew, to suit the new budget, data and hardware.

The defaults are those of the recipe `causal`, whose budget is 10 minutes. Where a setting has none,
and its meaning does not say otherwise, the [sizing rule](sizing.md) chooses it.

A value outside its range is refused at once. A run that already has such a value, from an earlier
version, still resumes with it. Values that are each in range may together need too much memory,
which [is refused too](planning.md#what-train-refuses).
"""
USING = {
    "`generate`": values.flagged(Sampling).values(),
    "`chat`": [values.flagged(ChatSampling)["max_tokens"]],
    "`predict`, `eval`": values.flagged(Decoding).values(),
    "`predict`": [values.flagged(Search)["top_k"]],
    "`eval`": values.flagged(Scoring).values(),
    "`asm compare`, `asm search` and `asm diff`": values.flagged(Matching).values(),
    "`asm`": values.flagged(Extractor).values(),
}


def default(field: dataclasses.Field[Any]) -> str:
    return "" if field.default in (None, ()) else f"`{json.dumps(field.default)}`"


def row(section: str, field: dataclasses.Field[Any], note: str = "") -> str:
    key, keyword = f"{section}.{field.name}", field.metadata["flag"]
    cells = [
        f"`{key}`",
        f"`{values.flag('no_' * (field.default is True) + keyword)}`" if keyword else "",
        " or ".join(CHOICES[key]) if key in CHOICES else values.meaning(field.type),
        default(field),
        note + field.metadata["help"],
    ]
    return f"| {' | '.join(cells)} |"


def objectives_rows() -> list[str]:
    owners: dict[dataclasses.Field[Any], list[str]] = {}
    for name in OBJECTIVES:
        for field in dataclasses.fields(settings_class(name))[1:]:
            owners.setdefault(field, []).append(f"`{name}`")
    return [row("task", field, f"For {' and '.join(names)}. ") for field, names in owners.items()]


def config_keys() -> dict[str, dict[str, None]]:
    """For each range, the keys of a config.json that have it."""
    keys: dict[str, dict[str, None]] = {}
    for family in FAMILIES.values():
        for field in dataclasses.fields(family.config):
            if key := family.config.hf_names.get(field.name):
                keys.setdefault(values.meaning(field.type), {})[key] = None
    for field in dataclasses.fields(Llama3Scaling):
        keys.setdefault(values.meaning(field.type), {})[f"rope_scaling.{field.name}"] = None
    return {meaning: names for meaning, names in keys.items() if "number" in meaning}


print(OPENING, end="")
for section, kind in SECTIONS.items():
    print(f"\n## {section}\n\n| Setting | Flag | Takes | Default | Meaning |\n{'|---' * 5}|")
    rows = [row(section, field) for field in dataclasses.fields(kind)]
    print(*rows, *(objectives_rows() if section == "task" else []), sep="\n")

print("\n## Using a model\n\nIn Python, `--top-k` is `top_k=`, and so on.", end=" ")
print("`asm search --top-k` has the range of `predict`'s.\n")
print(f"| Command | Flag | Takes | Default | Meaning |\n{'|---' * 5}|")
for commands, fields in USING.items():
    for field in fields:
        cells = f"`{values.flag(field.name)}`", values.meaning(field.type), default(field)
        print(f"| {commands} | {' | '.join(cells)} | {field.metadata['help']} |")

print("\n## config.json\n\nThe numbers of `--model-config`, and of a model that is opened.\n")
print("| Keys | Take |\n|---|---|")
for meaning, names in config_keys().items():
    print(f"| {', '.join(f'`{name}`' for name in names)} | {meaning} |")

print("\n## Trainer and compat\n")
print("Their other numbers have the range of the setting or the flag that they stand for.\n")
print("| Number | Takes |\n|---|---|")
print(f"| `TrainConfig.workers` | {values.meaning(TrainConfig.__annotations__['workers'])} |")
for field in dataclasses.fields(Numbers):
    print(f"| `compat --{field.name}` | {values.meaning(field.type)} |")
