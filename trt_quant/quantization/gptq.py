"""GPTQ: rounds a matrix column by column, and compensates each column's error in the later ones.

See Frantar et al., arXiv:2210.17323. With the Hessian (the inputs' Gram matrix) factored as ``R R'``, `R`
upper triangular, an error `E` in the weight costs ``|E R|^2`` in the output. Column `j` of ``E R`` depends
only on the columns up to `j`, so each is rounded to cancel what the earlier ones left there.
"""

from __future__ import annotations

import torch
from torch import Tensor

from trt_quant.formats import Format

_COLUMNS_AT_ONCE = 64
_LEAST_DAMPING = 0.01
_DAMPING_FOR_ONE_ROW_A_COLUMN = 0.5


def diagonal_blocks(gram: Tensor) -> list[Tensor]:
    """Return the square blocks of a block-diagonal matrix that stores them one below another."""
    return [block[:, : len(block)] for block in gram.split(gram.shape[1])]


class Gptq:
    """The factored Hessian of one input. All the layers that read the input share it.

    A column's error is compensated within its own block of the Hessian; see `diagonal_blocks`.

    Attributes:
        importance: The cost of each column's squared rounding error, after compensation.
    """

    def __init__(self, gram: Tensor, rows: int, floor: float = 0) -> None:
        """Each channel counts as louder by `floor` times the mean power, so that its weights move less."""
        self._blocks = [_Block(block, rows, floor) for block in diagonal_blocks(gram)]
        self._width = gram.shape[1]
        self.importance = torch.cat([block.importance for block in self._blocks])

    def codes(self, matrix: Tensor, steps: Tensor, format: Format) -> Tensor:
        """Return the codes for a matrix ``[outputs, inputs]``. `steps` has each element's step size."""
        parts = zip(self._blocks, matrix.split(self._width, 1), steps.split(self._width, 1), strict=True)
        return torch.cat([block.codes(*operands, format) for block, *operands in parts], 1)  # type: ignore[call-arg]


class _Block:
    """One block, factored in act-order."""

    def __init__(self, gram: Tensor, rows: int, floor: float) -> None:
        power = gram.diagonal().clamp(min=0)
        # A channel that is dead on the calibration data may not be on other data.
        size = (power + floor * power.mean() + 1e-3 * power.median() + 1e-12 * power.max() + 1e-30).sqrt()
        backwards = size.argsort(stable=True)
        correlation = gram[backwards[:, None], backwards].div_(size[backwards]).div_(size[backwards, None])
        # With few samples, correlations are mostly chance, so damp more.
        damping = max(_LEAST_DAMPING, _DAMPING_FOR_ONE_ROW_A_COLUMN * len(gram) / max(rows, 1))
        while True:
            correlation.diagonal().fill_(1 + damping)
            lower, failed = torch.linalg.cholesky_ex(correlation)
            if not failed:
                break
            damping *= 10
        # Each copy of a wide layer's Hessian takes gigabytes.
        del correlation
        self._order = backwards.flip(0)
        self._feedback = lower.t().flip(0, 1).contiguous().mul_(size[self._order])
        diagonal = self._feedback.diagonal().clone()
        self._feedback.div_(diagonal[:, None])
        self.importance = diagonal.square()[self._order.argsort()]

    def codes(self, matrix: Tensor, steps: Tensor, format: Format) -> Tensor:
        columns, steps = (part.t().contiguous()[self._order] for part in (matrix, steps))
        reciprocals = torch.where(steps == 0, 0.0, 1 / steps)
        codes, errors = torch.empty_like(columns), torch.empty_like(columns)
        for start in range(0, len(columns), _COLUMNS_AT_ONCE):
            part = slice(start, start + _COLUMNS_AT_ONCE)
            wanted = torch.addmm(columns[part], self._feedback[part, :start], errors[:start])
            for index, column in enumerate(wanted, start):
                column.addmv_(errors[start:index].t(), self._feedback[index, start:index])
                code = format.element.round(column.mul_(reciprocals[index]))
                code = torch.clamp(code, format.low, format.high, out=codes[index])
                torch.addcmul(columns[index], code, steps[index], value=-1, out=errors[index])
        return codes[self._order.argsort()].t()
