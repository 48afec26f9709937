"""Accounts for each key of a config.json that is not one of a family's fields.

A checkpoint's file is refused only for what would change `transformers`' computation. A file that
describes a model to be made must have no key that lmkiln would ignore.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from lmkiln.errors import UserError, suggest
from lmkiln.models.family import ModelConfig

# These have no bearing on the model that is trained.
_BOOKKEEPING = {
    *("model_type", "architectures", "lmkiln_format", "transformers_version"),
    *("transformers.js_config", "is_llama_config", "unsloth_fixed", "unsloth_version"),
    # The tokenizer decides these.
    *("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "tokenizer_class"),
    *("decoder_start_token_id", "prefix"),
    # How `transformers` stores and runs a model, and what it returns.
    *("dtype", "torch_dtype", "use_bfloat16", "torchscript", "tf_legacy_loss", "pretraining_tp"),
    *("gradient_checkpointing", "chunk_size_feed_forward", "reorder_and_upcast_attn"),
    *("attn_implementation", "cache_implementation", "use_cache", "return_dict"),
    *("output_past", "output_attentions", "output_hidden_states"),
    # The heads of other tasks.
    *("id2label", "label2id", "num_labels", "problem_type", "finetuning_task"),
    *("classifier_dropout", "task_specific_params", "summary_type", "summary_use_proj"),
    *("summary_activation", "summary_proj_to_labels", "summary_first_dropout"),
    *("directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers"),
    *("pooler_size_per_head", "pooler_type", "qa_dropout", "seq_classif_dropout", "tie_weights_"),
    # Defaults for decoding, which older files hold.
    *("max_length", "min_length", "do_sample", "early_stopping", "num_beams", "num_beam_groups"),
    *("diversity_penalty", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty"),
    *("length_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("num_return_sequences", "output_scores", "return_dict_in_generate", "remove_invalid_values"),
}
# For any family: keys that change the computation, with the one value that lmkiln has.
_CONSTANTS: dict[str, Any] = {
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "attention_chunk_size": None,
}
# Those that do not change a trained model in `transformers`, with their default values.
_NEUTRAL: dict[str, Any] = {
    "is_decoder": False,
    "tie_encoder_decoder": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "use_sliding_window": False,
    "mlp_bias": False,
}
_OTHER_TASKS = re.compile("For(\\w+Classification|QuestionAnswering|MultipleChoice)$")
_CLASSIFIER = "ForSequenceClassification"
_ROPE_KEYS = "rope_type", "type", "rope_theta", "partial_rotary_factor"
LLAMA3_ROPE = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"


def check_supported(
    hf: Mapping[str, Any],
    model_type: Any,
    families: Collection[str],
    source: str,
    is_checkpoint: bool,
) -> None:
    """Refuses, by name, a kind of model that lmkiln does not have."""
    classes = hf.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else "this model"
    if any(hf.get(key) for key in ("vision_config", "audio_config")):
        raise UserError(
            f"{source}: {name} (model_type {model_type!r}) is multimodal, and lmkiln has only "
            "models of text. Use a text-only checkpoint."
        )
    if hf.get("auto_map") and any(re.match("AutoModel|AutoConfig", key) for key in hf["auto_map"]):
        raise UserError(
            f'{source}: {name} (model_type {model_type!r}) needs remote code, by its "auto_map", '
            "and lmkiln runs none. Use a checkpoint that stock transformers loads."
        )
    if not isinstance(model_type, str) or model_type not in families:
        raise UserError(
            f"{source}: lmkiln has no model_type {model_type!r}, so it cannot open {name}. "
            f"Its families are {', '.join(families)}."
        )
    if quantised := hf.get("quantization_config") or hf.get("quantization"):  # The second is MLX's.
        method = quantised.get("quant_method") if isinstance(quantised, Mapping) else None
        raise UserError(
            f"{source}: {name} is quantised ({method or 'by its quantization_config'}). "
            "Use the checkpoint that it was made from, in bf16, fp16 or fp32."
        )
    is_foreign = is_checkpoint and not {"lmkiln_format", "training_objective"} & hf.keys()
    is_classifier = name.endswith(_CLASSIFIER) and not hf.get("is_encoder_decoder")
    if is_foreign and _OTHER_TASKS.search(name) and not is_classifier:
        raise UserError(
            f"{source}: {name} has the head of a task that lmkiln lacks. "
            "Use the language model that it was made from."
        )


def checked_keys(
    family: type[ModelConfig], hf: Mapping[str, Any], source: str, strict: bool
) -> dict[str, Any]:
    """`hf` in the spellings of `family.hf_names`. `strict` is for a model that is to be made."""
    respelt = family.hf_respelt(hf, source)
    found = {key: value for key, value in respelt.items() if value is not None}
    _list_labels(found, source)
    for alias, key in family.hf_aliases.items():
        if alias in found and found.setdefault(key, found[alias]) != found.pop(alias):
            raise UserError(f"{source}: {alias} is another name of {key}, and they differ.")
    if "rope_theta" in family.hf_names:
        _flatten_rope(found, source, strict)
    constants = {**_CONSTANTS, **family.hf_constants, **family.hf_dependents(found)}
    if strict:
        constants = {**_NEUTRAL, **constants, **family.hf_neutral(found)}
    for key, value in constants.items():
        if found.get(key, value) != value:
            wanted = f"no {key}" if value is None else f"only {key} = {value!r}, not {found[key]!r}"
            advice = " Remove that key." if strict else ""
            raise UserError(f"{source}: for {family.model_type}, lmkiln has {wanted}.{advice}")
    fields = set(family.hf_names.values())
    for key in found if strict else ():
        if key not in {*fields, *constants, *_BOOKKEEPING} and not key.startswith("_"):
            advice = suggest(key, {*fields, *family.hf_constants})
            raise UserError(f'{source}: lmkiln has no "{key}" for {family.model_type}. {advice}')
    return found


def _list_labels(found: dict[str, Any], source: str) -> None:
    """Leaves a classifier's id2label as a list, as a run's plan has it. Others' mean nothing."""
    names = found.get("id2label")
    if isinstance(names, list):
        return
    if _CLASSIFIER not in str(found.get("architectures")):
        for key in "id2label", "problem_type":
            found.pop(key, None)
    elif not names:
        count = found.get("num_labels")
        found["id2label"] = [f"LABEL_{n}" for n in range(count if type(count) is int else 2)]
    elif isinstance(names, Mapping) and set(names) == set(map(str, range(len(names)))):
        found["id2label"] = [str(names[str(number)]) for number in range(len(names))]
    else:
        raise UserError(f"{source}: expected id2label to name each number from 0 on.")


