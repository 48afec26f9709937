"""Writes tensors as a safetensors file."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Raises OSError, as any other write does."""
    try:
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"}
        )
    except SafetensorError as error:
        raise OSError(None, str(error), str(path)) from error
    # safetensors makes its files private, whatever the umask; the folder's mode follows the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)
