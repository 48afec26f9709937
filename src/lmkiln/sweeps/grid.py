"""A grid of settings: its combinations, their names, and the command that trains one."""

import itertools
import json
import math
import os
import re
import shlex
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lmkiln.cache import fingerprint
from lmkiln.config.recipe import FLAGS, SECTIONS
from lmkiln.config.synonyms import key_for
from lmkiln.config.values import flag
from lmkiln.errors import UserError, suggest
from lmkiln.objectives.recipes import setting_types

MOST_RUNS = 10_000

_KEYWORDS = {key: keyword for keyword, key in FLAGS.items()}
_NOT_SWEPT = {
    "train.seed": "Give their number with --seeds",
    "task.name": "Two objectives have no score in common",
    "train.devices": "It changes no result",
}


@dataclass(frozen=True)
class Combination:
    settings: dict[str, Any]  # By the names that the user gave.

    def applied_to(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords of `pretrain`."""
        changed = {**keywords, "set": dict(keywords.get("set") or {})}
        for name, value in self.settings.items():
            key = _key_of(name)
            changed["set"].pop(key, None)
            if key in _KEYWORDS:
                changed[_KEYWORDS[key]] = value
            else:
                changed["set"][key] = value
        return changed

    def run_name(self, seed: int) -> str:
        """Of its folder. It is the same in any grid, so a sweep can be widened."""
        parts = sorted(f"{_short_name(name)}={value}" for name, value in self.settings.items())
        name = ",".join(parts)
        plain = re.sub(r"[^a-z0-9=,._+-]+", "-", name.lower())[:120]
        distinct = name if plain == name else f"{plain}-{fingerprint([name])[:6]}"
        return f"{distinct},seed={seed}" if parts else f"seed={seed}"


def parse_grid(texts: Iterable[str]) -> dict[str, list[Any]]:
    """Each is KEY=A,B. A value is TOML, or else a bare word."""
    grid: dict[str, list[Any]] = {}
    for text in texts:
        name, _, values = text.partition("=")
        if not values.strip(", "):
            raise UserError(f"--grid {text}: expected KEY=A,B, as in lr=0.01,0.02.")
        try:
            found = tomllib.loads(f"values = [{values}]")["values"]
        except tomllib.TOMLDecodeError:
            found = [_value(word.strip()) for word in values.split(",") if word.strip()]
        grid.setdefault(name.strip(), []).extend(found)
    return grid


def combinations(grid: Mapping[str, Iterable[Any]], seeds: int) -> list[Combination]:
    keys = list(map(_key_of, grid))
    axes = []
    for (name, values), key in zip(grid.items(), keys, strict=True):
        if key in _NOT_SWEPT:
            raise UserError(f"--grid {name}: that cannot be swept. {_NOT_SWEPT[key]}.")
        if keys.count(key) > 1:
            raise UserError(f"--grid: {key} is there under two names. Give it once.")
        listed = (
            values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
        )
        plain = [json.loads(json.dumps(value, default=_plain)) for value in listed]
        axes.append([x for number, x in enumerate(plain) if x not in plain[:number]])
    if not 1 <= (count := seeds * math.prod(map(len, axes))) <= MOST_RUNS:
        raise UserError(f"--grid and --seeds make {count:,} runs. Give from 1 to {MOST_RUNS:,}.")
    return [Combination(dict(zip(grid, x, strict=True))) for x in itertools.product(*axes)]


def command_line(data: Sequence[str], keywords: Mapping[str, Any]) -> str:
    """`lmkiln train`, for the keywords of `pretrain`."""
    words = ["lmkiln", "train", *data]
    for keyword, value in keywords.items():
        if keyword == "set":
            texts = {
                key: json.dumps(x, default=_plain, ensure_ascii=False) for key, x in value.items()
            }
            words += (x for key, text in texts.items() for x in ("--set", f"{key}={text}"))
        elif isinstance(value, bool):
            section, _, name = FLAGS[keyword].partition(".")
            if value != getattr(SECTIONS[section], name):
                words.append(flag(keyword if value else f"no_{keyword}"))
        elif value is not None:
            for item in value if isinstance(value, list | tuple) else [value]:
                words += (
                    flag(keyword),
                    str(os.fspath(item) if isinstance(item, os.PathLike) else item),
                )
    return shlex.join(words)


def _key_of(name: str) -> str:
    """The dotted key, for that or a flag's name."""
    keys, keyword = setting_types(), name.lstrip("-").replace("-", "_")
    if key := FLAGS.get(keyword) or FLAGS.get(f"{keyword}_") or (name in keys and name):
        return key
    synonym = key_for(keyword, keys)
    names = [*keys, *(flag(known).lstrip("-") for known in FLAGS)]
    raise UserError(
        f"--grid {name}: no such setting. {suggest(name, [synonym] if synonym else names)}"
    )


def _short_name(name: str) -> str:
    key = _key_of(name)
    return _KEYWORDS.get(key, key).rstrip("_")


def _value(word: str) -> Any:
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {word}")["value"]
    return float(word) if re.fullmatch(r"\.\d+|\d+\.", word) else word


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "item"):  # NumPy's numbers.
        return value.item()
    raise UserError(
        f"A sweep's runs are other processes, so they cannot take {value!r}. Give text."
    )
