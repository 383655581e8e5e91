"""Moves and reshapes activation quantizers to where TensorRT runs them fastest."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from trt_quant.compiler.passes.layers.storage import padding_to_blocks
from trt_quant.errors import TrtQuantError
from trt_quant.formats import FP8, PER_ROW, Format, arithmetic
from trt_quant.formats.ops import FAKE_QUANTIZE
from trt_quant.ir.graph import Graph, fake_of, module_name
from trt_quant.ir.marks import mark, marks
from trt_quant.ir.operators import aten
from trt_quant.ir.quantizer import Quantizer, add_quantizer, quantizers
from trt_quant.ir.tracing import inline
from trt_quant.targets import capabilities
from trt_quant.targets.toolchain import Toolchain


def sink_quantizers(graph: Graph) -> None:
    """Quantize to FP8 after a max pool and not before it, where the pair would cost a kernel of its own.

        max_pool(qdq(x))  ->  qdq(max_pool(x))

    Quantization is monotonic, so the result is the same. It then fuses with the next quantize, and
    disappears if that has the same scale.
    """
    for quantizer in quantizers(graph):
        format, (pool, *others) = quantizer.format, list(quantizer.node.users) or [quantizer.node]
        is_plain = format.is_per_tensor and not format.runtime and format.element == FP8
        if others or not is_plain or pool.target not in (aten.max_pool2d.default, aten.max_pool3d.default):
            continue
        if fake_of(quantizer.input).dtype != quantizer.dtype:
            continue
        with graph.before(pool):
            pooled = graph.call(pool.target, quantizer.input, *pool.args[1:], **pool.kwargs)
            readers = [Quantizer.of(graph, user) for user in pool.users]
            rounds_again = all(reader and reader.rounds_like(quantizer) for reader in readers)
            if rounds_again:
                # The model's value there is quantized, and ours no longer is.
                mark(pool, probes=())
            graph.replace(pool, pooled if rounds_again else quantizer.again(pooled).node)
    graph.remove_unused()


def shape_microscaled_activations(graph: Graph, toolchain: Toolchain) -> None:
    for quantizer in quantizers(graph):
        if not quantizer.format.is_microscaled:
            continue
        shape, extent = fake_of(quantizer.node).shape, quantizer.format.block[-1]
        if not isinstance(shape[-1], int):
            raise TrtQuantError(
                f"{quantizer.format.family.upper()} blocks run along a dimension whose size varies",
                where=module_name(quantizer.node),
                remedy="Fix that size, or disable this quantizer.",
            )
        with graph.before(quantizer.node):
            if capabilities.dynamic_quantize_obstacle(quantizer.format, toolchain):
                graph.replace(quantizer.node, _in_ordinary_layers(graph, quantizer))
            elif (padding := padding_to_blocks(shape[-1], extent)) or len(shape) != 2:
                graph.replace(quantizer.node, _on_a_matrix(graph, quantizer, padding))
    graph.remove_unused()


def _on_a_matrix(graph: Graph, quantizer: Quantizer, padding: int) -> Any:
    sizes = graph.sizes(quantizer.input)
    rows = graph.reshape(quantizer.input, [-1, sizes[-1]])
    if padding:
        rows = graph.call(aten.constant_pad_nd.default, rows, [0, padding], 0.0)
    rounded = quantizer.again(rows, emulated=marks(quantizer.node).emulated).node
    if padding:
        rounded = graph.call(aten.slice.Tensor, rounded, 1, 0, sizes[-1])
    return graph.reshape(rounded, sizes)


def _in_ordinary_layers(graph: Graph, quantizer: Quantizer) -> Any:
    format = quantizer.format
    blocks, scale = inline(graph, _blocks_and_scales, quantizer.input, quantizer.scale(), format)
    rounded = add_quantizer(graph, blocks, scale, None, Format(format.element, PER_ROW, runtime=True))
    return inline(graph, arithmetic.join_last_dimension, rounded, fake_of(quantizer.node).shape[-1])


def _blocks_and_scales(values: Tensor, global_scale: Tensor | None, format: Format) -> tuple[Tensor, Tensor]:
    blocks = arithmetic.split_last_dimension(values, format.block[-1])
    amax = blocks.abs().amax(-1, keepdim=True).float()
    if format.scale_type == "e8m0":
        return blocks, arithmetic.microscales(amax, None, format)
    step = amax.new_ones(()) if global_scale is None else global_scale
    return blocks, FAKE_QUANTIZE(amax / format.element.high, step, None, Format(FP8).encode())
