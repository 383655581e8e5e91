"""Keeps a fixed cache's GPU memory between calls, since a CUDA graph holds its addresses."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from trt_quant.generation.kv_cache import make_buffers
from trt_quant.runtime.engine import Engine
from trt_quant.runtime.program import Program


class CacheMemory:
    """The buffers of one cache at a time. A smaller batch uses the first rows of the largest so far."""

    def __init__(self) -> None:
        self._buffers: dict[str, Any] = {}
        self._lock, self._is_lent = threading.RLock(), False
        self._last_stream: torch.cuda.Stream | None = None

    def empty_buffers(
        self, program: Program, rows: int, device: torch.device, context: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return `context` with the other buffers of a `FixedCache`, which takes the last one's place."""
        if len(self._buffers.get("cache_lengths", ())) < rows:
            self._buffers = {}  # Freed before the larger ones are made.
            # Tensors from inference mode could not be updated by a later call outside it.
            with torch.inference_mode(False):
                self._buffers = make_buffers(program, rows, device, without=context)
        first_rows = pytree.tree_map(lambda tensor: tensor[:rows].zero_(), self._buffers)
        return {**first_rows, **context}

    @contextlib.contextmanager
    def lent(self, device: torch.device) -> Iterator[CacheMemory | None]:
        """Wait for other threads. A call within a call, as from a logits processor, gets None."""
        with self._lock:
            if self._is_lent:
                yield None
                return
            stream = torch.cuda.current_stream(device)
            if self._last_stream is not None and self._last_stream != stream:
                stream.wait_stream(self._last_stream)
            self._last_stream, self._is_lent = stream, True
            try:
                yield self
            finally:
                self._is_lent = False


# By engine, which outlives a swap of adapters.
_KEPT: weakref.WeakKeyDictionary[Engine, dict[torch.device, CacheMemory]] = weakref.WeakKeyDictionary()


def kept_memory(engine: Engine, device: torch.device) -> CacheMemory:
    return _KEPT.setdefault(engine, {}).setdefault(device, CacheMemory())
