"""Chooses the inputs on which ``trt-quant verify`` compares a compiled model with its source."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.data.example_inputs import HOW_TO_WRITE, random_tensor, read_tensors
from trt_quant.errors import TrtQuantError
from trt_quant.generation.verifying import random_step
from trt_quant.signature.signature import TensorSpec


def trial_inputs(
    compiled: CompiledModule, model: Any, file: str | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return ``(args, kwargs)``: from the safetensors file, or the program's examples, or at random."""
    generator = torch.Generator().manual_seed(0)
    artifact = artifact_of(compiled)
    if artifact.language_model is not None:
        return (), random_step(artifact, generator) if file is None else read_tensors(file, "input_ids")
    signature = artifact.main.signature
    specs = [spec for spec in signature.inputs if isinstance(spec, TensorSpec)]
    if file is not None:
        return signature.as_call(signature.arguments_from(_read(file, specs)))
    examples = getattr(model, "example_inputs", None)
    if examples and signature.accepts(*examples):
        return examples
    vocabulary = getattr(getattr(model, "config", None), "vocab_size", 2)
    tensors = {spec.name: random_tensor(spec.name, spec, vocabulary, generator) for spec in specs}
    return signature.as_call(signature.arguments_from(tensors))


def _read(file: str, specs: list[TensorSpec]) -> dict[str, Tensor]:
    names = [spec.name for spec in specs]
    wanted = f"the tensors {', '.join(names)}"
    tensors = read_tensors(file, wanted)
    if sorted(tensors) != sorted(names):
        raise TrtQuantError(
            f"it has the tensors {sorted(tensors)}", where=file, remedy=HOW_TO_WRITE.format(wanted)
        )
    return tensors
