"""`verify`, which checks a compiled model against its source."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from trt_quant.api.compiled import CompiledModule, artifact_of
from trt_quant.checkpoints.sources import is_causal_model, is_encoder_decoder
from trt_quant.common.context import isolated
from trt_quant.common.gpu import architecture_of, require_gpu
from trt_quant.common.progress import Progress
from trt_quant.compiler.export.examples import as_arguments
from trt_quant.detection.borrowing import unwrap
from trt_quant.detection.offloading import without_offloading
from trt_quant.errors import TrtQuantError
from trt_quant.generation.runner import LanguageModelRunner
from trt_quant.generation.verifying import program_arguments, repair_step
from trt_quant.quantization.state import quantize_as
from trt_quant.report.verification import LayerCheck, Verification
from trt_quant.runtime.artifact import ENCODER, IMAGES, MAIN, Artifact
from trt_quant.runtime.program import Program
from trt_quant.verification.comparing import compare
from trt_quant.verification.plans import check_plans


def verify(
    model: nn.Module | ExportedProgram,
    compiled: CompiledModule,
    inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    *,
    float_model: nn.Module | ExportedProgram | None = None,
    on_gpu: bool | None = None,
) -> Verification:
    """Check on the CPU that the compiled networks compute what the model computes on these inputs.

    If sizes vary, it also tries these inputs truncated or tiled to the min, the max and an odd size.
    A language model also prefills and decodes, and is compared with the model on its own KV cache.
    With `float_model`, the model before quantization, the result also ranks the layers by quantization error.
    `on_gpu` also runs the plans, and compares them with the simulator. By default that is done if this
    machine has a GPU that they were built for.
    """
    if not isinstance(compiled, CompiledModule):
        raise TrtQuantError(
            f"`compiled` is a {type(compiled).__name__}", remedy="Call verify(model, compiled, inputs)."
        )
    artifact = artifact_of(compiled)
    args, kwargs = as_arguments(inputs, kwarg_inputs)
    if on_gpu:
        require_gpu("running the plans", "Leave `on_gpu` out, to check on the CPU alone.")
    with isolated(fork_rng=False), Progress().stage("verify"):
        model = quantize_as(artifact, without_offloading(model, is_run=False))
        float_model = without_offloading(float_model, is_run=False)
        if artifact.language_model is None:
            return _verify_program(model, artifact, args, kwargs, float_model, on_gpu)
        from trt_quant.generation.images.verifying import check_images, repair_stage

        results, runner = [], LanguageModelRunner(artifact)
        for name, arguments in program_arguments(artifact, args, kwargs).items():
            part = artifact.replace(programs={MAIN: artifact.programs[name]})
            wrapped = [
                None if one is None else _as_program(one, runner, name) for one in (model, float_model)
            ]
            repair = functools.partial(repair_step, runner.max_length) if name == MAIN else repair_stage
            result = _verify_program(wrapped[0], part, (), arguments, wrapped[1], on_gpu, repair)
            if name == MAIN and all(check.passed for check in (*result.layers, *result.others)):
                result = _with_decoding(result, model, wrapped[0], runner, arguments, on_gpu)
            results.append(result)
        joined = functools.reduce(_joined, results)
        if IMAGES in artifact.attachments and joined.passed:
            joined = dataclasses.replace(
                joined, others=[*joined.others, *check_images(model, runner, args, kwargs)]
            )
        return joined


def _verify_program(
    model: Any,
    artifact: Artifact,
    args: Any,
    kwargs: Any,
    float_model: Any,
    on_gpu: bool | None,
    repair: Any = dict,
) -> Verification:
    result = compare(model, artifact, args, kwargs, float_model, repair)
    return dataclasses.replace(result, plans=_plan_checks(artifact.main, args, kwargs, on_gpu))


def _with_decoding(
    result: Verification,
    model: Any,
    step: Any,
    runner: LanguageModelRunner,
    arguments: Any,
    on_gpu: bool | None,
) -> Verification:
    """Add the checks of a language model's prefill and decoding, against its own KV cache."""
    from trt_quant.generation.decoding_check import check_decoding

    others, plans = list(result.others), list(result.plans)
    for check, own in check_decoding(model, step, runner, arguments):
        others.append(check)
        for plan in _plan_checks(runner.artifact.main, (), own, on_gpu):
            plans.append(dataclasses.replace(plan, name=f"{plan.name}, {check.name}"))
    return dataclasses.replace(result, others=others, plans=plans)


def _plan_checks(program: Program, args: Any, kwargs: Any, on_gpu: bool | None) -> list[LayerCheck]:
    if on_gpu is False or not torch.cuda.is_available():
        return []
    inputs = program.signature.flatten(args, kwargs)
    device = program.choose_gpu(inputs)
    return check_plans(program, inputs, device) if on_gpu or _fits(program, device) else []


def _joined(first: Verification, second: Verification) -> Verification:
    joined = {name: items + getattr(second, name) for name, items in vars(first).items()}
    joined["ranking"].sort(key=lambda error: error.sqnr_db)
    # Each program counts the other's layers as unchecked.
    joined["indirect"] = [name for name in first.indirect if name in second.indirect]
    return Verification(**joined)


def _fits(program: Program, device: torch.device) -> bool:
    try:
        for engine in program.engines:
            engine.check_fit(device)
    except TrtQuantError:
        return False
    # Whether an RTX plan loads on a newer GPU is up to TensorRT, and a refusal would lose the CPU's result.
    built = (engine.toolchain for engine in program.engines)
    return all(architecture_of(device) in one.architectures for one in built if one.rtx)


def _as_program(model: Any, runner: LanguageModelRunner, name: str) -> nn.Module:
    """Wrap a language model as it was wrapped for compiling this program."""
    from trt_quant.generation.images.verifying import stage_module
    from trt_quant.generation.inspection import inspect_model
    from trt_quant.generation.step_cache import keeps_more_than_keys
    from trt_quant.generation.steps import Encoder, FixedStep, Step, VisionTower

    kind, fits = (
        ("encoder-decoder", is_encoder_decoder)
        if runner.encoder_specs
        else ("causal language model", is_causal_model)
    )
    if not isinstance(model, nn.Module) or not fits(unwrap(model)):
        raise TrtQuantError(
            f"a {type(model).__name__} is no {kind}", remedy="Pass the model that was compiled."
        )
    if name not in (MAIN, ENCODER):
        return stage_module(model, runner, name)
    if name != MAIN:
        return Encoder(model) if runner.encoder_specs else VisionTower(model)
    if not runner.description.has_fixed_cache:
        return Step(model)
    layers = inspect_model(model).layers if keeps_more_than_keys(model) else ()
    return FixedStep(model, runner.max_length, layers=layers)
