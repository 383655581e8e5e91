"""Makes the static and dynamic quantizers for a layer's input."""

from __future__ import annotations

import math

from torch import Tensor

from trt_quant.formats import FP8, PER_ROW, PER_TENSOR, Format, InputQuantizer, RuntimeScale
from trt_quant.quantization.statistics import Statistics, least_error_limit

# Float formats have the same relative precision throughout their range, so headroom is free.
_FLOAT_HEADROOM = 2.0


def static_quantizer(format: Format, amax: Tensor) -> InputQuantizer:
    """Return a per-tensor quantizer to the weight's element type, which covers `amax`."""
    limit = float(amax.max()) or 1.0
    if format.is_microscaled:
        # Checkpoints store the reciprocal, which is exact for a power of two.
        scale = 2.0 ** math.ceil(math.log2(_FLOAT_HEADROOM * limit / (format.high * FP8.high)))
    else:
        scale = limit * (1 if format.element.is_integer else _FLOAT_HEADROOM) / format.high
        format = format.replace(block=PER_TENSOR)
    return InputQuantizer(format, scale=amax.new_tensor(scale))


def per_token_quantizer(format: Format) -> InputQuantizer:
    """Return a dynamic per-token quantizer, which computes its scales as compressed-tensors does."""
    rule = RuntimeScale(divisor=(format.high - format.low) / 2, in_input_type=True)
    return InputQuantizer(format.replace(block=PER_ROW, runtime=True), rule=rule)


def convolution_quantizer(format: Format, statistics: Statistics) -> InputQuantizer:
    """Return a static quantizer. For INT8, amax is calibrated for the least squared error."""
    amax = statistics.amax.max()
    if format.element.is_integer and statistics.counts.any():
        amax = least_error_limit(statistics.counts, amax, format.replace(block=PER_TENSOR))
    return static_quantizer(format, amax)
