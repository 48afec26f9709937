import subprocess
from types import SimpleNamespace

import pytest
import torch

from lmkiln.ops.machine import building, native, toolchain


@pytest.mark.parametrize("damage", [lambda code: code[:9000], lambda code: bytes(9) + code[9:]])
def test_damaged_kernels_in_the_cache_are_compiled_again(damage, tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"  # Its last argument is the output.
    compiler.write_text('#!/bin/sh\nfor out; do :; done; seq 9000 > "$out"; echo >> "$0.calls"')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    if isinstance(library := building._find("kernels"), str):
        pytest.skip(f"There are no kernels: {library}.")
    whole = building._find("kernels").read_bytes()
    assert (tmp_path / "compiler.calls").read_text() == "\n"
    library.write_bytes(damage(whole))
    assert building._find("kernels").read_bytes() == whole


@pytest.mark.parametrize(
    ("features", "target"),
    [
        ("sse2 avx", None),
        ("sse2 avx2 fma", "avx2"),
        ("avx2 fma avx512f avx512er", "avx2"),  # A Xeon Phi.
        ("avx2 fma avx512f avx512bw avx512dq avx512vl", "avx512"),
        ("avx2 fma avx512f avx512bw avx512dq avx512vl avx512_bf16 amx_bf16", "avx512bf16"),
    ],
)
def test_the_wheels_widest_build_that_the_processor_runs_is_picked(
    features, target, tmp_path, monkeypatch
):
    for name in toolchain.WHEEL_TARGETS["kernels"]:
        (tmp_path / f"kernels-{name}.so").touch()
    monkeypatch.setattr(building, "_PREBUILT", tmp_path)
    monkeypatch.setattr(building, "_processor", lambda: f"flags : {features}")
    monkeypatch.setenv("CXX", "absent")
    remedy = "absent was not found. Install g++ or clang"
    assert building._find("kernels") == (tmp_path / f"kernels-{target}.so" if target else remedy)


@pytest.mark.parametrize("name", toolchain.WHEEL_TARGETS)
def test_the_libraries_compile_for_an_apple_processor(name, program, tmp_path):
    """They are not linked or run, which takes a Mac."""
    flags = ["--target=arm64-apple-macos12", "-c", "-w", "-o", str(tmp_path / "code")]
    subprocess.run(toolchain.command(name, [program("clang++")], flags), check=True)
    assert (tmp_path / "code").read_bytes()[:4] == bytes.fromhex("cffaedfe")  # Mach-O.


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("avx2", [True, False]),
        ("avx2 avx512_bf16", [True, True]),
        ("avx2 avx512_bf16 amx_bf16", [True, False]),
        ("neon bf16", [False, False]),
    ],
)
def test_the_matmul_follows_the_features_and_leaves_amx_to_onednn(features, expected, monkeypatch):
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True)
    )
    monkeypatch.setattr(native, "_library", lambda: SimpleNamespace(has_pairs=lambda: True))
    assert [native.multiplies.__wrapped__(x) for x in (torch.float32, torch.bfloat16)] == expected


def test_without_kernels_one_line_says_why_and_what_to_do(process, trained_once):
    result = process("generate", trained_once("qwen3", "bpe").path, env={"CXX": "absent"})
    (line,) = result.stderr.splitlines()
    assert line.endswith("which is slower: absent was not found. Install g++ or clang.")


def test_a_command_that_is_refused_ends_the_compiler_and_does_not_wait(process, tmp_path):
    compiler = tmp_path / "compiler"  # It would outlast the test's timeout.
    compiler.write_text("#!/bin/sh\nsleep 9000")
    compiler.chmod(0o755)
    process(
        "train",
        tmp_path / "absent",
        "--out",
        tmp_path / "run",
        status=2,
        env={"CXX": str(compiler)},
    )
    assert subprocess.run(["pgrep", "-f", str(compiler)], capture_output=True).returncode == 1
