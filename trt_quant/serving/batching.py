"""Decides whether a server may concatenate requests along the first dimension and split the results."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trt_quant.saving.manifest import UNPROVEN_ROWS


class Batching(NamedTuple):
    """How a server may batch a model's requests.

    Attributes:
        largest: The most rows in one run, or 0 if the tensors share no batch dimension.
        unbatched_reason: Why requests must run one by one, if they must.
    """

    largest: int
    unbatched_reason: str | None


def batching_of(
    inputs: Sequence[Any], outputs: Mapping[str, Any], rows_mix_at: str | None, has_profiles: bool = False
) -> Batching:
    """Each spec is a `TensorSpec` or a `TensorEntry`, or None for an output that PyTorch computes."""
    if has_profiles:
        return Batching(0, "joined requests might fit none of its optimization profiles")
    if reason := _why_no_batch_dimension(inputs, outputs):
        return Batching(0, reason)
    return Batching(inputs[0].max_shape[0], why_rows_interact(rows_mix_at))


def _why_no_batch_dimension(inputs: Sequence[Any], outputs: Mapping[str, Any]) -> str | None:
    if unknown := [name for name, spec in outputs.items() if spec is None]:
        return f"PyTorch computes the output {unknown[0]!r}, so its shape is not known"
    first = inputs[0]
    batch = first.symbols[0] if first.symbols else None
    if batch is None or not batch.isidentifier() or first.min_shape[0] > 1:
        return f"the first dimension of {first.name!r} is not a range from 1"
    for spec in (*inputs, *outputs.values()):
        if spec.symbols[:1] != (batch,):
            return f"the first dimension of {spec.name!r} is not that of {first.name!r}"
        if any(batch in re.findall(r"\w+", symbol or "") for symbol in spec.symbols[1:]):
            return f"a later dimension of {spec.name!r} depends on the first"
    return None


def why_rows_interact(rows_mix_at: str | None) -> str | None:
    """Return why one user's answer could depend on another's request, or None if it can't."""
    if rows_mix_at == UNPROVEN_ROWS:
        return "the release that compiled it did not prove that its rows are independent, so compile it again"
    return rows_mix_at and f"the rows of a batch may affect each other, at {rows_mix_at}"
