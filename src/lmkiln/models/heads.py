"""Heads: what turns a backbone's hidden states into predictions and losses."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from lmkiln.models.family import ModelConfig
from lmkiln.ops.loss import OutputLayer
from lmkiln.ops.softmax import Projection


class Head(nn.Module):
    """`forward` takes [N, W] hidden states, and whatever else the model was called with."""

    # What follows the family's name in the model's class in `transformers`. By default the usual.
    hf_suffix: ClassVar[str | None] = None
    is_optional: ClassVar[bool] = False  # Whether a checkpoint may lack its weights.
    is_trained_with_adapter: ClassVar[bool] = False  # Otherwise LoRA freezes it.
    lr_scale = 1.0  # Of its last layer's learning rate.

    # The last layer, which is no hidden matrix to the optimizer. An `OutputLayer` can be tied.
    output: nn.Module

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    def stored_name(self, name: str) -> str:
        """What a checkpoint calls one of its tensors."""
        return f"head.{name.removeprefix('output.')}"

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """As `Backbone.hf_views`."""
        return {name: tensor for name, tensor in state.items() if name.startswith("head.")}


class LMHead(Head):
    output: OutputLayer

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.output = OutputLayer(config.width, config.vocab_size, config.embedding_dtype)

    @property
    def projection(self) -> Projection:
        return self.output.weight

    def forward(
        self, hidden: Tensor, targets: Tensor | None = None, by_token: bool = False
    ) -> Tensor:
        """[N, V] logits. With [N] `targets`, the summed cross-entropy instead; or `by_token`, the
        [N] log-probabilities of the targets.
        """
        if targets is None:
            return self.output(hidden)
        return (self.output.log_probs if by_token else self.output.loss)(hidden, targets)

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {} if self.config.tied else {"lm_head.weight": state["head.weight"]}


def layer_views(state: Mapping[str, Any], layers: Mapping[str, str]) -> dict[str, Any]:
    """The weight and the bias of each, given its stored name and its name in `transformers`."""
    kinds = "weight", "bias"
    return {f"{y}.{kind}": state[f"{x}.{kind}"] for x, y in layers.items() for kind in kinds}
