"""Compiles a model that the command line or a server has opened."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.api.compiling import compile
from trt_quant.api.quantizing import quantize_by
from trt_quant.checkpoints.preprocessors import find_tokenizer
from trt_quant.common.faults import reporting_faults
from trt_quant.common.quiet import quiet, warn
from trt_quant.common.text import format_bytes
from trt_quant.data.batches import Batch
from trt_quant.data.example_inputs import configured_sides, default_length, inputs_for, longest_sequence
from trt_quant.errors import ExportError
from trt_quant.generation.preprocessors import pack_tokenizer
from trt_quant.quantization.recipe import Recipe
from trt_quant.signature.inputs import Input
from trt_quant.signature.shapes import Range, Shapes

_MUCH_SCRATCH = 2**30


def compile_for(model: Any, shapes: Shapes, **how: Any) -> CompiledModule:
    """Compile a model for the inputs that `shapes` describes. `how` holds keyword arguments for `compile`."""
    return _compile_within(model, inputs_for(model, shapes), shapes, how)


def _compile_within(model: Any, arguments: Batch, shapes: Shapes, how: dict[str, Any]) -> CompiledModule:
    """If the model does not export for its processor's image sizes, take the usual one, or the config's."""
    from trt_quant.compiler.export.shapes import ASSUMED

    image = arguments.kwargs.get("pixel_values")
    if image is None or shapes.inputs or shapes.image_size:
        return _compile_with(model, arguments, how)
    own = tuple(image.dimensions[-2:])
    single = (tuple(map(Range.fixed, sides)) for sides in (image.opt_shape[-2:], configured_sides(model)))
    failures = []
    for sides in dict.fromkeys((own, *single)):
        resized = {
            name: Input.of_ranges([*spec.dimensions[:-2], *sides], spec.dtype)
            for name, spec in arguments.kwargs.items()
            if name.startswith("pixel_")
        }
        try:
            with quiet() as messages:
                compiled = _compile_with(model, Batch((), arguments.kwargs | resized), how)
                if any(one.min < one.max for one in sides) and any(ASSUMED in text for text in messages):
                    messages.clear()
                    continue
        except ExportError as error:
            failures.append(error)
            continue
        if sides != own:
            warn(
                f"{type(model).__name__} does not export for all the images that its processor makes. The "
                f"engine takes {sides[0].opt} x {sides[1].opt} pixels only. --image-size sets another size."
            )
        return compiled
    raise failures[0]


def _compile_with(model: Any, arguments: Batch, how: dict[str, Any]) -> CompiledModule:
    if isinstance(model, ExportedProgram):
        return compile(model, *arguments, **how) if any(arguments) else compile(model, **how)
    batches: dict[tuple[int, int], list[str]] = {}
    for name, spec in arguments.kwargs.items():
        if 0 in spec.dynamic_axes:
            batches.setdefault((spec.min_shape[0], spec.max_shape[0]), []).append(name)

    def share_batch(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        # transformers only indexes a mask, so export can't see that it has as many rows as the tokens.
        for first, *others in batches.values():
            for other in others:
                torch._check(kwargs[other].shape[0] == kwargs[first].shape[0])

    with model.register_forward_pre_hook(share_batch, with_kwargs=True):
        return compile(model, kwarg_inputs=arguments.kwargs, **how)


def compile_source(model: Any, shapes: Shapes, recipe: Recipe | None, **how: Any) -> CompiledModule:
    """Quantize and compile a model for its default inputs, or those that `shapes` describes."""
    # First, so that a mistake shows before a long search, and the inputs keep the checkpoint's type.
    with quiet():
        from trt_quant.compiler.options import Options
    Options.check(how)
    arguments = inputs_for(model, shapes)
    takes_tokens = "input_ids" in arguments.kwargs and hasattr(model, "config")
    attachments, length = _for_embeddings(model) if takes_tokens else ({}, None)
    if longer := length and not shapes.length and not shapes.inputs and _longer_range(model, length):
        arguments = inputs_for(model, dataclasses.replace(shapes, length=longer))

    def build(trial: Any, **changes: Any) -> CompiledModule:
        return _compile_within(trial, arguments, shapes, how | changes)

    with reporting_faults("quantize"):
        quantized = quantize_by(model, recipe, how.get("target"), shapes=shapes, build=build)
    compiled = build(quantized)
    scratch = getattr(compiled.report.memory, "scratch", None) or 0
    if longer and scratch > _MUCH_SCRATCH:
        warn(
            f"the engine takes the checkpoint's {longer.max} tokens, for which it needs "
            f"{format_bytes(scratch)} of scratch memory. A smaller --length or --batch needs less."
        )
    return CompiledModule(artifact_of(compiled).attach(attachments)) if attachments else compiled


def _for_embeddings(model: Any) -> tuple[dict[str, bytes], int | None]:
    """Return the attachments that the server needs, and how many tokens sentence-transformers reads."""
    # A model that needs no tokenizer should not warn of it.
    with warnings.catch_warnings(action="ignore"), quiet():
        from trt_quant.checkpoints.sentences import settings_of

        tokenizer = find_tokenizer(model)
        attachments = pack_tokenizer(tokenizer)
    if (settings := settings_of(model, tokenizer)) is None:
        return attachments, None
    if settings.ignored:
        warn(settings.warning())
    return attachments | settings.pack(), settings.max_length


def _longer_range(model: Any, length: int) -> Range | None:
    """Return the default lengths, raised to `length`. None if they cover it, or can't grow."""
    usual, most = default_length(model), min(length, longest_sequence(model) or length)
    return usual._replace(max=most) if most > usual.max else None
