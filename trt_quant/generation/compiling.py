"""`compile_language_model`."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trt_quant import compiler
from trt_quant.checkpoints import from_pretrained
from trt_quant.checkpoints.folder import require_packages
from trt_quant.errors import TrtQuantError
from trt_quant.exporting.borrowing import unwrap
from trt_quant.generation import DESCRIPTION
from trt_quant.generation.description import Description
from trt_quant.generation.past import Past
from trt_quant.generation.tokenizing import find_tokenizer, pack_tokenizer
from trt_quant.inputs import Input
from trt_quant.opening.default_inputs import check_length, default_length
from trt_quant.opening.models import is_causal_model
from trt_quant.opening.quantizing import quantize_model
from trt_quant.opening.recipe import Recipe
from trt_quant.opening.shapes import DEFAULT_BATCH, DEFAULT_LENGTH, LARGEST_SIZE, Range
from trt_quant.quiet import quiet
from trt_quant.runtime.compiled import CompiledModule
from trt_quant.targets import TargetSpec

if TYPE_CHECKING:
    from trt_quant.generation.probing import Findings


def compile_language_model(
    model: nn.Module | str | os.PathLike[str],
    quantize: str | None = None,
    *,
    max_batch: int = DEFAULT_BATCH.most,
    max_length: int | None = None,
    tokenizer: Any = None,
    calibration: Sequence[str] | None = None,
    min_sqnr_db: float | None = None,
    target: TargetSpec = None,
    **settings: Any,
) -> CompiledModule:
    """Compile a causal language model of transformers with a key-value cache, for `CompiledModule.generate`.

    Args:
        model: The model, which is left unchanged, or a checkpoint's folder or Hub name.
        quantize: "int8", "fp8", "int4", "nvfp4" or "auto", for the weights of a float model.
        max_batch: The most sequences at once. Each beam counts as one.
        max_length: The most tokens in a prompt and its continuation together. The default is 512, within
            the model's limit.
        tokenizer: The default is the one beside the model's weights.
        calibration: Texts for "auto" to measure on. The default is a few built-in sentences.
        min_sqnr_db: The budget of "auto", as for `autoquant`.
        target: As for `compile`.
        settings: `require_native` and Torch-TensorRT's settings, as for `compile`.
    """
    recipe = Recipe.parse(quantize, calibration, min_sqnr_db)
    batch = _up_to(max_batch, "max_batch", usual=1)
    length = None if max_length is None else _up_to(max_length, "max_length", DEFAULT_LENGTH.usual)
    if own := sorted(settings.keys() & {"inputs", "arg_inputs", "kwarg_inputs", "dynamic_shapes"}):
        raise TrtQuantError(f"`{own[0]}` does not apply here", remedy="Pass max_batch and max_length.")
    require_packages("transformers")
    model = from_pretrained(model) if isinstance(model, str | os.PathLike) else model
    return compile_with_cache(model, recipe, batch, length, tokenizer, target=target, **settings)


def compile_with_cache(
    model: Any, recipe: Recipe | None, batch: Range, length: Range | None, tokenizer: Any, **how: Any
) -> CompiledModule:
    """The ranges reach down to 1, whatever their least size. `how` has keyword arguments of `compile`."""
    with quiet(), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        from transformers import PreTrainedTokenizerBase

        from trt_quant.generation import probing
        from trt_quant.generation.step import Step

        model = unwrap(model) if isinstance(model, nn.Module) else model
        if not is_causal_model(model):
            raise TrtQuantError(
                f"a {type(model).__name__} is no causal language model of transformers",
                remedy="Pass one with its head, as AutoModelForCausalLM loads it, or use trt_quant.compile.",
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase | None):
            raise TrtQuantError(
                f"`tokenizer` is a {type(tokenizer).__name__}", remedy="Pass what AutoTokenizer loads."
            )
        length = length or default_length(model)
        check_length(model, length)
        if length.most < 2:
            raise TrtQuantError("a length of 1 leaves no room to generate", remedy="Ask for 2 or more.")
        findings = probing.probe(model)
        tokenizer = find_tokenizer(model) if tokenizer is None else tokenizer
        description = Description(
            probing.vocabulary_of(model),
            findings.positions_skip_padding,
            json.loads(model.generation_config.to_json_string()),
        )
        attachments = {DESCRIPTION: description.encode(), **pack_tokenizer(tokenizer)}
    if recipe is not None:
        model, record = quantize_model(model, recipe, how.get("target"), tokenizer)
        attachments |= record
    compiled = compiler.compile(Step(model), kwarg_inputs=_inputs(findings, batch, length), **how)
    compiled._attachments |= attachments
    return compiled


def _inputs(findings: Findings, batch: Range, length: Range) -> dict[str, Any]:
    """Tuned for decoding, which is most of the work: one new token, after the usual length."""
    rows, new, slots = batch._replace(least=1), Range(1, 1, length.most), length._replace(least=1)

    def tensor(*sizes: Range | int, dtype: torch.dtype = torch.int64) -> Any:
        least, usual, most = zip(*(s if isinstance(s, Range) else (s, s, s) for s in sizes), strict=True)
        return Input(min_shape=least, opt_shape=usual, max_shape=most, dtype=dtype)

    keys, values = (
        [tensor(rows, seen.max_shape[1], slots, seen.max_shape[3], dtype=seen.dtype) for seen in side]
        for side in (findings.keys, findings.values)
    )
    tokens = tensor(rows, new)
    return Past(tensor(rows, slots), keys, values).arguments(tokens, tokens, tokens, tensor(new))


def _up_to(most: Any, name: str, usual: int) -> Range:
    if type(most) is not int or not 1 <= most <= LARGEST_SIZE:
        raise TrtQuantError(f"`{name}` is {most!r:.40}", remedy="Pass a positive integer.")
    return Range(1, min(usual, most), most)
