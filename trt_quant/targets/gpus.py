"""The figures of GPUs, from NVIDIA's data sheets or from the driver."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

# Dense FP16 tensor-core operations of one multiprocessor in one cycle, from each architecture on.
_OPERATIONS = {75: 1024, 80: 2048, 86: 1024, 90: 4096, 100: 8192, 110: 4096, 120: 1024}
# Each type's rate against FP16's. FP32 runs as TF32.
_RATES = {"float32": 0.5, "int8": 2, "fp8": 2, "fp4": 4}
_FP32_ON_TURING = 1 / 8


@dataclass(frozen=True)
class Gpu:
    """A GPU, with its boost clock in GHz, its memory's bandwidth in GB/s, and its L2 cache in MiB."""

    name: str
    architecture: int
    multiprocessors: int
    clock: float
    bandwidth: float
    cache: float

    @classmethod
    def of(cls, properties: Any) -> Gpu:
        """Read ``torch.cuda.get_device_properties``, whose clocks are in kHz. Memory moves twice a cycle."""
        return cls(
            properties.name.removeprefix("NVIDIA ").removeprefix("GeForce "),
            10 * properties.major + properties.minor,
            properties.multi_processor_count,
            properties.clock_rate / 1e6,
            2 * properties.memory_clock_rate * properties.memory_bus_width / 8e6,
            properties.L2_cache_size / 2**20,
        )

    def peak_rate(self, precision: str) -> float:
        """Return the dense rate for operands of a type, in tera-operations a second."""
        operations = _OPERATIONS[_nearest(_OPERATIONS, self.architecture)]
        rate = self.multiprocessors * self.clock * operations / 1e3
        if precision == "float32" and self.architecture < 80:
            return rate * _FP32_ON_TURING
        # A GeForce card halves every rate that accumulates in FP32, except FP4's.
        is_halved = re.match(r"RTX \d0[5-9]0", self.name) and precision not in ("int8", "fp4")
        return rate * _RATES.get(precision, 1) / (2 if is_halved else 1)


GPUS = (
    # The first of each architecture stands for it.
    Gpu("T4", 75, 40, 1.59, 320, 4),
    Gpu("RTX 2060", 75, 30, 1.68, 336, 3),
    Gpu("RTX 2070", 75, 36, 1.62, 448, 4),
    Gpu("RTX 2080", 75, 46, 1.71, 448, 4),
    Gpu("RTX 2080 Ti", 75, 68, 1.545, 616, 5.5),
    Gpu("A100 80GB SXM", 80, 108, 1.41, 2039, 40),
    Gpu("A100 40GB", 80, 108, 1.41, 1555, 40),
    Gpu("A10", 86, 72, 1.695, 600, 6),
    Gpu("RTX A6000", 86, 84, 1.8, 768, 6),
    Gpu("RTX 3050", 86, 20, 1.777, 224, 2),
    Gpu("RTX 3060", 86, 28, 1.777, 360, 3),
    Gpu("RTX 3060 Ti", 86, 38, 1.665, 448, 4),
    Gpu("RTX 3070", 86, 46, 1.725, 448, 4),
    Gpu("RTX 3070 Ti", 86, 48, 1.77, 608, 4),
    Gpu("RTX 3080", 86, 68, 1.71, 760, 5),
    Gpu("RTX 3080 Ti", 86, 80, 1.665, 912, 6),
    Gpu("RTX 3090", 86, 82, 1.695, 936, 6),
    Gpu("RTX 3090 Ti", 86, 84, 1.86, 1008, 6),
    Gpu("L40S", 89, 142, 2.52, 864, 96),
    Gpu("L4", 89, 58, 2.04, 300, 48),
    Gpu("RTX 6000 Ada", 89, 142, 2.505, 960, 96),
    Gpu("RTX 4060", 89, 24, 2.46, 272, 24),
    Gpu("RTX 4060 Ti", 89, 34, 2.535, 288, 32),
    Gpu("RTX 4070", 89, 46, 2.475, 504, 36),
    Gpu("RTX 4070 Super", 89, 56, 2.475, 504, 48),
    Gpu("RTX 4070 Ti", 89, 60, 2.61, 504, 48),
    Gpu("RTX 4070 Ti Super", 89, 66, 2.61, 672, 48),
    Gpu("RTX 4080", 89, 76, 2.505, 717, 64),
    Gpu("RTX 4080 Super", 89, 80, 2.55, 736, 64),
    Gpu("RTX 4090", 89, 128, 2.52, 1008, 72),
    Gpu("H100 SXM", 90, 132, 1.83, 3350, 50),
    Gpu("H200", 90, 132, 1.83, 4800, 50),
    Gpu("B200", 100, 148, 1.856, 8000, 126),
    Gpu("RTX 5090", 120, 170, 2.407, 1792, 96),
    Gpu("RTX 5060", 120, 30, 2.497, 448, 32),
    Gpu("RTX 5060 Ti", 120, 36, 2.572, 448, 32),
    Gpu("RTX 5070", 120, 48, 2.512, 672, 48),
    Gpu("RTX 5070 Ti", 120, 70, 2.452, 896, 48),
    Gpu("RTX 5080", 120, 84, 2.617, 960, 64),
    Gpu("RTX PRO 6000", 120, 188, 2.617, 1792, 128),
)
# Families whose members differ in little that the estimate reads.
_ALSO_NAMED = {"a100": "A100 80GB SXM", "h100": "H100 SXM"}


def find_gpu(name: str) -> Gpu | None:
    """Return the GPU of that name, as in ``RTX 4090`` or ``NVIDIA GeForce RTX 4090``."""
    key = _key(_ALSO_NAMED.get(_key(name), name))
    return next((gpu for gpu in GPUS if _key(gpu.name) == key), None)


def reference_gpu(architecture: int) -> Gpu:
    """Return the GPU that stands for an architecture, or else for the nearest older one."""
    nearest = _nearest([gpu.architecture for gpu in GPUS], architecture)
    return next(gpu for gpu in GPUS if gpu.architecture == nearest)


def _nearest(known: Any, architecture: int) -> int:
    return max((one for one in known if one <= architecture), default=min(known))


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|generation|[\s_-]", "", name.lower())
