"""`compile_language_model`, which compiles one decoding step with a key-value cache."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import warnings
from typing import TYPE_CHECKING, Any

from torch import nn

from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.api.compiling import compile
from trt_quant.api.quantizing import quantize_by
from trt_quant.checkpoints import from_pretrained
from trt_quant.checkpoints.preprocessors import find_tokenizer, load_processor
from trt_quant.checkpoints.sources import is_causal_model, is_encoder_decoder
from trt_quant.common.context import EXCLUSIVE, isolated
from trt_quant.common.installed import require_packages
from trt_quant.common.text import first_line
from trt_quant.data.example_inputs import check_length, default_length
from trt_quant.detection.borrowing import unwrap
from trt_quant.errors import TrtQuantError, TrtQuantWarning
from trt_quant.generation.compiling import join
from trt_quant.generation.preprocessors import pack_processor, pack_tokenizer
from trt_quant.quantization.recipe import Recipe
from trt_quant.quantization.state import attachments_of
from trt_quant.runtime.artifact import Artifact, LanguageModel
from trt_quant.signature.ranges import LARGEST_SIZE, Range
from trt_quant.signature.shapes import DEFAULT_BATCH, DEFAULT_LENGTH
from trt_quant.targets.toolchain import TargetSpec

if TYPE_CHECKING:
    from trt_quant.generation.compiling import ProgramSpec
    from trt_quant.generation.inspection import CacheLayout


def compile_language_model(
    model: nn.Module | str | os.PathLike[str],
    quantize: str | None = None,
    *,
    max_batch: int = DEFAULT_BATCH.max,
    max_length: int | None = None,
    tokenizer: Any = None,
    calibration: Any = None,
    min_sqnr_db: float | None = None,
    target: TargetSpec = None,
    growing_cache: bool = False,
    processor: Any = None,
    **settings: Any,
) -> CompiledModule:
    """Compile a causal model or an encoder-decoder of transformers with a key-value cache, for `generate`.

    Args:
        model: The model, which is left unchanged, or a checkpoint's folder or Hub name.
        quantize: A recipe of `quantize`, for a float model.
        max_batch: The most sequences at once. Each beam counts as one.
        max_length: The most tokens in a prompt and its continuation together. The default is 512, within
            the model's limit.
        tokenizer: The default is the one beside the model's weights.
        calibration: Texts or other data, as for `quantize`.
        min_sqnr_db: The budget of "auto", as for `quantize`.
        target: As for `compile`.
        growing_cache: Let each step return a longer cache, in place of updating one of fixed size.
        processor: The feature extractor or image processor. The default is the one beside the weights.
        settings: `require_native` and Torch-TensorRT's settings, as for `compile`.
    """
    recipe = Recipe.parse(quantize, calibration, min_sqnr_db)
    batch = _up_to(max_batch, "max_batch", opt=1)
    length = None if max_length is None else _up_to(max_length, "max_length", DEFAULT_LENGTH.opt)
    if own := sorted(settings.keys() & {"inputs", "arg_inputs", "kwarg_inputs", "dynamic_shapes"}):
        raise TrtQuantError(f"`{own[0]}` does not apply here", remedy="Pass max_batch and max_length.")
    require_packages("transformers")
    model = from_pretrained(model) if isinstance(model, str | os.PathLike) else model
    return compile_causal_model(
        model, recipe, batch, length, tokenizer, growing_cache, processor, target=target, **settings
    )


def compile_causal_model(
    model: Any,
    recipe: Recipe | None,
    batch: Range,
    length: Range | None,
    tokenizer: Any,
    growing_cache: bool = False,
    processor: Any = None,
    **how: Any,
) -> CompiledModule:
    """Quantize the model if there is a recipe, and compile its decoding step and what runs before that.

    The min of `batch` and `length` is ignored: the engine always takes sizes from 1. `how` holds keyword
    arguments for `compile`.
    """
    with isolated():
        from transformers import PreTrainedTokenizerBase

        from trt_quant.generation import inspection

        model = unwrap(model) if isinstance(model, nn.Module) else model
        if not is_causal_model(model) and not is_encoder_decoder(model):
            raise TrtQuantError(
                f"a {type(model).__name__} is no causal language model or encoder-decoder of transformers",
                remedy="Pass one with its head, as AutoModelForCausalLM loads it, or use trt_quant.compile.",
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase | None):
            raise TrtQuantError(
                f"`tokenizer` is a {type(tokenizer).__name__}", remedy="Pass what AutoTokenizer loads."
            )
        if growing_cache and is_encoder_decoder(model):
            raise TrtQuantError("an encoder-decoder has no growing cache", remedy="Leave growing_cache out.")
        length = _checked_length(model, length)
        # Before quantizing, which may take long.
        layout = inspection.inspect_model(model, length.max) if is_causal_model(model) else None
        tokenizer = find_tokenizer(model) if tokenizer is None else tokenizer
        description = LanguageModel(
            inspection.vocabulary_of(model),
            layout is not None and layout.positions_skip_padding,
            json.loads(model.generation_config.to_json_string()),
        )
        attachments = pack_tokenizer(tokenizer) | pack_processor(_processor_of(model, processor))
    float_type = model.dtype
    model = quantize_by(
        model, recipe and dataclasses.replace(recipe, decoding=True), how.get("target"), tokenizer
    )
    with EXCLUSIVE:
        if layout is not None and model.dtype != float_type:
            # The cache has the model's type.
            with isolated():
                layout = inspection.inspect_model(model, length.max)
        artifact = _compile_programs(
            model, layout, description, batch._replace(min=1), length, growing_cache, how
        )
    return CompiledModule(artifact.attach(attachments | attachments_of(model)))


def _compile_programs(
    model: Any,
    layout: CacheLayout | None,
    description: LanguageModel,
    batch: Range,
    length: Range,
    growing: bool,
    how: dict[str, Any],
) -> Artifact:
    """Compile the step with a fixed cache, unless a growing one is asked for or the model needs that."""
    from trt_quant.generation import compiling
    from trt_quant.generation.steps import takes_images

    if how.get("lora_rank") and (layout is None or takes_images(model)) and not growing:
        raise TrtQuantError(
            "lora_rank applies only to a model with one program", remedy="Merge the adapter into the weights."
        )
    if not growing:
        try:
            with isolated():
                step, first, has_windows = (
                    compiling.fixed_layouts(model, layout, batch, length)
                    if layout is not None
                    else (*compiling.decoder_layouts(model, batch, length), False)
                )
            image_token = model.config.image_token_id if first and layout else None
            fixed = dataclasses.replace(
                description, has_fixed_cache=True, has_windows=has_windows, image_token=image_token
            )
            return _compile_together(step, first, how).replace(language_model=fixed)
        except (compiling.NoFixedCache, TrtQuantError) as error:
            # The builder's and export's failures may be this form's. Any other would only come again.
            if layout is None or (isinstance(error, TrtQuantError) and error.__cause__ is None):
                raise
            reason = first_line(error)
    assert layout is not None
    artifact = _compile_together(compiling.growing_layout(model, layout, batch, length), None, how)
    if not growing:
        message = f"{type(model).__name__} gets a growing cache, which is slower. With a fixed one: {reason}"
        warnings.warn(message, TrtQuantWarning, stacklevel=4)
    return artifact.replace(language_model=description)


def _compile_together(step: ProgramSpec, first: ProgramSpec | None, how: dict[str, Any]) -> Artifact:
    """Compile the step, and the program that runs before it if there is one."""
    from trt_quant.compiler.diagnostics.omissions import warn_of

    def compiled(layout: ProgramSpec) -> Artifact:
        vars(layout.module)["is_one_of_several_programs"] = first is not None
        return artifact_of(compile(layout.module, kwarg_inputs=layout.inputs, **how))

    main = compiled(step)
    if first is None:
        return main
    joined = join(compiled(first), main)
    warn_of(joined.report.left_out)
    return joined


def _checked_length(model: Any, length: Range | None) -> Range:
    # Whisper's config limits its decoder under another name.
    limit = getattr(model.config, "max_target_positions", None)
    if limit and length is None:
        length = Range(*(min(size, limit) for size in DEFAULT_LENGTH))
    length = length or default_length(model)
    if limit and length.max > limit:
        raise TrtQuantError(
            f"{type(model).__name__} has positions for {limit} tokens, not for {length.max}",
            remedy=f"Ask for a length of at most {limit}.",
        )
    check_length(model, length)
    if length.max < 2:
        raise TrtQuantError("a length of 1 leaves no room to generate", remedy="Ask for 2 or more.")
    return length


def _processor_of(model: Any, given: Any) -> Any:
    """Return the processor for the model's audio or images; None if it takes neither, or has none."""
    from trt_quant.generation.steps import takes_images

    is_audio = model.main_input_name == "input_features"
    if given is not None:
        given = getattr(given, "feature_extractor" if is_audio else "image_processor", given)
        if not hasattr(given, "to_json_string") or not (is_audio or takes_images(model)):
            raise TrtQuantError(
                f"`processor` is a {type(given).__name__}, which this model has no use for",
                remedy="Pass a speech model's feature extractor, or LLaVA's image processor.",
            )
        return given
    if is_audio or takes_images(model):
        with contextlib.suppress(TrtQuantError):
            return load_processor(model, "AutoFeatureExtractor" if is_audio else "AutoImageProcessor")
    return None


def _up_to(maximum: Any, name: str, opt: int) -> Range:
    if type(maximum) is not int or not 1 <= maximum <= LARGEST_SIZE:
        raise TrtQuantError(f"`{name}` is {maximum!r:.40}", remedy="Pass a positive integer.")
    return Range(1, min(opt, maximum), maximum)
