"""The machine of each architecture."""

from collections.abc import Callable

from lmkiln.asm.formats.image import Architecture, Image
from lmkiln.asm.machines.aarch64 import AArch64
from lmkiln.asm.machines.arm import Arm
from lmkiln.asm.machines.machine import Machine
from lmkiln.asm.machines.x86 import X86

MACHINES: dict[Architecture, Callable[[Image], Machine]] = {
    "x86-64": X86,
    "x86": X86,
    "aarch64": AArch64,
    "arm": Arm,
}
