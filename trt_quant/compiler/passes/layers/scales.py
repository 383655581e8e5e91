"""Rewrites zero points, per-channel scales and per-token scales to the symmetric per-tensor Q/DQ that fuses.

With quantized values ``q``, scale ``s`` and zero point ``z``, a layer computes ``W (q - z) s``. That equals
``W (q s) - z s sum(W)``, whose second term is a bias. A run-time or per-token ``s`` moves behind the layer.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from trt_quant.compiler.passes.layers.operands import LayerContext
from trt_quant.formats import FP8, PER_TENSOR, Format, PackedWeight, arithmetic
from trt_quant.ir.graph import Graph, fake_of, named_arguments
from trt_quant.ir.marks import add_probes, marks
from trt_quant.ir.operators import aten, operator_of
from trt_quant.ir.quantizer import Quantizer, add_quantizer
from trt_quant.ir.tracing import inline
from trt_quant.targets.quirks import Quirk

_LARGEST_SUM = 2.0**15
# Within these, FP16 holds each quantized value times the scale.
_SCALE_EXPONENTS = (-20, 7)

_REDUCTIONS = (aten.amax.default, aten.amin.default, aten.mean.dim)
_LAYER_NORM = aten.native_layer_norm.default


@dataclass(frozen=True)
class Symmetric:
    """A symmetric Q/DQ's result, with the corrections that make it equal the original quantizer's.

    The quantized activation is ``(values - excess) * scale``; a missing part changes nothing.
    """

    values: fx.Node
    excess: fx.Node | None = None
    scale: fx.Node | None = None


def has_zero_point(quantizer: Quantizer) -> bool:
    """Whether the quantizer has a zero point. Unsigned values get one when they are shifted to signed."""
    return quantizer.zero_point is not None or quantizer.format.high > quantizer.format.element.high


def needs_rewriting(quantizer: Quantizer, quirks: frozenset[Quirk]) -> bool:
    """Whether it has a zero point, several scales or a run-time scale, none of which a Q/DQ should have."""
    format = quantizer.format
    if format.is_microscaled:
        return False
    # ModelOpt's own operator goes to its converter with a run-time amax, where the builder takes that well.
    would_unpack = format.element == FP8 and Quirk.FOLDED_FP8 in quirks
    is_kept = quantizer.is_adopted and not would_unpack and Quirk.CONSTANT_SCALES not in quirks
    return has_zero_point(quantizer) or not format.is_per_tensor or (format.runtime and not is_kept)


def make_symmetric(
    graph: Graph,
    values: fx.Node,
    scale: Any,
    zero_point: Any,
    format: Format,
    dtype: torch.dtype | None = None,
) -> Symmetric:
    """Quantize the values with a signed, symmetric, per-tensor Q/DQ, and return what is left to correct.

    The result is FP32 unless `dtype` says otherwise, since a zero point's terms cancel, and 16 bits would not
    survive that.
    """
    signed = Format(format.element, PER_TENSOR)
    shift = max(format.high - format.element.high, 0) and -format.element.low
    is_static = graph.is_constant(scale) and graph.is_constant(zero_point) and format.is_per_tensor
    step = scale if is_static else None
    stepped = inline(graph, _signed_codes, values, scale, zero_point, format, shift, step)
    rounded = add_quantizer(graph, stepped, step or torch.ones(()), None, signed, dtype)
    excess = None
    if shift or zero_point is not None:
        excess = inline(graph, _excess, torch.zeros(()) if zero_point is None else zero_point, shift, step)
    return Symmetric(rounded, excess, None if is_static else scale)


def with_constant_global_scale(graph: Graph, values: fx.Node, quantizer: Quantizer) -> Symmetric:
    """Rewrite an NVFP4 quantizer whose global scale is computed at run time.

    NVFP4 fuses only with a constant global scale, so the values are brought to at most 1 first.
    """
    largest = quantizer.format.high * FP8.high
    normalised, amax = inline(graph, _normalised, values, quantizer.scale(), largest)
    rounded = add_quantizer(
        graph, normalised, torch.tensor(1 / largest), None, quantizer.format, quantizer.dtype
    )
    return Symmetric(rounded, scale=amax)


def _normalised(values: Tensor, global_scale: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    amax = (global_scale * float(largest)).reshape(1, 1)
    return values.float() / torch.where(amax == 0, 1.0, amax), amax


def sums_of_rows(weight: PackedWeight) -> Tensor:
    """Return the sum of each output channel's weights."""
    values = arithmetic.dequantize(
        weight.codes(), weight.scale, weight.global_scale, weight.offset, weight.format
    )
    return values.flatten(1).sum(1, dtype=torch.float64).float()


