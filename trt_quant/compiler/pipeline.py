"""The pipeline: export, lower, partition, build and report. Importing this module loads TensorRT."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx, nn
from torch.export import ExportedProgram

from trt_quant.common.faults import reporting_faults
from trt_quant.common.progress import Progress
from trt_quant.common.quiet import warn
from trt_quant.compiler.batch_independence import where_rows_mix
from trt_quant.compiler.blame import find_culprit
from trt_quant.compiler.building import StageFailure, build_block
from trt_quant.compiler.cache import PlanCache
from trt_quant.compiler.converting import ConversionError
from trt_quant.compiler.cutting import cut_to_size, describe_cuts, warn_of_cuts
from trt_quant.compiler.diagnostics import modes, reporting
from trt_quant.compiler.diagnostics.advice import advise
from trt_quant.compiler.diagnostics.context import DiagnosticContext
from trt_quant.compiler.diagnostics.kv_cache import warn_of_copied_cache
from trt_quant.compiler.diagnostics.launches import Launches
from trt_quant.compiler.diagnostics.omissions import find_omissions
from trt_quant.compiler.export.examples import Examples
from trt_quant.compiler.export.exporting import Exported, export, with_decode_profile
from trt_quant.compiler.export.lora import LoraBranches
from trt_quant.compiler.options import Options
from trt_quant.compiler.partition import Partition, partition
from trt_quant.compiler.passes.order import lower, lower_in_fp16
from trt_quant.detection import sources_of
from trt_quant.detection.borrowing import unwrap
from trt_quant.detection.source import Source
from trt_quant.errors import EngineBuildError, TrtQuantError
from trt_quant.ir.dump import format_graph
from trt_quant.ir.graph import Graph, clean_path, module_name, module_path
from trt_quant.report.kernels import Cost
from trt_quant.report.reasons import Reason
from trt_quant.report.report import Report
from trt_quant.runtime.artifact import MAIN, Artifact
from trt_quant.runtime.memory import kv_cache_outputs
from trt_quant.runtime.program import Block, Program
from trt_quant.saving.lora import with_adapter, with_slots
from trt_quant.signature.metadata import METADATA, ModelMetadata
from trt_quant.targets.toolchain import Toolchain

SAFER_FORMS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("no layers merged", {}),
    ("attention as plain matmuls", {"decompose_attention": True}),
)
"""What to try if the builder fails, in order, each with its changes to Torch-TensorRT's settings."""


@reporting_faults("report")
def run_pipeline(
    model: nn.Module | ExportedProgram,
    sources: list[Source],
    examples: Examples,
    options: Options,
    check: Callable[[ExportedProgram], None] | None = None,
) -> Artifact:
    """Export the model, and compile its graph.

    `check` may refuse the exported program, before anything is built.
    The caller warns of the report's `left_out`: one of several programs leaves the others' weights unused.
    """
    progress = Progress()
    with progress.stage("export"), reporting_faults("export"):
        lora = LoraBranches(model, options.lora_rank, options.lora_modules) if options.lora_rank else None
        exported = export(model, examples, sources, lora)
        if check is not None:
            check(exported.program)
        if options.token_inputs:
            exported = with_decode_profile(exported, options.token_inputs)
    artifact = compile_exported(exported, options, progress)
    report = dataclasses.replace(
        artifact.report,
        sources=[source.name for source in sources or sources_of(exported.program)],
        unused_quantizers=unused_quantizers(model, sources, exported.program),
    )
    left_out = find_omissions(exported.program, report, options.remainder_type)
    artifact = artifact.replace(report=dataclasses.replace(report, left_out=left_out))
    if options.quantize_attention and not any(layer.softmax_type for layer in report.layers):
        warn(
            "quantize_attention=True has no effect. It needs an attention whose query, key and value are "
            "quantized per tensor to one 8-bit format of the target's, and whose weights are no output."
        )
    if lora is not None:
        own = {path: weights for path, weights in lora.adapter.items() if path in lora.slots}
        artifact = with_slots(artifact, lora.slots, lora.stacks, lora.other_names(exported.program))
        artifact = with_adapter(artifact, own, type(model).__name__)
    if isinstance(model, nn.Module) and (metadata := ModelMetadata.of(unwrap(model))) != ModelMetadata():
        artifact = artifact.attach({METADATA: metadata.encode()})
    return artifact


def unused_quantizers(model: object, sources: Sequence[Source], program: ExportedProgram) -> list[str]:
    """Return the paths of the enabled quantizers that the exported graph never calls."""
    if not isinstance(model, nn.Module):
        return []
    model = unwrap(model)
    stacks = (node.meta.get("nn_module_stack") or {} for node in program.graph.nodes)
    ran = {clean_path(path) for stack in stacks for path, _ in stack.values()}
    enabled = (clean_path(path) for source in sources for path in source.enabled_quantizers(model))
    return [path for path in enabled if path not in ran]


class _Build(NamedTuple):
    graph: Graph
    toolchain: Toolchain
    partition: Partition
    body: Block
    launches: Launches


@reporting_faults("diagnose")
def compile_exported(exported: Exported, options: Options, progress: Progress) -> Artifact:
    """Compile an exported model. The report's `sources` and `unused_quantizers` are left for the caller."""
    with reporting_faults("cache"):
        plans = PlanCache(exported, options)
    try:
        return _compile_with(plans, exported, options, progress)
    finally:
        plans.trim()


