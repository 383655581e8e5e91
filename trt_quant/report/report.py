"""The report of a compilation."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trt_quant.report.layer import MODES, Fallback, Layer


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table.

    Attributes:
        sources: The libraries that quantized the model.
        tensorrt: The product and version that built the plans.
        layers: One for each convolution, matmul and attention, in the model's order.
        fallbacks: The operators that PyTorch runs.
        unused_quantizers: Enabled quantizers that never ran, so that their tensors are not quantized.
        weight_bytes: Of all constants as they went to the builder, packed, and tied ones counted once.
        seconds: What each stage of the compilation took.
    """

    sources: list[str]
    tensorrt: str
    targets: list[str]
    layers: list[Layer]
    embeddings: list[Layer]
    fallbacks: list[Fallback]
    unused_quantizers: list[str]
    engine_count: int
    plan_bytes: int
    weight_bytes: int
    seconds: dict[str, float]

    @property
    def shares(self) -> dict[str, float]:
        """The share of the multiply-adds in each mode."""
        total = sum(layer.multiply_adds for layer in self.layers) or 1
        return {
            mode: sum(layer.multiply_adds for layer in self.layers if layer.mode == mode) / total
            for mode in MODES
        }

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return {**dataclasses.asdict(self), "shares": self.shares}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        entries = {"layers": Layer, "embeddings": Layer, "fallbacks": Fallback}
        fields = {field.name: data[field.name] for field in dataclasses.fields(cls) if field.name in data}
        return cls(
            **fields | {name: [entry(**item) for item in data[name]] for name, entry in entries.items()}
        )

    def __rich__(self) -> Any:
        from trt_quant.report.text import render

        return render(self)

    def __repr__(self) -> str:
        from trt_quant.report.text import as_plain_text

        return as_plain_text(self)
