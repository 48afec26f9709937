"""For `make wheel`: compiles the C++ libraries into the wheel, for each kind of x86-64."""

import os
import platform
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_OLDEST_GLIBC = 28  # That of PyTorch's own wheels is 2.28.


class PrebuiltKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            sys.exit("A wheel with kernels is built on Linux for x86-64.")
        toolchain = runpy.run_path(f"{self.root}/src/lmkiln/ops/machine/toolchain.py")
        compiler = shlex.split(os.environ.get("CXX") or "g++")
        self._folder = tempfile.TemporaryDirectory()
        glibc = _OLDEST_GLIBC
        for name, targets in toolchain["WHEEL_TARGETS"].items():
            for target in targets:
                path = Path(self._folder.name, f"{name}-{target}.so")
                flags = toolchain["wheel_flags"](name, target)
                subprocess.run(
                    [*toolchain["command"](name, compiler, flags), "-o", path], check=True
                )
                build_data["force_include"][str(path)] = f"lmkiln/ops/machine/prebuilt/{path.name}"
                glibc = max(glibc, *map(int, re.findall(rb"GLIBC_2\.(\d+)", path.read_bytes())))
        build_data |= {"pure_python": False, "tag": f"py3-none-manylinux_2_{glibc}_x86_64"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
