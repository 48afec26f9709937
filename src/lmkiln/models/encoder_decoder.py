"""The config fields and the methods that all encoder-decoder families have in common."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor

from lmkiln.config.ranges import Context, TokenId
from lmkiln.models.family import Backbone, ModelConfig
from lmkiln.models.kv_cache import KVCache
from lmkiln.models.packed import Packed


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderConfig(ModelConfig):
    kind: ClassVar[str] = "encoder-decoder"
    hf_names: ClassVar[Mapping[str, str]] = {
        **ModelConfig.hf_names,
        "start_id": "decoder_start_token_id",
        "truncation": "training_truncation",
        "longest_output": "training_longest_output",
    }

    context: Context = 512  # Of an input, and of an output.
    start_id: TokenId = 0
    truncation: Literal["keep_first", "keep_last"] | None = None
    longest_output: Context | None = None


class Memory(NamedTuple):
    """The encoder's output, which the decoder's cross-attention reads."""

    states: Tensor  # [B, S, W]
    lengths: Tensor  # [B]. The rest of a row is padding.


class EncoderDecoder(Backbone):
    """In `forward`, the batch's own sequences are the decoder's inputs, which begin with the start
    id. `encode` and `decode` are for generation, in which each sequence has a row.
    """

    config: EncoderDecoderConfig

    @abstractmethod
    def encode(self, inputs: Packed) -> Memory: ...

    @abstractmethod
    def decode(self, ids: Tensor, memory: Memory, cache: Sequence[KVCache] | None = None) -> Tensor:
        """[B, T, W] for [B, T] ids. With a `cache`, they continue those in it."""

    @abstractmethod
    def new_cache(self, inputs: int, outputs: int) -> list[KVCache]:
        """For each layer, a cache for self-attention and then one for cross-attention."""
