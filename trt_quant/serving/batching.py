"""Whether a server may join requests along the first dimension, and cut the results apart again."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from trt_quant.report import Report


def why_no_batch_dimension(inputs: Sequence[Any], outputs: Mapping[str, Any]) -> str | None:
    """The entries are `TensorSpec` or `TensorEntry`, and None for an output that PyTorch computes."""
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


def why_rows_interact(report: Report) -> str | None:
    """A scale that is taken from the whole batch would make one answer depend on other users' requests."""
    for layer in report.layers:
        for described in (layer.input_format or "", layer.weight_format):
            if "dynamic" in described and "per token" not in described and "blocks of" not in described:
                return f"{layer.name or 'the model'} takes its scale from the whole batch ({described})"
    return None
