"""Chooses the toolchain from the installed TensorRT, this machine's GPU and the user's targets."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from trt_quant.common.gpu import architecture_of
from trt_quant.errors import TrtQuantError
from trt_quant.targets.gpus import Gpu
from trt_quant.targets.toolchain import RTX_ARCHITECTURES, TargetSpec, Toolchain, named_gpu, parse_targets
from trt_quant.upstream import IS_RTX, trt


def choose_toolchain(
    target: TargetSpec, *, gpu: int | None = None, portable: bool = False, builds: bool = True
) -> tuple[Toolchain, bool]:
    """Return the installed TensorRT with the targets, and whether those are only candidates.

    With neither a target nor a GPU, the model's formats decide among the candidates.

    Args:
        gpu: The index of the GPU that builds. The default is the current one.
        portable: Whether the plan should run on other GPUs too, which for TensorRT-RTX means more targets.
        builds: Whether a plan will be built. If not, standard TensorRT may have any target.
    """
    target = list(target) if isinstance(target, Iterator) else target
    asked, here, known_gpu = parse_targets(target), None, named_gpu(target)
    if known_gpu is None and torch.cuda.is_available():
        local = Gpu.of(torch.cuda.get_device_properties(gpu))
        known_gpu = local if local.bandwidth and (not asked or local.architecture in asked) else None
    if torch.cuda.is_available() and not (IS_RTX and portable):
        here = (architecture_of(None if gpu is None else torch.device("cuda", gpu)),)
    if not IS_RTX and asked and not builds:
        return Toolchain(False, installed_version(), asked, known_gpu), False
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
    return Toolchain(IS_RTX, installed_version(), architectures, known_gpu), not (asked or here)


def installed_version() -> tuple[int, int]:
    major, minor = (int(part) for part in trt.__version__.split(".")[:2])
    return major, minor
