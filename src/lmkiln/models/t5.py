"""T5 (Raffel et al., 2020): an encoder and a decoder, with relative position biases and RMSNorm.

The gated feed-forward layer of T5 1.1 is GEGLU (Shazeer, 2020).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from lmkiln.config.ranges import Buckets, Context, Epsilon, Layers, Width
from lmkiln.config.values import BelowOne
from lmkiln.models.encoder_decoder import EncoderDecoder, EncoderDecoderConfig, Memory
from lmkiln.models.family import Lengths, even_head_size
from lmkiln.models.kv_cache import KVCache
from lmkiln.models.packed import Packed
from lmkiln.ops.activation import activate
from lmkiln.ops.dropout import dropout, residual
from lmkiln.ops.embeddings import TokenEmbedding, fill_normal
from lmkiln.ops.linear import Linear
from lmkiln.ops.machine.compilation import Compilable
from lmkiln.ops.machine.hardware import matmul_dtype, moved
from lmkiln.ops.norm import RMSNorm
from lmkiln.ops.relative import PackedView, View

AnyView = View | PackedView


@dataclass(frozen=True, kw_only=True)
class T5Config(EncoderDecoderConfig):
    model_type: ClassVar[str] = "t5"
    hf_prefix: ClassVar[str] = "T5"
    hf_suffix: ClassVar[str] = "ForConditionalGeneration"
    hf_names: ClassVar[Mapping[str, str]] = {
        **EncoderDecoderConfig.hf_names,
        "layers": "num_layers",
        "decoder_layers": "num_decoder_layers",
        "width": "d_model",
        "heads": "num_heads",
        "head_size": "d_kv",
        "feed_forward": "d_ff",
        "activation": "feed_forward_proj",
        "buckets": "relative_attention_num_buckets",
        "farthest": "relative_attention_max_distance",
        "scaled": "scale_decoder_outputs",
        "norm_eps": "layer_norm_epsilon",
        "dropout": "dropout_rate",
        "residual_dropout_only": "residual_dropout_only",
        "own_decoder_embedding": "own_decoder_embedding",
    }
    hf_constants: ClassVar[Mapping[str, Any]] = {"is_encoder_decoder": True}
    hf_aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    }
    dropouts: ClassVar[tuple[str, ...]] = ("dropout",)
    new_model_fields: ClassVar[Mapping[str, Any]] = {"residual_dropout_only": True}

    decoder_layers: Layers
    head_size: Width
    activation: Literal["relu", "gated-gelu"] = "relu"
    buckets: Buckets = 32
    farthest: Context = 128
    tied: bool = True
    scaled: bool  # Whether the last states are divided by √width, as they are in a tied T5.
    norm_eps: Epsilon = 1e-6
    dropout: BelowOne = 0.1
    # As in Vaswani et al. (2017): on the embeddings and on what a layer adds to them. Otherwise it
    # is also on attention's weights, inside the feed-forward layer and on the last states.
    residual_dropout_only: bool | None = None
    own_decoder_embedding: bool | None = None  # Otherwise the decoder uses the encoder's.

    @classmethod
    def sized(cls, fields: dict[str, Any]) -> Self:
        sizes = {"head_size": even_head_size(fields), "feed_forward": 4 * fields["width"]}
        return cls(**sizes | cls.implied(fields) | fields)

    @classmethod
    def following(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        fields = cls.implied(given)
        return fields if "tied" in given else {x: fields[x] for x in fields if x != "scaled"}

    @classmethod
    def implied(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        layers = {"decoder_layers": fields["layers"]} if "layers" in fields else {}
        return layers | {"scaled": fields.get("tied", True)}

    @classmethod
    def hf_dependents(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        """`transformers` derives these from feed_forward_proj, and obeys them if they are given."""
        layer = str(hf.get("feed_forward_proj", "relu"))
        activation = "gelu_new" if layer == "gated-gelu" else layer.removeprefix("gated-")
        return {"is_gated_act": layer.startswith("gated-"), "dense_act_fn": activation}

    @classmethod
    def hf_neutral(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        return {"initializer_factor": 1, "n_positions": cls.context}

    @property
    def embedding_weights(self) -> int:
        decoder = self.vocab_size * self.width if self.own_decoder_embedding else 0
        return super().embedding_weights + decoder

    @property
    def depth(self) -> int:
        return self.layers + self.decoder_layers

    @property
    def _matrices(self) -> tuple[int, int]:
        """The number of weights in one attention projection, and in a feed-forward layer."""
        count = 2 if self.activation == "relu" else 3
        return self.width * self.heads * self.head_size, count * self.width * self.inner_width

    @property
    def hidden_weights(self) -> int:
        projection, feed_forward = self._matrices
        return self.depth * (4 * projection + feed_forward) + self.decoder_layers * 4 * projection

    def _scores(self, lengths: Lengths) -> float:
        decoder = lengths.outputs * (lengths.inputs + lengths.outputs)
        return self.heads * (self.layers * lengths.inputs**2 + self.decoder_layers * decoder)

    def block_flops(self, lengths: Lengths) -> float:
        projection, feed_forward = self._matrices
        per_input = self.layers * (4 * projection + feed_forward)
        per_input += self.decoder_layers * 2 * projection  # Cross-attention's keys and values.
        weights = lengths.inputs * per_input + lengths.outputs * (self.hidden_weights - per_input)
        return 6 * weights + 12 * self.head_size * self._scores(lengths)

    def activations(self, lengths: Lengths, keeps_scores: bool) -> float:
        per_token = 8 * self.width + 6 * self.heads * self.head_size + 4 * self.inner_width
        layers = max(self.layers, self.decoder_layers)
        return layers * sum(lengths) * per_token + 3 * self._scores(lengths)


class Attention(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.heads = config.heads
        inner = config.heads * config.head_size
        self.q, self.k, self.v = (Linear(config.width, inner, bias=False) for _ in range(3))
        self.o = Linear(inner, config.width, bias=False)

    def forward(
        self,
        x: Tensor,
        memory: Tensor | None,
        view: AnyView,
        dropout_p: float,
        cache: KVCache | None,
    ) -> Tensor:
        """Cross-attention over `memory`, or else self-attention."""
        if cache and cache.length and memory is not None:
            k, v = cache.held()
        else:
            source = x if memory is None else memory
            k, v = self._heads(self.k(source)), self._heads(self.v(source))
            k, v = cache.extend(k, v) if cache else (k, v)
        return self.o(view.attend(self._heads(self.q(x)), k, v, dropout_p).flatten(2))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1))  # [B, T, H, D]


class FeedForward(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        for name in ("wi_0", "wi_1") if config.activation == "gated-gelu" else ("wi",):
            self.add_module(name, Linear(config.width, config.inner_width, bias=False))
        self.wo = Linear(config.inner_width, config.width, bias=False)

    def forward(self, x: Tensor, dropout_p: float) -> Tensor:
        first, *more = (layer(x) for layer in self.children() if layer is not self.wo)
        if more:
            inner = activate("gelu_tanh", first, more[0], dropout_p)
        else:
            inner = activate("relu", first, None, dropout_p)
        if matmul_dtype(inner) != torch.float16:
            return self.wo(inner)
        # A trained T5's outputs here pass fp16's range, so `transformers` too uses fp32.
        with torch.autocast(inner.device.type, enabled=False):
            return self.wo(inner.float())


class Block(Compilable):
    def __init__(self, config: T5Config, is_decoder: bool) -> None:
        super().__init__()
        self.norms = nn.ModuleList(
            RMSNorm(config.width, config.norm_eps) for _ in range(3 if is_decoder else 2)
        )
        self.attention = Attention(config)
        self.cross_attention = Attention(config) if is_decoder else None
        self.feed_forward = FeedForward(config)
        self.residual_dropout_only = config.residual_dropout_only

    def forward(
        self,
        x: Tensor,
        self_view: AnyView,
        memory: tuple[Tensor, AnyView] | None,
        dropout_p: float,
        cache: Sequence[KVCache | None],
    ) -> Tensor:
        inner_p = 0.0 if self.residual_dropout_only else dropout_p
        attended = self.attention(self.norms[0](x), None, self_view, inner_p, cache[0])
        x = residual(x, attended, dropout_p)
        if self.cross_attention and memory:
            attended = self.cross_attention(self.norms[1](x), *memory, inner_p, cache[1])
            x = residual(x, attended, dropout_p)
        return residual(x, self.feed_forward(self.norms[-1](x), inner_p), dropout_p)


class Stack(nn.Module):
    def __init__(self, config: T5Config, is_decoder: bool) -> None:
        super().__init__()
        self.config = config
        self.is_decoder = is_decoder
        self.dropout_p = config.dropout
        self.positions = nn.Embedding(config.buckets, config.heads)
        layers = config.decoder_layers if is_decoder else config.layers
        self.blocks = nn.ModuleList(Block(config, is_decoder) for _ in range(layers))
        self.norm = RMSNorm(config.width, config.norm_eps)

    def packed(self, x: Tensor, batch: Packed, memory: Tensor | None) -> Tensor:
        """For the [1, N, W] tokens of `batch`, and the states of its source."""
        ends, bias = batch.host_ends, self.position_bias(int(batch.lengths.max()))
        self_view = PackedView(x, ends, ends, bias, self.is_decoder)
        if memory is None or batch.source is None:
            return self(x, self_view, None, None)
        return self(x, self_view, (memory, PackedView(x, ends, batch.source.host_ends)), None)

    def padded(
        self, x: Tensor, lengths: Tensor, memory: Tensor | None, cache: Sequence[KVCache] | None
    ) -> Tensor:
        """For [B, T, W]. `lengths` are those of the inputs."""
        queries = x.size(1)
        keys = queries + (cache[0].length if cache else 0)
        stops = torch.arange(keys - queries, keys, device=x.device)[None] + 1
        stops = stops if self.is_decoder else lengths[:, None]
        self_view = View.of(x, keys, stops, self.position_bias(keys))
        cross = None if memory is None else (memory, View.of(x, memory.size(1), lengths[:, None]))
        return self(x, self_view, cross, cache)

    def forward(
        self,
        x: Tensor,
        self_view: AnyView,
        cross: tuple[Tensor, AnyView] | None,
        cache: Sequence[KVCache] | None,
    ) -> Tensor:
        dropout_p = self.dropout_p if self.training else 0.0
        x = dropout(x, dropout_p)
        for n, block in enumerate(self.blocks):
            layer_cache = cache[2 * n : 2 * n + 2] if cache else (None, None)
            x = block(x, self_view, cross, dropout_p, layer_cache)
        return dropout(self.norm(x), 0.0 if self.config.residual_dropout_only else dropout_p)

    def position_bias(self, length: int) -> Tensor:
        """[H, 2·length − 1], by how far a key lies behind its query. Short distances have a bucket
        each, and long ones are bucketed on a log scale.
        """
        behind = torch.arange(1 - length, length, device=self.positions.weight.device)
        buckets = self.config.buckets // (1 if self.is_decoder else 2)
        distance = behind.abs()
        exact = buckets // 2
        far = (distance / exact).log() / math.log(self.config.farthest / exact) * (buckets - exact)
        log_bucket = (exact + far.long()).clamp(max=buckets - 1)
        bucket = torch.where(distance < exact, distance, log_bucket)
        return self.positions(bucket if self.is_decoder else bucket + buckets * (behind < 0)).T


class T5(EncoderDecoder):
    config: T5Config

    def __init__(self, config: T5Config) -> None:
        super().__init__(config)
        self.encoder = Stack(config, is_decoder=False)
        self.decoder = Stack(config, is_decoder=True)
        self.scales_output = config.scaled
        self.decoder_embedding = None
        if config.own_decoder_embedding:
            dtype = self.embedding.weight.dtype
            self.decoder_embedding = TokenEmbedding(config.vocab_size, config.width, dtype)

    def forward(self, batch: Packed) -> Tensor:
        assert batch.source is not None
        memory = self.encoder.packed(self.embedding(batch.source.ids[None]), batch.source, None)
        embedding = self.decoder_embedding or self.embedding
        hidden = self._scaled(self.decoder.packed(embedding(batch.ids[None]), batch, memory))[0]
        return hidden if batch.wanted is None else hidden.index_select(0, batch.wanted)

    def encode(self, inputs: Packed) -> Memory:
        ids, _ = inputs.padded()
        lengths = moved(inputs.lengths, ids.device)
        return Memory(self.encoder.padded(self.embedding(ids), lengths, None, None), lengths)

    def decode(self, ids: Tensor, memory: Memory, cache: Sequence[KVCache] | None = None) -> Tensor:
        x = (self.decoder_embedding or self.embedding)(ids)
        return self._scaled(self.decoder.padded(x, memory.lengths, memory.states, cache))

    def _scaled(self, hidden: Tensor) -> Tensor:
        return hidden * self.config.width**-0.5 if self.config.scaled else hidden

    def new_cache(self, inputs: int, outputs: int) -> list[KVCache]:
        return [KVCache(n) for _ in self.decoder.blocks for n in (outputs, inputs)]

    def set_dropout(self, probability: float) -> None:
        self.encoder.dropout_p = self.decoder.dropout_p = probability

    def update_scales(self) -> dict[Tensor, float]:
        """T5 does not divide its scores by √head size: its queries' weights are that much smaller.
        Muon's updates have a fixed size, so they must be too.
        """
        queries = (part.q.weight for part in self.modules() if isinstance(part, Attention))
        return dict.fromkeys(queries, self.config.head_size**-0.5)

    def initialise(self) -> None:
        """Every block starts as the identity, and the prediction as nearly uniform."""
        config = self.config
        scales = self.update_scales()
        for stack in (self.encoder, self.decoder):
            for name, weight in stack.named_parameters():
                if name.endswith((".o.weight", ".wo.weight", "positions.weight")):
                    nn.init.zeros_(weight)
                elif weight.ndim == 2:
                    fill_normal(weight, scales.get(weight, 1) * weight.size(1) ** -0.5)
        # Tied, a token's own logit starts at 1.
        for embedding in filter(None, (self.embedding, self.decoder_embedding)):
            fill_normal(embedding.weight, config.width**-0.5 if config.tied else 1)

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        views = {"shared.weight": state["embedding.weight"]}
        if self.decoder_embedding:
            views["decoder.embed_tokens.weight"] = state["decoder_embedding.weight"]
        for name, tensor in state.items():
            stack, *path = name.split(".")
            last = 2 if stack == "decoder" else 1
            match path:
                case ["norm", _]:
                    inner = "final_layer_norm"
                case ["positions", _]:
                    inner = "block.0.layer.0.SelfAttention.relative_attention_bias"
                case ["blocks", n, "norms", sublayer, _]:
                    inner = f"block.{n}.layer.{sublayer}.layer_norm"
                case ["blocks", n, "attention", layer, _]:
                    inner = f"block.{n}.layer.0.SelfAttention.{layer}"
                case ["blocks", n, "cross_attention", layer, _]:
                    inner = f"block.{n}.layer.1.EncDecAttention.{layer}"
                case ["blocks", n, "feed_forward", layer, _]:
                    inner = f"block.{n}.layer.{last}.DenseReluDense.{layer}"
                case _:
                    continue
            views[f"{stack}.{inner}.weight"] = tensor
        return views
