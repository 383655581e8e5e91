"""Decides which FP32 calls are computed in 16 bits.

Each layer is, and so is what follows from a layer. What precedes all layers is not, so masks, positions and
timesteps are exact until they meet an activation, and stay so if no layer follows. Nor is arithmetic whose
values may leave the type's range.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from trt_quant.common.quiet import warn
from trt_quant.compiler.convertibility.forms import TESTED_TYPES
from trt_quant.compiler.passes.layers.operands import is_movement
from trt_quant.compiler.precision import Autocast
from trt_quant.detection.borrowing import unwrap
from trt_quant.formats.ops import DEQUANTIZE
from trt_quant.ir.custom_ops import UPDATE_CACHE
from trt_quant.ir.dataflow import downstream_of
from trt_quant.ir.graph import Graph, clean_path, constant_of, fake_of, is_empty, module_path
from trt_quant.ir.marks import mark, marks
from trt_quant.ir.operators import ARITHMETIC, aten, kind_of, operator_of
from trt_quant.ir.quantizer import Quantizer, quantizers
from trt_quant.ir.weights import read_weight

BATCH_NORM = aten._native_batch_norm_legit_no_training.default

_NORMS = frozenset({"native_layer_norm", "native_group_norm"})
# Their results may be far larger or smaller than their operands.
_UNBOUNDED = frozenset({"pow", "exp", "expm1", "sinh", "cosh", "prod", "cumsum"})
# Their results are of a modest size, whatever the operands.
_BOUNDED = _NORMS | {"softmax", "sigmoid", "tanh", "erf", "sin", "cos", "log", "log1p"}
_MASKING = frozenset({"add", "sub", "where", "maximum", "clamp"})
_AFTER_MASKING = _MASKING | {"mul", "div", "amax", "reshape"}
# Their results may be closer to 0 or 1 than 16 bits resolve.
_PROBABILITIES = frozenset({"softmax", "sigmoid"})
_EXACT = frozenset({"abs", "amax", "amin", "max", "min"})
_SHORT_SUM = 16
# Below this multiple of the smallest normal number, a quantizer's steps are too fine for the type.
_SMALLEST_AMAX = 16


def mark_exclusions(graph: Graph, autocast: Autocast, model: object) -> None:
    """Mark the calls that the user keeps in FP32, and the modules that a transformers model does."""
    module = unwrap(model) if isinstance(model, nn.Module) else None
    own = {*(getattr(module, "_keep_in_fp32_modules_strict", None) or ())}
    if autocast.dtype == torch.float16:
        own.update(getattr(module, "_keep_in_fp32_modules", None) or ())
    unused = set(autocast.excluded_nodes)
    called = {str(node.target) for node in graph.calls()}
    if autocast.excluded_ops and called.isdisjoint(autocast.excluded_ops):
        warn("autocast_excluded_ops names no operator of the exported graph, such as torch.ops.aten.linear.")
    for node in graph.calls():
        paths = [clean_path(path) for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        names = (node.name, *paths, *(path.rpartition(".")[2] for path in paths))
        matching = {one for one in autocast.excluded_nodes if any(re.match(one, name) for name in names)}
        unused -= matching
        if any(f".{name}." in f".{module_path(node)}." for name in own):
            mark(node, in_fp32=True, unbounded=True)
        elif matching or str(node.target) in autocast.excluded_ops:
            mark(node, in_fp32=True)
    for pattern in sorted(unused):
        warn(f"autocast_excluded_nodes has {pattern!r}, which matches no module or node of the model.")


def is_layer(node: fx.Node) -> bool:
    return kind_of(node.target) not in (None, "quantizer")


def choose_calls(graph: Graph, dtype: torch.dtype, given: Iterable[fx.Node] = ()) -> set[fx.Node]:
    """Return the nodes to compute in `dtype`. The inputs in `given` arrive in it."""
    kept, unbounded = _kept_in_fp32(graph, dtype)
    narrow = set(given)
    follows = set(narrow)
    before_layers = _behind(filter(is_layer, graph.calls()), lambda node: True)
    for node in graph.calls():
        operands = node.all_input_nodes
        if not any(map(_is_fp32, (node, *operands))):
            continue
        is_seed = is_layer(node) or _is_quantized(graph, node)
        # An index that becomes a float needs all its bits.
        varying = [one for one in operands if not graph.is_constant(one) and not _is_index(one)]
        passes_through = node not in before_layers and not follows.issuperset(filter(_is_fp32, varying))
        if (is_seed and node not in kept) or not (passes_through or follows.isdisjoint(varying)):
            follows.add(node)
        if node.target is operator.getitem:
            is_narrow = operands[0] in narrow
        elif is_seed:
            is_narrow = node not in kept
        else:
            is_free = node not in kept and node not in unbounded and unbounded.isdisjoint(operands)
            is_narrow = is_free and node in follows and _has_narrow_form(node)
        if is_narrow:
            narrow.add(node)
    return narrow


def _has_narrow_form(node: fx.Node) -> bool:
    # A sampling grid needs more bits than it takes to count the pixels.
    is_known = node.target in TESTED_TYPES and node.target is not aten.grid_sampler_2d.default
    return is_known or node.target is UPDATE_CACHE


def _kept_in_fp32(graph: Graph, dtype: torch.dtype) -> tuple[set[fx.Node], set[fx.Node]]:
    """Return the calls that stay FP32, and those whose results may also be out of the type's range."""
    limits = torch.finfo(dtype)
    kept = {node for node in graph.calls() if marks(node).in_fp32} | _angles(graph) | _probabilities(graph)
    sources = {node for node in graph.calls() if marks(node).unbounded} | _masking(graph)
    for quantizer in quantizers(graph):
        kept |= _preparing(graph, quantizer)
        if not _fits(_amax(quantizer) / _SMALLEST_AMAX, limits.smallest_normal, limits.max / _SMALLEST_AMAX):
            # Calibration has seen these values, so the layers on both sides must hold them.
            sources |= _behind([quantizer.node], lambda node: True, until=is_layer)
            sources |= {node for node in _ahead(quantizer.node) if is_layer(node)}
    unbounded: set[fx.Node] = set()
    for node in graph.calls():
        if not _is_fp32(node):
            if _has_unfit_constant(graph, node, limits):
                kept.add(node)
        elif (
            node in sources
            or _grows(node)
            or _has_unfit_constant(graph, node, limits)
            or (not unbounded.isdisjoint(node.all_input_nodes) and not _is_bounded(graph, node, unbounded))
        ):
            unbounded.add(node)
    kept |= unbounded
    # A layer's quantizers and packed weights have the layer's type.
    operands = [one for node in kept if is_layer(node) for one in node.all_input_nodes]
    kept |= _behind(
        operands, lambda n: is_movement(n) or _is_quantized(graph, n), lambda n: not is_movement(n)
    )
    return kept, unbounded


