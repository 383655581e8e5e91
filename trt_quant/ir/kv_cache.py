"""The two operators through which a model's graph uses a KV cache of fixed size."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.library.custom_op("trt_quant::update_cache", mutates_args=())
def _update_cache(cache: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    slots = starts.long()[:, None] + torch.arange(update.shape[2], device=cache.device)
    return cache.scatter(2, slots[:, None, :, None].expand_as(update), update)


@_update_cache.register_fake
def _(cache: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    return torch.empty_like(cache)


@torch.library.custom_op("trt_quant::causal_within", mutates_args=())
def _causal_within(mask: Tensor, key_lengths: Tensor) -> Tensor:
    return mask.clone()


@_causal_within.register_fake
def _(mask: Tensor, key_lengths: Tensor) -> Tensor:
    return torch.empty_like(mask)


UPDATE_CACHE = torch.ops.trt_quant.update_cache.default
"""The cache ``[batch, heads, slots, size]`` with the update at each row's start. Engines write in place."""

CAUSAL_WITHIN = torch.ops.trt_quant.causal_within.default
"""Returns a boolean mask, and states that it is causal, with each row's last query at its last key.

An attention layer then takes the key lengths, and the mask is never computed.
"""
