"""Finds lmkiln's C++ libraries in the wheel, or compiles them once and keeps them in the cache.

It does not import torch, so that the compiler can run while torch is being imported.
"""

import atexit
import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import xxhash

from lmkiln.cache import cache_folder, fingerprint
from lmkiln.files import atomic
from lmkiln.ops.machine import toolchain

_PREBUILT = Path(__file__).with_name("prebuilt")
_SHORT_LIVED = re.compile(r"(?im)^(cpu MHz|bogomips|processor|core id|(initial )?apicid)\s*:.*")
_INSTALL = {"darwin": "Run xcode-select --install"}.get(sys.platform, "Install g++ or clang")


@functools.cache
def begin(name: str = "kernels") -> "Future[Path | str]":
    """Gives the library's path; or why there is none, and the remedy."""
    found: Future[Path | str] = Future()

    def find() -> None:
        try:
            found.set_result(_find(name))
        except BaseException as error:
            found.set_exception(error)

    # A command that is refused does not wait for it.
    threading.Thread(target=find, name="lmkiln-compile", daemon=True).start()
    return found


def load(name: str = "kernels") -> ctypes.CDLL | str:
    if isinstance(path := begin(name).result(), str):
        return path
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        return f"they cannot be loaded ({error}). Set LMKILN_CACHE to a folder that can hold code"


def _find(name: str) -> Path | str:
    if os.environ.get("LMKILN_KERNELS") == "0":
        return "LMKILN_KERNELS is 0. Unset it"
    if sys.platform == "win32":
        return "there are none for Windows. Use WSL"
    extra = shlex.split(os.environ.get("LMKILN_KERNEL_FLAGS", ""))
    processor = _processor()
    for target in () if extra else toolchain.wheel_targets(name, set(processor.split())):
        if (path := _PREBUILT / f"{name}-{target}.so").exists():
            return path
    compiler = os.environ.get("CXX") or next(filter(shutil.which, ["g++", "clang++"]), "g++")
    command = toolchain.command(name, shlex.split(compiler), toolchain.native_flags() + extra)
    try:
        return _compiled(name, command, processor)
    except FileNotFoundError as error:
        return f"{error.filename} was not found. {_INSTALL}"
    except (OSError, subprocess.CalledProcessError):
        return f"{command[0]} could not compile them. {_INSTALL}, or name one with CXX"


def _processor() -> str:
    """With its features. Machines of several kinds may share a cache."""
    if not (listing := Path("/proc/cpuinfo")).exists():
        return platform.machine()
    return _SHORT_LIVED.sub("", listing.read_text().partition("\n\n")[0])


def _compiled(name: str, command: list[str], processor: str) -> Path | str:
    assert sys.platform != "win32"
    sources = [path.read_text(encoding="utf-8") for path in toolchain.sources(name)]
    library = cache_folder(fingerprint([command, processor, sources, os.getuid()])) / f"{name}.so"
    if library.exists() and library.stat().st_uid != os.getuid():  # It could be any code.
        return f"{library} belongs to another user. Set LMKILN_CACHE to a folder of your own"
    if not (library.exists() and _seal_of(library, library).exists()):
        library = _writable(library)
        with atomic(library) as draft:
            _run([*command, "-o", str(draft)])
            _seal_of(draft, library).touch()
    return library


def _run(command: list[str]) -> None:
    """The compiler and its own children end when Python does."""
    assert sys.platform != "win32"
    silent = subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=silent, stdout=silent, stderr=silent, process_group=0)
    owner = os.getpid()

    def end() -> None:
        with suppress(ProcessLookupError):
            if os.getpid() == owner and process.returncode is None:
                os.killpg(process.pid, signal.SIGTERM)

    atexit.register(end)
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, command)


def _seal_of(code: Path, library: Path) -> Path:
    """An empty file that is named for its checksum. A damaged library would crash Python."""
    return library.with_suffix(f".{xxhash.xxh3_64_hexdigest(code.read_bytes())}")


def _writable(path: Path) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="lmkiln-")) / path.name
    return path