def _is_bounded(graph: Graph, node: fx.Node, unbounded: set[fx.Node]) -> bool:
    """Whether the call brings such operands back to the size of an activation, as a norm's last step does."""
    name = operator_of(node)
    if name in _BOUNDED or is_layer(node) or _is_quantized(graph, node):
        return True
    if name == "div":
        return node.args[0] not in unbounded and not graph.is_constant(node.args[0])
    inverses = (one for one in node.all_input_nodes if one in unbounded)
    return name == "mul" and all(operator_of(n) == "div" and graph.is_constant(n.args[0]) for n in inverses)


def _grows(node: Any) -> bool:
    name = operator_of(node)
    if name == "sum" and not is_empty(fake_of(node)):
        terms = fake_of(node.args[0]).numel() // fake_of(node).numel() if fake_of(node).dim() else math.inf
        terms = getattr(getattr(terms, "node", None), "expr", terms)
        return not (getattr(terms, "is_number", True) and terms <= _SHORT_SUM)
    return (name in _UNBOUNDED or (name == "mul" and node.args[0] is node.args[1])) and not _saturates(node)


def _saturates(power: Any) -> bool:
    """Whether the call is a power that only a tanh reads, as in GELU. That gives 1 for infinity too."""
    node = power
    while len(node.users) == 1:
        (node,) = node.users
        is_scaled = operator_of(node) == "mul" and bool(constant_of(node.args[1]))
        if not is_scaled and operator_of(node) != "add":
            return operator_of(power) == "pow" and operator_of(node) == "tanh"
    return False


def _has_unfit_constant(graph: Graph, node: fx.Node, limits: torch.finfo) -> bool:
    """Whether a constant would overflow, or would underflow where it is a factor or an epsilon."""
    name = operator_of(node)
    if (
        node.target is BATCH_NORM
        or _is_quantized(graph, node)
        or name in _NORMS
        or kind_of(node.target) == "attention"
    ):
        return False
    is_arithmetic = name in ARITHMETIC | {"clamp", "eq", "ne", "lt", "le", "gt", "ge"}
    for item in pytree.tree_leaves((node.args, dict(node.kwargs))):
        if type(item) is float or (type(item) is int and is_arithmetic and _is_fp32(node.args[0])):
            largest, must_be_normal = abs(item) if math.isfinite(item) else 0, True
        elif isinstance(item, fx.Node) and _is_fp32(item):
            largest, fake = _largest(graph, item), fake_of(item)
            is_weight = is_layer(node) and fake.dim() > 1
            must_be_normal = largest > 0 and (is_weight or name in ("mul", "div") or fake.dim() == 0)
        else:
            continue
        if not _fits(largest, limits.smallest_normal if must_be_normal else 0, limits.max):
            return True
    return False


