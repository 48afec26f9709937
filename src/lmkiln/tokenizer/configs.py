"""What a checkpoint says about its tokenizer and about generation, kept to be saved again."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from lmkiln.errors import UserError
from lmkiln.files import read_json

TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TEMPLATE, TEMPLATE_JSON = "chat_template.jinja", "chat_template.json"
# Those of sentence-transformers.
SENTENCE_CONFIG, SENTENCE_ENCODER = "config_sentence_transformers.json", "sentence_bert_config.json"
CONFIG_FILES = (
    *(TOKENIZER_CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS, TEMPLATE, TEMPLATE_JSON),
    *(SENTENCE_CONFIG, SENTENCE_ENCODER),
)

_TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id"
_TOKEN_LISTS = "additional_special_tokens", "extra_special_tokens"
# These describe files or classes that are not saved again, or repeat tokenizer.json.
_NOT_KEPT = (
    *("lmkiln", "tokenizer_class", "auto_map", "backend", "model_input_names"),
    *("name_or_path", "is_local", "added_tokens_decoder", "vocab_size"),
)


@dataclass(frozen=True)
class Configs:
    tokenizer: Mapping[str, Any] = field(default_factory=dict)  # As in tokenizer_config.json.
    generation: Mapping[str, Any] = field(default_factory=dict)  # As in generation_config.json.
    sentence: Mapping[str, Any] = field(default_factory=dict)  # As in SENTENCE_CONFIG.

    @property
    def prompts(self) -> dict[str, str]:
        """What an embedding model reads before a text, by name."""
        return dict(self.sentence.get("prompts") or {})

    def prompt_for(self, role: Literal["query", "document"] | None) -> str:
        """As sentence-transformers chooses it. It saves an empty one for a role that has none."""
        names = {"query": ["query"], "document": ["document", "passage", "corpus"], None: []}[role]
        own = [self.prompts[name] for name in names if name in self.prompts]
        if own:
            return next(filter(None, own), "")
        return self.prompts.get(self.sentence.get("default_prompt_name") or "", "")

    @property
    def chat_template(self) -> str | None:
        return named_templates(self.tokenizer.get("chat_template")).get("default")

    @property
    def named_tokens(self) -> dict[str, str | None]:
        """By role. None is a role that the checkpoint leaves empty."""
        more = self.tokenizer.get("extra_special_tokens")
        named = {key: token for key, token in self.tokenizer.items() if _is_role(key, token)}
        return named | (more if isinstance(more, dict) else {})

    @property
    def eos_ids(self) -> list[int]:
        return _listed(self.generation.get("eos_token_id"))

    def over(self, other: "Configs") -> "Configs":
        """With what only the `other` has."""
        return Configs(**{name: {**x, **vars(self)[name]} for name, x in vars(other).items()})

    def with_chat_template(self, text: str) -> "Configs":
        templates = named_templates(self.tokenizer.get("chat_template")) | {"default": text}
        return replace(self, tokenizer={**self.tokenizer, "chat_template": _stored(templates)})

    def with_eos_ids(self, ids: list[int]) -> "Configs":
        return replace(self, generation={**self.generation, "eos_token_id": one_or_several(ids)})


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    """With special tokens as plain strings, and the chat templates from wherever they are."""
    config: dict[str, Any] = {}
    for name in (SPECIAL_TOKENS, TOKENIZER_CONFIG):
        config |= _read_if_there(folder / name)
    for key, value in config.items():
        if key.endswith("_token"):
            config[key] = _content(value)
        elif key in _TOKEN_LISTS and isinstance(value, list):
            config[key] = [_content(token) for token in value]
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / TEMPLATE).is_file():
        files["default"] = folder / TEMPLATE
    texts = {name: path.read_text("utf-8", errors="replace") for name, path in files.items()}
    if texts:
        config["chat_template"] = _stored(texts)
    elif not config.get("chat_template"):
        config |= _read_if_there(folder / TEMPLATE_JSON)
    try:
        named_templates(config.get("chat_template"))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f'{folder}: "chat_template" is neither a text nor a list of named templates. '
            f"Correct it in {TOKENIZER_CONFIG}."
        ) from error
    return config


def kept_settings(config: Mapping[str, Any], tokens: Collection[str]) -> dict[str, Any]:
    """Those of a tokenizer's config that hold once it is saved again. `transformers` would add a
    named token that is not among the `tokens`, and the model has no embedding for it.
    """
    kept = {}
    for key, value in config.items():
        if key in _NOT_KEPT or key.endswith("_file"):
            continue
        if key in _TOKEN_LISTS and isinstance(value, list):
            kept[key] = [token for token in value if token in tokens]
        elif not _is_role(key, value) or value is None or value in tokens:
            kept[key] = value
    return kept


def read_model_config(folder: Path) -> dict[str, Any]:
    return _read_if_there(folder / "config.json")


def read_generation_config(folder: Path, size: int) -> dict[str, Any]:
    """With the token ids of config.json too, and without any beyond the `size` tokens."""
    model, own = read_model_config(folder), _read_if_there(folder / GENERATION_CONFIG)
    generation = {key: value for key, value in own.items() if key not in _TOKEN_IDS}
    for key in _TOKEN_IDS:
        given = [*_listed(own.get(key)), *_listed(model.get(key))]
        if ids := [number for number in dict.fromkeys(given) if 0 <= number < size]:
            generation[key] = one_or_several(ids) if key == "eos_token_id" else ids[0]
    return generation


def read_sentence_config(folder: Path) -> dict[str, Any]:
    found = _read_if_there(folder / SENTENCE_CONFIG)
    prompts = found.get("prompts") or {}
    if not (isinstance(prompts, dict) and all(isinstance(x, str) for x in prompts.values())):
        raise UserError(f'{folder / SENTENCE_CONFIG}: expected "prompts" to have a text a name.')
    return found


def lowers_case(folder: Path) -> bool:
    """Whether sentence-transformers does so for the model, whatever its tokenizer does."""
    return bool(_read_if_there(folder / SENTENCE_ENCODER).get("do_lower_case"))


def one_or_several(ids: list[int]) -> int | list[int] | None:
    """As configs hold their EOS ids."""
    return ids[0] if len(ids) == 1 else ids or None


def named_templates(stored: Any) -> dict[str, str]:
    if not stored:
        return {}
    if isinstance(stored, str):
        return {"default": stored}
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return dict(stored)


def _stored(templates: Mapping[str, str]) -> str | list[dict[str, str]]:
    if list(templates) == ["default"]:
        return templates["default"]
    return [{"name": name, "template": text} for name, text in templates.items()]


def _is_role(key: str, value: Any) -> bool:
    """Not a switch such as add_bos_token."""
    return key.endswith("_token") and not key.startswith("add_") and isinstance(value, str | None)


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _listed(ids: Any) -> list[int]:
    return [number for number in (ids if isinstance(ids, list) else [ids]) if type(number) is int]


def _read_if_there(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
