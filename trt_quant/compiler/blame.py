"""Finds the call that makes the builder fail, since its own errors name none."""

from __future__ import annotations

import bisect
from typing import Any

from torch import Tensor, fx

from trt_quant.compiler.converting import convert_stage
from trt_quant.compiler.export.exporting import Exported
from trt_quant.compiler.partition import Stage
from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.graph import Graph, fake_of
from trt_quant.ir.quantizer import Quantizer
from trt_quant.targets.toolchain import Toolchain
from trt_quant.upstream.building import BuildError, NetworkBuilder


def find_culprit(
    graph: Graph, stage: Stage, exported: Exported, toolchain: Toolchain, settings: Any
) -> fx.Node | None:
    """Return the last call of the shortest prefix of the stage that fails to build, found by bisection."""
    ends = [node for node in stage.nodes if _can_be_output(graph, node)]

    def fails(last: fx.Node) -> bool:
        nodes = [node for node in stage.nodes if node <= last]
        outputs = [n for n in ends if n <= last and (n is last or any(user > last for user in n.users))]
        inputs, specs = (
            tuple(exported.ranges.spec(node.name, fake_of(node)) for node in side)
            for side in (stage.inputs, outputs)
        )
        builder = NetworkBuilder(inputs, settings, toolchain)
        convert_stage(graph, Stage(True, nodes, stage.inputs, outputs), builder, specs)
        try:
            builder.build()
        except BuildError:
            return True
        return False

    # The whole stage is known to fail.
    first = bisect.bisect_left(ends, True, hi=max(len(ends) - 1, 0), key=fails)
    return ends[first] if ends else None


def _can_be_output(graph: Graph, node: fx.Node) -> bool:
    """Whether a bisection prefix may end at this node.

    A quantizer can't, because cutting it off from its layer changes what the builder makes of both.
    """
    is_quantization = node.target is DEQUANTIZE or Quantizer.of(graph, node) is not None
    return node.op == "call_function" and isinstance(fake_of(node), Tensor) and not is_quantization