def _compile_with(plans: PlanCache, exported: Exported, options: Options, progress: Progress) -> Artifact:
    graph, toolchain, split, body, launches = _build_in_any_form(exported, options, progress, plans)
    if plans.hits and not plans.misses:
        progress.seconds["cache"] = progress.seconds.pop("build")
    cuts = describe_cuts(graph, split)
    warn_of_cuts(graph, split, cuts, options.engine_limit)
    decisions = modes.final_decisions(graph, split, exported.ranges, toolchain, launches)
    context = DiagnosticContext(
        graph, split, exported.ranges, toolchain, decisions, launches, [e.plan_view() for e in body.engines]
    )
    advice = advise(context)
    fp16_cost = _fp16_cost(exported, options, toolchain, progress, plans) if options.compare_fp16 else None
    reporting.check(context, advice, fp16_cost, require_native=options.require_native)
    caches = {name for engine in body.engines for name in kv_cache_outputs(engine)}
    warn_of_copied_cache(context, caches, exported.model, options.upstream)
    layers = [
        reporting.as_row(one, launches.precision_of(node)) for node in decisions for one in decisions[node]
    ]
    report = Report(
        sources=[],
        tensorrt=toolchain.name,
        targets=toolchain.targets,
        layers=[layer for layer in layers if layer.kind != "embedding"],
        embeddings=[layer for layer in layers if layer.kind == "embedding"],
        fallbacks=reporting.collect_fallbacks(split),
        unused_quantizers=[],
        engine_count=len(body.engines),
        plan_bytes=sum(len(engine.serialized) for engine in body.engines),
        weight_bytes=reporting.weight_bytes(graph, split),
        seconds=progress.seconds,
        advice=advice,
        kernels=launches.rows(),
        cost=launches.cost,
        fp16_cost=fp16_cost,
        memory=reporting.memory(graph, split, body, launches),
        cuts=cuts,
    )
    signature = dataclasses.replace(exported.signature, rows_mix_at=where_rows_mix(graph))
    return Artifact({MAIN: Program(signature, body)}, report)


@reporting_faults("build")
def _build_in_any_form(exported: Exported, options: Options, progress: Progress, plans: PlanCache) -> _Build:
    """Build the tuned graph or, if the builder fails, progressively simpler ones.

    If all fail, name the call at fault.
    """
    failures: list[tuple[Graph, StageFailure]] = []
    forms = itertools.product(((None, {}), *SAFER_FORMS), (True, False) if options.token_inputs else (True,))
    for (form, changes), two_forms in forms:
        settings = dataclasses.replace(options, upstream=dataclasses.replace(options.upstream, **changes))
        with progress.stage("lower"), reporting_faults("lower"):
            graph, toolchain = lower(exported, settings, tuned=form is None, two_forms=two_forms)
        if any(format_graph(graph) == format_graph(failed) for failed, _ in failures):
            continue  # This form changes nothing in this model.
        plans.form = form, two_forms
        try:
            built = _build(graph, exported, toolchain, settings, progress, plans)
        except StageFailure as error:
            failures.append((graph, error))
            continue
        if form is not None:
            warn(f"{toolchain.name} failed on the fastest form of the model, so it is built with {form}.")
        return built
    graph, failure = failures[0]
    with progress.stage("find the fault"):
        culprit = find_culprit(graph, failure.stage, exported, toolchain, options.upstream)
    module = module_path(culprit) if culprit else ""
    keep_out = f"torch_executed_modules=[{module!r}]" if module else "torch_executed_ops"
    raise EngineBuildError(
        f"{toolchain.name} could not build the engine for {', '.join(toolchain.targets)}"
        + (f", from {culprit.target} on" if culprit else "")
        + f". {failure}",
        where=module_name(culprit) if culprit else None,
        remedy=f"Leave that part to PyTorch, with {keep_out}.",
    ) from failure


def _build(
    graph: Graph,
    exported: Exported,
    toolchain: Toolchain,
    options: Options,
    progress: Progress,
    plans: PlanCache,
) -> _Build:
    refused: dict[fx.Node, Reason] = {}
    while True:
        with progress.stage("lower"), reporting_faults("partition"):
            split = cut_to_size(
                graph, partition(graph, exported.ranges, options, refused), options.engine_limit
            )
        try:
            body, kernels = build_block(
                graph, split.stages, exported, toolchain, options.upstream, progress, plans
            )
        except ConversionError as error:
            refused[error.node] = error.reason
            continue
        stages = [stage for stage in split.stages if stage.in_engine]
        # The lists are those of the last profile.
        launches = Launches(stages, kernels, body, exported.profiles[-1], toolchain)
        return _Build(graph, toolchain, split, body, launches)


def _fp16_cost(
    exported: Exported, options: Options, toolchain: Toolchain, progress: Progress, plans: PlanCache
) -> Cost | None:
    """Build the model with no quantization, for its cost alone. A failure costs only the comparison."""
    own = Progress("compare with FP16: ")
    try:
        with own.stage("lower"), reporting_faults("lower"):
            graph = lower_in_fp16(exported, options, toolchain)
        with reporting_faults("build", StageFailure):
            return _build(graph, exported, toolchain, options, own, plans.for_kernels()).launches.cost
    except (StageFailure, TrtQuantError) as error:
        warn(f"the FP16 engine to compare with could not be built: {error}")
        return None
    finally:
        progress.seconds["compare"] = sum(own.seconds.values())