def _signed_codes(
    values: Tensor, scale: Tensor, zero_point: Tensor | None, format: Format, shift: int, step: Tensor | None
) -> Tensor:
    if format.element.is_integer:
        codes = arithmetic.to_codes(values, scale, zero_point, format)
    else:
        codes = values.float() / torch.where(scale == 0, 1.0, scale)
    codes = codes - float(shift) if shift else codes
    return codes if step is None else codes * step


def _excess(zero_point: Tensor, shift: int, step: Tensor | None) -> Tensor:
    centre = zero_point.float() - float(shift)
    return centre if step is None else centre * step


def with_one_scale(weight: PackedWeight, axis: int, input_step: float) -> tuple[PackedWeight, Tensor] | None:
    """Return the weight with one scale, and the factor for each channel along `axis`. None if that is unsafe.

    The layer's input has the weight's quantized type, and `input_step` is the scale of its dequantize.

        layer(x, q * s)  ->  layer(x, q * c) * (s / c)

    With one scale `c` the kernel writes the model's type, and not FP32. The multiply fuses into the pointwise
    kernel that follows anyway. `c` is a power of two, so it adds no rounding, and it is small enough for the
    largest possible sum to fit FP16.
    """
    terms, largest_code = math.prod(weight.shape) // weight.shape[axis], -weight.format.element.low
    if not 0 < input_step < math.inf:
        return None
    exponent = math.floor(math.log2(_LARGEST_SUM / (terms * largest_code**2 * input_step)))
    if exponent < _SCALE_EXPONENTS[0]:
        return None
    scale = torch.tensor(2.0 ** min(exponent, _SCALE_EXPONENTS[1]))
    format = weight.format.replace(block=PER_TENSOR)
    codes = PackedWeight(weight.payload, scale, None, None, weight.shape, format, weight.dtype)
    return codes, weight.scale.float().reshape(-1) / scale


