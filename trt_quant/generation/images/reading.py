"""Gives a compiled model's step what it needs for a prompt with images."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trt_quant.common.quiet import quiet
from trt_quant.common.text import first_line
from trt_quant.errors import TrtQuantError
from trt_quant.generation.images.host import Host, RunStage
from trt_quant.generation.images.stages import Stage
from trt_quant.generation.kv_cache import specs_of
from trt_quant.runtime.artifact import IMAGES, Artifact
from trt_quant.runtime.program import Program


def open_host(artifact: Artifact) -> Host:
    try:
        with quiet():
            host = Host(artifact.attachments)
        if not host.stages.keys() <= artifact.programs.keys():
            raise KeyError(IMAGES)
    except Exception as error:  # Each model has its own errors.
        raise artifact.damaged(IMAGES) from error
    return host


def read_images(artifact: Artifact, host: Host, inputs: Mapping[str, Any], run: RunStage) -> dict[str, Any]:
    """Return the step's `IMAGE_INPUTS` for a processor's output."""
    try:
        with quiet():
            found = host.read(_as_tensors(inputs), run)
    except TrtQuantError as error:
        remedy = error.remedy or "Pass the images as the model's processor prepares them."
        raise TrtQuantError(error.cause, where=error.where or artifact.file_name, remedy=remedy) from error
    except Exception as error:  # A model's code may raise anything.
        raise TrtQuantError(
            f"the model's code fails on the prompt's images ({type(error).__name__}: {first_line(error)})",
            where=artifact.file_name,
            remedy="Give one image for each placeholder, with all that the processor returns for them.",
        ) from error
    specs, tokens = specs_of(artifact.main), {}
    for name, value in found.items():
        if not any(one.any() for one in pytree.tree_leaves(value)) and name not in (
            "image_embeddings",
            "is_image",
        ):
            continue  # The step's own zeros will do.
        if name not in specs:
            raise TrtQuantError(
                f"this prompt needs `{name}`, which the engine was compiled without",
                where=artifact.file_name,
                remedy="Compile it with the processor that made these inputs.",
            )
        tokens[name] = pytree.tree_map(lambda one, spec: one.to(spec.dtype), value, specs[name])
    return tokens


def _as_tensors(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A tokenizer or a processor returns lists or arrays, unless it is asked for tensors."""

    def converted(value: Any) -> Any:
        try:
            return torch.as_tensor(value)
        except (TypeError, ValueError, RuntimeError):  # Such as images of unequal sizes.
            return value

    return {name: converted(value) for name, value in inputs.items()}


def on_engines(artifact: Artifact, simulate: bool) -> RunStage:
    return functools.partial(_run_stage, artifact, simulate)


def _run_stage(
    artifact: Artifact, simulate: bool, name: str, stage: Stage, inputs: dict[str, Tensor]
) -> list[Tensor]:
    program = artifact.programs[name]
    parts = [program.call((), piece, simulate) for piece in pieces_for(program, stage, inputs)]
    results = stage.joined(parts, inputs)
    if not all(one.isfinite().all() for one in results):
        raise TrtQuantError(
            f"{stage.calls[-1].module} gives NaN or infinity for an image",
            remedy="Check the pixel values, or compile the model in bfloat16 or float32.",
        )
    return results


def pieces_for(
    program: Program, stage: Stage, inputs: Mapping[str, Tensor], most_tiles: int | None = None
) -> list[dict[str, Tensor]]:
    """Return the program's arguments for one call of its stage, in as many pieces as it needs."""
    specs, pieces = specs_of(program), stage.pieces(inputs)
    rows = {spec.symbols[0] if spec.symbols else None for spec in specs.values()}
    if len(rows) == 1 and None not in rows and program.signature.rows_mix_at is None:
        most, *rest = next(iter(specs.values())).max_shape
        most = min(most, most_tiles or most) if len(rest) > 1 else most
        parts = (zip(*(one.split(most) for one in piece.values()), strict=True) for piece in pieces)
        pieces = [dict(zip(inputs, part, strict=True)) for each in parts for part in each]
    for piece in pieces:
        if name := next((name for name, one in piece.items() if not specs[name].admits(one.shape)), None):
            raise TrtQuantError(
                f"the images give {stage.calls[0].module} the shape {list(piece[name].shape)}, but its "
                f"engine takes {list(specs[name].min_shape)} to {list(specs[name].max_shape)}",
                remedy="Pass fewer or smaller images, or compile with a larger max_length (--length).",
            )
    return [{name: one.to(specs[name].dtype).contiguous() for name, one in own.items()} for own in pieces]
