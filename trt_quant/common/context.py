"""Keeps the caller's torch modes, random state and other threads apart from our work."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

from trt_quant.common.faults import reporting_memory
from trt_quant.common.quiet import quiet

EXCLUSIVE = threading.RLock()
"""Held while a model is calibrated, exported, built, verified or loaded, so that threads are serialized.

``torch.export`` patches ``nn.Module`` and sets global flags, transformers switches torch's default type while
it builds a model, and we adjust the user's model, which several threads may share.
"""

_ALLOCATIONS_BETWEEN_COLLECTIONS = 500_000


@contextlib.contextmanager
def isolated(*, lock: bool = True, fork_rng: bool = True) -> Iterator[None]:
    """Hold the lock, silence the libraries, and turn off the caller's autograd, inference mode and autocast.

    Quantizing passes ``lock=False``, and locks only while it borrows a model: the user's metric may wait for
    another thread that calls us. Work that draws no random numbers passes ``fork_rng=False``: restoring the
    generator would also rewind the draws of other threads.
    """
    with EXCLUSIVE if lock else contextlib.nullcontext(), quiet(), reporting_memory():
        import torch

        with (
            torch.random.fork_rng(devices=[], enabled=fork_rng),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Let the garbage collector run less often: tracing and importing make millions of objects that stay.

    It stays on, so that the cycles of other threads are still freed.
    """
    before = gc.get_threshold()
    during = (before[0] and max(before[0], _ALLOCATIONS_BETWEEN_COLLECTIONS), *before[1:])
    gc.set_threshold(*during)
    try:
        yield
    finally:
        if gc.get_threshold() == during:
            gc.set_threshold(*before)
