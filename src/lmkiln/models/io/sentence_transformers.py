"""The files by which sentence-transformers knows how a model pools its tokens."""

from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import msgspec

from lmkiln.config.values import check
from lmkiln.errors import UserError
from lmkiln.files import read_json, write_json
from lmkiln.models.encoder import EncoderConfig
from lmkiln.models.family import Pooling, PoolingMode
from lmkiln.tokenizer.configs import SENTENCE_ENCODER, TOKENIZER_CONFIG

MODULES = "modules.json"

_POOLING_FOLDER = "1_Pooling"
# Every version reads these keys. They stand in the order in which it joins their vectors.
_MODE_KEYS: dict[PoolingMode, str] = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def pooling_files(folder: Path) -> list[str]:
    """Those that its modules.json names."""
    return [f"{path}/config.json" for kind, path in _modules(folder) if kind == "Pooling"]


def with_pooling(config: EncoderConfig, folder: Path) -> EncoderConfig:
    """With the pooling and the longest input of the folder, if it has a modules.json."""
    if not (files := pooling_files(folder)):
        return config
    path = folder / files[0]
    found, kinds = read_json(path), [kind for kind, _ in _modules(folder)]
    modes = found.get("pooling_mode") or [x for x, key in _MODE_KEYS.items() if found.get(key)]
    given = {
        "modes": modes or "mean",
        "normalises": "Normalize" in kinds,
        "includes_prompt": found.get("include_prompt", True),
        "other_modules": [x for x in kinds if x not in ("Transformer", "Pooling", "Normalize")],
    }
    pooling = Pooling(**check(Pooling, given, lambda key: f"{path}, {key}"))
    limits = (
        read_json(folder / name).get(key)
        for name, key in {
            SENTENCE_ENCODER: "max_seq_length",
            TOKENIZER_CONFIG: "model_max_length",
        }.items()
        if (folder / name).is_file()
    )
    longest = next((x for x in limits if type(x) is int and x > 2), config.positions)
    return replace(config, pooling=pooling, context=min(longest, config.positions))


def save_pooling(folder: Path, config: EncoderConfig) -> None:
    pooling = config.pooling or Pooling()
    settings: dict[str, Any] = {"word_embedding_dimension": config.width}
    if list(pooling.modes) == [mode for mode in get_args(PoolingMode) if mode in pooling.modes]:
        settings |= {key: mode in pooling.modes for mode, key in _MODE_KEYS.items()}
    else:
        settings["pooling_mode"] = pooling.modes
    (folder / _POOLING_FOLDER).mkdir(exist_ok=True)
    write_json(
        folder / _POOLING_FOLDER / "config.json",
        settings | {"include_prompt": pooling.includes_prompt},
    )
    paths = {"Transformer": "", "Pooling": _POOLING_FOLDER}
    paths |= {"Normalize": "2_Normalize"} if pooling.normalises else {}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / MODULES, modules)
    write_json(folder / SENTENCE_ENCODER, {"max_seq_length": config.context})


def _modules(folder: Path) -> list[tuple[str, str]]:
    """The class and the folder of each."""
    if not (path := folder / MODULES).is_file():
        return []
    try:
        listed = msgspec.json.decode(path.read_bytes(), type=list[_Module])
    except msgspec.DecodeError as error:
        raise UserError(f"{path}: not a list of modules ({error}).") from error
    return [(module.type.rpartition(".")[2], Path(module.path).name) for module in listed]


class _Module(msgspec.Struct):
    type: str
    path: str
