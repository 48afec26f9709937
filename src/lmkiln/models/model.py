"""A model: a backbone and a head under one root module, which FSDP2 needs for tied weights."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from lmkiln.models.family import Backbone, ModelConfig
from lmkiln.models.heads import Head
from lmkiln.models.packed import Packed
from lmkiln.ops.embeddings import Tie, TokenEmbedding, fill_identity
from lmkiln.ops.loss import OutputLayer
from lmkiln.ops.norm import LayerNorm, RMSNorm
from lmkiln.ops.shards import edited_whole

B = TypeVar("B", bound=Backbone, covariant=True)
H = TypeVar("H", bound=Head, covariant=True)


class Model(nn.Module, Generic[B, H]):
    forward_changes_weights = False  # So a checkpoint can be written from them during a step.
    stores_frozen_weights = True  # In checkpoints. Those under an adapter are its base model's.
    # Its objective gives these no gradient, and all others one. None where that is not known.
    idle_parameters: Sequence[Tensor] | None = ()

    def __init__(self, backbone: B, head: H) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        if self.config.tied and isinstance(head.output, OutputLayer):
            head.output.weight = backbone.embedding.weight
            head.output.tie = backbone.embedding.tie = Tie()

    @property
    def config(self) -> ModelConfig:
        return self.backbone.config

    @property
    def device(self) -> torch.device:
        return self.backbone.embedding.weight.device

    def forward(self, batch: Packed, *arguments: Any, **keywords: Any) -> Any:
        """The other arguments are the head's."""
        return self.head(self.backbone(batch), *arguments, **keywords)

    def initialise(self) -> None:
        """Draws the weights that training starts from."""
        embedding = self.backbone.embedding
        for part in self.modules():
            if isinstance(part, RMSNorm | LayerNorm):  # On the meta device, they got no values.
                part.reset_parameters()
        self.backbone.initialise()
        for name, weight in self.head.named_parameters():
            if weight is not embedding.weight:
                is_bias = name.endswith("bias")
                self.backbone.initialise_in_head(weight, is_bias, self._is_lm_head(weight))
        if mixing := embedding.mixing:
            with edited_whole([embedding.weight]) as (matrix,):
                parts = matrix.std() * torch.randn(mixing.parts, self.config.width)
                matrix.copy_(mixing.mix(parts))

    def reset_head(self) -> None:
        """For a trained backbone without this head. Hidden layers pass their input on."""
        for part in self.head.modules():
            for name, weight in part.named_parameters(recurse=False):
                if isinstance(part, LayerNorm):
                    part.reset_parameters()
                elif name == "weight" and part is not self.head.output:
                    fill_identity(weight)
                elif weight is not self.backbone.embedding.weight:
                    nn.init.zeros_(weight)

    def stored_name(self, name: str) -> str:
        """What a checkpoint calls a tensor. These names are a format, whatever the modules' are."""
        owner, _, inner = name.partition(".")
        return (self.head if owner == "head" else self.backbone).stored_name(inner)

    def stored_state(self) -> dict[str, Tensor]:
        return {self.stored_name(name): tensor for name, tensor in self.state_dict().items()}

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Views of a stored state in `transformers`' names and shapes, to save or to load into."""
        return self.backbone.hf_views(state) | self.head.hf_views(state)

    def saved_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """As its files name them. Those of a bare backbone lack the name of its module."""
        views = self.hf_views(state)
        is_bare = self.head.hf_suffix == "Model"
        return {name.partition(".")[2]: x for name, x in views.items()} if is_bare else views

    def token_matrices(self) -> dict[str, Tensor]:
        """The embedding matrices and the LM head's weights, by their stored names."""
        return {
            self.stored_name(f"{owner}.{name}"): weight
            for owner, module in self.named_modules()
            if isinstance(module, TokenEmbedding | OutputLayer)
            for name, weight in module.named_parameters(recurse=False)
        }

    def get_output_embeddings(self) -> nn.Module | None:
        """The name is `transformers`'. The optimizer asks it to tell the head from other layers."""
        is_tied = self.backbone.embedding.tie is not None
        return None if is_tied and self.backbone.scales_output else self.head.output

    def update_scales(self) -> dict[Tensor, float]:
        output = self.head.output.parameters() if self.head.lr_scale != 1 else ()
        return self.backbone.update_scales() | dict.fromkeys(output, self.head.lr_scale)

    def _is_lm_head(self, weight: Tensor) -> bool:
        return isinstance(self.head.output, OutputLayer) and weight is self.head.output.weight
