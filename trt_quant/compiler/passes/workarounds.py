"""Passes that each avoid a bug of one builder. `targets.quirks` says which builders need each."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trt_quant.formats import FP8
from trt_quant.ir.graph import Graph, always, fake_of, named_arguments
from trt_quant.ir.marks import mark, marks
from trt_quant.ir.operators import LOWERED_MATMULS, MOVES, SPLITS, aten, kind_of, operator_of
from trt_quant.ir.quantizer import Quantizer, quantizers

_BEFORE_THE_CUT = ("reshape", "to_copy", "mul", "neg", "slice")


def separate_fp8_quantizers(graph: Graph) -> None:
    """Keep the builder from fusing an FP8 quantizer into the float attention before it.

    quantize(reshape(attention))  ->  quantize(max(reshape(attention), lowest))
    """
    for quantizer in quantizers(graph):
        if quantizer.format.element == FP8 and _reads_float_attention(quantizer):
            lowest = torch.finfo(fake_of(quantizer.input).dtype).min
            with graph.before(quantizer.node):
                quantizer.node.update_arg(0, graph.call(aten.clamp.default, quantizer.input, lowest))


def _reads_float_attention(quantizer: Quantizer) -> bool:
    node: Any = quantizer.input
    while operator_of(node) in MOVES:
        node = node.args[0]
    decision = marks(node).decision
    return node.target is aten.scaled_dot_product_attention.default and not (decision and decision.softmax)


def transpose_heads_apart(graph: Graph) -> None:
    """Split batch and heads before the transpose of ``nn.MultiheadAttention``, and join them after it.

    permute(reshape(x, [s, b * h, d]), [1, 0, 2])
      ->  reshape(permute(reshape(x, [s, b, h, d]), [1, 2, 0, 3]), [b * h, s, d])
    """
    for node in graph.calls(aten.permute.default):
        joined, order = node.args
        is_split = list(order) in ([1, 0, 2], [1, 2, 0]) and joined.target is aten.reshape.default
        if not (is_split and fake_of(node).element_size() == 2 and _reaches_a_matmul(node)):
            continue
        source = joined.args[0]
        width, size = (fake_of(one).shape[-1] for one in (source, joined))
        if not (isinstance(width, int) and isinstance(size, int) and width > size and width % size == 0):
            continue
        heads = width // size
        if always(fake_of(joined).shape[1] % heads == 0):
            with graph.before(node):
                length = graph.sizes(joined)[0]
                apart = graph.reshape(source, [length, -1, heads, size])
                moved = graph.reshape(
                    graph.call(aten.permute.default, apart, [1, 2, 0, 3]), [-1, length, size]
                )
                graph.replace(
                    node, moved if order[1] == 0 else graph.call(aten.permute.default, moved, [0, 2, 1])
                )
    graph.remove_unused()


def _reaches_a_matmul(node: fx.Node) -> bool:
    return any(
        user.target in LOWERED_MATMULS
        or (operator_of(user) in ("mul", "permute") and _reaches_a_matmul(user))
        for user in node.users
    )


def join_heads_without_the_batch(graph: Graph) -> None:
    """Drop a batch of 1 before attention heads are joined into a matrix.

    RTX 1.6's builder crashes where 16-bit attention, written as matmuls, goes from 1 batch to 2D.
    """
    for node in graph.calls(aten.permute.default):
        heads: Any = node.args[0]
        fake = fake_of(heads)
        is_attention = heads.target is aten.matmul.default and node.args[1] == [0, 2, 1, 3]
        if is_attention and fake.element_size() == 2 and statically_known_true(fake.shape[0] == 1):
            for user in list(node.users):
                if user.target is aten.reshape.default and fake_of(user).dim() == 2:
                    with graph.before(user):
                        alone = graph.call(aten.squeeze.dim, heads, 0)
                        user.update_arg(0, graph.call(aten.permute.default, alone, [1, 0, 2]))
    graph.remove_unused()


def reshape_single_heads(graph: Graph) -> None:
    """Rewrite a ``permute`` that moves only dimensions of size 1, as with a single head, to a ``reshape``."""
    for node in graph.calls(aten.permute.default):
        values, order = node.args
        shape = fake_of(values).shape
        moved = [axis % len(shape) for axis in order if not statically_known_true(shape[axis] == 1)]
        if len(shape) > 3 and moved == sorted(moved) and len(moved) < len(shape):
            with graph.before(node):
                sizes = graph.sizes(values)
                graph.replace(node, graph.reshape(values, [sizes[axis] for axis in order]))


def slice_along_heads(graph: Graph) -> None:
    """Slice a fused QKV projection along an axis of heads.

        y[..., a:b].reshape(..., h, d)  ->  y.reshape(..., H, d)[..., a // d : b // d, :]

    On the plain slices the builder fails with "logical memory size should be equal to non-opaque payload
    size".
    """
    cuts: dict[fx.Node, list[tuple[fx.Node, int]]] = defaultdict(list)
    for node in graph.calls():
        if node.target is aten.slice.Tensor or operator_of(node) in SPLITS:
            whole = named_arguments(node)["self"]
            if _cuts_a_projection(node):
                cuts[whole] += _parts_with_starts(node)
    # The last first, since a slice of a slice is replaced with its parent.
    for whole, parts in reversed(cuts.items()):
        if size := _head_size(whole, parts):
            with graph.before(min(part for part, _ in parts)):
                sizes = graph.sizes(whole)
                heads = graph.reshape(whole, [*sizes[:-1], sizes[-1] // size, size])
            for part, start in parts:
                width = fake_of(part).shape[-1]
                with graph.before(part):
                    own = graph.call(
                        aten.slice.Tensor, heads, len(sizes) - 1, start // size, (start + width) // size
                    )
                    graph.replace(part, graph.reshape(own, [*sizes[:-1], width]))
    graph.remove_unused()


def _cuts_a_projection(node: fx.Node) -> bool:
    arguments = named_arguments(node)
    origin, shape = arguments["self"], fake_of(arguments["self"]).shape
    if (
        arguments["dim"] % len(shape) != len(shape) - 1
        or not isinstance(shape[-1], int)
        or len(node.all_input_nodes) > 1
    ):
        return False
    while operator_of(origin) in _BEFORE_THE_CUT and isinstance(origin.args[0], fx.Node):
        origin = origin.args[0]
    return origin.target is aten.add.Tensor or kind_of(origin.target) == "matmul"


def _parts_with_starts(node: fx.Node) -> list[tuple[fx.Node, int]]:
    if node.target is aten.slice.Tensor:
        whole, _, start, end, step = named_arguments(node).values()
        return [(node, range(fake_of(whole).shape[-1])[start:end].start)] if step == 1 else []
    starts = list(itertools.accumulate((part.shape[-1] for part in fake_of(node)), initial=0))
    return [(user, starts[user.args[1]]) for user in node.users]


def _head_size(whole: fx.Node, parts: Sequence[tuple[fx.Node, int]]) -> int | None:
    """Return the size that the parts' reshapes end in, or else a part's own.

    None if the cuts don't fit one.
    """
    reshapes = (user for part, _ in parts for user in part.users if user.target is aten.reshape.default)
    lasts = {size for user in reshapes for size in fake_of(user).shape[-1:] if isinstance(size, int)}
    widths, total = [fake_of(part).shape[-1] for part, _ in parts], fake_of(whole).shape[-1]
    if not lasts or not all(0 < width < total for width in widths):
        return None
    size = math.gcd(total, *lasts, *widths, *(start for _, start in parts))
    return size if size in lasts or set(widths) == {size} else None


def upcast_deconvolutions(graph: Graph) -> None:
    """Rewrite ``deconv(x, w, b)`` to ``deconv(x.float(), w.float(), b.float()).bfloat16()``."""
    for node in graph.calls(aten.convolution.default):
        arguments, decision = named_arguments(node), marks(node).decision
        is_native = decision is not None and decision.mode == "native"
        if arguments["transposed"] and fake_of(node).dtype == torch.bfloat16 and not is_native:
            with graph.before(node):
                for name in ("input", "weight", "bias"):
                    arguments[name] = arguments[name] and graph.cast(arguments[name], torch.float32)
                layer = mark(graph.call(node.target, *arguments.values()), decisions=marks(node).decisions)
                graph.replace(node, graph.cast(layer, torch.bfloat16))
