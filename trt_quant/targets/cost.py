"""Estimates a kernel's time from its bytes and multiply-adds: a roofline model with an L2 cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from trt_quant.targets.gpus import Gpu

# No data sheet gives these. `benchmarks.estimate` holds them against published latencies.
LAUNCH_MS = 0.003
SUSTAINED_RATE, SUSTAINED_BANDWIDTH = 0.65, 0.8
CACHE_SPEEDUP = 3

Tensors = Mapping[str, float]
"""The bytes of each tensor, by its name."""


def estimate_ms(
    gpu: Gpu, bytes_moved: float, multiply_adds: float = 0, precision: str = "float16", cached: float = 0
) -> float:
    """Estimate a kernel's time: a launch, plus the longer of its memory time and its arithmetic time.

    `cached` of its bytes go no further than the L2 cache.
    """
    memory = max(bytes_moved - cached, bytes_moved / CACHE_SPEEDUP) / (SUSTAINED_BANDWIDTH * gpu.bandwidth)
    arithmetic = 2 * multiply_adds / (SUSTAINED_RATE * gpu.peak_rate(precision))
    return LAUNCH_MS + max(memory / 1e6, arithmetic / 1e9)


def cached_bytes(gpu: Gpu, kernels: Sequence[tuple[Tensors, Tensors]]) -> list[float]:
    """Return the bytes that each kernel, given by its reads and writes, moves through the L2 cache alone.

    Those are tensors that one kernel passes to another, with little enough touched in between. Weights and
    the engine's inputs and outputs count as cold.
    """
    cached = [0.0] * len(kernels)
    writers: dict[str, int] = {}
    last_uses: dict[str, int] = {}
    hits: dict[tuple[str, int], list[float]] = defaultdict(list)
    for index, (reads, writes) in enumerate(kernels):
        for name in reads.keys() & writers.keys():
            between = kernels[last_uses[name] + 1 : index + 1]
            touched = {key: size for pair in between for part in pair for key, size in part.items()}
            # A gradual fall, so that no choice of format hangs on a byte.
            hit = min(max(2 - sum(touched.values()) / (gpu.cache * 2**20), 0), 1)
            cached[index] += hit * reads[name]
            hits[name, writers[name]].append(hit)
        writers |= dict.fromkeys(writes, index)
        last_uses |= dict.fromkeys((*reads, *writes), index)
    # Scratch memory is reused, so a tensor that is never evicted is never written back.
    for (name, writer), shares in hits.items():
        cached[writer] += min(shares) * kernels[writer][1][name]
    return cached