def _flatten_rope(found: dict[str, Any], source: str, strict: bool) -> None:
    """Leaves rope_theta and any rope_scaling. `transformers` 5 has both in rope_parameters."""
    parameters = found.pop("rope_parameters", {})
    scaling = found.pop("rope_scaling", {})
    if not isinstance(rope := scaling or parameters, Mapping):
        raise UserError(f"{source}: expected an object for the RoPE settings, not {rope!r}.")
    if strict and scaling and parameters and scaling != parameters:
        raise UserError(f"{source}: rope_scaling and rope_parameters differ. Give only one.")
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope and strict and found.get(key, rope[key]) != rope[key]:
            raise UserError(f"{source}: {key} is given twice, with two values. Give only one.")
        if key in rope:
            found[key] = rope[key]
    kind = rope.get("rope_type", rope.get("type", "default"))
    if strict and found.get("rope_type", kind) != kind:
        raise UserError(f"{source}: rope_type has no effect there. Put it in rope_parameters.")
    found["rope_type"] = kind
    if kind != "default":
        rest = {key: value for key, value in rope.items() if key in LLAMA3_ROPE}
        found["rope_scaling"] = rest | {"rope_type": kind}
    known = (*_ROPE_KEYS, *(LLAMA3_ROPE if kind == "llama3" else ()))
    for key in rope if strict and kind in ("default", "llama3") else ():
        if key not in known:
            raise UserError(f'{source}: {kind} RoPE has no "{key}". {suggest(key, known)}')
