"""What each kind of layer computes. Importing a module registers its layers."""

from trt_quant.simulator.layers import (  # noqa: F401
    attention,
    indexing,
    pointwise,
    quantization,
    reductions,
    sampling,
    shapes,
    sources,
    windows,
)
from trt_quant.simulator.layers.registry import evaluate_layer

__all__ = ["evaluate_layer"]
