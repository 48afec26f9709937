"""What other tools call lmkiln's settings and flags. These names are advised on, never accepted."""

from collections.abc import Collection, Mapping
from typing import Any

from lmkiln.config.recipe import FLAGS
from lmkiln.errors import suggest

# For a dotted key or a keyword, its names in transformers, nanoGPT, Megatron and llama.cpp.
_SYNONYMS = {
    "budget.steps": "max_steps max_iters iters iterations train_steps train_iters num_steps",
    "budget.epochs": "num_epochs n_epochs max_epochs num_train_epochs",
    "budget.minutes": "time max_time",
    "checkpoint.every": "save_steps save_interval checkpoint_every",
    "checkpoint.keep": "save_total_limit keep_checkpoints",
    "data.deduplicate": "dedup dedupe",
    "data.held_out": "val_split val_size val_fraction validation_split test_size holdout",
    "data.text_field": "field column text_column text_key dataset_text_field",
    "model.context": "block_size seq_len seq_length sequence_length max_seq_len max_seq_length "
    "max_length context_length ctx n_ctx n_positions max_position_embeddings",
    "model.family": "arch architecture model_type",
    "model.feed_forward": "intermediate_size d_ff n_inner ffn_dim ffn_hidden_size",
    "model.heads": "n_head n_heads num_heads num_attention_heads",
    "model.layers": "depth n_layer n_layers num_layers num_hidden_layers",
    "model.start": "init_from pretrained pretrained_model model_name_or_path base_model",
    "model.tied": "tie_embeddings tie_word_embeddings tie_weights",
    "model.width": "dim d_model n_embd hidden hidden_size hidden_dim embedding_dim",
    "optimizer.eps": "adam_epsilon",
    "optimizer.lr": "learning_rate max_lr",
    "optimizer.name": "optimizer optim",
    "optimizer.weight_decay": "wd",
    "schedule.name": "schedule scheduler lr_schedule lr_scheduler lr_scheduler_type",
    "schedule.warmup": "warmup_ratio warmup_steps warmup_iters",
    "train.activation_checkpointing": "gradient_checkpointing",
    "train.batch_size": "batch bs global_batch_size train_batch_size",
    "train.clip": "grad_clip clip_grad max_grad_norm gradient_clipping",
    "train.device_batch": "per_device_train_batch_size per_device_batch_size",
    "train.devices": "gpus num_gpus nproc nproc_per_node world_size",
    "train.micro_batch": "micro_batch_size",
    "train.patience": "early_stopping_patience",
    "train.precision": "dtype mixed_precision",
    "train.shard": "fsdp",
    "vocab.kind": "tokenizer",
    "beams": "num_beams beam_size beam_width",
    "max_tokens": "max_new_tokens max_length length n_predict",
    "out": "o output out_dir output_dir save_dir",
    "recipe": "task objective",
    "repetition_penalty": "repeat_penalty",
    "stop": "stop_strings stop_sequences until",
    "temperature": "temp",
    "val": "validation validation_file val_data eval_data",
}
_KEYWORDS = {key: keyword for keyword, key in FLAGS.items()}


def keyword_for(name: str, keywords: Collection[str]) -> str | None:
    """The one of a function's `keywords` that `name` stands for."""
    meant = (_KEYWORDS.get(target, target) for target in _targets(name, _KEYWORDS))
    return next((keyword for keyword in meant if keyword in keywords), None)


def key_for(name: str, keys: Collection[str]) -> str | None:
    """The one of these dotted `keys` that `name` stands for."""
    return next((key for key in _targets(name, keys) if key in keys), None)


def assignments(name: str, key: str, value: Any) -> dict[str, Any]:
    """The settings that do what `name` does elsewhere."""
    counts_steps = key == "schedule.warmup" and name.endswith(("steps", "iters"))
    return {key: value} | ({"schedule.unit": "steps"} if counts_steps else {})


def check_keywords(
    given: Mapping[str, Any], known: Collection[str], keys: Collection[str] = ()
) -> None:
    """`keys` are those that the function takes in `set`."""
    unknown = min(set(given) - set(known), default=None)
    if unknown is None:
        return
    if keyword := keyword_for(unknown, known):
        advice = suggest(unknown, [keyword])
    elif key := key_for(unknown, keys):
        advice = f"Pass set={assignments(unknown, key, given[unknown])!r}."
    else:
        advice = suggest(unknown, known)
    raise TypeError(f"got an unexpected keyword argument {unknown!r}. {advice}")


def _targets(name: str, keys: Collection[str]) -> list[str]:
    synonyms = [target for target, names in _SYNONYMS.items() if name in names.split()]
    spelt_out = [key for key in keys if name in (key, key.replace(".", "_"))]
    in_a_section = [key for key in keys if name == key.partition(".")[2] != "name"]
    return [*synonyms, *spelt_out, *in_a_section]
