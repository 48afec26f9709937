"""A LoRA adapter as a folder that PEFT reads."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkiln.files import atomic, write_json
from lmkiln.models.io.inputs import framing_of, tokenizer_to_save
from lmkiln.models.lora import ROW_IDS, ROW_VALUES, A, B, frozen_weights
from lmkiln.models.model import Model
from lmkiln.ops.tensor_files import write_tensors
from lmkiln.tokenizer.tokenizer import Tokenizer

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_TASKS = {"decoder": "CAUSAL_LM", "encoder-decoder": "SEQ_2_SEQ_LM"}


def save_adapter(
    folder: Path,
    model: Model[Any, Any],
    tokenizer: Tokenizer,
    learnt: Mapping[str, Tensor],
    settings: Mapping[str, Any],
) -> None:
    """`settings` are those of PEFT's config that the model does not tell. That file comes last."""
    tensors: dict[str, Tensor] = {}
    targets, tokens, is_transposed = set(), {}, False
    for stem, (module, transposes) in _hf_modules(model).items():
        key = f"base_model.model.{module}"
        if stem + A in learnt:
            tensors[f"{key}.lora_A.weight"] = learnt[stem + A]
            tensors[f"{key}.lora_B.weight"] = learnt[stem + B]
            # An encoder's head has layers whose last names are those of a block's.
            is_encoder = model.config.kind == "encoder"
            targets.add(re.split(r"\.\d+\." if is_encoder else r"\.", module)[-1])
            is_transposed |= transposes
        elif stem + ROW_IDS in learnt:
            tensors[f"{key}.token_adapter.trainable_tokens_delta"] = learnt[stem + ROW_VALUES]
            tokens[module.rpartition(".")[2]] = learnt[stem + ROW_IDS].tolist()
    head = model.head.hf_views(learnt) if model.head.is_trained_with_adapter else {}
    tensors |= {f"base_model.model.{name}": weight for name, weight in head.items()}
    whole = {"pooler" if ".pooler." in name else name.partition(".")[0] for name in head}
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.config.labels else _TASKS.get(model.config.kind),
        "modules_to_save": sorted(whole) or None,
        "target_modules": sorted(targets),
        "fan_in_fan_out": is_transposed,
        "trainable_token_indices": tokens or None,
        "inference_mode": True,
        **settings,
    }
    folder.mkdir(exist_ok=True)
    with atomic(folder / WEIGHTS) as draft:
        write_tensors(draft, tensors)
    if not (folder / CONFIG).exists():
        # By its size, PEFT's Auto classes make room in the base for any new tokens.
        tokenizer_to_save(tokenizer, model).save(folder, framing_of(model.config))
    write_json(folder / CONFIG, config)


def _hf_modules(model: Model[Any, Any]) -> dict[str, tuple[str, bool]]:
    """For each matrix, by its stored name without "weight": its module's name in `transformers`,
    and whether it is transposed there.
    """
    state = {name: torch.empty(x.shape, device="meta") for name, x in frozen_weights(model).items()}
    names = {id(tensor): name for name, tensor in state.items()}
    modules = {}
    for theirs, view in model.saved_views(state).items():
        ours = names.get(id(view if view._base is None else view._base), "")
        if ours.endswith("weight") and view.ndim == 2:
            stem = ours.removesuffix("weight")
            modules[stem] = theirs.removesuffix(".weight"), not view.is_contiguous()
    return modules
