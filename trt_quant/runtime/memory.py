"""Adds up the GPU memory that a compiled model needs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from trt_quant.report.memory import Memory
from trt_quant.runtime.artifact import Artifact
from trt_quant.runtime.engine import Engine
from trt_quant.runtime.program import Block
from trt_quant.signature.signature import TensorSpec

STATES = "cache_states_"
"""Starts the names of a step's inputs that hold recurrent and convolution states."""
_FIXED_CACHES = ("cache_keys_", "cache_values_", STATES, "cross_keys_", "cross_values_")
_GROWING_CACHES = ("past_keys_", "past_values_")


def with_memory(artifact: Artifact) -> Artifact:
    """Return it with a language model's cache in its `memory`, which files of earlier releases lack."""
    report, cost = artifact.report, artifact.report.cost
    weights = report.memory.weights if report.memory else report.weight_bytes
    inputs = artifact.main.signature.inputs if artifact.language_model else ()
    # A step reads one growing cache while it writes the next.
    cache = _bytes(inputs, _FIXED_CACHES) + 2 * _bytes(inputs, _GROWING_CACHES)
    scratch = cost.scratch_bytes if cost else None
    if scratch is not None and artifact.language_model:
        scratch += _bytes((spec for engine in artifact.engines for spec in engine.outputs), ("queries_",))
    memory = Memory.of(weights, cache, scratch)
    return artifact.replace(report=dataclasses.replace(report, memory=memory))


def kv_cache_outputs(engine: Engine) -> set[str]:
    """Return the outputs that are updated in place, without the states."""
    return {name for name, source in engine.aliases.items() if not source.startswith(STATES)}


def scratch_bytes(body: Block, own: Sequence[int | None]) -> int | None:
    """Return what a program needs for the values between kernels, from what each engine does, if known."""
    sizes = {engine: size for engine, size in zip(body.engines, own, strict=True) if size is not None}
    if len(sizes) < len(own):
        return None
    borrowed = {one: size for one, size in sizes.items() if one.borrows_scratch(one.toolchain.rtx)}
    kept = sum(size for engine, size in sizes.items() if engine not in borrowed)
    # Decoding keeps each value between engines. Our graphs of it have memory apart from that of prefill.
    is_step = any(engine.decoding_inputs for engine in sizes)
    copies = 2 if is_step and not body.engines[0].toolchain.rtx else 1
    held: dict[str, TensorSpec] = {}
    most = 0
    for engine in sizes:
        own_results = {spec.name: spec for spec in engine.outputs if spec.name in body.between_engines}
        held |= own_results
        most = max(most, _bytes(held.values()) + is_step * _bytes(own_results.values()))
        held = {
            name: one for name, one in held.items() if is_step or body.between_engines[name] is not engine
        }
    return kept + copies * max(borrowed.values(), default=0) + most


def _bytes(specs: Iterable[Any], prefixes: tuple[str, ...] = ("",)) -> int:
    named = (spec for spec in specs if spec.name.startswith(prefixes))
    return sum(math.prod(spec.max_shape) * spec.dtype.itemsize for spec in named)
