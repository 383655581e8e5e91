"""Makes lowering independent of the devices that the model was exported on."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from trt_quant.common.gpu import CPU
from trt_quant.compiler.convertibility import why_not_convertible
from trt_quant.ir.custom_ops import TRANSFER
from trt_quant.ir.graph import Graph, fake_of

_ON_THE_HOST = "trt_quant_on_the_host"
# Their operators run on any device.
_PORTABLE_LIBRARIES = ("aten", "prims", "trt_quant", "tensorrt", "torchao", "quantized_decomposed")


def forget_devices(graph: Graph) -> None:
    """Put every value on the CPU, so that no decomposition picks a kernel that only CUDA has.

    arange(8, device="cuda:0")  ->  arange(8, device="cpu")
    """

    def on_cpu(item: Any) -> Any:
        if isinstance(item, Tensor) and item.is_cuda:
            # A view, because `gather_strided_views` reads its strides and its storage.
            item = item.detach()
            item.fake_device = CPU
        return CPU if isinstance(item, torch.device) and item.type == "cuda" else item

    if any(tensor.is_cuda for node in graph.fx.nodes for tensor in _tensors(node)):
        for node in filter(_is_foreign, graph.calls()):
            node.meta[_ON_THE_HOST] = all(tensor.is_cpu for tensor in _tensors(*node.all_input_nodes))
        with graph.fake_mode, graph.shape_env.suppress_guards():
            for node in graph.fx.nodes:
                node.args, node.kwargs = map_aggregate((node.args, node.kwargs), on_cpu)
                node.meta["val"] = pytree.tree_map(on_cpu, fake_of(node))


def keep_host_calls_on_the_host(graph: Graph, settings: Any) -> None:
    """Copy the operands of a custom operator to the CPU, if the model did or it has no CUDA kernel.

    custom(x)  ->  transfer(custom(transfer(x, None)), device)
    """

    def to_host(node: fx.Node) -> fx.Node:
        is_tensor = isinstance(fake_of(node), Tensor)
        return graph.add(TRANSFER, (node, None), {}, fake_of(node)) if is_tensor else node

    for node in filter(_is_foreign, graph.calls()):
        has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key(node.target.name(), "CUDA")
        if (has_kernel and not node.meta.get(_ON_THE_HOST)) or not why_not_convertible(node, settings):
            continue
        with graph.before(node):
            node.args, node.kwargs = map_arg((node.args, node.kwargs), to_host)
        for result in (node, *(user for user in node.users if user.target is operator.getitem)):
            if isinstance(fake_of(result), Tensor):
                for user in list(result.users):
                    with graph.before(user):
                        user.replace_input_with(
                            result, graph.add(TRANSFER, (result, CPU), {}, fake_of(result))
                        )


def _is_foreign(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.namespace not in _PORTABLE_LIBRARIES


def _tensors(*nodes: fx.Node) -> list[Tensor]:
    return [fake for fake in pytree.tree_leaves(fake_of(nodes)) if isinstance(fake, Tensor)]
