"""The custom operator for one projection of a mixture of experts."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("trt_quant::expert_linear", mutates_args=())
def _expert_linear(rows: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    rows = rows.expand(*chosen.shape, -1)
    result = rows.new_zeros(*chosen.shape, weights.shape[1])
    for expert in chosen.unique().tolist():
        is_its = chosen == expert
        result[is_its] = F.linear(rows[is_its], weights[expert])
    return result


@_expert_linear.register_fake
def _(rows: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    return rows.new_empty(*chosen.shape, weights.shape[1])


EXPERT_LINEAR = torch.ops.trt_quant.expert_linear.default
"""``result[t, c] = weights[chosen[t, c]] @ rows[t, c]``, for each token ``t`` and each of its choices ``c``.

`weights` is ``[experts, outputs, inputs]``. `rows` has one row for each choice, or one for all of them.
"""
