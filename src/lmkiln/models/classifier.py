"""The head for labels, as `transformers` has it for each family. It reads one token of a text."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lmkiln.models.encoder import EncoderConfig
from lmkiln.models.family import ModelConfig
from lmkiln.models.heads import Head, layer_views
from lmkiln.models.packed import Packed


class ClassifierHead(Head):
    """An encoder's reads the first token, through a pooler. A decoder's reads the last token."""

    hf_suffix: ClassVar[str] = "ForSequenceClassification"
    is_trained_with_adapter: ClassVar[bool] = True
    output: nn.Linear

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        is_encoder = isinstance(config, EncoderConfig)
        self.pooler = nn.Linear(config.width, config.width) if is_encoder else None
        self.output = nn.Linear(config.width, len(config.labels), bias=is_encoder)

    def forward(self, hidden: Tensor, with_hidden: bool = False) -> Tensor:
        """[B, labels] logits; or `with_hidden`, what they would be made from."""
        if with_hidden:
            return hidden.float()
        with torch.autocast(hidden.device.type, enabled=False):  # bf16 is too coarse for a number.
            hidden = hidden.to(self.output.weight.dtype)
            if self.pooler:
                hidden = self.activated(self.pooler(hidden))
            return self.output(hidden).float()

    def activated(self, pooled: Tensor) -> Tensor:
        assert isinstance(self.config, EncoderConfig)
        return pooled.tanh() if self.config.pooler_activation == "tanh" else pooled.relu()

    @property
    def linear_point(self) -> float:
        """Around which the pooler's activation is nearly linear, for inputs within 1 of it."""
        assert isinstance(self.config, EncoderConfig)
        return 0.0 if self.config.pooler_activation == "tanh" else 1.0

    def scores(self, logits: Tensor) -> Tensor:
        """As the `text-classification` pipeline gives them."""
        if self.config.problem_type == "regression":
            return logits
        are_apart = self.config.problem_type == "multi_label_classification" or logits.size(1) == 1
        return logits.sigmoid() if are_apart else logits.softmax(1)

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(self.config, EncoderConfig):
            return {"score.weight": state["head.weight"]}
        names = self.config.hf_heads
        return layer_views(state, {"head.pooler": names["pooler"], "head": names["classifier"]})


def for_classifier(batch: Packed, config: ModelConfig) -> Packed:
    """It wants only the tokens that the head reads."""
    if isinstance(config, EncoderConfig):
        return batch._replace(wanted=batch.starts, wants_firsts=True)
    return batch._replace(wanted=batch.ends - 1)
