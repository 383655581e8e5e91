"""What `verify` needs for a vision tower: each stage's arguments, and a check of the code between them."""

from __future__ import annotations

import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_quant.common.gpu import CPU, device_of
from trt_quant.data.image_prompts import is_whole, takes_images
from trt_quant.data.running import FloatProducts
from trt_quant.detection.borrowing import unwrap
from trt_quant.errors import TrtQuantError
from trt_quant.generation.images import trials
from trt_quant.generation.images.decoder_call import read_prompt
from trt_quant.generation.images.reading import on_engines, pieces_for, read_images
from trt_quant.generation.images.stages import BOUNDARIES, Stage, StageModule
from trt_quant.generation.inspection import runnable
from trt_quant.generation.runner import EncoderOutputs, LanguageModelRunner
from trt_quant.generation.steps import without_peft
from trt_quant.generation.verifying import text_of
from trt_quant.report.verification import LayerCheck
from trt_quant.verification.measuring import LIMIT_DB, sqnr_db

# Both sides run the same layers, but a mask or a batch may change the rounding, and so a quantized value.
_REQUIRED_DB = 20.0


def stage_module(model: Any, runner: LanguageModelRunner, name: str) -> nn.Module:
    if not takes_images(unwrap(model)):
        raise TrtQuantError(
            f"a {type(model).__name__} takes no images", remedy="Pass the model that was compiled."
        )
    return StageModule(model, runner.images.host.stages[name])


def repair_stage(arguments: dict[str, Any]) -> dict[str, Any]:
    """Make resized arguments valid: the boundaries of packed sequences must span them all."""
    total = max(len(one) for name, one in arguments.items() if not name.startswith(BOUNDARIES))
    return {
        name: torch.linspace(0, total, len(one)).to(one.dtype) if name.startswith(BOUNDARIES) else one
        for name, one in arguments.items()
    }


def stage_arguments(
    runner: LanguageModelRunner, inputs: Mapping[str, Any]
) -> tuple[dict[str, dict[str, Tensor]], EncoderOutputs]:
    """Simulate the tower on a processor's output. Return each stage's first arguments, and the results."""
    artifact, found = runner.artifact, dict[str, dict[str, Tensor]]()

    def run(name: str, stage: Stage, given: dict[str, Tensor]) -> list[Tensor]:
        found.setdefault(name, pieces_for(artifact.programs[name], stage, given, most_tiles=2)[0])
        return on_engines(artifact, simulate=True)(name, stage, given)

    return found, EncoderOutputs(images=read_images(artifact, runner.images.host, inputs, run))


def check_images(
    model: Any, runner: LanguageModelRunner, args: Any, kwargs: Mapping[str, Any]
) -> Iterator[LayerCheck]:
    """Compare what the model's decoder gets from the model's own tower, and from the stages as exported.

    Those were compared with their engines. This finds a fault in how the file splits and joins them.
    """
    model, device = unwrap(model), device_of(model) or CPU

    def run(_: str, stage: Stage, given: dict[str, Tensor]) -> list[Tensor]:
        placed = pytree.tree_map(lambda one: one.to(device), stage.pieces(given))
        # The model's own hooks must not add to the hidden states that the host is collecting.
        parts = [contextvars.Context().run(StageModule(model, stage), **piece) for piece in placed]
        return stage.joined(parts, given)

    with runnable(model), torch.random.fork_rng(devices=[]), FloatProducts():
        if images := runner.images.arguments(kwargs):
            inputs = text_of(runner.bind(args, kwargs)) | images
        elif is_whole(runner.images.processor):
            inputs = trials.small_prompt(runner.images.processor)
        else:
            inputs = trials.prompts_without_processor(without_peft(model))[0][0]
        wanted, found = read_prompt(without_peft(model), inputs), runner.images.host.read(inputs, run)
    for name, value in wanted.items():
        for ours, theirs in zip(pytree.tree_leaves(found[name]), pytree.tree_leaves(value), strict=True):
            if theirs.any() or ours.any():
                is_close = theirs.is_floating_point() and ours.shape == theirs.shape
                figure = sqnr_db(theirs, ours) if is_close else LIMIT_DB if ours.equal(theirs) else -LIMIT_DB
                problem = None if figure >= _REQUIRED_DB else "the model's own code gives other values"
                yield LayerCheck(name, "images", figure, _REQUIRED_DB, problem)
