"""Tells a binary's format, and has LIEF parse it in a process of its own.

LIEF is native code, which a damaged file can crash, or keep busy without end.
"""

import atexit
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import IO, Any, NamedTuple

import msgspec

from lmkiln.asm.formats import elf, macho, pe
from lmkiln.asm.formats.image import Image
from lmkiln.errors import UserError, import_extra

PACKAGES = '"capstone<6" lief'
_SECONDS, _SECONDS_A_MIB = 20.0, 5.0
_MEMORY, _MEMORY_A_BYTE = 2**31, 100


class _Format(NamedTuple):
    name: str
    head: bytes  # A pattern.
    read: Callable[[Any, bytes], Image]


_FORMATS = [
    _Format("ELF", rb"\x7fELF", elf.read),
    _Format("PE", rb"MZ.{58}..\0\0", pe.read),
    _Format("Mach-O", rb"[\xce\xcf]\xfa\xed\xfe", macho.read),
    # An object has no magic: only its machine, and no optional header. Then the /bigobj kind.
    _Format("COFF", rb"(\x64\x86|\x4c\x01|\x64\xaa|\xc4\x01).{14}\0\0..[./_]", pe.read_object),
    _Format("COFF", rb"\0\0\xff\xff\x02\0.{6}\xc7\xa1\xba\xd1", pe.read_object),
]


def is_binary(head: bytes) -> bool:
    return _format_of(head) is not None


def _format_of(head: bytes) -> _Format | None:
    return next((x for x in _FORMATS if re.match(x.head, head, re.DOTALL)), None)


def parse(content: bytes, where: str) -> Image:
    if not find_spec("lief"):  # Imported here, it would print what it leaks as Python ends.
        _import_lief()
    answer = _PARSER.ask(content)
    found = msgspec.msgpack.decode(answer, type=Image | str) if answer else None
    if isinstance(found, Image):
        return found
    raise UserError(f"{where}: {found or _damaged(content, 'the parser crashed or did not end')}")


def _import_lief() -> Any:
    lief = import_extra("lief", "Reading binaries", PACKAGES)
    lief.logging.disable()
    return lief


def _damaged(content: bytes, cause: str) -> str:
    format = _format_of(content)
    assert format
    return f"a damaged or cut-off {format.name} file ({cause})."


class _Parser:
    """Starts the process when it is needed, and again after a file has ended it."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def ask(self, content: bytes) -> bytes | None:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.end()
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                    process_group=0 if os.name == "posix" else None,  # Ctrl-C is for this process.
                )
            process, answer = self._process, None
            assert process.stdin and process.stdout
            timer = threading.Timer(_SECONDS + _SECONDS_A_MIB * len(content) / 2**20, process.kill)
            timer.start()
            try:
                with suppress(OSError):
                    _send(process.stdin, content)
                    answer = _receive(process.stdout)
            finally:
                timer.cancel()
                if answer is None:
                    self.end()
            return answer

    def end(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()


_PARSER = _Parser()
atexit.register(_PARSER.end)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_PARSER.forget)


def _send(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(8, "little"))
    stream.write(message)
    stream.flush()


def _receive(stream: IO[bytes]) -> bytes | None:
    size = int.from_bytes(stream.read(8), "little")
    message = stream.read(size)
    return message if 0 < size == len(message) else None


def _limit_memory(file_size: int) -> None:
    """A damaged count can make the parser ask for all there is."""
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # The user's own limit is lower.
            _, hard = resource.getrlimit(resource.RLIMIT_AS)
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY + _MEMORY_A_BYTE * file_size, hard))


def _serve() -> None:
    """Answers each file with its image, or with what is wrong. It ends with its input."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not get among the answers.
    while content := _receive(sys.stdin.buffer):
        _limit_memory(len(content))
        format = _format_of(content)
        assert format
        try:
            answer = msgspec.msgpack.encode(format.read(_import_lief(), content))
        except UserError as error:
            answer = msgspec.msgpack.encode(str(error))
        except Exception as error:  # A damaged table can make the parser raise anything.
            cause = str(error).partition("\n")[0][:80] or type(error).__name__
            answer = msgspec.msgpack.encode(_damaged(content, cause))
        _send(answers, answer)


if __name__ == "__main__":
    _serve()
