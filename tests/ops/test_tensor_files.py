import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from lmkiln.ops.tensor_files import read_tensors


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64])
def test_rows_are_read_as_they_were_saved_and_no_file_is_mapped(tmp_path, dtype):
    shapes = {"scalar": (), "vector": (9,), "matrix": (9, 5), "stack": (9, 2, 3), "empty": (9, 0)}
    saved = {name: (100 * torch.randn(shape)).to(dtype) for name, shape in shapes.items()}
    save_file(saved | {"flags": torch.ones(3, dtype=torch.bool)}, tmp_path / "a.safetensors")
    stored = read_tensors(tmp_path / "a.safetensors")
    assert stored["scalar"][:] == saved.pop("scalar")
    for name, tensor in saved.items():
        for rows in (slice(None), slice(2, 5), slice(7, 99), slice(4, 4)):
            torch.testing.assert_close(stored[name][rows], tensor[rows], atol=0, rtol=0)
    if sys.platform == "linux":
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
