"""Random numbers as a function of where a run is, so that no generator's state needs saving."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_of(*place: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=8).digest())


def reseed(*place: int | str, device: torch.device | None = None) -> None:
    """Seeds the global generators of Python, NumPy and PyTorch, on the CPU and on `device`."""
    seed = seed_of(*place)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def own_randomness() -> Iterator[None]:
    """Gives the caller's generators back as they were, or all that it drew next would repeat."""
    python, numpy = random.getstate(), np.random.get_state()
    in_use = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(in_use):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
