"""Compares two lists of scores, such as a reranker's. The cosine of two single scores is only their sign."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def correlation_shares(expected: Tensor, actual: Tensor) -> Tensor:
    """Return a figure for each score, whose mean is Pearson's correlation. It is 1 where the two agree.

    Scores that are all alike have no correlation: the figures are then NaN, unless the lists are equal.
    """
    if expected.equal(actual):
        return torch.ones_like(expected)
    if any(one.min() == one.max() for one in (expected, actual)):
        return torch.full_like(expected, math.nan)
    wanted, got = ((one - one.mean()) / one.std(correction=0) for one in (expected, actual))
    return 1 - (wanted - got).square() / 2


def rank_correlation(expected: Tensor, actual: Tensor) -> float:
    """Return Spearman's correlation, or NaN if either list has no order."""
    if expected.min() == expected.max() or actual.isnan().any():
        return math.nan
    return float(correlation_shares(_ranks(expected), _ranks(actual)).mean().clamp(-1, 1))


def _ranks(scores: Tensor) -> Tensor:
    """Equal scores share the mean of their ranks."""
    _, places, counts = scores.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0).double() - (counts - 1) / 2)[places]
