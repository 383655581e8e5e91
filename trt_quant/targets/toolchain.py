"""GPU architectures, and the TensorRT that builds for them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from trt_quant.common.text import did_you_mean
from trt_quant.errors import TrtQuantError
from trt_quant.targets.gpus import GPUS, Gpu, find_gpu, reference_gpu
from trt_quant.targets.quirks import Quirk, quirks_of

RTX_ARCHITECTURES = (75, 80, 86, 89, 120, 121)
ARCHITECTURES = (75, 80, 86, 87, 89, 90, 100, 101, 103, 107, 110, 120, 121)

TargetSpec = str | int | Iterable[str | int] | None


@dataclass(frozen=True)
class Toolchain:
    """What a plan is built with, and for.

    Attributes:
        architectures: Compute capabilities, such as 89.
        known_gpu: The one that the user named, or has. It changes estimates, and no plan.
    """

    rtx: bool
    version: tuple[int, int]
    architectures: tuple[int, ...]
    known_gpu: Gpu | None = field(default=None, compare=False)

    @property
    def gpu(self) -> Gpu:
        """The GPU that time is estimated for."""
        return self.known_gpu or reference_gpu(self.oldest)

    @property
    def oldest(self) -> int:
        return min(self.architectures)

    @property
    def quirks(self) -> frozenset[Quirk]:
        return quirks_of(self.rtx, self.version)

    @property
    def name(self) -> str:
        return f"{'TensorRT-RTX' if self.rtx else 'TensorRT'} {self.version[0]}.{self.version[1]}"

    @property
    def targets(self) -> list[str]:
        return [f"sm{architecture}" for architecture in self.architectures]


def parse_targets(target: TargetSpec) -> tuple[int, ...]:
    """Parse ``"sm89"``, ``"8.9"``, ``89`` or ``"RTX 4090"``, or several, into compute capabilities."""
    return tuple(sorted({_architecture(name) for name in _names(target)}))


def named_gpu(target: TargetSpec) -> Gpu | None:
    """Return the first GPU that the targets name."""
    return next(filter(None, map(find_gpu, _names(target))), None)


def _names(target: TargetSpec) -> list[str]:
    if target is None:
        return []
    several = target if isinstance(target, Iterable) and not isinstance(target, str) else [target]
    return [part.strip() for item in several for part in str(item).split(",")] or [""]


def _architecture(name: str) -> int:
    if gpu := find_gpu(name):
        return gpu.architecture
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", name, re.IGNORECASE)
    if not match or int(match[1] + match[2]) not in ARCHITECTURES:
        known = ", ".join(f"sm{architecture}" for architecture in ARCHITECTURES)
        hint = did_you_mean(name.upper(), [gpu.name for gpu in GPUS], cutoff=0.85)
        remedy = f"Choose among {known}, or name a GPU. {hint or 'docs/reading-the-report.md lists them.'}"
        raise TrtQuantError(f"{name!r} is not a known target", remedy=remedy)
    return int(match[1] + match[2])
