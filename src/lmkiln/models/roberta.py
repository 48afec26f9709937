"""RoBERTa (Liu et al., 2019) and XLM-R (Conneau et al., 2020): BERT, with its positions counted
from after the padding token's id.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from lmkiln.config.values import Natural
from lmkiln.errors import UserError
from lmkiln.models.bert import BertConfig

_POSITIONS = BertConfig.hf_names["positions"]


@dataclass(frozen=True, kw_only=True)
class RobertaConfig(BertConfig):
    model_type: ClassVar[str] = "roberta"
    hf_prefix: ClassVar[str] = "Roberta"
    hf_suffix: ClassVar[str] = "ForMaskedLM"
    hf_base: ClassVar[str] = "roberta"
    hf_names: ClassVar[Mapping[str, str]] = {**BertConfig.hf_names, "pad_id": "pad_token_id"}
    hf_heads: ClassVar[Mapping[str, str]] = {
        "transform": "lm_head.dense",
        "transform_norm": "lm_head.layer_norm",
        "lm_head": "lm_head",
        "pooler": "classifier.dense",
        "classifier": "classifier.out_proj",
    }

    pad_id: Natural = 1

    @property
    def first_position(self) -> int:
        return self.pad_id + 1

    def check_padding(self, pad_id: int | None) -> None:
        if pad_id != self.pad_id:
            raise UserError(
                f"A {self.model_type} counts positions from its pad_token_id, {self.pad_id}, and "
                f"the tokenizer's is {pad_id}. Give that in --model-config, or train a bert."
            )

    @classmethod
    def hf_respelt(cls, hf: Mapping[str, Any], source: str) -> dict[str, Any]:
        """config.json counts the rows before the first position too."""
        rows, pad_id = hf.get(_POSITIONS), hf.get("pad_token_id", cls.pad_id)
        are_numbers = isinstance(rows, int) and isinstance(pad_id, int)
        return {**hf, _POSITIONS: hf[_POSITIONS] - pad_id - 1} if are_numbers else {**hf}

    def hf_spelt(self, hf: dict[str, Any]) -> dict[str, Any]:
        return hf | {_POSITIONS: self.first_position + self.positions}


@dataclass(frozen=True, kw_only=True)
class XLMRobertaConfig(RobertaConfig):
    model_type: ClassVar[str] = "xlm-roberta"
    hf_prefix: ClassVar[str] = "XLMRoberta"
