"""Makes the quantizers for a layer's input, and SmoothQuant's factors."""

from __future__ import annotations

import math

from torch import Tensor

from trt_quant.formats import FP8, PER_ROW, PER_TENSOR, Format, InputQuantizer, RuntimeScale
from trt_quant.quantization.statistics import Statistics, least_error_limit

# A float grid is as fine near a quarter of its range as near the end, so room for other data costs nothing.
_FLOAT_HEADROOM = 2.0
_SMOOTHING_STRENGTHS = (0.35, 0.5, 0.65, 0.8)
_WIDEST_FACTOR = 64.0


def static_quantizer(format: Format, amax: Tensor, pre_scale: Tensor | None = None) -> InputQuantizer:
    """Return a quantizer to the weight's family of formats, with one scale that covers `amax`."""
    limit = float(amax.max()) or 1.0
    if format.is_microscaled:
        # A power of two survives the reciprocal that checkpoints store.
        scale = 2.0 ** math.ceil(math.log2(_FLOAT_HEADROOM * limit / (format.high * FP8.high)))
    else:
        scale = limit * (1 if format.element.is_integer else _FLOAT_HEADROOM) / format.high
        format = format.replace(block=PER_TENSOR)
    return InputQuantizer(format, scale=amax.new_tensor(scale), pre_scale=pre_scale)


def per_token_quantizer(format: Format, pre_scale: Tensor | None = None) -> InputQuantizer:
    """Return a quantizer that finds each row's scale at run time, by the rule of compressed-tensors."""
    rule = RuntimeScale(divisor=(format.high - format.low) / 2, in_input_type=True)
    return InputQuantizer(format.replace(block=PER_ROW, runtime=True), rule=rule, pre_scale=pre_scale)


def convolution_quantizer(format: Format, statistics: Statistics) -> InputQuantizer:
    """Return a static quantizer. In INT8 it clips where that leaves the least squared error."""
    amax = statistics.amax.max()
    if format.element.is_integer and statistics.counts.any():
        amax = least_error_limit(statistics.counts, amax, format.replace(block=PER_TENSOR))
    return static_quantizer(format, amax)


def smoothing_factors(amax: Tensor, matrix: Tensor) -> list[Tensor]:
    """Return factors for the input's channels that move its outliers into the weight, in several strengths.

    See Xiao et al., SmoothQuant, arXiv:2211.10438.
    """
    inputs, weights = floored(amax), floored(matrix.abs().amax(0))
    return [centred(weights ** (1 - strength) / inputs**strength) for strength in _SMOOTHING_STRENGTHS]


def floored(sizes: Tensor) -> Tensor:
    """Raise the sizes of channels that were nearly silent, since other data may excite them."""
    return sizes.clamp(min=max(0.1 * float(sizes.median()), 1e-6 * float(sizes.max()), 1e-12))


def centred(factor: Tensor) -> Tensor:
    """Bring a factor's median to 1, and bound it so that 16 bits hold what it multiplies."""
    return (factor / factor.median()).clamp(1 / _WIDEST_FACTOR, _WIDEST_FACTOR)
