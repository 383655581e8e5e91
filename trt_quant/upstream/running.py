"""Hands plans to Torch-TensorRT's own runtime. Only setting an engine up needs a GPU."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.graph import _PyTreeCodeGen, _PyTreeInfo
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from trt_quant.errors import TrtQuantError
from trt_quant.runtime.engine import Engine
from trt_quant.runtime.program import Program, Reference
from trt_quant.runtime.signature import Signature, TensorSpec
from trt_quant.runtime.sizes import as_sympy
from trt_quant.upstream import torch_tensorrt
from trt_quant.upstream.settings import make_settings


def make_runtime(engine: Engine, device: torch.device) -> Any:
    """A ``TorchTensorRTModule`` that has not yet loaded its plan."""
    settings = make_settings({**engine._runtime_settings, "device": device, "lazy_engine_init": True})
    return torch_tensorrt.dynamo.runtime.TorchTensorRTModule(
        serialized_engine=engine.plan,
        input_binding_names=[spec.name for spec in engine.inputs],
        output_binding_names=[spec.name for spec in engine.outputs],
        name=engine.name,
        settings=settings,
        # torch_tensorrt.save traces through the engine with these.
        symbolic_shape_expressions={"inputs": _shapes(engine.inputs), "outputs": _shapes(engine.outputs)},
    )


def set_up(runtime: Any) -> None:
    runtime.setup_engine()
    # Or the next call would write over the tensors that this one returned.
    runtime.set_output_tensors_as_unowned(True)


def _shapes(specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
    return [
        {
            "name": spec.name,
            "dtype": spec.dtype,
            "shape_exprs": [
                size if symbol is None else as_sympy(symbol)
                for symbol, size in zip(spec.symbols, spec.min_shape, strict=True)
            ],
        }
        for spec in specs
    ]


def as_stock_module(
    program: Program, signature: Signature, device: torch.device, runtime_of: Callable[[Engine], nn.Module]
) -> fx.GraphModule:
    """The kind of module that ``torch_tensorrt.compile`` returns."""
    module = _as_graph(program, device, runtime_of)
    arguments = pytree.TreeSpec(tuple, None, list(signature.arguments.values()))
    call = pytree.TreeSpec(tuple, None, [arguments, pytree.tree_structure({})])
    names = _identifiers(signature.arguments)
    module.graph.set_codegen(_PyTreeCodeGen(_PyTreeInfo(names, call, signature.output_structure)))
    module.recompile()
    return module.eval()


def _as_graph(
    program: Program, device: torch.device, runtime_of: Callable[[Engine], nn.Module]
) -> fx.GraphModule:
    root, graph = nn.Module(), fx.Graph()
    nodes = {name: graph.placeholder(f"input_{index}_") for index, name in enumerate(program.inputs)}
    for index, (name, item) in enumerate(program.constants.items()):
        if isinstance(item, Tensor):
            root.register_buffer(f"constant_{index}", item.detach().to(device))
        else:
            root.add_module(f"constant_{index}", _as_graph(item, device, runtime_of))
        nodes[name] = graph.get_attr(f"constant_{index}")

    def resolve(item: Any) -> Any:
        if isinstance(item, Reference):
            return nodes[item.name]
        return device if isinstance(item, torch.device) else item

    for index, step in enumerate(program.steps):
        if isinstance(step, Engine):
            # Torch-TensorRT's tools know an engine by this name.
            root.add_module(f"_run_on_acc_{index}", runtime_of(step))
            result = graph.call_module(
                f"_run_on_acc_{index}", tuple(nodes[spec.name] for spec in step.inputs)
            )
            for position, spec in enumerate(step.outputs):
                is_alone = len(step.outputs) == 1
                nodes[spec.name] = (
                    result if is_alone else graph.call_function(operator.getitem, (result, position))
                )
        else:
            _identifiers(step.kwargs)
            args, kwargs = map_aggregate(step.args, resolve), map_aggregate(dict(step.kwargs), resolve)
            nodes[step.result] = graph.call_function(step.operator, args, dict(kwargs))
    graph.output(map_aggregate(program.outputs, resolve))
    return fx.GraphModule(root, graph)


def _identifiers(named: Mapping[str, Any]) -> list[str]:
    """FX writes these names into Python code, and they may come from a file."""
    for name in named:
        if not name.isidentifier():
            raise TrtQuantError(
                f"an argument is named {name!r:.80}, which a stock module can't take",
                remedy="Give the model's arguments names that are Python identifiers.",
            )
    return list(named)
