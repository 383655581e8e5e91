"""AWQ: per-channel scales that protect a weight's salient input channels from rounding error.

See Lin et al., arXiv:2306.00978. They are applied as SmoothQuant's are.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import Tensor

from trt_quant.quantization.smoothquant import floored, normalized

_ALPHAS = (0.25, 0.5)


def candidate_scales(matrix: Tensor, saliences: Sequence[Tensor]) -> list[Tensor]:
    """Return smoothing scales in several strengths. A salience is the cost of each column's squared error."""
    magnitudes = floored(matrix.square().mean(0).sqrt())
    return [
        normalized((magnitudes / floored(salience.sqrt())) ** alpha)
        for salience, alpha in itertools.product(saliences, _ALPHAS)
    ]
