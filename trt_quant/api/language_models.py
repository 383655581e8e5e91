"""`compile_language_model`, which compiles one decoding step with a KV cache."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from torch import nn

from trt_quant.api.compiled import CompiledModule
from trt_quant.api.quantizing import quantize_by
from trt_quant.checkpoints import from_pretrained
from trt_quant.common.context import collecting_rarely, isolated
from trt_quant.common.faults import reporting_faults
from trt_quant.common.installed import require_packages
from trt_quant.common.progress import Progress
from trt_quant.data.calibration import with_text_field
from trt_quant.detection.borrowing import unwrap
from trt_quant.detection.offloading import without_offloading
from trt_quant.errors import TrtQuantError
from trt_quant.quantization.recipe import Recipe
from trt_quant.quantization.state import with_state_of
from trt_quant.signature.shapes import DEFAULT_BATCH, DEFAULT_LENGTH, LARGEST_SIZE, Range
from trt_quant.targets.toolchain import TargetSpec


def compile_language_model(
    model: nn.Module | str | os.PathLike[str],
    quantize: str | None = None,
    *,
    max_batch: int = DEFAULT_BATCH.max,
    max_length: int | None = None,
    tokenizer: Any = None,
    calibration: Any = None,
    text_field: str | None = None,
    min_sqnr_db: float | None = None,
    target: TargetSpec = None,
    growing_cache: bool = False,
    processor: Any = None,
    key_lengths: bool = False,
    images: bool = True,
    **settings: Any,
) -> CompiledModule:
    """Compile a causal model or an encoder-decoder of transformers with a KV cache, for `generate`.

    Args:
        model: The model, which is left unchanged, or a checkpoint's folder or Hub name.
        quantize: A recipe of `quantize`, for a float model.
        max_batch: The maximum batch size. Each beam counts as one.
        max_length: The maximum sequence length, prompt included. The default is 512, and room for an
            image if it takes those, within the model's limit.
        tokenizer: The default is the checkpoint's.
        calibration: Texts or other data, as for `quantize`.
        text_field: As for `quantize`.
        min_sqnr_db: The budget of "auto", as for `quantize`.
        target: As for `compile`.
        growing_cache: Use a KV cache that grows with each step, instead of a static one.
        processor: The processor of its speech or images. The default is the checkpoint's.
        key_lengths: Give attention each row's length in place of a mask, so that it reads only the live
            slots. Some GPUs then give wrong tokens: use it only where `trt-quant doctor --full` clears it.
        images: False compiles a vision-language model for text alone, without its tower.
        settings: `require_native`, `gemv`, `max_engine_size` and Torch-TensorRT's settings, as for `compile`.
    """
    recipe = Recipe.parse(quantize, with_text_field(calibration, text_field), min_sqnr_db)
    batch = _up_to(max_batch, "max_batch", opt=1)
    length = None if max_length is None else _up_to(max_length, "max_length", DEFAULT_LENGTH.opt)
    if own := sorted(settings.keys() & {"inputs", "arg_inputs", "kwarg_inputs", "dynamic_shapes"}):
        raise TrtQuantError(f"`{own[0]}` does not apply here", remedy="Pass max_batch and max_length.")
    settings |= {"target": target, "key_lengths": key_lengths, "images": images}
    require_packages("transformers")
    with reporting_faults("load"):
        model = from_pretrained(model) if isinstance(model, str | os.PathLike) else model
    return compile_causal_model(model, recipe, batch, length, tokenizer, growing_cache, processor, **settings)


@reporting_faults("prepare")
def compile_causal_model(
    model: Any,
    recipe: Recipe | None,
    batch: Range,
    length: Range | None,
    tokenizer: Any,
    growing_cache: bool = False,
    processor: Any = None,
    key_lengths: bool = False,
    images: bool = True,
    **how: Any,
) -> CompiledModule:
    """Quantize the model if there is a recipe, and compile it. `how` has keyword arguments of `compile`."""
    with isolated(fork_rng=False):
        from trt_quant.compiler.options import Options
        from trt_quant.generation.compiling import LanguageModelCompiler

        Options.check(how)
        model = without_offloading(unwrap(model)) if isinstance(model, nn.Module) else model
        with Progress().stage("inspect"):
            compiler = LanguageModelCompiler(
                model, batch, length, tokenizer, processor, growing_cache, key_lengths, images
            )
    recipe = recipe and dataclasses.replace(recipe, decoding=True)
    with reporting_faults("quantize"):
        model = quantize_by(model, recipe, how.get("target"), compiler.preparer)
    with isolated(fork_rng=False), collecting_rarely():
        artifact = compiler.compile(model, how)
    return CompiledModule(with_state_of(model, artifact))


def _up_to(maximum: Any, name: str, opt: int) -> Range:
    if type(maximum) is not int or not 1 <= maximum <= LARGEST_SIZE:
        raise TrtQuantError(f"`{name}` is {maximum!r:.40}", remedy="Pass a positive integer.")
    return Range(1, min(opt, maximum), maximum)
