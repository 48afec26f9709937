"""Knows runs, token stores and models by the names of their files, wherever those lie."""

import re
from collections import defaultdict
from collections.abc import Collection

# lmkiln leaves this file in the folders it writes, so that its output is never read as data.
OUTPUT_MARKER = ".lmkiln"

_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model.*\.bin|tf_model\.h5")
_SURELY_A_MODELS = re.compile(
    r"(tokenizer|adapter|generation|preprocessor)_config\.json|special_tokens_map\.json"
    r"|tokenizer\.(json|model)|added_tokens\.json|chat_template\.\w+|training_args\.bin"
    r"|(pytorch|adapter)_model.*\.bin|.*\.(safetensors|bin)\.index\.json"
)
_PERHAPS_A_MODELS = re.compile(
    r"config\.json|vocab\.(json|txt)|merges\.txt|.*\.model|(trainer_state|\w+_results)\.json"
)


def is_output_folder(base_names: Collection[str]) -> bool:
    """By the names in it: a run, a token store, or a model from anywhere."""
    has_config = "config.json" in base_names or "adapter_config.json" in base_names
    return OUTPUT_MARKER in base_names or (has_config and any(map(_WEIGHTS.fullmatch, base_names)))


def in_output_folders(names: Collection[str], is_named: bool) -> set[str]:
    """Of a whole listing. If the user has named it, the folder that holds it all does not count."""
    folders = _by_folder(names)
    outputs = [f"{folder}/" for folder, inner in folders.items() if is_output_folder(inner)]
    if is_named:
        outputs = [x for x in outputs if not all(name.startswith(x) for name in names)]
    prefixes = tuple(outputs)
    return {name for name in names if name.startswith(prefixes)}


def model_files(names: Collection[str]) -> set[str]:
    """Those of a model or a tokenizer that has been saved among the data."""
    found: set[str] = set()
    for folder, inner in _by_folder(names).items():
        own = set(filter(_SURELY_A_MODELS.fullmatch, inner))
        if own or is_output_folder(inner):
            own.update(filter(_PERHAPS_A_MODELS.fullmatch, inner))
        found.update(f"{folder}/{name}" if folder else name for name in own)
    return found


def _by_folder(names: Collection[str]) -> dict[str, list[str]]:
    folders = defaultdict(list)
    for name in names:
        folder, _, base_name = name.rpartition("/")
        folders[folder].append(base_name)
    return folders
