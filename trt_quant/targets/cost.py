"""Estimates a kernel's time from its bytes and multiply-adds, with the roofline model."""

from __future__ import annotations

from dataclasses import dataclass

LAUNCH_MS = 0.003
"""An assumed cost for starting a kernel. No data sheet gives one."""


@dataclass(frozen=True)
class DataSheet:
    """A GPU's memory bandwidth in GB/s, and its dense tensor-core rates in tera-operations a second."""

    name: str
    bandwidth: float
    float32: float
    float16: float
    int8: float
    fp8: float = 0
    fp4: float = 0

    def estimate_ms(self, bytes_moved: float, multiply_adds: float = 0, precision: str = "float16") -> float:
        """Estimate a kernel's time: a launch, plus the longer of its memory time and its arithmetic time."""
        rate = getattr(self, precision, 0) or self.float16
        return LAUNCH_MS + max(bytes_moved / (self.bandwidth * 1e6), 2 * multiply_adds / (rate * 1e9))


# FP32 runs as TF32 from sm80 on, and the GeForce rates are those with FP32 accumulation.
DATA_SHEETS = {
    75: DataSheet("T4", 320, 8.1, 65, 130),
    80: DataSheet("A100 80GB SXM", 2039, 156, 312, 624),
    86: DataSheet("A10", 600, 62.5, 125, 250),
    89: DataSheet("L40S", 864, 183, 362, 733, 733),
    90: DataSheet("H100 SXM", 3350, 495, 989, 1979, 1979),
    100: DataSheet("B200", 8000, 1100, 2250, 4500, 4500, 9000),
    120: DataSheet("RTX 5090", 1792, 104.8, 209.5, 838, 419, 1676),
}


def data_sheet(architecture: int) -> DataSheet:
    """Return the reference GPU of an architecture: its own, or else the nearest older one's."""
    return DATA_SHEETS[max(known for known in DATA_SHEETS if known <= max(architecture, 75))]
