"""Applies the placement rules to an exported graph: which operands get a Q/DQ, and which share a scale."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import fx

from trt_quant.ir import dataflow
from trt_quant.ir.graph import fake_of, named_arguments
from trt_quant.ir.operators import ATTENTION, CONVOLUTIONS, MATMULS, MOVES, operator_of
from trt_quant.quantization.pt2e.config import FLOAT, Config, Settings
from trt_quant.report.reasons import Cause, Reason
from trt_quant.targets import limits

Edge = tuple[fx.Node, fx.Node]
"""An operand, and the node that reads it."""


@dataclass(frozen=True)
class Rounding:
    """How one operand is quantized. `axis` is that of a weight's scales, and None for an activation."""

    settings: Settings
    axis: int | None = None


class Placement:
    def __init__(self, graph: fx.Graph, config: Config) -> None:
        self.edges: dict[Edge, Rounding] = {}
        self._config = config
        self._flow = dataflow.Dataflow(graph)
        self._merged: dict[object, object] = {}
        for node in self._flow.depths:
            self._plan_layer(node)
        for residual in self._flow.residuals():
            self._plan_skip(residual)
        for node in reversed(self._flow.depths):
            if dataflow.selects_values(node) or dataflow.averages_values(node):
                self._plan_shared_scale(node)

    def scale_of(self, edge: Edge) -> object:
        """Return a key that is equal for the edges that share a scale."""
        key: object = edge[0], self.edges[edge]
        while key in self._merged:
            key = self._merged[key]
        return key

    def _plan_layer(self, node: fx.Node) -> None:
        name = operator_of(node)
        if name in CONVOLUTIONS:
            choose = self._convolution
        elif name in MATMULS:
            choose = self._matmul
        elif name == ATTENTION:
            choose = self._attention
        else:
            return
        settings = self._config.settings_for(node)
        if settings.format == FLOAT or not fake_of(node).is_floating_point():
            return
        axes, why_float = choose(node, settings)
        if axes and (why_float is None or self._config.insists_on(node)):
            self._flow.layers.add(node)
            self.edges.update({(operand, node): Rounding(settings, axis) for operand, axis in axes.items()})

    def _convolution(self, node: fx.Node, settings: Settings) -> tuple[dict[Any, int | None], Reason | None]:
        arguments, transposed = named_arguments(node), is_transposed(node)
        values, weight = arguments["input"], arguments["weight"]
        if weight in self._flow.depths:
            return {}, None
        why_float = limits.why_convolution_stays_float(
            fake_of(weight).shape, settings.format, groups=arguments["groups"], transposed=transposed
        )
        return {values: None, weight: limits.output_axis(transposed=transposed)}, why_float

    def _matmul(self, node: fx.Node, settings: Settings) -> tuple[dict[Any, int | None], Reason | None]:
        left, right = node.args[MATMULS[operator_of(node)] :][:2]
        shape, is_weight = fake_of(right).shape, right not in self._flow.depths
        # TensorRT's kernels take a weight only as a plain matrix on the right.
        if left not in self._flow.depths or len(shape) < 2 or (is_weight and len(shape) > 2):
            return {}, None
        transposed = operator_of(node) != "linear"
        inputs, outputs = (
            size if isinstance(size, int) else limits.SMALLEST_WIDTH
            for size in (shape[-2:] if transposed else shape[::-1][:2])
        )
        axis = limits.output_axis(transposed=transposed) if is_weight else None
        return {left: None, right: axis}, limits.why_matmul_stays_float(inputs, outputs)

    def _attention(self, node: fx.Node, settings: Settings) -> tuple[dict[Any, int | None], Reason | None]:
        operands = dict.fromkeys(node.args[:3])
        if settings.attention is not None or not all(operand in self._flow.depths for operand in operands):
            return (operands if settings.attention else {}), None
        # By default `compile` would emulate it, which saves nothing.
        return operands, Cause.FLOAT_SOFTMAX()

    def _plan_skip(self, residual: dataflow.Residual) -> None:
        add, skip = residual.add, residual.skip
        settings = self._config.settings_for(residual.layer)
        # ``skip += branch`` must still reach any view of the skip.
        overwritten = add.target._schema.is_mutable and add.args[0] is skip
        aliased = any(operator_of(node) in MOVES for node in (skip, *skip.users))
        if self._config.settings_for(add, settings).format != FLOAT and not (overwritten and aliased):
            self.edges[skip, add] = Rounding(settings)

    def _plan_shared_scale(self, node: fx.Node) -> None:
        """Give a pool's or concatenation's inputs the scale of its result, if all its readers quantize it."""
        # Lowering pads such a pool's input, which would cut it off from its dequantize.
        if named_arguments(node).get("ceil_mode"):
            return
        after = list(dataflow.consumers(node))
        roundings = {self.edges.get(edge) for edge in after}
        inputs = [argument for argument in node.all_input_nodes if hasattr(fake_of(argument), "shape")]
        if len(roundings) != 1 or inputs != self._flow.activations(node):
            return
        rounding = roundings.pop()
        if rounding is None or self._config.settings_for(node, rounding.settings).format == FLOAT:
            return
        if not all(fake_of(argument).is_floating_point() for argument in inputs):
            return
        before = [(argument, node) for argument in inputs]
        self.edges.update(dict.fromkeys(before, rounding))
        shared = self.scale_of(after[0])
        for edge in (*before, *after):
            if self.scale_of(edge) != shared:
                self._merged[self.scale_of(edge)] = shared


def is_transposed(convolution: fx.Node) -> bool:
    return bool(named_arguments(convolution).get("transposed", "transpose" in operator_of(convolution)))