def rescale(result: Tensor, factor: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Compute ``result * factor + bias`` in the factor's type, and cast it to `dtype`."""
    result = result.to(factor.dtype) * factor
    return (result if bias is None else result + bias.to(factor.dtype)).to(dtype)


def _narrowed(factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the factor in FP16 for an FP16 model, if all of it is in the normal range.

    Otherwise it stays FP32.
    """
    limits = torch.finfo(torch.float16)
    fits = dtype == torch.float16 and bool(
        ((factor >= limits.smallest_normal) & (factor <= limits.max)).all()
    )
    return factor.half() if fits else factor


def one_scale_for(
    context: LayerContext, quantizer: Quantizer, weight: PackedWeight, axis: int
) -> tuple[PackedWeight, Tensor] | None:
    """Apply `with_one_scale` to a layer that gains from it: 8-bit and symmetric, in a 16-bit model."""
    applies = Quirk.FP32_RESULT in context.toolchain.quirks and quantizer.dtype.itemsize == 2
    if not applies or quantizer.format.is_microscaled or has_zero_point(quantizer):
        return None
    if needs_rewriting(quantizer, context.toolchain.quirks):
        # The layer gets unscaled values. Their scale is still to come, so the factor stays in FP32.
        return with_one_scale(weight, axis, 1.0)
    if quantizer.format.runtime:
        return None
    found = with_one_scale(weight, axis, float(context.graph.value(quantizer.scale())))
    return found and (found[0], _narrowed(found[1], quantizer.dtype))


def norm_on_rows(graph: Graph, values: fx.Node) -> None:
    """If the values come from a norm, compute that on rows and reshape its result back.

        quantize(rows(y), rows(scale(y))), y = norm(x)  ->  quantize(y, scale(y)), y = norm(rows(x))

    At a reshape between two reductions, or between one and its use, the builder ends the kernel and writes
    the floats out. With the reshape first, the norm, the scale and the quantize are one kernel.
    """
    steps, inputs = _row_wise_calls(graph, values, None)
    is_norm = any(step.target in (aten.mean.dim, _LAYER_NORM) for step in steps)
    if not is_norm or len(inputs) != 1 or not _has_the_rows_of(next(iter(inputs)), values):
        return
    (origin,) = inputs
    with graph.before(steps[0]):
        leading = graph.sizes(origin)[:-1]
        copies = {origin: graph.reshape(origin, [-1, int(fake_of(origin).shape[-1])])}
    for step in steps:
        with graph.before(step):
            copies[step] = _again(graph, step, copies)
    read_elsewhere = {step for step in steps if not set(step.users) <= set(steps)}
    for step in steps:
        if step in read_elsewhere and step.target is not _LAYER_NORM:
            with graph.before(step):
                restored = graph.reshape(copies[step], [*leading, int(fake_of(step).shape[-1])])
            graph.replace(step, restored)
        else:
            add_probes(copies[step], *marks(step).probes)


def scale_on_rows(graph: Graph, parameter: fx.Node, values: fx.Node, rows: fx.Node) -> fx.Node | None:
    """Repeat on `rows` the calls from `values` to a scale or zero point; None if they need anything else."""
    steps, inputs = _row_wise_calls(graph, parameter, values)
    if inputs != {values}:
        return None
    copies = {values: rows}
    for step in steps:
        copies[step] = _again(graph, step, copies)
    return copies[parameter]


def _row_wise_calls(graph: Graph, last: fx.Node, first: fx.Node | None) -> tuple[list[fx.Node], set[fx.Node]]:
    """Return the calls that lead to `last` and treat each row alike, in order, and what they read."""
    steps: set[fx.Node] = set()
    inputs, pending = set(), [last]
    while pending:
        node = pending.pop()
        if node in steps or (graph.is_constant(node) and fake_of(node).dim() <= 1):
            continue
        # A residual's sum is written anyway, so the kernel may as well reshape there.
        is_residual = operator_of(node) == "add" and sum(not graph.is_constant(one) for one in node.args) > 1
        if node is first or is_residual or not _treats_rows_alike(node) or _is_past_a_norm(node, steps):
            inputs.add(node)
        else:
            steps.add(node)
            pending += node.all_input_nodes
    return sorted(steps), inputs


def _is_past_a_norm(node: fx.Node, steps: set[fx.Node]) -> bool:
    return any(user.target is _LAYER_NORM and user in steps for user in node.users)


def _treats_rows_alike(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return node.args[0].target is _LAYER_NORM and node.args[1] == 0
    if node.target is _LAYER_NORM:
        return len(node.args[1]) == 1 and all(user.args[1] == 0 for user in node.users)
    if node.target in _REDUCTIONS:
        arguments, rank = named_arguments(node), fake_of(node).dim()
        return bool(arguments["keepdim"]) and [axis % rank for axis in arguments["dim"] or ()] == [rank - 1]
    return node.target is aten._to_copy.default or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _has_the_rows_of(node: fx.Node, other: fx.Node) -> bool:
    shape = getattr(fake_of(node), "shape", None)
    return shape is not None and str(shape) == str(fake_of(other).shape)


def _again(graph: Graph, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
    args, kwargs = map_arg((node.args, node.kwargs), lambda argument: copies.get(argument, argument))
    if node.target in _REDUCTIONS:
        args, kwargs = (args[0], [1], True), {name: one for name, one in kwargs.items() if name == "dtype"}
    return graph.call(node.target, *args, **kwargs)
