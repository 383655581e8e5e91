"""``trt-quant bench``."""

from __future__ import annotations

import dataclasses
from typing import Annotated

from typer import Option

from trt_quant.cli import options
from trt_quant.cli.output import progress_on_stderr, show
from trt_quant.report.text import describe_cost, table


def bench(
    file: options.File,
    runs: Annotated[int, Option(min=1, help="How many calls to time.")] = 200,
    warmup: Annotated[int, Option(min=0, help="How many warm-up calls to make first.")] = 20,
    inputs: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A safetensors file of inputs. The default is random ones of the optimum shape.",
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Time a saved engine on this machine's GPU."""
    with progress_on_stderr():
        import torch
        from torch.utils import _pytree as pytree

        from trt_quant.api.compiled import artifact_of, load
        from trt_quant.api.trial_inputs import trial_inputs
        from trt_quant.runtime.timing import require_gpu_to_time, time_on_gpu

        compiled = load(file)
        arguments = trial_inputs(compiled, None, inputs)
        require_gpu_to_time()
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, arguments)
        first = next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
        is_text = "input_ids" in artifact_of(compiled).main.signature.arguments
        unit, items = ("tokens", first.numel()) if is_text else ("rows", len(first) if first.dim() else 1)
        timing = time_on_gpu(lambda: compiled(*args, **kwargs), items, warmup=warmup, runs=runs)
    gpu = torch.cuda.get_device_name()
    latencies = [f"{value:.3f} ms" for value in (timing.p50_ms, timing.p90_ms, timing.p99_ms)]
    cost = compiled.report.cost
    estimate = (
        f"The report's estimate, at the optimum shapes: {describe_cost(cost)}"
        if cost
        else "The file has no estimate"
    )
    show(
        {
            "file": file,
            "estimate": cost and dataclasses.asdict(cost),
            "gpu": gpu,
            "shape": list(first.shape),
            "unit": unit,
            **dataclasses.asdict(timing),
        },
        table(("p50", "p90", "p99", f"{unit} a second"), [(*latencies, f"{timing.items_per_second:,.0f}")]),
        f"{runs} calls with shape {list(first.shape)} on {gpu}",
        estimate,
        as_json=as_json,
    )
