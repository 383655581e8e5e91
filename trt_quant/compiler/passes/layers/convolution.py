"""Places the Q/DQ of plain and transposed convolutions, and turns patch embeddings into linear layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from trt_quant.compiler.passes.layers.operands import LayerContext, Operand
from trt_quant.compiler.passes.layers.scales import (
    has_zero_point,
    make_symmetric,
    needs_rewriting,
    one_scale_for,
    rescale,
    sums_of_rows,
)
from trt_quant.compiler.passes.layers.storage import Stored
from trt_quant.formats import PackedWeight
from trt_quant.ir.graph import Graph, fake_of, named_arguments
from trt_quant.ir.operators import aten
from trt_quant.ir.quantizer import Quantizer
from trt_quant.ir.tracing import inline
from trt_quant.ir.weights import add_weight, read_weight, rearranged
from trt_quant.report.reasons import Cause, Verdict
from trt_quant.targets import limits

_NEUTRAL = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}


def arrange_convolution(context: LayerContext, node: fx.Node) -> None:
    """Put the dequantizes of a convolution right before it, and record its mode."""
    graph, arguments = context.graph, named_arguments(node)
    activation, weight = context.operand(arguments["input"]), context.operand(arguments["weight"])
    kernel_shape = fake_of(weight.node).shape
    for name in _NEUTRAL:
        arguments[name] = list(arguments[name]) * ((len(kernel_shape) - 2) // len(arguments[name]))
    verdict = _judge(context, activation, weight, arguments)
    positions = fake_of(activation.node if arguments["transposed"] else node).shape
    multiplied = (*positions, *kernel_shape[1:])
    if graph.is_constant(weight.node) or (verdict.mode == "float" and len(kernel_shape) > 3):
        context.record(node, "convolution", verdict, (activation, weight), multiplied)
        return
    # TensorRT has no 1-D convolution, and the reshapes around a 2-D one must stay outside the Q/DQ.
    is_1d = len(kernel_shape) == 3

    def as_2d(values: fx.Node) -> fx.Node:
        return graph.call(aten.unsqueeze.default, values, 3) if is_1d else values

    if is_1d:
        arguments.update({name: [*arguments[name], neutral] for name, neutral in _NEUTRAL.items()})
    kernel, factor = as_2d(weight.node), None
    if is_1d and weight.weight and not weight.views and not weight.requantized:
        packed = rearranged(weight.weight, lambda tensor: tensor.unsqueeze(3))
        kernel = kernel if packed is None else add_weight(graph, packed)
    if verdict.mode == "native":
        assert weight.weight is not None
        _quantize_input(context, activation, as_2d(context.unquantized(activation)), weight.weight, arguments)
        stored, factor = _stored_kernel(context, activation, kernel, arguments)
        kernel = stored.add_codes(graph, fake_of(arguments["input"]).dtype)
    else:
        arguments["input"] = as_2d(context.in_float(activation))
        context.in_float(weight)
    bias = arguments["bias"]
    arguments.update(weight=kernel, bias=bias if factor is None else None)
    result = layer = graph.call(aten.convolution.default, *arguments.values())
    context.record(layer, "convolution", verdict, (activation, weight), multiplied)
    if factor is not None:
        channels = [-1] + [1] * (fake_of(layer).dim() - 2)
        bias = None if bias is None else graph.call(aten.reshape.default, bias, channels)
        result = inline(graph, rescale, layer, factor.reshape(channels), bias, fake_of(node).dtype)
    result = graph.cast(result, fake_of(node).dtype)
    graph.replace(node, graph.call(aten.squeeze.dim, result, 3) if is_1d else result)


def _stored_kernel(
    context: LayerContext, activation: Operand, kernel: fx.Node, arguments: Any
) -> tuple[Stored, Tensor | None]:
    """Return a native layer's kernel, and the channel scales to apply after it if that saves writing FP32."""
    assert activation.quantizer is not None
    stored, axis = context.storage.store(kernel, fused=True), int(arguments["transposed"])
    has_channel_scales = stored.weight.scale.numel() > 1 and (axis == 0 or arguments["groups"] == 1)
    is_plain = has_channel_scales and not needs_rewriting(activation.quantizer, context.toolchain.quirks)
    found = is_plain and one_scale_for(context, activation.quantizer, stored.weight, axis)
    return (dataclasses.replace(stored, weight=found[0]), found[1]) if found else (stored, None)


