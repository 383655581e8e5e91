"""The entries of a report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import get_args

from trt_quant.report.reasons import Mode

MODES = get_args(Mode)


@dataclass(frozen=True)
class LayerReport:
    """A convolution, a matmul, an attention or an embedding.

    Attributes:
        name: The path of the module whose code computes it; empty for the model itself.
        kind: "linear", "matmul", "experts", "convolution", "attention" or "embedding".
        mode: One of `MODES`. It comes from the layer's kernel, where the kernels are known.
        reason: Why the mode is not the one that the recipe asks for, or None.
        input_format: In words, such as "int8 per token, dynamic". `input_type` is just "int8" or "float16".
        weight_format: Of the second operand, also where that is an activation.
        weight_bytes: Packed values and scales.
        multiply_adds: At the example's shapes.
        weight_sqnr_db: The weight's SQNR, estimated from its quantized values and scales.
        precision: The type that its kernel computes in, such as "int8" or "fp16", where that is known.
        softmax_type: With `quantize_attention`, the type that an attention's softmax is quantized to.
    """

    name: str
    kind: str
    mode: str
    reason: str | None
    input_format: str | None
    weight_format: str
    weight_bytes: int
    multiply_adds: int
    weight_sqnr_db: float | None = None
    precision: str | None = None
    input_type: str | None = None
    softmax_type: str | None = None


@dataclass(frozen=True)
class Fallback:
    """An operator that PyTorch runs, outside the engines."""

    name: str
    operator: str
    reason: str


@dataclass(frozen=True)
class Omission:
    """Something of the model that is not quantized, or not in an engine.

    Attributes:
        name: The path of the weight or the module.
        kind: "float_weight", "unused_weights" or "torch_multiply_adds".
        share: Of the engine's weights, of the model's weights, or of the multiply-adds, as the kind has it.
    """

    name: str
    kind: str
    share: float
    detail: str


@dataclass(frozen=True)
class Advice:
    """A performance problem, and how to fix it.

    Attributes:
        name: The path of the module; empty for the model itself.
        kind: A fixed name for the problem, such as "float_skip".
        share: Of the model's multiply-adds, in the layers that it slows.
        change: What to do about it.
        estimated_ms: The estimated time of the kernels that it concerns.
    """

    name: str
    kind: str
    share: float
    problem: str
    change: str
    estimated_ms: float = 0.0
