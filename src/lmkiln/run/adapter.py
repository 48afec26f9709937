"""A run's LoRA adapter: adding it to the model, and writing it out, alone and merged."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lmkiln.models.io.adapter import save_adapter
from lmkiln.models.io.folder import save_model
from lmkiln.models.lora import add_lora, merged_state
from lmkiln.models.model import Model
from lmkiln.run.base_model import BaseModel
from lmkiln.run.folder import RunFolder
from lmkiln.run.setup import Setup


def adapt(model: Model[Any, Any], setup: Setup, known_tokens: int) -> None:
    """`known_tokens` are those of the base model.

    A frozen model could never tell apart tokens that it has not learnt, so it would not stop at an
    end token that is one of those.
    """
    lora, store = setup.plan.lora, setup.store
    new = range(known_tokens, len(store.tokenizer))
    tokens = sorted({*setup.objective.end_ids(store), *new}) if lora.tokens else []
    add_lora(model, lora.rank, lora.scale, tokens, quantises=lora.base_type == "int8")


def save_adapted(
    folder: RunFolder, setup: Setup, model: Model[Any, Any], learnt: Mapping[str, Tensor]
) -> None:
    lora, tokenizer, base = setup.plan.lora, setup.store.tokenizer, BaseModel.of(folder)
    settings = {
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "base_model_name_or_path": base.name,
        "revision": base.revision,
    }
    save_adapter(folder.adapter, model, tokenizer, learnt, settings)
    save_model(folder.model, model, tokenizer, merged_state(model, learnt, lora.scale))
