"""Compares two lists of scores, such as a reranker's. The cosine of two single scores is only their sign."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def correlation(expected: Tensor, actual: Tensor) -> float:
    """Return Pearson's correlation, or NaN if either list has no order."""
    if any(not one.min() < one.max() for one in (expected, actual)):
        return math.nan
    return float(torch.corrcoef(torch.stack((expected, actual)))[0, 1])


def rank_correlation(expected: Tensor, actual: Tensor) -> float:
    """Return Spearman's correlation, or NaN if either list has no order."""
    return math.nan if actual.isnan().any() else correlation(_ranks(expected), _ranks(actual))


def _ranks(scores: Tensor) -> Tensor:
    """Equal scores share the mean of their ranks."""
    _, places, counts = scores.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0).double() - (counts - 1) / 2)[places]
