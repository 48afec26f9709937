"""The kernels as other compilers and processors would have them."""

import os
import platform
import struct
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch

from lmkiln.ops.machine import building, native, toolchain

X86_BUILDS = {"AVX2": "-mno-avx512f", "four lanes": "-mno-avx"}
ARM_BUILDS = {  # The compiler, and the processor that qemu emulates.
    "NEON": (["aarch64-linux-gnu-g++"], "cortex-a72"),
    "NEON with bf16": (["clang++", "--target=aarch64-linux-gnu", "-march=armv8.6-a"], "max"),
}
BUILDS = ["this CPU", "three threads", "clang", *X86_BUILDS, *ARM_BUILDS, "PyTorch"]


class Emulated:
    """Takes the place of `native.call`. It copies the tensors to a process under qemu, and back."""

    def __init__(self, folder, compiler, processor):
        library, runner, shared = (folder / name for name in ("kernels.so", "runner", "memory"))
        subprocess.run([*toolchain.command("kernels", compiler, []), "-o", library], check=True)
        subprocess.run(
            [*compiler, Path(__file__).with_name("emulated.cpp"), "-o", runner], check=True
        )
        self.memory = torch.from_file(str(shared), shared=True, size=2**28, dtype=torch.uint8)
        qemu = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", processor
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([*qemu, runner, library, shared], **pipes)
        self.address, self.has_pairs = map(int, self.process.stdout.readline().split())

    def call(self, name, *fields):
        values = native.flattened(fields, [], tensors := [])
        end, copies, addresses = 8 * len(values), {}, {}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in copies:
                start = end + -end % 64
                end = start + storage.nbytes()
                own = torch.empty(0, dtype=torch.uint8).set_(storage)
                copies[storage.data_ptr()] = own, self.memory[start:end].copy_(own)
            start = copies[storage.data_ptr()][1].storage_offset()
            addresses[tensor.data_ptr()] = (
                self.address + start + tensor.data_ptr() - storage.data_ptr()
            )
        given = struct.pack(f"{len(values)}q", *(addresses.get(x, x) for x in values))
        self.memory[: len(given)] = torch.frombuffer(bytearray(given), dtype=torch.uint8)
        print(name, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"
        for own, copy in copies.values():
            own.copy_(copy)


@pytest.fixture(scope="session")
def emulated(program, tmp_path_factory):
    started = []

    @cache
    def start(build):
        compiler, processor = ARM_BUILDS[build]
        for name in (compiler[0], "aarch64-linux-gnu-g++", "qemu-aarch64"):
            program(name)
        started.append(Emulated(tmp_path_factory.mktemp("arm"), compiler, processor))
        assert started[-1].has_pairs == ("bf16" in build)
        return started[-1]

    yield start
    for emulator in started:
        emulator.process.communicate()


def pytest_collection_modifyitems(items):
    """The builds differ only on the CPU. Emulation is too slow for the large cases."""

    def is_wanted(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        build = given.get("kernels") if item.path.parent == Path(__file__).parent else None
        if build in ARM_BUILDS and item.get_closest_marker("large"):
            return False
        if given.get("device", "cpu") != "cpu":
            return build in (None, "PyTorch")
        return given.get("precision") != "fp16" or build in (None, "PyTorch", "this CPU")

    items[:] = filter(is_wanted, items)


@pytest.fixture(params=BUILDS)
def kernels(request, monkeypatch, program, emulated):
    """With our matmul on for all. Three threads divide no size evenly. The others run on one."""
    build = request.param
    if build in (*X86_BUILDS, *ARM_BUILDS) and platform.machine() != "x86_64":
        pytest.skip("These builds are made on x86-64.")
    monkeypatch.setenv("LMKILN_KERNEL_FLAGS", X86_BUILDS.get(build, ""))
    monkeypatch.setenv("LMKILN_KERNELS", str(int(build != "PyTorch")))
    if build == "clang":
        monkeypatch.setenv("CXX", program("clang++"))
    monkeypatch.setattr(building, "begin", building.begin.__wrapped__)
    library = native._library.__wrapped__()
    if isinstance(library, str) and build != "PyTorch":
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"There are no kernels: {library}.")
    has_pairs = build != "PyTorch" and library.has_pairs()
    if build in ARM_BUILDS:
        monkeypatch.setattr(native, "call", emulated(build).call)
        has_pairs = emulated(build).has_pairs
    monkeypatch.setattr(native, "_library", lambda: library)
    monkeypatch.setattr(native, "multiplies", lambda dtype: dtype == torch.float32 or has_pairs)
    before = torch.get_num_threads()
    torch.set_num_threads(3 if build == "three threads" else 1)
    yield
    torch.set_num_threads(before)
