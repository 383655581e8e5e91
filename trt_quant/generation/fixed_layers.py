"""The layers of a fixed KV cache, and the masks over their slots, as transformers asks for them.

The token at position ``p`` of a row is in slot ``p % slots``. A layer with full attention has a slot for each
position. A sliding-window layer may be a ring, with slots for its window and one chunk of new tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.cache_utils import DynamicLayer

from trt_quant.ir.custom_ops import CAUSAL_WITHIN, UPDATE_CACHE


class FixedLayer(DynamicLayer):
    def __init__(self, keys: Tensor, values: Tensor, lengths: Tensor, max_length: int) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.keys, self.values, self._lengths = keys, values, lengths
        self.is_sliding = keys.shape[2] < max_length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        update = _update_ring if self.is_sliding else UPDATE_CACHE
        self.keys = update(self.keys, keys, self._lengths)
        self.values = update(self.values, values, self._lengths)
        return self.keys, self.values

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Any:
        """Return the first row's length. `obstacles` finds a model whose other rows depend on it."""
        return self._lengths[0]


class IndexedLayer(FixedLayer):
    """A layer of sparse attention. `indexer` holds the halves of its indexer's keys, like keys and values."""

    def __init__(self, indexer: FixedLayer, *attention: Any) -> None:
        super().__init__(*attention)
        self.indexer = indexer

    def update_indexer(self, keys: Tensor) -> Tensor:
        return join_halves(*self.indexer.update(*halves_of(keys)))


def halves_of(indexer_keys: Tensor) -> tuple[Tensor, ...]:
    return indexer_keys[:, None].chunk(2, -1)


def join_halves(*halves: Tensor) -> Tensor:
    return torch.cat(halves, -1)[:, 0]


def _update_ring(ring: Tensor, new: Tensor, lengths: Tensor) -> Tensor:
    """TensorRT's layer writes one run of slots. Several tokens may wrap around, so they write the whole ring.

    One token writes its own slot, and so decoding copies nothing.
    """
    slots, count = ring.shape[2], new.shape[2]
    run = torch.sym_min(slots, 1 + (count - 1) * slots)
    starts = (lengths % slots + run).clamp(max=slots) - run

    def slots_from(firsts: Tensor, size: Any) -> Tensor:
        return (firsts[:, None] + torch.arange(size, device=ring.device))[:, None, :, None] % slots

    # Unless the read depends on this layer, the builder reads all layers' rings first, into scratch memory.
    kept = torch.where(new[:, :, :1].isnan(), 0, slots_from(lengths + count, run - count))
    order = slots_from(starts - lengths, run).expand(-1, ring.shape[1], -1, ring.shape[3])
    return UPDATE_CACHE(ring, torch.cat([new, ring.gather(2, kept)], 2).gather(2, order), starts)


def make_mask(
    lengths: Tensor,
    max_length: int,
    key_lengths: bool,
    sees_ahead: Tensor | None,
    original: Callable[..., Any],
    is_boolean: bool,
    **asked: Any,
) -> Any:
    """Make a mask over a layer's slots, in which each row's queries start at its own length.

    `sees_ahead` has the number of later tokens that each one sees, in full layers and in those with a window.
    """
    rule, window, device = asked["mask_function"], asked.get("local_size"), lengths.device
    if rule is masking_utils.bidirectional_mask_function:
        return original(**asked)
    ends, slots = lengths + asked["q_length"], asked["kv_length"] if window else max_length
    queries = (lengths[:, None] + torch.arange(asked["q_length"], device=device))[:, None, :, None]
    keys = torch.arange(slots, device=device)[None, None, None, :]
    # A window that holds the whole cache hides nothing.
    if rule is masking_utils.causal_mask_function or (window or 0) >= max_length:
        seen, is_causal = keys <= queries, True
    else:
        if slots < max_length:
            # The position that each slot was last written for. A slot that never was gets a future one.
            laps = (ends[:, None, None, None] - 1 - keys).clamp(min=0) // slots
            keys = keys + laps * slots
        rows = torch.arange(lengths.shape[0], device=device)[:, None, None, None]
        seen, is_causal = rule(rows, rows.new_zeros(1, 1, 1, 1), queries, keys), False
    if sees_ahead is not None:
        last = queries + sees_ahead[:, None, :, int(bool(window)), None]
        seen, is_causal = seen | ((keys > queries) & (keys <= last)), False
    mask = CAUSAL_WITHIN(seen, ends if key_lengths and is_causal else None)
    if is_boolean:
        return mask
    dtype = asked["dtype"]
    return torch.where(mask, torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)
