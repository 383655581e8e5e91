"""The pipeline, from top to bottom. Importing this module loads TensorRT."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from trt_quant import reporting
from trt_quant.advising import advise
from trt_quant.advising.inspector import with_precisions
from trt_quant.building import build_program
from trt_quant.caching.cache import Cache
from trt_quant.caching.key import Request
from trt_quant.detection import sources_of
from trt_quant.detection.source import Source
from trt_quant.exporting.examples import make_examples
from trt_quant.exporting.export import export
from trt_quant.lowering.partition import partition
from trt_quant.lowering.passes import lower
from trt_quant.lowering.rows import where_rows_mix
from trt_quant.progress import Progress
from trt_quant.report import Report
from trt_quant.runtime.compiled import CompiledModule
from trt_quant.targets import TargetSpec, choose_toolchain
from trt_quant.upstream.settings import make_settings


def run_pipeline(
    model: nn.Module | ExportedProgram,
    inputs: Any,
    kwarg_inputs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    target: TargetSpec,
    require_native: bool,
    given_settings: dict[str, Any],
) -> CompiledModule:
    cache = Cache.from_settings(given_settings)
    torch_modules = tuple(given_settings.pop("torch_executed_modules", None) or ())
    settings = make_settings(given_settings)
    toolchain, candidates = choose_toolchain(target)
    sources = sources_of(model)
    examples = make_examples(model, inputs, kwarg_inputs, dynamic_shapes)
    request = Request(model, examples, toolchain, candidates, require_native, settings, torch_modules)
    return cache.get_or_compile(request, lambda: _compile(request, sources))


def _compile(request: Request, sources: list[Source]) -> CompiledModule:
    model, examples, toolchain, candidates, require_native, settings, torch_modules = request
    progress = Progress()
    with progress.stage("export"):
        exported = export(model, examples, sources)
    with progress.stage("lower"):
        graph, toolchain = lower(exported, toolchain, settings, candidates=candidates)
        split = partition(graph, exported.ranges, settings, torch_modules)
    layers = reporting.collect_layers(graph, split)
    reporting.check_modes(layers, require_native=require_native)
    program = build_program(graph, split.stages, exported, toolchain, settings, progress)
    layers = with_precisions(layers, graph, program.engines)
    report = Report(
        sources=[source.name for source in sources or sources_of(exported.program)],
        tensorrt=toolchain.name,
        targets=toolchain.targets,
        layers=[layer for layer in layers if layer.kind != "embedding"],
        embeddings=[layer for layer in layers if layer.kind == "embedding"],
        fallbacks=reporting.collect_fallbacks(split),
        unused_quantizers=reporting.unused_quantizers(model, sources, exported.program),
        engine_count=len(program.engines),
        plan_bytes=sum(len(engine.plan) for engine in program.engines),
        weight_bytes=reporting.weight_bytes(graph),
        seconds=progress.seconds,
        advice=advise(graph, split, exported.ranges, toolchain, [engine.plan for engine in program.engines]),
    )
    signature = dataclasses.replace(exported.signature, rows_mix_at=where_rows_mix(graph))
    return CompiledModule(program, signature, report)
