"""A model as a Hugging Face folder: config.json, model.safetensors and the tokenizer's files."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lmkiln.errors import UserError
from lmkiln.files import atomic, read_json, write_json
from lmkiln.models import keras
from lmkiln.models.causal import CausalModel
from lmkiln.models.families import config_to_hf
from lmkiln.ops.tensor_files import write_tensors
from lmkiln.vocab.vocabulary import Vocabulary

FORMAT = 1
CONFIG, WEIGHTS, SHARDS = "config.json", "model.safetensors", "model.safetensors.index.json"
WEIGHT_FILES = WEIGHTS, SHARDS, "pytorch_model.bin", "tf_model.h5"  # The first there is read.

_NOT_WEIGHTS = ".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"  # In older files.


def save_model(
    folder: Path,
    model: CausalModel,
    vocabulary: Vocabulary,
    weights: Mapping[str, Tensor] | None = None,
) -> None:
    """Creates the folder in one move; later calls replace its weights in one move.

    `weights` stand in for the model's own, which may be sharded or changing.
    """
    views = model.hf_views(weights or model.state_dict())
    token_ids = {
        "bos_token_id": vocabulary.first_id,
        "eos_token_id": vocabulary.boundary_id,
        "pad_token_id": vocabulary.padding_id,
    }
    config = config_to_hf(model.config) | token_ids | {"dtype": "float32", "lmkiln_format": FORMAT}

    def write(place: Path) -> None:
        with atomic(place / WEIGHTS) as draft:
            write_tensors(draft, views)
        if not (place / CONFIG).exists():  # It comes last: with it, the folder is a model.
            vocabulary.save(place)
            write_json(place / CONFIG, config)

    if folder.exists():
        write(folder)
        return
    with atomic(folder) as draft:
        draft.mkdir()
        write(draft)


def read_config(path: Path) -> dict[str, Any]:
    hf = read_json(path)
    if hf.get("lmkiln_format", FORMAT) != FORMAT:
        raise UserError(f"{path}: a later version of lmkiln wrote this model. Upgrade lmkiln.")
    return hf


def shard_names(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise UserError(f'{index}: "weight_map" is missing.')
    return sorted({Path(str(name)).name for name in places.values()})


def stored_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Those of one of `WEIGHT_FILES`, one at a time."""
    if path.name == SHARDS:
        for name in shard_names(path):
            yield from stored_tensors(path.with_name(name))
        return
    try:
        if path.suffix == ".h5":
            yield from keras.gpt2_tensors(path)
        elif path.suffix == ".bin":  # With weights_only, the file can run no code.
            yield from torch.load(path, map_location="cpu", weights_only=True).items()
        else:
            with safe_open(path, framework="pt") as stored:
                yield from ((name, stored.get_tensor(name)) for name in stored.offset_keys())
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path}: holds more than tensors, and lmkiln never runs pickled code. "
            f"Save the model as {WEIGHTS}."
        ) from error
    except (OSError, SafetensorError, RuntimeError, EOFError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path}: cannot read the weights ({cause}).") from error


def load_weights(
    model: CausalModel, tensors: Iterable[tuple[str, Tensor]], rows: int, source: Path
) -> None:
    """The stored token tables have `rows`. Any further rows of the model's are left as they are."""
    state, tables = model.state_dict(), model.token_tables()
    views = model.hf_views({k: v[:rows] if k in tables else v for k, v in state.items()})
    prefix = next(iter(views)).partition(".")[0]  # A model saved without its head lacks this.
    missing, head = set(views), None
    for stored, tensor in tensors:
        name = stored if stored in views else f"{prefix}.{stored}"
        if name in views and views[name].shape == tensor.shape:
            views[name].copy_(tensor)
            missing.discard(name)
        elif stored == "lm_head.weight" and model.config.tied:
            head = tensor
        elif not stored.endswith(_NOT_WEIGHTS):
            raise UserError(f"{source}: {stored} does not match config.json.")
    if missing:
        raise UserError(f"{source}: {min(missing)} is missing, so it does not match config.json.")
    if head is not None and not torch.equal(head.float(), model.head.weight[:rows]):
        raise UserError(f"{source}: lm_head.weight is not tied, so it does not match config.json.")
