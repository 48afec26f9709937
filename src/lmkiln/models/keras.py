"""Reads the weight files that the Keras originals wrote."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from lmkiln.errors import UserError, import_extra

_GPT2_NAMES = {"gamma": "weight", "beta": "bias", "embeddings": "weight"}


def gpt2_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """The Chinese GPT-2's tf_model.h5, in `transformers`' names and shapes."""
    h5py = import_extra("h5py", "Reading Keras weights")
    try:
        with h5py.File(path, "r") as file:
            group = file["transformer"]
            for stored in group.attrs["weight_names"]:
                stored = stored.decode() if isinstance(stored, bytes) else stored
                # What comes before "transformer/" differs between versions of Keras.
                inner = re.sub(r"h_\._", "h/", stored.rpartition("transformer/")[2])
                *layers, kind = inner.removesuffix(":0").split("/")
                tensor = torch.from_numpy(group[stored][()])
                name = ".".join(["transformer", *layers, _GPT2_NAMES.get(kind, kind)])
                yield name, tensor.flatten() if kind == "bias" else tensor
    except (OSError, KeyError) as error:
        raise UserError(f"{path}: not the weights of a Keras GPT-2 ({error}).") from error
