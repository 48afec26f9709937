import pytest

from lmkiln.ops.machine import building


@pytest.mark.parametrize("damage", [lambda code: code[:9000], lambda code: bytes(9) + code[9:]])
def test_damaged_kernels_in_the_cache_are_compiled_again(damage, tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"  # Its last argument is the output.
    compiler.write_text('#!/bin/sh\nfor out; do :; done; seq 9000 > "$out"; echo >> "$0.calls"')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    if isinstance(library := building._build(), str):
        pytest.skip(f"There are no kernels: {library}.")
    whole = building._build().read_bytes()
    assert (tmp_path / "compiler.calls").read_text() == "\n"
    library.write_bytes(damage(whole))
    assert building._build().read_bytes() == whole
