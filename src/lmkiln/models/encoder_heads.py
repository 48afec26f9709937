"""The heads that only an encoder has: for masked tokens, and for a text's vector."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.errors import UserError
from lmkiln.models.encoder import EncoderConfig
from lmkiln.models.family import Pooling
from lmkiln.models.heads import Head, layer_views
from lmkiln.models.packed import Packed
from lmkiln.ops.activation import activate
from lmkiln.ops.linear import Linear
from lmkiln.ops.loss import OutputLayer
from lmkiln.ops.machine.hardware import moved
from lmkiln.ops.norm import LayerNorm


class _TokenHead(Head):
    """An MLP to tokens (Devlin et al., 2019). Its last matrix is the embedding."""

    config: EncoderConfig
    output: OutputLayer
    transform: Linear
    transform_norm: LayerNorm

    def before_output(self, hidden: Tensor) -> Tensor:
        return self.transform_norm(activate("gelu", self.transform(hidden)))

    def stored_name(self, name: str) -> str:
        return super().stored_name(name) if name.startswith("output.") else name

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        names = self.config.hf_heads
        layers = {name: names[name] for name in ("transform", "transform_norm")}
        return {f"{names['lm_head']}.bias": state["head.bias"]} | layer_views(state, layers)


class MaskedLMHead(_TokenHead):
    hf_suffix: ClassVar[str] = "ForMaskedLM"

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.output = OutputLayer(config.width, config.vocab_size, config.embedding_dtype, True)
        self.transform = Linear(config.width, config.width)
        self.transform_norm = LayerNorm(config.width, config.norm_eps, is_residual=True)

    def forward(
        self, hidden: Tensor, targets: Tensor | None = None, by_token: bool = False
    ) -> Tensor:
        """As `LMHead`."""
        hidden = self.before_output(hidden)
        if targets is None:
            return self.output(hidden)
        return (self.output.log_probs if by_token else self.output.loss)(hidden, targets)


class PreTrainingHead(_TokenHead):
    """BERT's two: a pooler for a sequence's vector, and the MLP to tokens."""

    hf_suffix: ClassVar[str] = "ForPreTraining"

    def __init__(self, config: EncoderConfig) -> None:
        if config.hf_suffix != self.hf_suffix:
            raise UserError(f"A model of functions is a bert, and not a {config.model_type}.")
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

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        views = super().hf_views(state)
        views |= layer_views(state, {"pooler": self.config.hf_heads["pooler"]})
        # There is no next-sentence classifier, and transformers would draw one at random.
        views["cls.seq_relationship.weight"] = torch.zeros(2, self.config.width)
        views["cls.seq_relationship.bias"] = torch.zeros(2)
        return views


class PoolingHead(Head):
    """A text's vector, as in sentence-transformers (Reimers and Gurevych, 2019). It learns nothing.

    It only carries the pooler that AutoModel expects.
    """

    hf_suffix: ClassVar[str] = "Model"
    is_optional: ClassVar[bool] = True
    config: EncoderConfig

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.pooling = config.pooling or Pooling()
        if self.pooling.other_modules:
            raise UserError(
                f"After its pooling the model has {' and '.join(self.pooling.other_modules)}, "
                "which lmkiln lacks. Use one with only Pooling and Normalize in its modules.json."
            )
        self.output = nn.Identity()
        if config.has_base_pooler:
            self.pooler = Linear(config.width, config.width).requires_grad_(False)

    def forward(self, hidden: Tensor, batch: Packed, prompt_lengths: Tensor) -> Tensor:
        return pooled(hidden, batch, prompt_lengths, self.pooling)

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        layers = {"head.pooler": f"{self.config.hf_base}.pooler.dense"}
        return layer_views(state, layers if self.config.has_base_pooler else {})


def for_pooling(batch: Packed, pooling: Pooling) -> Packed:
    """It wants only the tokens that are pooled."""
    is_first_alone = pooling.modes == ("cls",) and pooling.includes_prompt
    return batch._replace(wanted=batch.starts, wants_firsts=True) if is_first_alone else batch


def pooled(hidden: Tensor, batch: Packed, prompt_lengths: Tensor, pooling: Pooling) -> Tensor:
    """[B, W for each mode], in fp32. The [B] `prompt_lengths` are on the host."""
    hidden = hidden.float()
    if not batch.wants_firsts:
        ids, slots = batch.padded()
        rows = hidden.new_zeros(ids.numel(), hidden.size(1)).index_copy(0, slots, hidden)
        lengths = batch.lengths[:, None]
        firsts = (prompt_lengths[:, None] * (not pooling.includes_prompt)).minimum(lengths - 1)
        firsts, ends = moved(firsts, hidden.device), moved(lengths, hidden.device)
        hidden = torch.cat(_reductions(rows.unflatten(0, ids.shape), firsts, ends, pooling), 1)
    return F.normalize(hidden) if pooling.normalises else hidden


def _reductions(rows: Tensor, firsts: Tensor, ends: Tensor, pooling: Pooling) -> list[Tensor]:
    """Of [B, T, W] `rows`, over the positions between [B, 1] bounds."""
    positions = torch.arange(rows.size(1), device=rows.device)
    counted = (positions >= firsts) & (positions < ends)  # [B, T]

    def reduced(mode: str) -> Tensor:
        if mode == "max":
            return rows.masked_fill(~counted[..., None], -torch.inf).amax(1)
        weights = {
            "cls": positions == firsts,
            "lasttoken": positions == ends - 1,
            "weightedmean": counted * (positions + 1),
        }.get(mode, counted)
        total = weights.sum(1, keepdim=True)
        divisor = total.sqrt() if mode == "mean_sqrt_len_tokens" else total
        return (rows * weights[..., None]).sum(1) / divisor

    return list(map(reduced, pooling.modes))
