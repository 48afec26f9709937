"""A model as a Hugging Face folder: config.json, model.safetensors and the tokenizer's files."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from lmkiln.errors import UserError
from lmkiln.files import atomic, check_format, read_json, write_json
from lmkiln.models.encoder_decoder import EncoderDecoderConfig
from lmkiln.models.encoder_heads import PoolingHead
from lmkiln.models.family import ModelConfig
from lmkiln.models.io import keras
from lmkiln.models.io.inputs import framing_of, tokenizer_to_save
from lmkiln.models.io.sentence_transformers import save_pooling
from lmkiln.models.io.weight_files import SHARDS, WEIGHTS, shard_names, write_weight_files
from lmkiln.models.io.weight_types import hf_dtype, saved_types, with_stored_types
from lmkiln.models.model import Model
from lmkiln.models.t5 import T5Config
from lmkiln.models.table import config_to_hf, with_hf_defaults
from lmkiln.ops.tensor_files import StoredTensor, Target, are_equal, read_tensors
from lmkiln.terminal import warn
from lmkiln.tokenizer.configs import GENERATION_CONFIG, one_or_several
from lmkiln.tokenizer.tokenizer import Tokenizer

FORMAT = 1
CONFIG = "config.json"
WEIGHT_FILES = WEIGHTS, SHARDS, "pytorch_model.bin", "tf_model.h5"  # The first there is read.

# Older files have constants, second names of tied weights, and a bias that T5 never reads.
_NOT_WEIGHTS = re.compile(
    r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)"
    r"|.*\.EncDecAttention\.relative_attention_bias\.weight"
    r"|(\w+\.)?embeddings\.(position|token_type)_ids"
)
_TIED_HEADS = (
    *("lm_head.weight", "cls.predictions.decoder.weight"),
    *("lm_head.decoder.weight", "vocab_projector.weight"),
)
_OF_ANY_HEAD = re.compile(r"(cls|lm_head|vocab_\w+|(pre_)?classifier|score|(\w+\.)?pooler)\..*")
_OLD_NAMES = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".decoder.bias": ".bias",
}
# A T5 may store any of these. The first that it has stands in for those that it lacks.
_T5_EMBEDDINGS = (
    *("shared.weight", "encoder.embed_tokens.weight"),
    *("decoder.embed_tokens.weight", "lm_head.weight"),
)

Stored = Mapping[str, StoredTensor | Tensor]


def save_model(
    folder: Path,
    model: Model[Any, Any],
    tokenizer: Tokenizer,
    weights: Mapping[str, Any] | None = None,
) -> None:
    """Creates the folder atomically; later calls replace its weights.

    `weights` stand in for the model's own, which may be sharded or changing.
    """
    views = model.saved_views(weights or model.stored_state())
    tokenizer = tokenizer_to_save(tokenizer, model)
    generation = _generation_config(tokenizer)
    token_ids = {key: generation[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    in_json = replace(model.config, weight_type=None, fp32_weights=(), pooling=None)
    config = (
        token_ids
        | config_to_hf(in_json, model.head.hf_suffix)
        | model.config.hf_additions()
        | {"dtype": hf_dtype(model.config), "lmkiln_format": FORMAT}
    )
    if labels := model.config.labels:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: number for number, label in enumerate(labels)}
    if isinstance(model.config, EncoderDecoderConfig):
        start = {"decoder_start_token_id": model.config.start_id, "bos_token_id": None}
        config |= start | {"is_encoder_decoder": True}
        generation |= start
    if isinstance(model.config, T5Config):
        # transformers takes this key for whether to scale, and the tensors for whether to tie.
        config["tie_word_embeddings"] = model.config.scaled

    def write(target: Path) -> None:
        write_weight_files(target, views, saved_types(model.config, views))
        if not (target / CONFIG).exists():  # It comes last: with it, the folder is a model.
            tokenizer.save(target, framing_of(model.config))
            if model.config.hf_forces_tokenizer and tokenizer.kind != "loaded":
                warn(
                    f"For a {model.config.model_type}, AutoTokenizer of transformers splits text "
                    "by that family's rules. Load this tokenizer with PreTrainedTokenizerFast."
                )
            if model.config.kind == "encoder" or model.config.labels:
                (target / GENERATION_CONFIG).unlink(missing_ok=True)
            else:
                write_json(target / GENERATION_CONFIG, generation)
            if isinstance(model.head, PoolingHead):
                save_pooling(target, model.head.config)
            write_json(target / CONFIG, config)

    if folder.exists():
        write(folder)
        return
    with atomic(folder) as draft:
        draft.mkdir()
        write(draft)


def update_config(folder: Path, config: ModelConfig, fields: Mapping[str, Any]) -> None:
    """Sets fields of the `config` that a folder has."""
    changes = {config.hf_names[name]: value for name, value in fields.items()}
    write_json(folder / CONFIG, read_json(folder / CONFIG) | changes)


def _generation_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """That of the checkpoint which the tokenizer came with, or else one that bans padding."""
    config: dict[str, Any] = {"bos_token_id": tokenizer.first_id, "pad_token_id": tokenizer.pad_id}
    config |= tokenizer.configs.generation
    config["eos_token_id"] = one_or_several(tokenizer.stop_ids)
    config.pop("decoder_start_token_id", None)  # It is the model's, not the tokenizer's.
    is_inherited = bool(tokenizer.configs.generation.keys() - {"eos_token_id"})
    usual = [] if is_inherited else [tokenizer.filler_id, tokenizer.unk_id]
    suppressed = config.pop("suppress_tokens", None) or usual
    if suppressed := [n for n in suppressed if n is not None and n not in tokenizer.stop_ids]:
        config["suppress_tokens"] = suppressed
    return config


def read_config(path: Path) -> dict[str, Any]:
    hf = read_json(path)
    check_format(path, hf.get("lmkiln_format", FORMAT), FORMAT)
    return with_hf_defaults(hf)


def stored_tensors(path: Path) -> Stored:
    """Those of one of `WEIGHT_FILES`."""
    if path.name == SHARDS:
        shards = (stored_tensors(path.with_name(name)) for name in shard_names(path))
        return {name: tensor for shard in shards for name, tensor in shard.items()}
    try:
        if path.suffix == ".h5":
            return keras.read_tensors(path)
        if path.suffix == ".bin":  # With weights_only, the file can run no code.
            mapped = zipfile.is_zipfile(path)
            return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=mapped))
        return read_tensors(path)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path}: holds more than tensors, and lmkiln never runs pickled code. "
            f"Save the model as {WEIGHTS}."
        ) from error
    except (OSError, SafetensorError, RuntimeError, EOFError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path}: cannot read the weights ({cause}).") from error


def as_stored(config: ModelConfig, weights: Path) -> ModelConfig:
    """With what only the tensors tell: their type, and whether a T5 is tied, which
    `transformers` says of every one.
    """
    tensors = stored_tensors(weights)
    own = {name: tensor for name, tensor in tensors.items() if not _NOT_WEIGHTS.fullmatch(name)}
    config = with_stored_types(config, own)
    if not isinstance(config, T5Config):
        return config
    names = _distinct_t5_embeddings(tensors)
    if "shared.weight" not in names:
        return config
    own_decoder_embedding = "decoder.embed_tokens.weight" in names or None
    tied = "lm_head.weight" not in names
    return replace(config, tied=tied, own_decoder_embedding=own_decoder_embedding)


def _distinct_t5_embeddings(tensors: Stored) -> Stored:
    """With the matrices that `transformers` would use: the encoder's embedding as shared.weight,
    and the decoder's and the LM head only where they differ from it.
    """
    stand_in = next((tensors[name] for name in _T5_EMBEDDINGS if name in tensors), None)
    if stand_in is None:
        return tensors
    _, encoder_name, *other_names = _T5_EMBEDDINGS
    encoder = tensors.get(encoder_name, stand_in)
    found = {"shared.weight": encoder}
    for name in other_names:
        matrix = tensors.get(name, stand_in)
        if matrix is not encoder and not are_equal(matrix, encoder):
            found[name] = matrix
    return found | {name: x for name, x in tensors.items() if name not in _T5_EMBEDDINGS}


def load_weights(
    model: Model[Any, Any], tensors: Stored, rows: int, source: Path, with_head: bool = True
) -> None:
    """The stored embedding matrices have `rows` rows. Any more of the model's are left alone, and
    so is its head unless it is loaded `with_head`.
    """
    config = model.config
    if isinstance(config, T5Config):
        tensors = _distinct_t5_embeddings(tensors)
    state = load_targets(model, rows)
    needed = model.backbone.hf_views(state)
    views = model.hf_views(state) if with_head or model.head.is_optional else needed
    needed = needed if model.head.is_optional else views
    prefix = next(iter(views)).partition(".")[0]  # A model saved without its head lacks this.
    # An encoder's file may have the heads of several tasks.
    has_other_heads = config.is_stock and (config.kind == "encoder" or not with_head)
    found, heads = {}, {}
    described = "config.json" if config.is_stock else "the network of --model"
    for stored, tensor in tensors.items():
        name = _renamed(stored) if config.is_stock else stored
        name = name if name in views else f"{prefix}.{name}"
        if name in views and views[name].shape == tensor.shape:
            found[name] = tensor
        elif stored in _TIED_HEADS and config.tied and config.is_stock and with_head:
            heads[stored] = tensor
        elif has_other_heads and name not in views and _OF_ANY_HEAD.fullmatch(stored):
            continue
        elif not (config.is_stock and _NOT_WEIGHTS.fullmatch(stored)):
            raise UserError(f"{source}: {stored} does not match {described}.")
    if missing := {name for name, x in needed.items() if isinstance(x, Target)} - found.keys():
        raise UserError(f"{source}: {min(missing)} is missing, so it does not match {described}.")
    targets = {name: views[name] for name in found if isinstance(views[name], Target)}
    for name, head in heads.items():
        embedding = next(found[x] for x in targets if views[x] is state["embedding.weight"])
        if not are_equal(head, embedding):
            raise UserError(f"{source}: {name} is not tied, so it does not match config.json.")
    for name, target in targets.items():
        target.load(found[name])


def _renamed(name: str) -> str:
    old = next(filter(name.endswith, _OLD_NAMES), None)
    return name.removesuffix(old) + _OLD_NAMES[old] if old else name


def load_targets(model: Model[Any, Any], rows: int) -> dict[str, Target]:
    """The state dict, with only so many rows of each embedding matrix and of the LM head."""
    matrices = model.token_matrices()
    state = model.stored_state()
    return {name: Target.of(x, rows if name in matrices else None) for name, x in state.items()}
