"""A decoder as one GGUF file, for llama.cpp."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lmkiln.errors import UserError, import_extra
from lmkiln.files import atomic
from lmkiln.models.decoder import DecoderConfig
from lmkiln.models.family import ModelConfig
from lmkiln.models.gemma3 import Gemma3Config
from lmkiln.models.gpt2 import GPT2Config
from lmkiln.models.io.licence import Licence
from lmkiln.models.llama import LlamaConfig
from lmkiln.models.model import Model
from lmkiln.models.qwen3 import Qwen3Config
from lmkiln.terminal import warn
from lmkiln.tokenizer.gguf import GgufTokens, gguf_tokens
from lmkiln.tokenizer.tokenizer import Tokenizer

OUTTYPES = "f32", "f16", "bf16", "q8_0"


def check_gguf(config: ModelConfig, tokenizer: Tokenizer) -> GgufTokens:
    """Refuses what cannot be written, before any weights are read."""
    import_extra("gguf", "Writing GGUF")
    if not isinstance(config, GPT2Config | Qwen3Config):
        raise UserError(f"--format gguf is for decoders, and this is a {config.model_type}.")
    if isinstance(config, Gemma3Config):
        _window_period(config)
    return gguf_tokens(tokenizer)


def usual_outtype(config: ModelConfig) -> str:
    """f16 holds bf16 weights too, apart from tiny ones. llama.cpp rounds a matmul's other operand
    to the weights' type, which f16 does eight times as finely.
    """
    return "f16" if config.weight_type in ("bf16", "fp16") else "f32"


def save_gguf(
    path: Path, model: Model[Any, Any], tokens: GgufTokens, licence: Licence, outtype: str
) -> None:
    """It converts and writes one tensor at a time."""
    gguf, config = import_extra("gguf", "Writing GGUF"), model.config
    file_type = "ALL_F32" if outtype == "f32" else f"MOSTLY_{outtype.upper()}"
    with atomic(path) as draft:
        writer = gguf.GGUFWriter(draft, _architecture(config))
        writer.add_name(f"lmkiln {config.model_type}")
        _add_licence(writer, licence)
        writer.add_file_type(gguf.LlamaFileType[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _describe(writer, config, _context(config, tokens))
        tokens.write(writer)
        types = {}
        for name, tensor in _tensors(gguf, model, tokens):
            types[name] = gguf.GGMLQuantizationType[_type_of(name, tensor, outtype).upper()]
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, types[name])
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), types[name])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in _tensors(gguf, model, tokens):
                values = tensor.float().contiguous().numpy()
                writer.write_tensor_data(gguf.quantize(values, types[name]))
        finally:
            writer.close()


def _type_of(name: str, tensor: Tensor, outtype: str) -> str:
    """llama.cpp wants vectors and positions in f32. A block of q8_0 is 32 values of a row."""
    if tensor.ndim == 1 or name.startswith("position_embd"):
        return "f32"
    chosen = "f16" if outtype == "q8_0" and tensor.size(1) % 32 else outtype
    if chosen == "f16" and max(map(abs, tensor.aminmax())) > np.finfo(np.float16).max:
        raise UserError(f"{name} has weights that are too large for f16. Pass --outtype bf16.")
    return chosen


def _architecture(config: ModelConfig) -> str:
    return {"mistral": "llama", "gemma3_text": "gemma3"}.get(config.model_type, config.model_type)


def _context(config: ModelConfig, tokens: GgufTokens) -> int:
    """llama.cpp has no sliding window for Mistral and Qwen2, so their context ends with it."""
    assert isinstance(config, DecoderConfig)
    context = config.positions if tokens.tokenizer.chat_template else config.context
    windows = [] if isinstance(config, Gemma3Config) else filter(None, config.windows)
    return min([context, *windows])


def _window_period(config: Gemma3Config) -> int:
    """Every so many layers, one has no window."""
    period = [*config.windows, None].index(None) + 1
    if any(bool(window) != bool(n % period) for n, window in enumerate(config.windows, start=1)):
        raise UserError(
            "config.json, layer_types: llama.cpp needs the full_attention layers to come at even "
            "intervals. --format hf holds any."
        )
    return period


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


def _describe(writer: Any, config: ModelConfig, context: int) -> None:
    writer.add_context_length(context)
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
    if not isinstance(config, Gemma3Config):
        return
    if any(config.windows):
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(_window_period(config))
        writer.add_rope_freq_base_swa(config.local_rope_theta)
    if config.rope_scaling:
        writer.add_string(f"{writer.arch}.rope.scaling.type", "linear")
        writer.add_rope_scaling_factor(config.rope_scaling["factor"])


def _tensors(gguf: Any, model: Model[Any, Any], tokens: GgufTokens) -> Iterator[tuple[str, Tensor]]:
    """llama.cpp wants exactly a row for each token and for each position of the context."""
    config: Any = model.config
    architecture = _architecture(config)
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(numbers[architecture], config.layers)
    for hf_name, tensor in model.hf_views(model.stored_state()).items():
        name = names.get_name(hf_name, try_suffixes=(".weight", ".bias"))
        layer = name.split(".")[-2]
        if layer in ("token_embd", "output"):
            tensor = tensor[: len(tokens.texts)]
        elif layer == "position_embd":
            tensor = tensor[: _context(config, tokens)]
        elif config.saves_transposed:
            tensor = tensor.t()
        elif architecture == "llama" and layer in ("attn_q", "attn_k"):
            # llama.cpp's RoPE pairs adjacent dimensions; transformers' pairs a head's two halves.
            tensor = tensor.unflatten(0, (-1, 2, config.head_size // 2)).transpose(1, 2)
            tensor = tensor.flatten(0, 2)
        elif isinstance(config, Gemma3Config) and layer.endswith("norm"):
            tensor = (1 + tensor.float()) * (_query_gain(config) if layer == "attn_q_norm" else 1)
        yield name, tensor
    if isinstance(config, LlamaConfig) and config.rope_scaling:
        plain = replace(config, rope_scaling=None).rope_frequencies()
        yield "rope_freqs.weight", plain / config.rope_frequencies()


def _query_gain(config: Gemma3Config) -> float:
    """llama.cpp derives the scale of the scores, in a way of its own for the 62 layers of the 27B
    model. The queries' norm makes up any difference.
    """
    assumed = config.width // config.heads if config.layers == 62 else config.head_size
    return math.sqrt(assumed / config.query_scalar)
