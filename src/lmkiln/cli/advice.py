"""What to say about an argument that a command does not take."""

import re
import shlex
from difflib import get_close_matches
from typing import get_args

from cyclopts import CycloptsError, UnknownOptionError, UnusedCliTokensError

from lmkiln.config import synonyms
from lmkiln.config.recipe import PREPARING_KEYS, SCORING_KEYS
from lmkiln.config.values import flag
from lmkiln.objectives.recipes import setting_types

# How the keys begin that each command's --set takes.
_SETTABLE = {
    "train": ("",),
    "plan": ("",),
    "sweep": ("",),
    "eval": SCORING_KEYS,
    "prepare": PREPARING_KEYS,
    "inspect": PREPARING_KEYS,
}
# For flags of other trainers that no setting stands for.
_TRAINING_NOTES = {
    r"resume.*": "The same command again resumes the run in --out.",
    r"grad.*accum.*": "--batch-size is the whole step, and --set train.micro_batch=N divides it.",
    r"(bf16|fp16|fp32)": r"Use --precision \1.",
    r"eval_(steps|every|interval)": "--set train.validations=N sets how many the run has.",
}


def for_unknown_flag(error: UnknownOptionError, arguments: list[str]) -> str:
    given = (error.token.keyword or error.token.value).partition("=")[0]
    flags = [name for x in error.argument_collection for name in x.names if name.startswith("--")]
    advice = _advice(_command(error), given, _value_of(given, arguments), flags)
    return f"Unknown option: {given}. {advice}"


def for_unused_arguments(error: UnusedCliTokensError) -> str:
    command = _command(error)
    unused = shlex.join(error.unused_tokens or [])
    return f"{unused}: more arguments than {command} takes. See lmkiln {command} --help."


def _advice(command: str, given: str, value: str | None, flags: list[str]) -> str:
    name = given.lstrip("-").replace("-", "_")
    if flag(name) in flags:
        return f"Did you mean {flag(name)}?"
    keywords = [x.removeprefix("--").replace("-", "_") for x in flags]
    if keyword := synonyms.keyword_for(name, [*keywords, *(f"{x}_" for x in keywords)]):
        return f"Did you mean {flag(keyword)}?"
    if overrides := _overrides(command, name, value):
        return f"Use {overrides}."
    for pattern, note in _TRAINING_NOTES.items() if command in ("train", "plan", "sweep") else ():
        if found := re.fullmatch(pattern, name):
            return found.expand(note)
    names = [x.removeprefix("--") for x in flags]
    if nearest := get_close_matches(given.lstrip("-"), names, n=1, cutoff=0.7):
        return f"Did you mean --{nearest[0]}?"
    return f"See lmkiln {command} --help."


def _overrides(command: str, name: str, value: str | None) -> str | None:
    """The --set that does what this flag was meant to."""
    types = setting_types()
    keys = [key for key in types if key.startswith(_SETTABLE.get(command, ()))]
    key = synonyms.key_for(name.removeprefix("no_"), keys)
    if key is None:
        return None
    if bool in (types[key], *get_args(types[key])):
        is_off = name.startswith("no_") or (value or "").lower() == "false"
        value = "false" if is_off else "true"
    settings = synonyms.assignments(name, key, value or "VALUE")
    return " ".join(f"--set {shlex.quote(f'{key}={value}')}" for key, value in settings.items())


def _value_of(given: str, arguments: list[str]) -> str | None:
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=True):
        if argument.startswith(f"{given}="):
            return argument.partition("=")[2]
        if argument == given:
            return None if following.startswith("--") else following
    return None


def _command(error: CycloptsError) -> str:
    return " ".join(error.command_chain or ())
