"""Chooses the inputs on which ``trt-quant verify`` and ``bench`` run a compiled model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.data.example_inputs import HOW_TO_WRITE, random_tensor, read_tensors
from trt_quant.errors import TrtQuantError
from trt_quant.generation.runner import EncoderOutputs, LanguageModelRunner
from trt_quant.generation.verifying import random_step
from trt_quant.signature.signature import TensorSpec

_PROMPT = 128


def trial_inputs(
    compiled: CompiledModule, model: Any, file: str | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return ``(args, kwargs)``: from the safetensors file, or the program's examples, or at random."""
    generator = torch.Generator().manual_seed(0)
    artifact = artifact_of(compiled)
    if artifact.language_model is not None:
        return (), random_step(artifact, generator) if file is None else read_tensors(file, "input_ids")
    signature = artifact.main.signature
    specs = signature.tensor_specs
    if file is not None:
        return signature.as_call(signature.arguments_from(_read(file, specs)))
    examples = getattr(model, "example_inputs", None)
    if examples and signature.accepts(*examples):
        return examples
    vocabulary = getattr(getattr(model, "config", None), "vocab_size", 2)
    tensors = {
        spec.name: random_tensor(spec.name, spec, vocabulary, generator)
        for spec in signature.for_each_profile()[-1].tensor_specs
    }
    return signature.as_call(signature.arguments_from(tensors))


def trial_prompt(runner: LanguageModelRunner, file: str | None) -> tuple[Tensor, Tensor, EncoderOutputs]:
    """Return tokens to prefill, their mask and the encoder's outputs: from the file, or one random prompt."""
    if file is not None:
        given = read_tensors(file, "input_ids")
    else:
        generator, vocabulary = torch.Generator().manual_seed(0), runner.description.vocabulary
        given = {
            name: random_tensor(name, spec, vocabulary, generator)[:1]
            for name, spec in runner.encoder_specs.items()
        }
        name, length = (
            ("decoder_input_ids", 1) if given else ("input_ids", min(_PROMPT, runner.max_length // 2))
        )
        given[name] = torch.randint(vocabulary, (1, length), generator=generator)
    return runner.read_prompt(runner.bind((), given), runner.images.arguments(given), simulate=False)


def _read(file: str, specs: list[TensorSpec]) -> dict[str, Tensor]:
    names = [spec.name for spec in specs]
    wanted = f"the tensors {', '.join(names)}"
    tensors = read_tensors(file, wanted)
    if sorted(tensors) != sorted(names):
        raise TrtQuantError(
            f"it has the tensors {sorted(tensors)}", where=file, remedy=HOW_TO_WRITE.format(wanted)
        )
    return tensors
