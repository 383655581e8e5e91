"""``trt-quant compile``."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from trt_quant.checkpoints.sources import is_causal_model, is_encoder_decoder, is_program, open_model
from trt_quant.cli import options
from trt_quant.cli.inspect import show_file
from trt_quant.cli.output import progress_on_stderr
from trt_quant.common.files import as_path, check_writable, real_path, would_replace
from trt_quant.common.progress import Progress
from trt_quant.common.quiet import quiet
from trt_quant.common.resources import check_disk
from trt_quant.common.text import parse_size
from trt_quant.errors import TrtQuantError
from trt_quant.quantization.recipe import CHOICES, Recipe
from trt_quant.signature.shapes import DEFAULT_BATCH, Shapes, parse_dtype
from trt_quant.targets.toolchain import parse_targets

if TYPE_CHECKING:
    from trt_quant.api.compiled import CompiledModule

_OWN_ARGUMENTS = (
    "model",
    "inputs",
    "arg_inputs",
    "kwarg_inputs",
    "images",
    "dynamic_shapes",
    "target",
    "require_native",
)


def compile(
    source: options.Source,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="The file to write.")],
    target: options.Target = None,
    simulator: Annotated[
        bool, Option("--simulator", help="Keep the network too, for simulate() and `verify`.")
    ] = False,
    quantize: Annotated[
        str | None,
        Option(metavar="RECIPE", help=f"Quantize a float checkpoint: {', '.join(CHOICES)}."),
    ] = None,
    calibration: options.Calibration = None,
    text_field: options.TextField = None,
    min_sqnr_db: options.MinSqnrDb = None,
    ignore: options.Ignore = None,
    group_size: options.GroupSize = None,
    no_cache: Annotated[
        bool,
        Option("--no-cache", help="Compile a language model as a plain engine, which can't generate."),
    ] = False,
    no_images: Annotated[
        bool, Option("--no-images", help="Compile a vision-language model for text alone.")
    ] = False,
    growing_cache: Annotated[
        bool, Option("--growing-cache", help="Use a KV cache that grows with each step, not a static one.")
    ] = False,
    key_lengths: Annotated[
        bool,
        Option("--key-lengths", help="Attend to the live slots only, on a GPU that `doctor --full` clears."),
    ] = False,
    batch: options.Batch = None,
    length: options.Length = None,
    image_size: options.ImageSize = None,
    inputs: options.Inputs = None,
    dtype: options.Dtype = None,
    require_native: Annotated[
        bool, Option("--require-native", help="Fail, naming the layers, instead of emulating them.")
    ] = False,
    quantize_attention: Annotated[
        bool,
        Option(
            "--quantize-attention", help="Quantize the softmax too, where query, key and value are quantized."
        ),
    ] = False,
    compare_fp16: Annotated[
        bool, Option("--compare-fp16", help="Build the model in FP16 too, and report what quantizing gained.")
    ] = False,
    max_engine_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="The most weights in one engine, such as 2GB. Less takes less memory."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="A setting of Torch-TensorRT; repeat it for several."),
    ] = None,
    revision: options.Revision = None,
    allow_pickle: options.AllowPickle = False,
    details: options.Details = False,
    as_json: options.AsJson = False,
) -> None:
    """Compile a checkpoint, a Hub model or a .pt2 file, and save the engine."""
    # Whatever can be refused without loading anything is refused first.
    shapes = Shapes.parse(batch, length, image_size, inputs or ())
    dtype = parse_dtype(dtype) if dtype else None
    recipe = options.parse_recipe(
        source, quantize, calibration, text_field, min_sqnr_db, ignore, group_size, dtype
    )
    # Only a check: a GPU's name says more than its architecture, so it is passed on as written.
    parse_targets(target or None)
    how: dict[str, Any] = {"target": target or None, "require_native": require_native}
    how |= {"quantize_attention": quantize_attention, "compare_fp16": compare_fp16}
    if max_engine_size is not None:
        how["max_engine_size"] = parse_size(max_engine_size, "--max-engine-size")
    how |= _parse_settings(settings or ())
    cache = {"growing_cache": growing_cache, "key_lengths": key_lengths, "no_images": no_images}
    _check_output(source, output)
    progress = Progress()
    with progress_on_stderr():
        with progress.stage("load"):
            model = open_model(source, dtype=dtype, revision=revision, allow_pickle=allow_pickle)
        _check_disk(model, recipe, output, simulator)
        may_cache = not (no_cache or shapes.inputs or is_program(source))
        compiled = _compile(model, shapes, recipe, may_cache, cache, how)
        with progress.stage("save"):
            compiled.save(output, simulator=simulator)
    show_file(output, checksums=False, details=details, as_json=as_json)


def _check_output(source: str, output: str) -> None:
    if not (target := check_writable(output)).exists():
        return
    if would_replace(target, source):
        raise TrtQuantError("this is the source too", where=output, remedy="Give -o another file.")
    # The Hub's cache has links to files elsewhere. An earlier result may lie beside the weights.
    named = real_path(as_path(output).parent)
    is_inside = any(would_replace(folder, source) for folder in (named, *named.parents, *target.parents))
    if is_inside and not zipfile.is_zipfile(target):
        raise TrtQuantError("this is a file of the source", where=output, remedy="Give -o another file.")


def _check_disk(model: Any, recipe: Recipe | None, output: str, simulator: bool) -> None:
    """Raise if the plans could not be built, or not saved afterwards. The estimate errs on the low side."""
    from trt_quant.common.gpu import tensors_of
    from trt_quant.common.mapped import OUTPUT_REMEDY, scratch_folder

    weights = tensors_of(model)
    # Quantizing leaves at least 4 bits of a weight, and autocast 16.
    size = sum(one.numel() // 2 if recipe else min(one.nbytes, 2 * one.numel()) for one in weights)
    needs = [(as_path(output), size * (1 + simulator)), (scratch_folder(), size)]
    check_disk(needs, OUTPUT_REMEDY)


def _compile(
    model: Any,
    shapes: Shapes,
    recipe: Recipe | None,
    may_cache: bool,
    cache: dict[str, Any],
    how: dict[str, Any],
) -> CompiledModule:
    """`how` has the keyword arguments of `trt_quant.compile`, and `cache` the switches of a KV cache."""
    with quiet():
        from trt_quant.api.language_models import compile_causal_model
        from trt_quant.api.sources import compile_source

    if may_cache and (is_causal_model(model) or is_encoder_decoder(model)):
        if shapes.image_size:
            raise TrtQuantError("--image-size does not apply to a language model", remedy="Leave it out.")
        switches = dict(cache)
        switches["images"] = not switches.pop("no_images")
        return compile_causal_model(
            model, recipe, shapes.batch or DEFAULT_BATCH, shapes.length, None, **switches | how
        )
    if flags := [f"--{name.replace('_', '-')}" for name, is_on in cache.items() if is_on]:
        raise TrtQuantError(f"{flags[0]} applies only where there is a cache", remedy="Leave it out.")
    return compile_source(model, shapes, recipe, **how)


def _parse_settings(written: Sequence[str]) -> dict[str, Any]:
    settings = {}
    for text in written:
        name, is_pair, value = (part.strip() for part in text.partition("="))
        if not is_pair or not name or name in _OWN_ARGUMENTS:
            raise TrtQuantError(
                f"{text!r:.80} is no setting of Torch-TensorRT",
                where="--set",
                remedy="Write NAME=VALUE, such as optimization_level=5.",
            )
        try:
            settings[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        except ValueError:
            settings[name] = value
        if name.startswith("torch_executed_") and isinstance(settings[name], str):
            settings[name] = value.split(",")
    return settings
