"""``trt-quant verify``."""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Option

import trt_quant
from trt_quant.checkpoints.sources import is_program, open_model
from trt_quant.cli import options
from trt_quant.cli.output import progress_on_stderr, show
from trt_quant.common.progress import Progress
from trt_quant.common.quiet import quiet
from trt_quant.errors import TrtQuantError
from trt_quant.saving.archive import open_archive
from trt_quant.saving.manifest import Manifest
from trt_quant.signature.shapes import FLOAT_TYPES, parse_dtype


def verify(
    file: options.File,
    source: options.Source,
    inputs: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A safetensors file with a tensor for each input. The default is the examples of a .pt2 "
            "file, or else random inputs.",
        ),
    ] = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    allow_pickle: options.AllowPickle = False,
    on_gpu: Annotated[
        bool | None,
        Option(
            "--on-gpu/--no-on-gpu",
            help="Also compare the plan with the simulator. The default is to, where a GPU can run it.",
        ),
    ] = None,
    details: options.Details = False,
    as_json: options.AsJson = False,
) -> None:
    """Check, layer by layer, that a saved engine computes what its source computes."""
    with open_archive(file) as archive:
        manifest = Manifest.read(archive)
    manifest.require_networks(file)
    if dtype is not None:
        dtype = parse_dtype(dtype)
    elif not is_program(source):
        dtype = _compiled_type(manifest)
    with progress_on_stderr():
        with Progress().stage("load"):
            compiled = trt_quant.load(file)
            model = open_model(source, dtype=dtype, revision=revision, allow_pickle=allow_pickle)
        with quiet():
            from trt_quant.api.trial_inputs import trial_inputs

            args, kwargs = trial_inputs(compiled, model, inputs)
            try:
                result = trt_quant.verify(model, compiled, args, kwargs, on_gpu=on_gpu)
            except (TypeError, ValueError, RuntimeError, IndexError) as error:
                raise TrtQuantError(
                    f"it does not run on the inputs of {file} ({' '.join(str(error).split())[:300]})",
                    where=source,
                    remedy="Pass the model that was compiled, and if need be --inputs that it takes.",
                ) from error
    show(result.to_dict(), result.details() if details else result, as_json=as_json)
    if not result.passed:
        raise typer.Exit(1)


def _compiled_type(manifest: Manifest) -> str | None:
    """Infer the type that the checkpoint was loaded in for compiling.

    A 16-bit type anywhere wins, because such a model may still return float32.
    """
    stated = [layer.input_type for layer in manifest.report.layers]
    stated += [entry.dtype for entry in (*manifest.inputs, *manifest.outputs.values()) if entry]
    return next((name for name in (*FLOAT_TYPES[1:], FLOAT_TYPES[0]) if name in stated), None)
