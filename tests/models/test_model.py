"""Checkpoints hold tensors under these names. If one changes, stored runs no longer resume."""

import pytest

from lmkiln.models.table import FAMILIES


def weights(layers):
    return {f"{layer}.weight" for layer in layers.split()}


def with_biases(layers):
    return weights(layers) | {f"{layer}.bias" for layer in layers.split()}


LLAMA = weights("""
    embedding norm head blocks.0.input_layernorm blocks.0.post_attention_layernorm
    blocks.0.self_attn.q_proj blocks.0.self_attn.k_proj blocks.0.self_attn.v_proj
    blocks.0.self_attn.o_proj blocks.0.mlp.gate_proj blocks.0.mlp.up_proj blocks.0.mlp.down_proj
""")
QWEN3 = LLAMA | weights("blocks.0.self_attn.q_norm blocks.0.self_attn.k_norm")
QWEN2 = LLAMA | {f"blocks.0.self_attn.{x}_proj.bias" for x in "qkv"}
GEMMA3 = QWEN3 | weights("blocks.0.pre_feedforward_layernorm blocks.0.post_feedforward_layernorm")
GPT2 = weights("embedding positions head") | with_biases("""
    norm blocks.0.attention_norm blocks.0.qkv blocks.0.attention_out
    blocks.0.feed_forward_norm blocks.0.up blocks.0.down
""")
BERT = weights("embedding segments positions") | with_biases("""
    norm head pooler transform transform_norm blocks.0.query blocks.0.key blocks.0.value
    blocks.0.output.attention_out blocks.0.output.attention_norm
    blocks.0.output.up blocks.0.output.down blocks.0.output.feed_forward_norm
""")
EVERY_T5 = weights("""
    embedding head encoder.positions encoder.norm decoder.positions decoder.norm
    encoder.blocks.0.norms.0 encoder.blocks.0.norms.1 encoder.blocks.0.feed_forward.wo
    encoder.blocks.0.attention.q encoder.blocks.0.attention.k
    encoder.blocks.0.attention.v encoder.blocks.0.attention.o
    decoder.blocks.0.norms.0 decoder.blocks.0.norms.1 decoder.blocks.0.norms.2
    decoder.blocks.0.attention.q decoder.blocks.0.attention.k
    decoder.blocks.0.attention.v decoder.blocks.0.attention.o
    decoder.blocks.0.cross_attention.q decoder.blocks.0.cross_attention.k
    decoder.blocks.0.cross_attention.v decoder.blocks.0.cross_attention.o
    decoder.blocks.0.feed_forward.wo
""")
T5 = EVERY_T5 | weights("encoder.blocks.0.feed_forward.wi decoder.blocks.0.feed_forward.wi")
GATED_T5 = EVERY_T5 | weights("""
    encoder.blocks.0.feed_forward.wi_0 encoder.blocks.0.feed_forward.wi_1
    decoder.blocks.0.feed_forward.wi_0 decoder.blocks.0.feed_forward.wi_1
""")
NAMES = {"qwen3": QWEN3, "llama": LLAMA, "gpt2": GPT2, "t5": T5, "bert": BERT}
NAMES |= {"qwen2": QWEN2, "mistral": LLAMA, "gemma3_text": GEMMA3}
ROBERTA = BERT - with_biases("pooler")
NAMES |= {"roberta": ROBERTA, "xlm-roberta": ROBERTA, "distilbert": ROBERTA - weights("segments")}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_stored_names_never_change(random_model, family):
    assert set(random_model(family=family, layers=1).stored_state()) == NAMES[family]


def test_the_stored_names_of_t5s_optional_parts_never_change(random_model):
    config = {"model_type": "t5", "feed_forward_proj": "gated-gelu", "own_decoder_embedding": True}
    names = set(random_model(config=config, layers=1).stored_state())
    assert names == GATED_T5 | {"decoder_embedding.weight"}
