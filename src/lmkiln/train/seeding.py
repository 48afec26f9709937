"""Random numbers as a function of where a run is, so that no generator's state needs saving."""

import hashlib
import random

import numpy as np
import torch


def reseed(*place: int | str, device: torch.device | None = None) -> None:
    """Seeds the global generators of Python, NumPy and PyTorch, on the CPU and on `device`."""
    seed = int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=8).digest())
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
