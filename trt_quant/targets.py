"""GPU architectures, and the TensorRT that builds for them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from trt_quant.errors import TrtQuantError

RTX_ARCHITECTURES = (75, 80, 86, 89, 120, 121)
ARCHITECTURES = (75, 80, 86, 87, 89, 90, 100, 101, 103, 110, 120, 121)

TargetSpec = str | int | Iterable[str | int] | None


@dataclass(frozen=True)
class Toolchain:
    """What a plan is built with, and for: `architectures` are compute capabilities, such as 89."""

    rtx: bool
    version: tuple[int, int]
    architectures: tuple[int, ...]

    @property
    def oldest(self) -> int:
        return min(self.architectures)

    @property
    def name(self) -> str:
        return f"{'TensorRT-RTX' if self.rtx else 'TensorRT'} {self.version[0]}.{self.version[1]}"

    @property
    def targets(self) -> list[str]:
        return [f"sm{architecture}" for architecture in self.architectures]


def parse_targets(target: TargetSpec) -> tuple[int, ...]:
    """Takes ``"sm89"``, ``"sm_89"``, ``"8.9"`` or ``89``, or several, also separated by commas."""
    if target is None:
        return ()
    several = target if isinstance(target, Iterable) and not isinstance(target, str) else [target]
    architectures = set()
    for name in [part.strip() for item in several for part in str(item).split(",")] or [""]:
        match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", name, re.IGNORECASE)
        if not match or int(match[1] + match[2]) not in ARCHITECTURES:
            known = ", ".join(f"sm{architecture}" for architecture in ARCHITECTURES)
            raise TrtQuantError(f"{name!r} is not a known target", remedy=f"Choose among {known}.")
        architectures.add(int(match[1] + match[2]))
    return tuple(sorted(architectures))


def choose_toolchain(target: TargetSpec) -> tuple[Toolchain, bool]:
    """The installed TensorRT with the targets, and whether those are only candidates.

    With neither a target nor a GPU, the model's formats decide among the candidates.
    """
    import torch

    from trt_quant.upstream import IS_RTX, trt

    asked = parse_targets(target)
    here = None
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        here = (major * 10 + minor,)
    if not IS_RTX and here is None:
        raise TrtQuantError(
            "standard TensorRT builds only on a GPU, and there is none",
            remedy="Build on the GPU that will run the engine, or install the extra 'rtx' instead.",
        )
    if not IS_RTX and asked and asked != here:
        raise TrtQuantError(
            "standard TensorRT builds only for the GPU that it runs on", remedy="Leave `target` out."
        )
    # Turing is left out unless asked for: a plan that includes it is slower on the others.
    architectures = asked or here or RTX_ARCHITECTURES[1:]
    if IS_RTX and (missing := set(architectures) - set(RTX_ARCHITECTURES)):
        known = ", ".join(f"sm{architecture}" for architecture in RTX_ARCHITECTURES)
        raise TrtQuantError(
            f"TensorRT-RTX does not build for sm{min(missing)}",
            remedy=f"Choose among {known}, or install the extra 'tensorrt' and build on that GPU.",
        )
    major, minor = (int(part) for part in trt.__version__.split(".")[:2])
    return Toolchain(IS_RTX, (major, minor), architectures), not (asked or here)