def _fits(size: float, least: float, most: float) -> bool:
    return size == 0 or least <= size <= most


def _largest(graph: Graph, node: Any) -> float:
    """Return the largest finite magnitude of a constant or a packed weight, and 0 for any other value."""
    while is_movement(node):
        node = node.args[0]
    if (weight := read_weight(graph, node)) is not None:
        scale = weight.scale.float().abs().max() * (1 if weight.global_scale is None else weight.global_scale)
        return float(scale) * weight.format.element.high
    values = graph.value(node) if graph.is_constant(node) else None
    if values is None or values.layout != torch.strided or not values.numel():
        return 0.0
    if not math.isfinite(largest := float(torch.stack(values.aminmax()).abs().max())):
        largest = float(values.nan_to_num(0, 0, 0).abs().max())
    return largest


def _amax(quantizer: Quantizer) -> float:
    """Return the largest value that a calibrated quantizer gives, and 0 for a dynamic one."""
    scale = quantizer.node.args[1]
    if scale is None or quantizer.format.is_microscaled:
        return 0.0
    return _largest(quantizer.graph, scale) * (1 if quantizer.is_adopted else quantizer.format.high)


def _angles(graph: Graph) -> set[fx.Node]:
    """Return the first layers that compute angles, as a rotary embedding's outer product does."""
    later = downstream_of(user for node in graph.calls() if is_layer(node) for user in node.users)
    found = _behind(graph.calls(aten.sin.default, aten.cos.default), lambda node: True, until=is_layer)
    return {node for node in found - later if kind_of(node.target) in ("matmul", "embedding")}


def _masking(graph: Graph) -> set[fx.Node]:
    """Return the calls that mask a softmax's input, or a written-out one's. A fill value may be any."""
    exponents = (node.args[0] for node in graph.calls(aten._softmax.default, aten.exp.default))
    calls = _behind(exponents, lambda node: operator_of(node) in _AFTER_MASKING)
    return {node for node in calls if operator_of(node) in _MASKING}


def _probabilities(graph: Graph) -> set[fx.Node]:
    """Return the calls from each probability to its logarithm."""

    def is_probability(node: fx.Node) -> bool:
        return operator_of(node) in _PROBABILITIES

    found: set[fx.Node] = set()
    for node in graph.calls(aten.log.default, aten.log1p.default):
        calls = _behind([node], lambda one: not is_layer(one), until=is_probability)
        found |= calls & downstream_of(filter(is_probability, calls))
    return found


def _preparing(graph: Graph, quantizer: Quantizer) -> set[fx.Node]:
    """Return the calls that smooth a quantizer's input or compute its scale. They decide how values round."""
    steps, values = set(), quantizer.input
    while not marks(values).probes and (is_movement(values) or operator_of(values) in ARITHMETIC):
        varying = [n for n in values.all_input_nodes if _is_fp32(n) and not graph.is_constant(n)]
        if len(varying) != 1:
            break
        steps.add(values)
        values = varying[0]
    is_smoothed = any(operator_of(step) in ARITHMETIC for step in steps)
    ends = {values, *steps}
    scales = _behind(
        quantizer.node.all_input_nodes[1:], lambda n: n not in ends and _is_fp32(n) and not is_layer(n)
    )
    inexact = {node for node in scales if operator_of(node) not in _EXACT and not is_movement(node)}
    # A weight that is quantized a second time would be rounded in between.
    weights = {values} if values.target is DEQUANTIZE else set()
    return inexact | weights | (steps if is_smoothed else set())


def _behind(
    starts: Iterable[fx.Node],
    takes: Callable[[fx.Node], bool],
    until: Callable[[fx.Node], bool] = lambda node: False,
) -> set[fx.Node]:
    """Return the calls that lead to `starts`, while `takes` holds and up to those for which `until` does."""
    found, pending = set(), list(starts)
    while pending:
        node = pending.pop()
        if node not in found and node.op == "call_function" and takes(node):
            found.add(node)
            pending += [] if until(node) else filter(_is_fp32, node.all_input_nodes)
    return found


def _ahead(node: fx.Node) -> list[fx.Node]:
    return [one for user in node.users for one in (_ahead(user) if is_movement(user) else [user])]


def _is_quantized(graph: Graph, node: fx.Node) -> bool:
    return node.target is DEQUANTIZE or Quantizer.of(graph, node) is not None


def _is_index(node: fx.Node) -> bool:
    return getattr(fake_of(node), "dtype", None) in (torch.int32, torch.int64)


def _is_fp32(node: Any) -> bool:
    fakes = pytree.tree_leaves(fake_of(node))
    return any(isinstance(fake, Tensor) and fake.dtype == torch.float32 for fake in fakes)
