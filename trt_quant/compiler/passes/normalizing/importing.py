"""Copies an exported program into a `Graph` that is flat, free of mutation and meant for inference."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.node import map_arg

from trt_quant.common.gpu import CPU
from trt_quant.common.quiet import warn
from trt_quant.common.text import first_line
from trt_quant.compiler.export.lora import STACK_PREFIX
from trt_quant.compiler.passes.normalizing.decompositions import decompositions
from trt_quant.compiler.passes.normalizing.devices import forget_devices
from trt_quant.compiler.passes.normalizing.mutations import (
    remove_plain_mutations,
    written_through_hidden_views,
)
from trt_quant.errors import ExportError, TrtQuantError
from trt_quant.ir.custom_ops import EXPERT_LINEAR
from trt_quant.ir.graph import Graph, fake_of, module_name, named_arguments, set_argument
from trt_quant.ir.marks import mark
from trt_quant.ir.operators import aten, kind_of
from trt_quant.ir.tracing import copy_attribute, splice, without_debugging_aids
from trt_quant.upstream.torch_patches import keyed_pytrees

_TRAINING_FLAGS = {
    aten.dropout.default: "train",
    aten.dropout_.default: "train",
    aten.feature_dropout.default: "train",
    aten.batch_norm.default: "training",
    aten.scaled_dot_product_attention.default: "dropout_p",
}
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def import_program(program: ExportedProgram) -> Graph:
    """Return the program's graph, with its weights as constants. The program itself is left as it is."""
    graph = _copy(program)
    _inline_regions(graph)
    forget_devices(graph)
    _leave_training_mode(graph)
    if any(_is_function_transform(node) or _is_region(node) for node in graph.calls()) or (
        not remove_plain_mutations(graph)
    ):
        # Retracing handles any mutation or transform, but takes longer than all the rest of lowering.
        graph = _copy(_functionalized(program))
        forget_devices(graph)
        _leave_training_mode(graph)
    graph.remove_unused()
    _check_operand_types(graph)
    return graph


def _functionalized(program: ExportedProgram) -> ExportedProgram:
    # torch would lose a write through such a view, unless the call is decomposed.
    hiding = written_through_hidden_views(program.graph)
    every = torch.export.default_decompositions() if hiding else {}
    try:
        with keyed_pytrees(), without_debugging_aids():
            return program.run_decompositions({one: every[one] for one in hiding if one in every})
    except Exception as error:
        raise ExportError(
            f"torch.export can't remove the model's in-place operators or its vmap: {first_line(error)}",
            remedy="Write the operator that it names without the in-place update, or by broadcasting.",
        ) from error


def _is_function_transform(node: fx.Node) -> bool:
    """Whether it belongs to a ``vmap`` or the like, as in transformers' masks, or wraps a Python function.

    Export records these as they were called. Inside a ``vmap``, each shape lacks the mapped axes.
    """
    library = getattr(node.target, "__module__", None) or ""
    return library.startswith("torch._functorch") or getattr(node.target, "__name__", "") == "flat_apply"


def _check_operand_types(graph: Graph) -> None:
    """Raise for a matmul or convolution of two types. Export lets one through, though it could not run."""
    for node in graph.calls():
        if kind_of(node.target) in ("matmul", "convolution") and node.target is not EXPERT_LINEAR:
            types = sorted(
                {str(fake.dtype) for fake in fake_of(node.all_input_nodes) if isinstance(fake, Tensor)}
            )
            if len(types) > 1:
                raise TrtQuantError(
                    f"it gets both {' and '.join(types)}",
                    where=module_name(node),
                    remedy="Give the inputs the model's type, or cast the model.",
                )


