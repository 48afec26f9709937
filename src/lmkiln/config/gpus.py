"""GPUs, by their makers' data sheets. FLOP/s are for dense matmuls that sum in fp32."""

import re
from dataclasses import dataclass

from lmkiln.errors import UserError

GPUS_A_HOST = 8  # Assumed of a machine that is not here.


@dataclass(frozen=True)
class Gpu:
    label: str
    pattern: str  # Matches the name that its driver gives.
    memory_bytes: float  # What programs can use.
    half_flops: float  # In bf16 or fp16.
    fp32_flops: float
    link_bytes: float  # A second, each way, to a GPU of the same machine: NVLink, or else PCIe.
    network_bytes: float = 1.5e9  # A second, for each GPU. By default eight share 100 Gb/s.
    has_bf16: bool = True

    def flops(self, precision: str) -> float:
        return self.fp32_flops if precision == "fp32" else self.half_flops


_GIB = 2**30
# The network is that of NVIDIA's own machines. The first pattern that matches a name counts.
GPUS = {
    "h200": Gpu("H200", r"\bH200\b(?! NVL)", 139 * _GIB, 989e12, 67e12, 450e9, 50e9),
    "h200-nvl": Gpu("H200 NVL", "H200 NVL", 139 * _GIB, 835e12, 60e12, 64e9),
    "h100-nvl": Gpu("H100 NVL", "H100 NVL", 93 * _GIB, 835e12, 60e12, 64e9),
    "h100-pcie": Gpu("H100 PCIe", "H100 PCIe", 79 * _GIB, 756e12, 51e12, 64e9),
    "h100": Gpu("H100", r"\bH100\b", 79 * _GIB, 989e12, 67e12, 450e9, 50e9),
    "a100-pcie-40gb": Gpu("A100 PCIe 40GB", "A100.PCIe.40G", 39 * _GIB, 312e12, 19.5e12, 32e9),
    "a100-pcie": Gpu("A100 PCIe 80GB", r"\bA100\b.*PCIe", 79 * _GIB, 312e12, 19.5e12, 32e9),
    "a100-40gb": Gpu("A100 40GB", r"\bA100\b.*40 ?G", 39 * _GIB, 312e12, 19.5e12, 300e9, 25e9),
    "a100": Gpu("A100 80GB", r"\bA100\b", 79 * _GIB, 312e12, 19.5e12, 300e9, 25e9),
    "l40s": Gpu("L40S", r"\bL40S\b", 44 * _GIB, 362e12, 91.6e12, 32e9),
    "a10": Gpu("A10", r"\bA10\b", 22 * _GIB, 125e12, 31.2e12, 32e9),
    "l4": Gpu("L4", r"\bL4\b", 22 * _GIB, 121e12, 30.3e12, 32e9),
    "v100-32gb": Gpu(
        "V100 32GB", "V100.*32 ?G", 31.7 * _GIB, 125e12, 15.7e12, 150e9, has_bf16=False
    ),
    "v100": Gpu("V100 16GB", r"\bV100\b", 15.7 * _GIB, 125e12, 15.7e12, 150e9, has_bf16=False),
    "t4": Gpu("T4", r"\bT4\b", 14.5 * _GIB, 65e12, 8.1e12, 16e9, has_bf16=False),
    "rtx4090": Gpu("RTX 4090", r"RTX 4090$", 23.5 * _GIB, 165e12, 82.6e12, 32e9),
    "rtx3090": Gpu("RTX 3090", r"RTX 3090$", 23.5 * _GIB, 71e12, 35.6e12, 32e9),
}


def gpu_named(name: str) -> Gpu:
    """For --hardware. It may be spelt as in the table, as its label, or as its driver does."""

    def plain(text: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|sxm\d?|[\W_]", "", text.lower())

    for key, gpu in GPUS.items():
        if plain(name) in (plain(key), plain(gpu.label)):
            return gpu
    size = re.search(r"(\d+) ?G", name, re.IGNORECASE)
    found = gpu_matching(name)
    if found and not (size and abs(int(size[1]) * _GIB / found.memory_bytes - 1) > 0.15):
        return found
    raise UserError(f"--hardware {name}: lmkiln knows no such GPU. Choose from: {', '.join(GPUS)}.")


def gpu_matching(driver_name: str) -> Gpu | None:
    found = (gpu for gpu in GPUS.values() if re.search(gpu.pattern, driver_name, re.IGNORECASE))
    return next(found, None)
