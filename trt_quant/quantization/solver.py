"""Quantizes one group of layers with RTN, GPTQ, AWQ or SmoothQuant, whichever is best on held-out data."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trt_quant.formats import Format, InputQuantizer, PackedWeight
from trt_quant.quantization import activations, rtn
from trt_quant.quantization.calibration import Group
from trt_quant.quantization.gptq import Gptq
from trt_quant.quantization.rtn import fit_grid
from trt_quant.quantization.schemes import FLOAT, Scheme
from trt_quant.quantization.statistics import Statistics
from trt_quant.quantization.weights import Weight

_TRIAL_OUTPUTS = 128
_AWQ_STRENGTHS = (0.25, 0.5)
# What each must divide the layer's error by. A scale for each token costs a reduction in a kernel that runs
# anyway. A factor that no module absorbs costs the checkpoint layout that other libraries read.
_GAIN_FOR_PER_TOKEN = 1.1
_GAIN_FOR_LOOSE_FACTOR = 2.0
_GAIN_FOR_FOLDED_FACTOR = 1.02
_NEGLIGIBLE_ERROR = 1e-5
_TOLERABLE_ERROR = 1e-3


@dataclass(frozen=True, eq=False)
class Rounded:
    """A group in one scheme.

    Attributes:
        inputs: The quantizer for the first argument of each module, by its path.
        columns: The factor that each weight's columns were divided by, if no module absorbs it.
        error: The noise in the layers' results over their power, averaged over the rows.
    """

    scheme: Scheme
    packed: dict[Weight, PackedWeight] = field(default_factory=dict)
    inputs: dict[str, InputQuantizer] = field(default_factory=dict)
    columns: dict[str, Tensor] = field(default_factory=dict)
    error: float = 0.0


class Solver:
    """Rounds a group. Call `choose_factor` first, if the group may have one.

    Attributes:
        factor: For each input channel. The input is multiplied by it, and the weights are divided by it.
        is_folded: Whether the module before the group absorbs the factor.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self._device = group, device
        self.factor: Tensor | None = None
        self.is_folded = False
        self._solved: dict[object, tuple[dict[Weight, PackedWeight], Tensor]] = {}

    @property
    def is_calibrated(self) -> bool:
        """Whether it is a group of matmuls whose weights may be fitted to the data."""
        is_plain = all(
            w.kind == "matrix" and not w.is_head and len(w.layers) == len(w.holders)
            for w in self.group.weights
        )
        return is_plain and self.group.statistics is not None

    def wants_factor(self, scheme: Scheme) -> bool:
        return self.is_calibrated and scheme != FLOAT and (scheme.rounds_input or scheme.format.is_blocked)

    def choose_factor(self, scheme: Scheme, can_fold: bool) -> None:
        """Try AWQ's factors for a weight-only scheme, or SmoothQuant's, on some of the outputs."""
        if not (can_fold or scheme.rounds_input):
            return
        whole = self._matrix({})
        matrix = _some_rows(whole)
        if scheme.rounds_input:
            factors = activations.smoothing_factors(self._statistics.amax, whole)
            errors = [self._error_with_inputs(matrix, scheme.format, one) for one in (None, *factors)]
        else:
            factors = self._awq_factors(whole)
            errors = self._errors_of_weights(matrix, scheme.format, factors)
        plain, least = errors[0], min(errors[1:])
        gain = _GAIN_FOR_FOLDED_FACTOR if can_fold else _GAIN_FOR_LOOSE_FACTOR
        if least * gain < plain and (can_fold or plain > _TOLERABLE_ERROR):
            self.factor, self.is_folded = factors[errors[1:].index(least)], can_fold

    def solve(self, scheme: Scheme, rows: Mapping[str, Tensor]) -> Rounded:
        """Round the group. `rows` has the factors that its weights absorb for later groups, by name."""
        if scheme == FLOAT:
            return Rounded(scheme)
        if not self.is_calibrated:
            return self._without_data(scheme, rows)
        factor = self.factor if self.is_folded or scheme.rounds_input else None
        loose = None if self.is_folded else factor
        matrix = self._matrix(rows)
        if (key := (scheme.entry, factor is None)) not in self._solved:
            self._solved[key] = self._round(matrix, scheme.format, factor)
        (packed, rounded), matrix = self._solved[key], _some_rows(matrix)
        if not scheme.rounds_input:
            return Rounded(scheme, packed, error=self._error(matrix, rounded, factor))
        quantizer, error = self._best_quantizer(matrix, rounded, scheme.format, factor)
        quantizer.pre_scale = loose
        inputs = {path: quantizer for weight in packed for path in weight.layers}
        return Rounded(scheme, packed, inputs, {w.name: loose for w in packed if loose is not None}, error)

    @property
    def _statistics(self) -> Statistics:
        assert self.group.statistics is not None
        return self.group.statistics

    @functools.cached_property
    def _gptq(self) -> Gptq:
        return Gptq(self._statistics.gram, self._statistics.rows)

    def _matrix(self, rows: Mapping[str, Tensor]) -> Tensor:
        parts = [(w.matrix(self._device), rows.get(w.name)) for w in self.group.weights]
        return torch.cat([part if f is None else part * f.to(self._device)[:, None] for part, f in parts])

    def _awq_factors(self, matrix: Tensor) -> list[Tensor]:
        """Return factors that enlarge the columns whose errors cost most. See AWQ, arXiv:2306.00978."""
        size = activations.floored(matrix.square().mean(0).sqrt())
        costs = self._gptq.importance, self._statistics.gram.diagonal()
        return [
            activations.centred((size / activations.floored(cost.sqrt())) ** strength)
            for cost, strength in itertools.product(costs, _AWQ_STRENGTHS)
        ]

    def _errors_of_weights(self, matrix: Tensor, format: Format, factors: Sequence[Tensor]) -> list[float]:
        """Return the error with no factor and with each, by GPTQ or by rounding to nearest."""
        steps, nearest = [], []
        for factor in (torch.ones_like(factors[0]), *factors):
            grid = fit_grid(matrix / factor, format, torch.float32, self._gptq.importance * factor.square())
            steps.append(grid.steps(matrix.shape) * factor)
            nearest.append(grid.nearest(matrix / factor))
        # Rows are independent, so one pass over the columns serves all the trials.
        fitted = self._gptq.codes(matrix.repeat(len(steps), 1), torch.cat(steps), format).split(len(matrix))
        return [
            min(self._error(matrix, codes * step, None) for codes in both)
            for step, *both in zip(steps, fitted, nearest, strict=True)
        ]

    def _error_with_inputs(self, matrix: Tensor, format: Format, factor: Tensor | None) -> float:
        scaled = matrix if factor is None else matrix / factor
        grid = fit_grid(scaled, format, torch.float32)
        return self._best_quantizer(matrix, grid.nearest(scaled) * grid.steps(scaled.shape), format, factor)[
            1
        ]

    def _best_quantizer(
        self, matrix: Tensor, rounded: Tensor, format: Format, factor: Tensor | None
    ) -> tuple[InputQuantizer, float]:
        amax = self._statistics.amax
        static = activations.static_quantizer(format, amax if factor is None else amax * factor)
        error = self._error(matrix, rounded, factor, static)
        if format.is_microscaled or error < _NEGLIGIBLE_ERROR:
            return static, error
        per_token = activations.per_token_quantizer(format)
        other = self._error(matrix, rounded, factor, per_token)
        return (per_token, other) if other * _GAIN_FOR_PER_TOKEN < error else (static, error)

    def _round(
        self, matrix: Tensor, format: Format, factor: Tensor | None
    ) -> tuple[dict[Weight, PackedWeight], Tensor]:
        """Return the packed weights, and some of their rows as floats."""
        by = torch.ones_like(matrix[0]) if factor is None else factor
        dtype = self.group.weights[0].parameter.dtype
        grid = fit_grid(matrix / by, format, dtype, self._gptq.importance * by.square())
        steps = grid.steps(matrix.shape)
        codes = min(
            (self._gptq.codes(matrix, steps * by, format), grid.nearest(matrix / by)),
            key=lambda codes: self._error(_some_rows(matrix), _some_rows(codes) * _some_rows(steps), factor),
        )
        packed, start = {}, 0
        for weight in self.group.weights:
            rows = slice(start, start := start + weight.parameter.numel() // weight.inputs)
            packed[weight] = rtn.for_module(weight, grid.pack(codes, dtype, rows))
        return packed, _some_rows(codes) * _some_rows(steps)

    def _error(
        self, matrix: Tensor, rounded: Tensor, factor: Tensor | None, quantizer: InputQuantizer | None = None
    ) -> float:
        """Measure on the held-out rows. Each counts alike, or a few huge activations would decide alone."""
        sample = self._statistics.sample
        inputs = sample if factor is None else sample * factor
        expected, actual = sample @ matrix.t(), (quantizer(inputs) if quantizer else inputs) @ rounded.t()
        power = expected.square().sum(1)
        return float(((actual - expected).square().sum(1) / (power + 1e-2 * power.median() + 1e-30)).mean())

    def _without_data(self, scheme: Scheme, rows: Mapping[str, Tensor]) -> Rounded:
        weights, statistics = self.group.weights, self.group.statistics
        packed = {w: rtn.pack_searched(w, scheme.entry, self._device, rows.get(w.name)) for w in weights}
        error = max(map(rtn.relative_error, packed.values()))
        if not scheme.rounds_input:
            return Rounded(scheme, packed, error=error)
        assert statistics is not None
        paths = [path for weight in weights for path in weight.layers]
        if weights[0].kind == "matrix":
            quantizer = activations.static_quantizer(scheme.format, statistics.amax)
        else:
            quantizer = activations.convolution_quantizer(scheme.format, statistics)
            # Rounded at the block's entry, the skip is quantized too, and only codes are written for both.
            residual = self.group.usage.residual
            paths = [residual] if residual and all(p.startswith(f"{residual}.") for p in paths) else paths
        return Rounded(scheme, packed, dict.fromkeys(paths, quantizer), error=2 * error)


def _some_rows(matrix: Tensor) -> Tensor:
    # An odd stride meets every place within a head.
    return matrix[:: max(len(matrix) // _TRIAL_OUTPUTS, 1) | 1]
