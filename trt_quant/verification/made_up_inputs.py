"""The small inputs of a file's expected results. They are described in JSON, by rules of the file format."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trt_quant.runtime.artifact import MAIN, Artifact, LanguageModel
from trt_quant.runtime.program import Program
from trt_quant.signature.signature import Signature

Call = dict[str, Any]
"""A call's `name`, its `program`, and a description of each of its tensor `inputs`."""

_ROWS, _SIZE = 2, 4
# The simulator holds a KV cache about three times.
_LARGE_ROW_BYTES = 2**29


def calls_to_try(artifact: Artifact) -> Iterator[list[list[Call]]]:
    """Yield, for each program and profile, sequences of calls. The first that runs is the one to keep."""
    for name, program in artifact.programs.items():
        if name == MAIN and artifact.language_model is not None:
            yield [_prefill_and_decoding(program, artifact.language_model)]
        else:
            tables = {input: {"integers": [0, rows]} for input, rows in program.signature.table_rows.items()}
            for signature in program.signature.for_each_profile():
                yield [
                    [{"name": name, "program": name, "inputs": _describe(signature, *sizes, tables)}]
                    for sizes in ((_ROWS, _SIZE), (0, 0))
                ]


def _prefill_and_decoding(step: Program, model: LanguageModel) -> list[Call]:
    """Decode after a real prefill: over random keys, a trained model turns any rounding into another result.

    The unused slots are random, so attention that reads them shows.
    """
    specs = {spec.name: spec for spec in step.signature.tensor_specs}
    caches = [name for name in specs if name.startswith(("cache_keys", "cache_values", "cache_states"))]
    row_bytes = sum(math.prod(specs[name].max_shape[1:]) * specs[name].dtype.itemsize for name in caches)
    continues = 0 < row_bytes <= _LARGE_ROW_BYTES
    rows = min(_ROWS, specs["input_ids"].max_shape[0]) if continues else 1
    count = max(min(_SIZE, (model.max_length or specs["input_ids"].max_shape[1]) // 2), 1)

    def call(name: str, tokens: int, lengths: list[int], kept: Sequence[str]) -> Call:
        rules = {
            "input_ids": {"integers": [0, model.vocabulary]},
            "position_ids": {"values": [[*range(length, length + tokens)] for length in lengths]},
            "logit_indices": {"shape": [1], "values": [tokens - 1]},
            "cache_lengths": {"values": lengths},
            **{unused: {"integers": [0, 1]} for unused in ("past_mask", "is_image")},
            # The step returns its logits, and then its caches.
            **{cache: {"result": index} for index, cache in enumerate(kept, 1)},
        }
        return {"name": name, "program": MAIN, "inputs": _describe(step.signature, rows, tokens, rules)}

    first = call("prefill", count, [0] * rows, ())
    if not continues:
        return [first, call("decoding", 1, [0], ())]
    second = call("decoding", 1, [count - row for row in range(rows)], caches)
    # A decoder goes on reading the same source.
    for index, name in enumerate(specs):
        if name.startswith("cross_"):
            second["inputs"][index] = first["inputs"][index]
    return [first, second]


def _describe(signature: Signature, rows: int, size: int, rules: Mapping[str, Any]) -> list[Any]:
    """Each dimension is as near to `rows` or `size` as its range allows. `rules` replace the defaults."""
    described = []
    for spec in signature.tensor_specs:
        ranges = enumerate(zip(spec.min_shape, spec.max_shape, strict=True))
        shape = [min(max(size if axis else rows, least), most) for axis, (least, most) in ranges]
        default = {
            "integers": [1, 2] if "mask" in spec.name else [0, 256 if spec.dtype == torch.uint8 else 2]
        }
        is_normal = spec.dtype.is_floating_point and "mask" not in spec.name
        described.append({"shape": shape} | rules.get(spec.name, {} if is_normal else default))
    return described


def make_inputs(program: Program, call: Call, previous: Sequence[Any]) -> list[Any]:
    """Return the call's flat inputs. `previous` are the flat results of the call before it."""
    tensors = {}
    for seed, (spec, entry) in enumerate(zip(program.signature.tensor_specs, call["inputs"], strict=True)):
        if not spec.admits(shape := entry["shape"]):
            raise ValueError(f"{spec.name} can't have the shape {shape}")
        if "result" in entry:
            tensors[spec.name] = previous[entry["result"]]
        elif "values" in entry:
            tensors[spec.name] = torch.tensor(entry["values"], dtype=spec.dtype)
        elif "integers" in entry:
            low, above = entry["integers"]
            counted = 7907 * torch.arange(math.prod(shape)) + 2
            tensors[spec.name] = (low + counted % (above - low)).reshape(shape).to(spec.dtype)
        else:
            # The rows overlap, so that a long cache takes little memory. NumPy has frozen this generator.
            strides = [1 + 66 * axis for axis in reversed(range(len(shape)))]
            noise = np.random.RandomState(seed).standard_normal(1 + int(np.dot(shape, strides)))
            tensors[spec.name] = torch.from_numpy(noise).to(spec.dtype).as_strided(shape, strides)
    return program.signature.flatten((), program.signature.arguments_from(tensors))
