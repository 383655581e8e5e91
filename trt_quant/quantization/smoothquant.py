"""SmoothQuant: per-channel scales that move an activation's outliers into the weight.

See Xiao et al., arXiv:2211.10438. The activation is multiplied by the scales, and the weight divided by them.
"""

from __future__ import annotations

from torch import Tensor

from trt_quant.formats.smoothing import LARGEST_SCALE

_ALPHAS = (0.35, 0.5, 0.65, 0.8)


def candidate_scales(matrix: Tensor, amax: Tensor) -> list[Tensor]:
    """Return the smoothing scales for several migration strengths."""
    inputs, weights = floored(amax), floored(matrix.abs().amax(0))
    return [normalized(weights ** (1 - alpha) / inputs**alpha) for alpha in _ALPHAS]


def floored(magnitudes: Tensor) -> Tensor:
    """Raise the magnitudes of nearly dead channels, which other data may activate."""
    return magnitudes.clamp(min=max(0.1 * float(magnitudes.median()), 1e-6 * float(magnitudes.max()), 1e-12))


def normalized(scales: Tensor) -> Tensor:
    """Normalize smoothing scales to median 1; clamp to avoid FP16 overflow."""
    return (scales / scales.median()).clamp(1 / LARGEST_SCALE, LARGEST_SCALE)
