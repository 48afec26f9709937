"""A model as a Hugging Face folder: config.json, model.safetensors and the tokenizer's files."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lmkiln.errors import UserError
from lmkiln.files import atomic, read_json, write_json
from lmkiln.models.causal import CausalModel
from lmkiln.models.families import build_model, config_from_hf, config_to_hf
from lmkiln.ops.tensor_files import write_tensors
from lmkiln.vocab.vocabulary import Vocabulary

FORMAT = 1
_WEIGHTS = "model.safetensors"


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
    if folder.exists():
        with atomic(folder / _WEIGHTS) as draft:
            write_tensors(draft, views)
        return
    token_ids = {
        "bos_token_id": vocabulary.boundary_id,
        "eos_token_id": vocabulary.boundary_id,
        "pad_token_id": vocabulary.padding_id,
    }
    config = config_to_hf(model.config) | token_ids | {"dtype": "float32", "lmkiln_format": FORMAT}
    with atomic(folder) as draft:
        draft.mkdir()
        write_json(draft / "config.json", config)
        vocabulary.save(draft)
        write_tensors(draft / _WEIGHTS, views)


def load_model(folder: Path) -> tuple[CausalModel, Vocabulary]:
    hf = read_json(folder / "config.json")
    if hf.get("lmkiln_format", FORMAT) != FORMAT:
        raise UserError(f"{folder}: a later version of lmkiln wrote this model. Upgrade lmkiln.")
    config = config_from_hf(hf, str(folder / "config.json"))
    vocabulary = Vocabulary.load(folder)
    if len(vocabulary) > config.vocab_size:
        raise UserError(f"{folder}: the vocabulary has more tokens than the model has rows.")
    with torch.random.fork_rng(devices=[]):
        model = build_model(config)
    path, views = folder / _WEIGHTS, model.hf_views(model.state_dict())
    try:
        with safe_open(path, framework="pt") as stored:
            found = {(name, *stored.get_slice(name).get_shape()) for name in stored.offset_keys()}
            if odd := found ^ {(name, *view.shape) for name, view in views.items()}:
                raise UserError(f"{path}: {min(odd)[0]} does not match config.json.")
            for name, view in views.items():
                view.copy_(stored.get_tensor(name))
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path}: cannot read the weights ({error}).") from error
    return model.eval(), vocabulary
