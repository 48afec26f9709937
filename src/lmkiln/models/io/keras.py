"""Reads the weight files that the Keras originals wrote."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkiln.errors import UserError, import_extra

_GPT2_NAMES = {"gamma": "weight", "beta": "bias", "embeddings": "weight"}

# For each of UniASM's layers, its tensors in the order that they are stored. Norms begin with beta.
_DENSE, _NORM = ("weight", "bias"), ("bias", "weight")
_UNIASM_LAYERS = {
    "Embedding-Token": (["bert.embeddings.word_embeddings"], ["weight"]),
    "Embedding-Segment": (["bert.embeddings.token_type_embeddings"], ["weight"]),
    "Embedding-Position": (["bert.embeddings.position_embeddings"], ["weight"]),
    "Embedding-Norm": (["bert.embeddings.LayerNorm"], _NORM),
    "MultiHeadSelfAttention": (
        [f"attention.{x}" for x in ("self.query", "self.key", "self.value", "output.dense")],
        _DENSE,
    ),
    "MultiHeadSelfAttention-Norm": (["attention.output.LayerNorm"], _NORM),
    "FeedForward": (["intermediate.dense", "output.dense"], _DENSE),
    "FeedForward-Norm": (["output.LayerNorm"], _NORM),
    "Pooler-Dense": (["bert.pooler.dense"], _DENSE),
    "MLM-Dense": (["cls.predictions.transform.dense"], _DENSE),
    "MLM-Norm": (["cls.predictions.transform.LayerNorm"], _NORM),
    "MLM-Bias": (["cls.predictions"], ["bias"]),
}


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Those of the Chinese GPT-2 or of UniASM, in `transformers`' names and shapes."""
    h5py = import_extra("h5py", "Reading Keras weights")
    try:
        with h5py.File(path, "r") as file:
            layers = file.get("model_weights", file)  # Where the whole model was saved.
            return dict((_uniasm if "Embedding-Token" in layers else _gpt2)(layers))
    except (OSError, KeyError, ValueError) as error:
        raise UserError(f"{path}: not the weights of a Keras GPT-2 or UniASM ({error}).") from error


def _stored(group: Any) -> Iterator[tuple[str, Tensor]]:
    for name in group.attrs.get("weight_names", ()):
        name = name.decode() if isinstance(name, bytes) else name
        yield name, torch.from_numpy(group[name][()])


def _gpt2(file: Any) -> Iterator[tuple[str, Tensor]]:
    for stored, tensor in _stored(file["transformer"]):
        # What comes before "transformer/" differs between versions of Keras.
        inner = re.sub(r"h_\._", "h/", stored.rpartition("transformer/")[2])
        *layers, kind = inner.removesuffix(":0").split("/")
        name = ".".join(["transformer", *layers, _GPT2_NAMES.get(kind, kind)])
        yield name, tensor.flatten() if kind == "bias" else tensor


def _uniasm(file: Any) -> Iterator[tuple[str, Tensor]]:
    """Keras numbers its inner layers as it likes, so only their order tells them apart."""
    for layer in file:
        if not (tensors := [tensor for _, tensor in _stored(file[layer])]):
            continue
        block = re.fullmatch(r"Transformer-(\d+)-(.+)", layer)
        modules, kinds = _UNIASM_LAYERS[block[2] if block else layer]
        prefix = f"bert.encoder.layer.{block[1]}." if block else ""
        for (module, kind), x in zip(itertools.product(modules, kinds), tensors, strict=True):
            yield f"{prefix}{module}.{kind}", x.t() if kinds is _DENSE else x
