"""The entries of a report."""

from __future__ import annotations

from dataclasses import dataclass

MODES = ("native", "weight_only", "emulated", "float", "torch")


@dataclass(frozen=True)
class Layer:
    """A convolution, a matmul, an attention or an embedding.

    Attributes:
        name: The path of the module whose code computes it; empty for the model itself.
        kind: "linear", "matmul", "convolution", "attention" or "embedding".
        mode: One of `MODES`. It describes the network, not the kernel that a GPU picks.
        reason: Why the mode is not the one that the recipe asks for, or None.
        weight_format: Of the second operand, also where that is an activation.
        weight_bytes: Packed values and scales.
        multiply_adds: At the example's shapes.
    """

    name: str
    kind: str
    mode: str
    reason: str | None
    input_format: str | None
    weight_format: str
    weight_bytes: int
    multiply_adds: int


@dataclass(frozen=True)
class Fallback:
    """An operator that PyTorch runs, outside the engines."""

    name: str
    operator: str
    reason: str
