"""Compiles the kernels in kernels/ for this processor, once, and keeps them in the cache.

It does not import torch, so that the compiler can run while torch is being imported.
"""

import ctypes
import functools
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import xxhash

from lmkiln.cache import cache_folder, fingerprint
from lmkiln.files import atomic

_SOURCES = Path(__file__).with_name("kernels")
_FLAGS = "-O2 -march=native -fopenmp -fPIC -shared -fno-math-errno -fno-strict-aliasing"
_SHORT_LIVED = re.compile(r"(?im)^(cpu MHz|bogomips|processor|core id|(initial )?apicid)\s*:.*")


@functools.cache
def begin() -> "Future[Path | str]":
    """Gives the library's path, or the reason why there is none."""
    return ThreadPoolExecutor(1, "lmkiln-compile").submit(_build)


def load() -> ctypes.CDLL | str:
    """Call it after importing torch: the kernels must share its OpenMP threads."""
    if isinstance(path := begin().result(), str):
        return path
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        return f"they cannot be loaded ({error})"


def _build() -> Path | str:
    if os.environ.get("LMKILN_KERNELS") == "0":
        return "LMKILN_KERNELS is 0"
    if sys.platform != "linux":
        return "they are for Linux"
    command = [*shlex.split(os.environ.get("CXX") or "g++"), *_FLAGS.split(), "-ffp-contract=fast"]
    command += shlex.split(os.environ.get("LMKILN_KERNEL_FLAGS", ""))
    try:
        # Machines of several kinds may share a cache.
        processor = _SHORT_LIVED.sub("", Path("/proc/cpuinfo").read_text().partition("\n\n")[0])
        sources = [path.read_text(encoding="utf-8") for path in sorted(_SOURCES.iterdir())]
        library = cache_folder(fingerprint([command, processor, sources, os.getuid()]))
        library /= "kernels.so"
        if library.exists() and library.stat().st_uid != os.getuid():
            return f"{library} belongs to another user"  # In a shared cache, it could be any code.
        if not _is_whole(library):
            library = _writable(library)
            with atomic(library) as draft:
                arguments = [*command, str(_SOURCES / "all.cpp"), "-o", str(draft)]
                subprocess.run(arguments, capture_output=True, check=True)
                code = draft.read_bytes()
                draft.write_bytes(code + xxhash.xxh3_64_digest(code))
    except FileNotFoundError as error:
        return f"{error.filename} was not found"
    except (OSError, subprocess.CalledProcessError):
        return f"{command[0]} could not compile them"
    return library


def _is_whole(library: Path) -> bool:
    """It ends in its own checksum, which the loader ignores. A damaged one would crash Python."""
    content = library.read_bytes() if library.exists() else b""
    return content[-8:] == xxhash.xxh3_64_digest(content[:-8])


def _writable(path: Path) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="lmkiln-")) / path.name
    return path
