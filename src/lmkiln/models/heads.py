"""Heads: what turns a backbone's hidden states into predictions and losses."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lmkiln.models.family import ModelConfig
from lmkiln.ops.activation import activate
from lmkiln.ops.linear import Linear
from lmkiln.ops.loss import OutputLayer
from lmkiln.ops.norm import LayerNorm
from lmkiln.ops.softmax import Projection


class Head(nn.Module):
    """`forward` takes [N, W] hidden states, and whatever else the model was called with."""

    # What follows the family's name in the model's class in `transformers`. By default the usual.
    hf_suffix: ClassVar[str | None] = None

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


class PreTrainingHead(Head):
    """BERT's two (Devlin et al., 2019): a pooler for a sequence's vector, and an MLP to tokens."""

    output: OutputLayer

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.output = OutputLayer(config.width, config.vocab_size, config.embedding_dtype, True)
        self.pooler = Linear(config.width, config.width)
        self.transform = Linear(config.width, config.width)
        self.transform_norm = LayerNorm(config.width, config.norm_eps, is_residual=True)

    def forward(
        self, hidden: Tensor, targets: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The last of `hidden` predict the [M] `targets`, and those before them are pooled.

        Returns the [N - M, W] vectors, and the summed cross-entropy of any targets.
        """
        loss = None
        if targets is not None:
            hidden, predicting = hidden.split([len(hidden) - len(targets), len(targets)])
            loss = self.output.loss(self.before_output(predicting), targets)
        return self.pooler(hidden).float().tanh(), loss

    def before_output(self, hidden: Tensor) -> Tensor:
        return self.transform_norm(activate("gelu", self.transform(hidden)))

    def stored_name(self, name: str) -> str:
        return super().stored_name(name) if name.startswith("output.") else name

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        layers = {
            "pooler": "bert.pooler.dense",
            "transform": "cls.predictions.transform.dense",
            "transform_norm": "cls.predictions.transform.LayerNorm",
        }
        views = {"cls.predictions.bias": state["head.bias"]}
        for ours, theirs in layers.items():
            views |= {f"{theirs}.{kind}": state[f"{ours}.{kind}"] for kind in ("weight", "bias")}
        # There is no next-sentence classifier, and transformers would draw one at random.
        views["cls.seq_relationship.weight"] = torch.zeros(2, self.config.width)
        views["cls.seq_relationship.bias"] = torch.zeros(2)
        return views