def _copy(program: ExportedProgram) -> Graph:
    placeholders = program.graph.find_nodes(op="placeholder")
    fake_mode = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    assert fake_mode is not None
    graph = Graph(fake_mode, CPU, decompositions())
    stored: dict[Any, Any] = {**program.state_dict, **program.constants}
    copies: dict[fx.Node, Any] = {}
    by_storage: dict[object, fx.Node] = {}
    state: dict[str | None, fx.Node] = {}
    inputs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    # An adapter's stacks come last, as in the signature.
    for node, spec in sorted(inputs, key=lambda pair: str(pair[1].target).startswith(STACK_PREFIX)):
        if spec.kind == InputKind.USER_INPUT or str(spec.target).startswith(STACK_PREFIX):
            copies[node] = graph.fx.node_copy(node)
        elif node.users:
            tensor = _plain_tensor(stored[spec.target], str(spec.target))
            tied = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            if tied not in by_storage:
                graph.spill.leave(tensor)
                by_storage[tied] = graph.constant(tensor)
            copies[node] = state[spec.target] = by_storage[tied]
    for node in program.graph.nodes:
        if node.op == "get_attr":
            copies[node] = copy_attribute(graph, program.graph_module, node)
        elif node.op == "call_function":
            copies[node] = graph.fx.node_copy(node, copies.__getitem__)
    specs = program.graph_signature.output_specs
    results = map_arg(program.graph.output_node().args[0], copies.__getitem__)
    graph.fx.output(tuple(r for r, s in zip(results, specs, strict=True) if s.kind == OutputKind.USER_OUTPUT))
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in specs):
        graph.remove_unused()
        for spec in specs:
            _check_mutation(spec, state)
    return graph


def _plain_tensor(tensor: Any, name: str) -> Tensor:
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        raise TrtQuantError(
            f"it is a {type(tensor).__name__}, which an engine can't hold",
            where=name,
            remedy="If a library quantized it, pass the module to compile(), not an exported program.",
        )
    if tensor.is_meta:
        raise TrtQuantError("it is on the meta device", where=name, remedy="Load the model's weights first.")
    return tensor


def _check_mutation(spec: Any, state: dict[str | None, fx.Node]) -> None:
    if spec.kind == OutputKind.USER_INPUT_MUTATION:
        warn(f"the model changes its input {spec.target!r} in place; the engine leaves it as it is.")
    elif spec.target in state and any(map(_reads_its_values, state[spec.target].users)):
        raise TrtQuantError(
            "the model changes it on every call, and an engine keeps no state",
            where=spec.target,
            remedy="If it belongs to an observer or a batch norm, freeze that. "
            "Otherwise pass it in and return its new value.",
        )


def _reads_its_values(user: fx.Node) -> bool:
    """A buffer that each call overwrites before it reads it, as LongRoPE's frequencies are, is no state."""
    return not (user.target is aten.copy.default and user.args[1].op != "get_attr")


def _inline_regions(graph: Graph) -> None:
    """Inline the regions that set the grad mode or turn autocast off. The latter ask for FP32."""
    while regions := [node for node in graph.calls() if _is_plain_region(node)]:
        for node in regions:
            if node.target.__name__ == "wrap_with_autocast":
                mark(node, in_fp32=True)
            body, *inputs = node.args[_REGIONS[node.target.__name__] :]
            with graph.before(node):
                results = splice(graph, graph.subgraphs[body.target], inputs)
            graph.replace(node, results)


def _is_region(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") in _REGIONS


def _is_plain_region(node: fx.Node) -> bool:
    return _is_region(node) and not (node.target.__name__ == "wrap_with_autocast" and node.args[2])


def _leave_training_mode(graph: Graph) -> None:
    """Remove dropout, and let batch norm use its running statistics."""
    for node in graph.calls(*_TRAINING_FLAGS):
        arguments = named_arguments(node)
        flag = _TRAINING_FLAGS[node.target]
        if arguments[flag] and arguments.get("running_mean", node) is not None and arguments.get("p") != 0:
            warn(f"{module_name(node)}: it was exported in training mode, and is compiled as in eval mode.")
            set_argument(node, flag, type(arguments[flag])(0))
        if "dropout" in str(node.target):
            graph.replace(node, node.args[0])
