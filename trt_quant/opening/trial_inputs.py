"""Inputs on which to compare a compiled model with its source."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from trt_quant.errors import TrtQuantError
from trt_quant.generation.verifying import random_step
from trt_quant.inputs import Input
from trt_quant.runtime.compiled import CompiledModule
from trt_quant.runtime.signature import Signature, TensorSpec

_WRITE = "Write it with safetensors.torch.save_file, with {}."


def trial_inputs(
    compiled: CompiledModule, model: Any, file: str | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    generator = torch.Generator().manual_seed(0)
    if compiled._has_cache:
        return (), random_step(compiled, generator) if file is None else read_tensors(file, "input_ids")
    signature = compiled._signature
    specs = [spec for spec in signature.inputs if isinstance(spec, TensorSpec)]
    if file is not None:
        return _as_call(signature, _read(file, specs))
    examples = getattr(model, "example_inputs", None)
    if examples and signature.accepts(*examples):
        return examples
    vocabulary = getattr(getattr(model, "config", None), "vocab_size", 2)
    tensors = {spec.name: random_tensor(spec.name, spec, vocabulary, generator) for spec in specs}
    return _as_call(signature, tensors)


def _as_call(signature: Signature, tensors: dict[str, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    named = signature.arguments_from(tensors)
    leading = itertools.takewhile(named.__contains__, signature.positional)
    return tuple(named.pop(name) for name in leading), named


def random_tensor(name: str, spec: TensorSpec | Input, vocabulary: int, generator: torch.Generator) -> Tensor:
    if "mask" in name:
        return torch.ones(spec.opt_shape, dtype=spec.dtype)
    if spec.dtype.is_floating_point:
        return torch.randn(spec.opt_shape, generator=generator).to(spec.dtype)
    above = vocabulary if name.endswith("input_ids") else 256 if spec.dtype == torch.uint8 else 2
    return torch.randint(above, spec.opt_shape, generator=generator).to(spec.dtype)


def read_tensors(file: str, wanted: str) -> dict[str, Tensor]:
    from trt_quant.checkpoints.folder import require_packages

    require_packages("safetensors")
    import safetensors.torch

    try:
        return safetensors.torch.load_file(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise TrtQuantError(
            f"it can't be read ({error})", where=file, remedy=_WRITE.format(wanted)
        ) from error


def _read(file: str, specs: list[TensorSpec]) -> dict[str, Tensor]:
    names = [spec.name for spec in specs]
    wanted = f"the tensors {', '.join(names)}"
    tensors = read_tensors(file, wanted)
    if sorted(tensors) != sorted(names):
        raise TrtQuantError(f"it has the tensors {sorted(tensors)}", where=file, remedy=_WRITE.format(wanted))
    return tensors
