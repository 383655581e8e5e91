"""The graph edits that our observers make when ``convert_pt2e`` calls them."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torchao.quantization import quant_primitives  # noqa: F401  (registers the FP8 operators)

from trt_quant.formats import FP8, Format
from trt_quant.ir.graph import fake_of, named_arguments
from trt_quant.ir.operators import CONVOLUTIONS, aten, operator_of
from trt_quant.quantization.pt2e.placement import is_transposed

_FOLDED = "trt_quant_folded_batch_norms"


def replace_with_pair(
    model: fx.GraphModule, node: fx.Node, scale: Tensor, format: Format, axis: int | None
) -> None:
    """Replace an observer's call with a quantize and a dequantize."""
    graph, values, reader = model.graph, node.args[0], next(iter(node.users))
    dtype = fake_of(reader).dtype if isinstance(fake_of(reader), Tensor) else fake_of(values).dtype
    decomposed: Any = torch.ops.quantized_decomposed
    torchao: Any = torch.ops.torchao
    with graph.inserting_before(node):
        if format.element == FP8:
            # Not quantized_decomposed, which rounds to an integer on the way: 0.3 would become 0, not 0.3125.
            stored = _add_buffer(model, "scale", scale)
            quantize = torchao.quantize_affine_float8_non_decomposed.default
            dequantize = torchao.dequantize_affine_float8_non_decomposed.default
            codes = graph.call_function(quantize, (values, stored, torch.float8_e4m3fn))
            rounded = graph.call_function(dequantize, (codes, stored, dtype))
        else:
            shared: tuple[Any, ...] = (format.low, format.high, torch.int8)
            if axis is None:
                quantize, dequantize = decomposed.quantize_per_tensor, decomposed.dequantize_per_tensor
                shared = (float(scale), 0, *shared)
            else:
                quantize, dequantize = decomposed.quantize_per_channel, decomposed.dequantize_per_channel
                zero_point = _add_buffer(
                    model, "zero_point", torch.zeros_like(scale.flatten(), dtype=torch.int64)
                )
                shared = (_add_buffer(model, "scale", scale.flatten()), zero_point, axis, *shared)
            codes = graph.call_function(quantize.default, (values, *shared))
            result_type = {} if dtype == torch.float32 else {"out_dtype": dtype}
            rounded = graph.call_function(dequantize.default, (codes, *shared), result_type)
    for added in (codes, rounded):
        added.meta["nn_module_stack"] = reader.meta.get("nn_module_stack") or {}
    node.replace_all_uses_with(rounded)
    graph.erase_node(node)


def evaluate(model: fx.GraphModule, argument: Any) -> Any:
    """Compute an argument that does not depend on the model's inputs."""

    def value_of(node: fx.Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(model)
        function: Any = model.get_submodule(str(node.target)) if node.op == "call_module" else node.target
        return function(*evaluate(model, node.args), **evaluate(model, node.kwargs))

    with torch.no_grad():
        return map_arg(argument, value_of)


def fold_batch_norms(model: fx.GraphModule) -> None:
    """Fold each batch norm into the convolution before it, once for a model.

    With a scale for each output channel, folding changes the scales but not the codes.
    """
    if model.meta.get(_FOLDED):
        return
    model.meta[_FOLDED] = True
    for norm in model.graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        convolution = norm.args[0]
        if operator_of(convolution) in CONVOLUTIONS and len(convolution.users) == 1:
            _fold(model, convolution, norm)
    # Nothing reads these counters now, and they would change on every call.
    for node in model.graph.find_nodes(op="call_function", target=aten.add_.Tensor):
        if str(node.args[0].target).endswith("num_batches_tracked") and not node.users:
            model.graph.erase_node(node)


def _fold(model: fx.GraphModule, convolution: fx.Node, norm: fx.Node) -> None:
    convolution.target = getattr(convolution.target, "default", convolution.target)
    layer, statistics = named_arguments(convolution), named_arguments(norm)
    observer = layer["weight"] if layer["weight"].op == "call_module" else None
    parts = [
        observer.args[0] if observer else layer["weight"],
        layer["bias"],
        *(statistics[name] for name in ("running_mean", "running_var", "eps", "weight", "bias")),
    ]
    transposed = is_transposed(convolution)
    is_stored = all(part.op == "get_attr" for part in parts if isinstance(part, fx.Node))
    is_shared = observer is not None and len(observer.users) > 1
    if (
        not is_stored
        or is_shared
        or statistics["running_mean"] is None
        or (transposed and layer["groups"] > 1)
    ):
        return
    weight, bias = fuse_conv_bn_weights(*evaluate(model, [*parts, transposed]))
    with model.graph.inserting_before(observer or convolution):
        layer["bias"], folded = _add_buffer(model, "bias", bias), _add_buffer(model, "weight", weight)
    if observer:
        observer.update_arg(0, folded)
    convolution.args, convolution.kwargs = tuple({**layer, "weight": observer or folded}.values()), {}
    norm.replace_all_uses_with(convolution)
    model.graph.erase_node(norm)


def _add_buffer(model: fx.GraphModule, role: str, tensor: Tensor) -> fx.Node:
    names = (f"_trt_quant_{role}_{number}" for number in itertools.count(len(model._buffers)))
    name = next(name for name in names if not hasattr(model, name))
    model.register_buffer(name, tensor.detach())
    return model.graph.get_attr(name)