def _judge(context: LayerContext, activation: Operand, weight: Operand, arguments: Any) -> Verdict:
    judged = weight
    if arguments["transposed"] and weight.weight is not None:
        # The table expects output channels first.
        swapped = rearranged(weight.weight, lambda tensor: tensor.transpose(0, 1))
        judged = Operand(
            weight.node, weight.quantizer, swapped or weight.weight, weight.views, weight.requantized
        )
    mode, reason = context.judge("convolution", activation, judged)
    if mode != "native":
        return Verdict(mode, reason)
    assert activation.quantizer is not None
    if weight.weight is None:
        return Verdict("emulated", Cause.COMPUTED_KERNEL())
    if (weight.weight.scale.float() < 0).any():
        return Verdict("emulated", Cause.NEGATIVE_SCALES())
    if has_zero_point(activation.quantizer) and (
        arguments["transposed"]
        or activation.quantizer.format.runtime
        or not context.graph.is_constant(arguments["bias"])
    ):
        return Verdict("emulated", Cause.ZERO_POINT())
    return Verdict(mode, reason)


def _quantize_input(
    context: LayerContext,
    activation: Operand,
    values: fx.Node,
    weight: PackedWeight,
    arguments: dict[str, Any],
) -> None:
    graph, quantizer = context.graph, activation.quantizer
    assert quantizer is not None
    if not has_zero_point(quantizer):
        arguments["input"] = quantizer.again(values).node
        return
    # The layer's own padding would add zeros after the shift, where they no longer mean zero.
    values = _pad(graph, values, arguments["padding"])
    scale, zero_point = (
        part and graph.reshape(part, []) for part in (quantizer.scale(), quantizer.zero_point)
    )
    symmetric = make_symmetric(graph, values, scale, zero_point, quantizer.format)
    bias = torch.zeros(()) if arguments["bias"] is None else graph.value(arguments["bias"]).float()
    arguments.update(
        input=symmetric.values,
        bias=bias - graph.value(symmetric.excess) * sums_of_rows(weight),
        padding=[0] * len(arguments["padding"]),
    )


def _pad(graph: Graph, values: fx.Node, padding: list[int]) -> fx.Node:
    if not any(padding):
        return values
    sides = [amount for amount in reversed(padding) for _ in range(2)]
    return graph.call(aten.constant_pad_nd.default, values, sides, 0.0)


def turn_patches_into_rows(graph: Graph) -> list[fx.Node]:
    """Rewrite patch embeddings, whose stride is their size, and return the linear layers that replace them.

        conv(x, w, stride=w.shape[2:])  ->  linear(each patch of x as a row, w.flatten(1))

    A convolution of three channels has no low-precision kernel, and none reads a weight-only format. A matmul
    has both.
    """
    layers = []
    for node in graph.calls(aten.convolution.default):
        arguments = named_arguments(node)
        weight, quantizer = read_weight(graph, arguments["weight"]), Quantizer.of(graph, arguments["input"])
        if (
            weight is None
            or not _reads_patches(arguments)
            or (quantizer and not quantizer.format.is_per_tensor)
        ):
            continue
        has_kernel = quantizer and not limits.why_convolution_stays_float(weight.shape, weight.format.family)
        if has_kernel or (matrix := rearranged(weight, lambda tensor: tensor.flatten(1))) is None:
            continue
        with graph.before(node):
            batch, channels, height, width = graph.sizes(quantizer.input if quantizer else arguments["input"])
            rows, columns = height // weight.shape[2], width // weight.shape[3]
            cut = graph.reshape(
                arguments["input"], [batch, channels, rows, weight.shape[2], columns, weight.shape[3]]
            )
            patches = graph.reshape(
                graph.call(aten.permute.default, cut, [0, 2, 4, 1, 3, 5]),
                [batch, rows * columns, matrix.shape[1]],
            )
            layers.append(
                graph.call(aten.linear.default, patches, add_weight(graph, matrix), arguments["bias"])
            )
            # In this order, both steps cancel against a ViT's own flatten and transpose.
            planes = graph.call(aten.permute.default, layers[-1], [0, 2, 1])
            graph.replace(node, graph.reshape(planes, [batch, matrix.shape[0], rows, columns]))
    graph.remove_unused()
    return layers


def _reads_patches(arguments: Mapping[str, Any]) -> bool:
    sizes, window = (fake_of(arguments[name]).shape[2:] for name in ("input", "weight"))
    is_plain = not arguments["transposed"] and arguments["groups"] == 1 and not any(arguments["padding"])
    return (
        is_plain
        and len(window) == 2
        and set(arguments["dilation"]) == {1}
        and (list(arguments["stride"]) * 2)[:2] == list(window)
        and all(
            isinstance(size, int) and extent > 1 and size % extent == 0
            for size, extent in zip(sizes, window, strict=True)
        )
    )
