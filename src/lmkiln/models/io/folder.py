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
from lmkiln.models.family import ModelConfig
from lmkiln.models.io import keras
from lmkiln.models.io.weight_files import SHARDS, WEIGHTS, shard_names, write_weight_files
from lmkiln.models.io.weight_types import hf_dtype, saved_types, with_stored_types
from lmkiln.models.model import Model
from lmkiln.models.t5 import T5Config
from lmkiln.models.table import config_to_hf, with_hf_defaults
from lmkiln.ops.tensor_files import StoredTensor, Target, are_equal, read_tensors
from lmkiln.terminal import warn
from lmkiln.tokenizer.configs import GENERATION_CONFIG, TOKENIZER_CONFIG, one_or_several
from lmkiln.tokenizer.tokenizer import Framing, Tokenizer

FORMAT = 1
CONFIG = "config.json"
WEIGHT_FILES = WEIGHTS, SHARDS, "pytorch_model.bin", "tf_model.h5"  # The first there is read.

# Older files have constants, second names of tied weights, and a bias that T5 never reads.
_NOT_WEIGHTS = re.compile(
    r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)"
    r"|.*\.EncDecAttention\.relative_attention_bias\.weight"
    r"|cls\.predictions\.decoder\.bias|bert\.embeddings\.position_ids"
)
_HEADS = "lm_head.weight", "cls.predictions.decoder.weight"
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
    views = model.hf_views(weights or model.stored_state())
    generation = _generation_config(tokenizer)
    token_ids = {key: generation[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = (
        config_to_hf(replace(model.config, weight_type=None, fp32_weights=()), model.head.hf_suffix)
        | model.config.hf_additions()
        | token_ids
        | {"dtype": hf_dtype(model.config), "lmkiln_format": FORMAT}
    )
    framing: Framing = "pair" if model.config.kind == "encoder" else None
    if isinstance(model.config, EncoderDecoderConfig):
        framing = "end"
        start = {"decoder_start_token_id": model.config.start_id, "bos_token_id": None}
        config |= start | {"is_encoder_decoder": True}
        generation |= start
    if isinstance(model.config, T5Config):
        # transformers takes this key for whether to scale, and the tensors for whether to tie.
        config["tie_word_embeddings"] = model.config.scaled

    def write(target: Path) -> None:
        write_weight_files(target, views, saved_types(model.config, views))
        if not (target / CONFIG).exists():  # It comes last: with it, the folder is a model.
            tokenizer.save(target, framing)
            if model.config.hf_forces_tokenizer and tokenizer.kind != "loaded":
                warn(
                    f"For a {model.config.model_type}, AutoTokenizer of transformers splits text "
                    "by that family's rules. Load this tokenizer with PreTrainedTokenizerFast."
                )
            if framing == "pair":  # So that `truncation=True` cuts a function as lmkiln does.
                limit = {"model_max_length": model.config.context}
                write_json(target / TOKENIZER_CONFIG, read_json(target / TOKENIZER_CONFIG) | limit)
                (target / GENERATION_CONFIG).unlink(missing_ok=True)
            else:
                write_json(target / GENERATION_CONFIG, generation)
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


def load_weights(model: Model[Any, Any], tensors: Stored, rows: int, source: Path) -> None:
    """The stored embedding matrices have `rows` rows. Any more of the model's are left alone."""
    if isinstance(model.config, T5Config):
        tensors = _distinct_t5_embeddings(tensors)
    state = load_targets(model, rows)
    views = model.hf_views(state)
    prefix = next(iter(views)).partition(".")[0]  # A model saved without its head lacks this.
    found, heads = {}, {}
    described = "config.json" if model.config.is_stock else "the network of --model"
    for stored, tensor in tensors.items():
        name = stored if stored in views else f"{prefix}.{stored}"
        if name in views and views[name].shape == tensor.shape:
            found[name] = tensor
        elif stored in _HEADS and model.config.tied and model.config.is_stock:
            heads[stored] = tensor
        elif not (model.config.is_stock and _NOT_WEIGHTS.fullmatch(stored)):
            raise UserError(f"{source}: {stored} does not match {described}.")
    targets = {name: view for name, view in views.items() if isinstance(view, Target)}
    if missing := targets.keys() - found.keys():
        raise UserError(f"{source}: {min(missing)} is missing, so it does not match {described}.")
    for name, head in heads.items():
        embedding = next(found[x] for x in targets if views[x] is state["embedding.weight"])
        if not are_equal(head, embedding):
            raise UserError(f"{source}: {name} is not tied, so it does not match config.json.")
    for name, target in targets.items():
        target.load(found[name])


def load_targets(model: Model[Any, Any], rows: int) -> dict[str, Target]:
    """The state dict, with only so many rows of each embedding matrix and of the LM head."""
    matrices = model.token_matrices()
    state = model.stored_state()
    return {name: Target.of(x, rows if name in matrices else None) for name, x in state.items()}
