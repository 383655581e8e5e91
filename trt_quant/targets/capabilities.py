"""What TensorRT can store and compute, by format, operation, architecture and version.

Lowering, error messages, the docs' support table and the tests all read this file.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from trt_quant.formats import Format
from trt_quant.report.reasons import Cause, Reason, Verdict
from trt_quant.targets.quirks import QUIRKS, Quirk
from trt_quant.targets.toolchain import ARCHITECTURES, RTX_ARCHITECTURES, Toolchain

Operation = Literal["matmul", "convolution", "attention"]

FIRST_ARCHITECTURE = {
    "int8": 75,
    "int4": 80,
    "bfloat16": 80,
    "fp8": 89,
    "mxfp8": 89,
    "nvfp4": 100,
    "mxfp4": 100,
}
"""The oldest architecture whose plans may hold each type. The builder refuses older ones."""

_EMULATED_FROM = {"nvfp4": 89}
"""Standard TensorRT takes these types on older architectures too, and computes them in float."""


@dataclass(frozen=True)
class LowPrecisionKernel:
    """A low-precision kernel for two operands of one family."""

    family: str
    operation: Operation
    first_architecture: int
    missing_with: Quirk | None = None


KERNELS = (
    LowPrecisionKernel("int8", "matmul", 75),
    LowPrecisionKernel("int8", "convolution", 75, missing_with=Quirk.INT8_CONVOLUTION),
    LowPrecisionKernel("int8", "attention", 75),
    LowPrecisionKernel("fp8", "matmul", 89),
    LowPrecisionKernel("fp8", "convolution", 89),
    LowPrecisionKernel("fp8", "attention", 89),
    LowPrecisionKernel("nvfp4", "matmul", 100),
    LowPrecisionKernel("mxfp8", "matmul", 100),
    LowPrecisionKernel("mxfp4", "matmul", 100),
)

MICROSCALE_BLOCKS = {"nvfp4": 16, "mxfp8": 32, "mxfp4": 32}


def has_type(family: str, architecture: int, rtx: bool = True) -> bool:
    return architecture >= (FIRST_ARCHITECTURE if rtx else FIRST_ARCHITECTURE | _EMULATED_FROM)[family]


def types_of(architecture: int, rtx: bool = True) -> list[str]:
    return [family for family in FIRST_ARCHITECTURE if has_type(family, architecture, rtx)]


def first_target_with(family: str, toolchain: Toolchain) -> int:
    known = RTX_ARCHITECTURES if toolchain.rtx else ARCHITECTURES
    return min(architecture for architecture in known if has_type(family, architecture, toolchain.rtx))


def missing_kernel(family: str, operation: Operation, toolchain: Toolchain) -> Reason | None:
    """Return why the toolchain has no such kernel; None if it has one."""
    what = {"family": family.upper(), "operation": operation}
    kernel = next((k for k in KERNELS if (k.family, k.operation) == (family, operation)), None)
    if kernel is None or (family == "mxfp4" and Quirk.NO_MXFP4 in toolchain.quirks):
        return Cause.NO_KERNEL(**what)
    if toolchain.oldest < kernel.first_architecture:
        return Cause.OLD_GPU(**what, target=toolchain.oldest, needed=kernel.first_architecture)
    if kernel.missing_with is not None and kernel.missing_with in toolchain.quirks:
        return Cause.OLD_BUILDER(
            **what,
            builder=toolchain.name,
            needed="{}.{}".format(*QUIRKS[kernel.missing_with].rtx_fixed_in or ()),
        )
    return None


def dynamic_quantize_obstacle(format: Format, toolchain: Toolchain) -> Reason | None:
    """Return why TensorRT's dynamic quantize can't find this activation's block scales; None if it can."""
    is_undocumented = format.family == "mxfp4" and Quirk.NO_MXFP4 in toolchain.quirks
    if is_undocumented or format.block[-1] != MICROSCALE_BLOCKS.get(format.family):
        return Cause.ACTIVATION_BLOCKS(family=format.family.upper(), size=format.block[-1])
    if format.scale_rounding != "up":
        return Cause.SCALE_ROUNDING(rounding=format.scale_rounding)
    return None


def obstacle(
    operation: Operation, activation: Format, other: Format, toolchain: Toolchain, *, other_is_weight: bool
) -> Reason | None:
    """Return why no kernel takes these two quantized operands; None if one does.

    A matmul's weight is laid out ``[out, in]``, and a convolution's has its output channels first.
    """
    if activation.family != other.family:
        return Cause.MIXED_FORMATS(
            operation=operation,
            family=activation.family.upper(),
            other=other.family.upper(),
            role="weights" if other_is_weight else "activations",
        )
    if reason := missing_kernel(activation.family, operation, toolchain):
        return reason
    if activation.is_microscaled:
        if not other_is_weight:
            return Cause.TWO_MICROSCALED_ACTIVATIONS(family=activation.family.upper(), operation=operation)
        if other.block_of_rank(2) != activation.block_of_rank(2):
            return Cause.UNALIGNED_BLOCKS()
        return dynamic_quantize_obstacle(activation, toolchain)
    # Only behind a linear layer can a run-time scale be applied afterwards.
    is_linear = operation == "matmul" and other_is_weight
    if (activation.runtime or other.runtime) and not is_linear and Quirk.CONSTANT_SCALES in toolchain.quirks:
        return Cause.RUN_TIME_SCALE(operation=operation)
    if not other_is_weight:
        if any(not f.is_per_tensor or f.asymmetric or f.high > f.element.high for f in (activation, other)):
            return Cause.TWO_ACTIVATIONS_SCALES(operation=operation)
        return None
    if other.is_blocked or 1 in other.block[1:]:
        return Cause.WEIGHT_SCALES()
    if operation == "matmul":
        if activation.is_blocked or activation.block[-1] == 1:
            return Cause.ACTIVATION_SCALES()
        return None
    if not activation.is_per_tensor:
        return Cause.CONVOLUTION_SCALES()
    if other.asymmetric or (activation.asymmetric and activation.runtime):
        return Cause.ZERO_POINT()
    return None


def judge(
    operation: Operation,
    activation: Format | None,
    other: Format | None,
    toolchain: Toolchain,
    *,
    other_is_weight: bool = True,
) -> Verdict:
    """Return the mode of a layer with these formats, and the reason if it is not what they ask for."""
    if activation is None and other is None:
        return Verdict("float")
    if activation is None and other_is_weight:
        return Verdict("weight_only")
    if activation is None or other is None:
        return Verdict("float", Cause.ONE_OPERAND())
    reason = obstacle(operation, activation, other, toolchain, other_is_weight=other_is_weight)
    return Verdict("emulated", reason) if reason else Verdict("native")
