"""Inputs on which to compare a compiled model with its source."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from trt_quant.errors import TrtQuantError
from trt_quant.runtime.compiled import CompiledModule
from trt_quant.runtime.signature import Signature, TensorSpec


def trial_inputs(
    compiled: CompiledModule, model: Any, file: str | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    signature = compiled._signature
    specs = [spec for spec in signature.inputs if isinstance(spec, TensorSpec)]
    if file is not None:
        return _as_call(signature, _read(file, specs))
    examples = getattr(model, "example_inputs", None)
    if examples and signature.accepts(*examples):
        return examples
    generator = torch.Generator().manual_seed(0)
    vocabulary = getattr(getattr(model, "config", None), "vocab_size", 2)
    return _as_call(signature, {spec.name: _random(spec, vocabulary, generator) for spec in specs})


def _as_call(signature: Signature, tensors: dict[str, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    named = signature.arguments_from(tensors)
    leading = itertools.takewhile(named.__contains__, signature.positional)
    return tuple(named.pop(name) for name in leading), named


def _random(spec: TensorSpec, vocabulary: int, generator: torch.Generator) -> Tensor:
    if "mask" in spec.name:
        return torch.ones(spec.opt_shape, dtype=spec.dtype)
    if spec.dtype.is_floating_point:
        return torch.randn(spec.opt_shape, generator=generator).to(spec.dtype)
    above = vocabulary if spec.name.endswith("input_ids") else 256 if spec.dtype == torch.uint8 else 2
    return torch.randint(above, spec.opt_shape, generator=generator).to(spec.dtype)


def _read(file: str, specs: list[TensorSpec]) -> dict[str, Tensor]:
    from trt_quant.checkpoints.folder import require_packages

    require_packages("safetensors")
    import safetensors.torch

    names = [spec.name for spec in specs]
    remedy = f"Write it with safetensors.torch.save_file, with the tensors {', '.join(names)}."
    try:
        tensors = safetensors.torch.load_file(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise TrtQuantError(f"it can't be read ({error})", where=file, remedy=remedy) from error
    if sorted(tensors) != sorted(names):
        raise TrtQuantError(f"it has the tensors {sorted(tensors)}", where=file, remedy=remedy)
    return tensors
