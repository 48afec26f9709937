"""How the C++ libraries are compiled. The wheel's build runs this file too, without lmkiln."""

import platform
import sys
from pathlib import Path

_HERE = Path(__file__).parent
_FOLDERS = {"kernels": _HERE / "kernels", "text": _HERE / "text_kernels"}
_FLAGS = """-std=c++17 -O2 -fPIC -shared -fvisibility=hidden -fno-exceptions -fno-math-errno
    -fno-strict-aliasing -ffp-contract=fast"""

_AVX2 = "avx2 fma"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
# For x86-64, the quickest first: the features that each build needs, as Linux names them.
WHEEL_TARGETS = {
    "kernels": {"avx512bf16": f"{_AVX512} avx512_bf16", "avx512": _AVX512, "avx2": _AVX2},
    "text": {"sse2": "sse2"},
}


def sources(name: str) -> list[Path]:
    return sorted(_FOLDERS[name].iterdir())


def command(name: str, compiler: list[str], flags: list[str]) -> list[str]:
    """All of it but the output."""
    return [*compiler, *_FLAGS.split(), *flags, str(_FOLDERS[name] / "all.cpp")]


def native_flags() -> list[str]:
    """For the processor at hand. On a Mac, the compiler's default is that."""
    if sys.platform == "darwin":
        return []
    if platform.machine() == "x86_64":
        return ["-march=native", "-mprefer-vector-width=512"]
    return ["-mcpu=native"]


def wheel_flags(name: str, target: str) -> list[str]:
    features = WHEEL_TARGETS[name][target].replace("_", "").split()
    return [*(f"-m{feature}" for feature in features), "-mprefer-vector-width=512", "-s"]


def wheel_targets(name: str, features: set[str]) -> list[str]:
    """Those that a processor with these features can run, the quickest first."""
    return [target for target, needs in WHEEL_TARGETS[name].items() if {*needs.split()} <= features]
