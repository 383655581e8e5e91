"""Compares one value of the network with the model's: integers exactly, floats by SQNR and elementwise."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trt_quant.report.verification import LayerCheck

LIMIT_DB = 200.0
ALL_NAN = "every value is NaN, in the model too, so nothing was compared"

# Ties may lower the required agreement to this and no further. A scale that is off by 5% shows as 26 dB.
_TIE_FLOOR_DB = 30.0
_TIE_MARGIN = 2.0
# How many times the allowed average error one element may be off.
_PEAK_FACTOR = 8.0
# A value from 2**9 on, with nothing in the five octaves below it, is a mask or an outlier.
_HUGE_EXPONENT, _GAP_OCTAVES = 10, 5
_SAMPLES = 2**16


class Comparison(NamedTuple):
    """The fields of a `LayerCheck` that a comparison decides."""

    sqnr_db: float
    required_db: float
    problem: str | None = None

    @property
    def passed(self) -> bool:
        return LayerCheck("", "", *self).passed


def judge(
    expected: Any,
    actual: Any,
    required_db: float,
    tied: Sequence[Tensor] = (),
    perturbed: Sequence[Tensor] = (),
) -> Comparison:
    """Compare two values, and allow for the rounding that other evaluations of the network show.

    Args:
        tied: The network's value with every rounding tie pushed one way, and the other way.
        perturbed: The network's value after several draws of rounding noise on its operands. Their spread is
            the error to expect where large terms cancel.
    """
    if not isinstance(expected, Tensor) or not isinstance(actual, Tensor):
        return _judge_plain_values(expected, actual, required_db)
    expected, actual = expected.detach().cpu(), actual.detach().cpu()
    if expected.shape != actual.shape:
        shapes = f"the model's shape is {list(expected.shape)}, and the engine's {list(actual.shape)}"
        return Comparison(-LIMIT_DB, required_db, shapes)
    if _is_exact(expected) != _is_exact(actual):
        return Comparison(
            -LIMIT_DB, required_db, f"the model gives {expected.dtype}, and the engine {actual.dtype}"
        )
    if _is_exact(expected):
        if not (wrong := int((expected != actual).sum())):
            return Comparison(LIMIT_DB, LIMIT_DB)
        return Comparison(
            sqnr_db(expected, actual), LIMIT_DB, f"{wrong} of {expected.numel()} integers differ"
        )
    smallest = torch.finfo(actual.dtype).smallest_normal
    tied, perturbed = ([_flat(v) for v in group if v.shape == actual.shape] for group in (tied, perturbed))
    return _judge_floats(_flat(expected), _flat(actual), required_db, smallest, tied, perturbed)


def _judge_plain_values(expected: Any, actual: Any, required_db: float) -> Comparison:
    if isinstance(expected, float) and isinstance(actual, float):
        return judge(torch.tensor(expected), torch.tensor(actual), required_db)
    if isinstance(expected, Tensor) or isinstance(actual, Tensor) or expected != actual:
        return Comparison(
            -LIMIT_DB, required_db, f"the model gives {expected!r:.40}, and the engine {actual!r:.40}"
        )
    return Comparison(LIMIT_DB, LIMIT_DB)


def _judge_floats(
    expected: Tensor,
    actual: Tensor,
    required_db: float,
    smallest: float,
    tied: Sequence[Tensor],
    perturbed: Sequence[Tensor],
) -> Comparison:
    finite = expected.isfinite() & actual.isfinite()
    if not finite.all():
        if wrong := int((~(finite | (expected == actual) | (expected.isnan() & actual.isnan()))).sum()):
            return Comparison(
                -LIMIT_DB, required_db, f"NaN or infinity differs in {wrong} of {len(finite)} values"
            )
        if not finite.any() and expected.isnan().any():
            return Comparison(-LIMIT_DB, required_db, ALL_NAN)
        expected, actual = expected[finite], actual[finite]
        tied, perturbed = ([value[finite] for value in group] for group in (tied, perturbed))
    if torch.equal(expected, actual):
        return Comparison(LIMIT_DB, required_db)

    def shift(value: Tensor) -> Tensor:
        return (value - actual).nan_to_num(0, 0, 0)

    error, zeros = expected - actual, actual.new_zeros(1).expand_as(actual)
    low, high, spread = zeros, zeros, zeros
    for value in tied:
        low, high = low.minimum(shift(value)), high.maximum(shift(value))
    if tied:
        error = error - error.clamp(low, high)
    for value in perturbed:
        spread = spread.hypot(shift(value) / math.sqrt(len(perturbed)))
    parts = (expected, error, high.maximum(-low) if tied else zeros, spread)
    huge = _find_huge(expected)
    groups = [parts] if huge is None else [tuple(part[chosen] for part in parts) for chosen in (~huge, huge)]
    verdicts = [_judge_group(*group, required_db=required_db, smallest=smallest) for group in groups]
    return min(verdicts, key=lambda verdict: (verdict.passed, verdict.sqnr_db - verdict.required_db))


def _judge_group(
    expected: Tensor, error: Tensor, ties: Tensor, spread: Tensor, *, required_db: float, smallest: float
) -> Comparison:
    """Judge values of comparable magnitude. `ties` and `spread` are how far rounding can move each."""
    count, share = len(expected), 10 ** (-required_db / 20)
    # Below its smallest normal number, a type's error is absolute.
    signal = max(_norm(expected), smallest * math.sqrt(count))
    by_ties = min(_TIE_MARGIN * _norm(ties), signal * 10 ** (-_TIE_FLOOR_DB / 20))
    # The error of a few values is itself random, so it needs more room than that of many.
    by_cancelling = (1 + 6 / math.sqrt(count)) * _norm(spread)
    agreement = _decibels(signal, _norm(error))
    required = min(required_db, _decibels(signal, max(by_ties, by_cancelling)))

    magnitudes = expected.abs()
    typical = max(_upper_quartile(magnitudes), smallest)
    limit = _PEAK_FACTOR * (share * (magnitudes + typical) + spread) + _TIE_MARGIN * ties.max()
    excess = error.abs() - limit
    if agreement < required or not (excess > 0).any():
        return Comparison(agreement, required)
    worst = int(excess.argmax())
    example = f"{float(expected[worst]):.6g} is off by {abs(float(error[worst])):.3g}"
    return Comparison(
        agreement, required, f"{int((excess > 0).sum())} of {count} values stand out: {example}"
    )


def _find_huge(values: Tensor) -> Tensor | None:
    """Mark the values, such as a mask of -1e9, whose energy would hide any error in the others."""
    magnitudes = values.abs()
    if magnitudes.max() < 2.0 ** (_HUGE_EXPONENT - 1):
        return None
    exponents = magnitudes.frexp().exponent.clamp(min=0).bincount().nonzero().flatten().tolist()
    for below, above in itertools.pairwise(exponents):
        if above >= _HUGE_EXPONENT and above - below > _GAP_OCTAVES:
            return magnitudes >= 2.0 ** (above - 1)
    return None


def _upper_quartile(magnitudes: Tensor) -> float:
    """Return the magnitude that three quarters of the nonzero ones stay below."""
    if len(magnitudes) > _SAMPLES:
        generator = torch.Generator().manual_seed(0)
        magnitudes = magnitudes[torch.randint(len(magnitudes), (_SAMPLES,), generator=generator)]
    nonzero = magnitudes[magnitudes > 0]
    return float(nonzero.kthvalue(math.ceil(0.75 * len(nonzero))).values) if len(nonzero) else 0.0


def sqnr_db(expected: Tensor, actual: Tensor) -> float:
    """Return the ratio of signal to error in dB. It is lowest if shapes, NaN or infinities differ."""
    if expected.shape != actual.shape:
        return -LIMIT_DB
    expected, actual = _flat(expected), _flat(actual)
    finite = expected.isfinite() & actual.isfinite()
    if not (finite | (expected == actual) | (expected.isnan() & actual.isnan())).all():
        return -LIMIT_DB
    return _decibels(_norm(expected[finite]), _norm((expected - actual)[finite]))


def _is_exact(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _flat(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.reshape(-1).to(torch.float64 if tensor.element_size() == 8 else torch.float32)


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def _decibels(signal: float, noise: float) -> float:
    if noise == 0 or signal == 0 or math.isinf(noise):
        return LIMIT_DB if noise == 0 else -LIMIT_DB
    return max(min(20 * (math.log10(signal) - math.log10(noise)), LIMIT_DB), -LIMIT_DB)
