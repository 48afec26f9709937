"""Seeds derived from the run's seed and step, so that no generator's state needs saving."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_of(*key: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


def reseed(*key: int | str, device: torch.device | None = None) -> None:
    """Seeds the global generators of Python, NumPy and PyTorch, on the CPU and on `device`."""
    seed = seed_of(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def own_randomness() -> Iterator[None]:
    """Restores the global generators afterwards, so that the caller's draws are not reseeded."""
    python, numpy = random.getstate(), np.random.get_state()
    in_use = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(in_use):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
