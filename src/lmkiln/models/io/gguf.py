"""A decoder as one GGUF file, in fp32, for llama.cpp."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lmkiln.errors import UserError, import_extra
from lmkiln.files import atomic
from lmkiln.models.family import ModelConfig
from lmkiln.models.gpt2 import GPT2Config
from lmkiln.models.io.licence import Licence
from lmkiln.models.llama import LlamaConfig
from lmkiln.models.model import Model
from lmkiln.models.qwen3 import Qwen3Config
from lmkiln.terminal import warn
from lmkiln.tokenizer.gguf import GgufTokens, gguf_tokens
from lmkiln.tokenizer.tokenizer import Tokenizer

_NAMES = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "qkv": "attn_qkv",
    "attention_out": "attn_output",
    "feed_forward_norm": "ffn_norm",
    "up": "ffn_up",
    "down": "ffn_down",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}


def check_gguf(config: ModelConfig, tokenizer: Tokenizer) -> GgufTokens:
    """Refuses what cannot be written, before any weights are read."""
    import_extra("gguf", "Writing GGUF")
    if not isinstance(config, GPT2Config | Qwen3Config):
        raise UserError(f"--format gguf is for decoders, and this is a {config.model_type}.")
    return gguf_tokens(tokenizer)


def save_gguf(path: Path, model: Model[Any, Any], tokens: GgufTokens, licence: Licence) -> None:
    config = model.config
    with atomic(path) as draft:
        writer = import_extra("gguf", "Writing GGUF").GGUFWriter(draft, config.model_type)
        writer.add_name(f"lmkiln {config.model_type}")
        _add_licence(writer, licence)
        writer.add_file_type(0)  # All fp32.
        _describe(writer, config)
        tokens.write(writer)
        for name, tensor in _tensors(model, len(tokens.texts)):
            writer.add_tensor(name, tensor.float().contiguous().numpy())
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _add_licence(writer: Any, licence: Licence) -> None:
    """The writer leaves empty values out."""
    writer.add_license(" AND ".join(licence.values("license")))
    writer.add_license_name(" ".join(licence.values("license_name")))
    writer.add_license_link(" ".join(licence.values("license_link")))
    texts = (content.decode(errors="replace") for content in licence.files.values())
    writer.add_string("general.license.text", "\n\n".join(texts))
    if bases := licence.values("base_model"):
        writer.add_base_model_count(len(bases))
    for number, name in enumerate(bases):
        writer.add_base_model_name(number, name)
        writer.add_base_model_repo_url(number, f"https://huggingface.co/{name}")


def _describe(writer: Any, config: ModelConfig) -> None:
    writer.add_context_length(config.context)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.inner_width)
    writer.add_head_count(config.heads)
    if isinstance(config, GPT2Config):
        writer.add_layer_norm_eps(config.norm_eps)
        if config.activation == "gelu":
            warn("llama.cpp has GPT-2's usual GELU and not the exact one, so logits will differ.")
        return
    assert isinstance(config, Qwen3Config)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_theta)


def _tensors(model: Model[Any, Any], tokens: int) -> Iterator[tuple[str, Tensor]]:
    """llama.cpp wants exactly a row for each token and for each position of the context."""
    config = model.config
    token_matrices = model.token_matrices()
    for name, tensor in model.stored_state().items():
        *path, layer, kind = name.split(".")
        if name == "head.weight" and config.tied:
            continue
        if name in token_matrices or layer == "positions":
            tensor = tensor[: tokens if name in token_matrices else config.context]
        if isinstance(config, LlamaConfig) and layer in ("q_proj", "k_proj"):
            # llama.cpp's RoPE pairs adjacent dimensions; transformers' pairs a head's two halves.
            tensor = tensor.unflatten(0, (-1, 2, config.head_size // 2)).transpose(1, 2)
            tensor = tensor.flatten(0, 2)
        yield (f"blk.{path[1]}." if path else "") + f"{_NAMES[layer]}.{kind}", tensor
    if isinstance(config, LlamaConfig) and config.rope_scaling:
        plain = replace(config, rope_scaling=None).rope_frequencies()
        yield "rope_freqs.weight", plain / config.rope_frequencies()
