"""Runs ``torch.export``, with the model prepared as the library that quantized it requires."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental import _config as fx_config
from torch.utils import _pytree as pytree

from trt_quant.common.quiet import warn
from trt_quant.common.text import abridged
from trt_quant.compiler.export.examples import (
    Examples,
    bound_sizes,
    positional_names,
    tie_masks,
    tie_shared_dims,
)
from trt_quant.compiler.export.fixed_sizes import FixedSizes
from trt_quant.compiler.export.lora import LoraBranches
from trt_quant.compiler.export.module_paths import apply_tracked_paths, tracking_paths
from trt_quant.compiler.export.recurrences import IN_A_STEP, UNROLLED
from trt_quant.compiler.export.shapes import SymbolRanges
from trt_quant.compiler.export.symbolic_sizes import keeping_sizes_symbolic
from trt_quant.detection.borrowing import borrowed, unwrap
from trt_quant.detection.offloading import not_loaded
from trt_quant.detection.source import Source
from trt_quant.errors import ExportError, TrtQuantError
from trt_quant.formats.attach import PACKED_SUFFIX
from trt_quant.formats.weight import PackedWeight
from trt_quant.ir.graph import fake_of
from trt_quant.ir.operators import MOVES, aten, operator_of
from trt_quant.ir.tracing import without_debugging_aids
from trt_quant.signature.inputs import Input
from trt_quant.signature.shapes import ShapeRange
from trt_quant.signature.signature import FixedValue, Signature, TensorSpec, user_inputs
from trt_quant.upstream.torch_patches import keyed_pytrees
from trt_quant.upstream.transformers_patches import kernels_from, kernels_of, padding_without_branches

_KEEP_EVERY_VALUE = (MOVES | {"to"}) - {"slice", "select", "getitem"}


@dataclass(frozen=True)
class Exported:
    """An exported model. `profiles` has the size ranges of each optimization profile, prefill's first."""

    program: ExportedProgram
    signature: Signature
    ranges: SymbolRanges
    model: nn.Module | ExportedProgram
    profiles: tuple[SymbolRanges, ...]


def export(
    model: nn.Module | ExportedProgram,
    examples: Examples,
    sources: Sequence[Source],
    lora: LoraBranches | None = None,
) -> Exported:
    """Export the model, or take an exported program as it is, and derive its signature and size ranges.

    With `lora`, the signature's last inputs are the adapter's stacks, which are no arguments of the model.
    """
    for source in sources:
        source.check(model.graph_module if isinstance(model, ExportedProgram) else model)
    if isinstance(model, ExportedProgram) and examples.dynamic_shapes is None:
        program = model
        names = model.module_call_graph[0].signature
        positional = tuple(getattr(names, "forward_arg_names", None) or ())
        positional += tuple(f"args_{index}" for index in range(len(examples.args) - len(positional)))
        examples = _in_order_of(program, examples, positional)
    else:
        module = model.module(check_guards=False) if isinstance(model, ExportedProgram) else model
        positional = positional_names(unwrap(module), examples)
        program = _export_module(module, examples, positional, sources, lora)
    placeholders = user_inputs(program)
    fakes = [node.meta.get("val") for node in placeholders]
    ranges = SymbolRanges([node.name for node in placeholders], fakes, examples, program.range_constraints)
    inputs: list[TensorSpec | FixedValue] = []
    for node, fake in zip(placeholders, fakes, strict=True):
        if isinstance(fake, torch.SymInt):
            raise TrtQuantError(
                "an integer argument can't vary", where=f"input {node.name!r}", remedy="Pass it as a tensor."
            )
        inputs.append(
            ranges.spec(node.name, fake) if isinstance(fake, Tensor) else FixedValue(node.name, fake)
        )
    inputs += [ranges.spec(name, stack) for name, stack in lora.stacks.items()] if lora else []
    given = {**dict(zip(positional, examples.args, strict=False)), **examples.kwargs}
    arguments = {name: pytree.tree_structure(value) for name, value in given.items()}
    signature = Signature(positional, arguments, tuple(inputs), program.call_spec.out_spec)
    signature = dataclasses.replace(signature, table_rows=table_rows(program))
    if program is model:
        signature.flatten(examples.args, examples.kwargs)
    exported = Exported(program, signature, ranges, model, (ranges,))
    return _with_declared_profiles(exported, examples.specs)


def _with_declared_profiles(exported: Exported, specs: Sequence[Input | None]) -> Exported:
    """Return it with the profiles of its `Input`s. One that declares none has its range in each."""
    fakes = {node.name: fake_of(node) for node in user_inputs(exported.program)}
    declared = {
        name: spec.profiles for name, spec in zip(fakes, specs, strict=True) if spec and spec.profiles
    }
    counts = {name: len(ranges) for name, ranges in declared.items()}
    if len(set(counts.values())) > 1:
        raise TrtQuantError(
            f"the inputs have different numbers of profiles ({counts})",
            remedy="Give each Input the same number, or none.",
        )
    profiles = tuple(
        exported.ranges.within((name, fakes[name], declared[name][index]) for name in declared)
        for index in range(max(counts.values(), default=0))
    )
    varying = [spec.name for spec in exported.signature.tensor_specs if spec.dynamic_axes]
    if len(profiles) < 2 or not varying:
        return exported
    shapes = tuple(
        {name: ShapeRange.of(one.spec(name, fakes[name]).dimensions) for name in varying} for one in profiles
    )
    signature = dataclasses.replace(exported.signature, profiles=shapes)
    return dataclasses.replace(exported, signature=signature, profiles=profiles)


def with_decode_profile(exported: Exported, names: Sequence[str]) -> Exported:
    """Return it with two profiles: prefill, and decode, where the last axis of the named inputs is 1."""
    fakes = {node.name: fake_of(node) for node in user_inputs(exported.program)}
    sizes = [fakes[name].shape[-1] for name in names]
    profiles = exported.ranges.tuned_for_most(sizes[0]), exported.ranges.fixed_at_one(sizes)
    return dataclasses.replace(exported, profiles=profiles)


def with_profiles_apart(exported: Exported, tokens: torch.SymInt) -> Exported:
    """Return it with profiles that share no shape: decoding takes every step of one token, and prefill none.

    Only then does the builder drop from each profile the form that is meant for the other.
    """
    profiles = exported.profiles[0].from_two(tokens), exported.ranges.fixed_at_one([tokens])
    return dataclasses.replace(exported, profiles=profiles)


def _in_order_of(program: ExportedProgram, examples: Examples, positional: tuple[str, ...]) -> Examples:
    """Rearrange the examples into the positional and keyword arguments that the program was exported with."""
    expected_args, expected_kwargs = program.call_spec.in_spec.children()
    names = [*positional[: expected_args.num_children], *expected_kwargs.context]
    given = {**dict(zip(positional, examples.args, strict=False)), **examples.kwargs}
    if sorted(given) == sorted(names):
        args = tuple(given[name] for name in names[: expected_args.num_children])
        kwargs = {name: given[name] for name in expected_kwargs.context}
        ordered = Examples(args, kwargs, [None] * len(examples.specs), None)
        if pytree.tree_structure((args, kwargs)) == program.call_spec.in_spec:
            return ordered
    raise TrtQuantError(
        f"the program was exported with the arguments ({', '.join(names)}), and the inputs do not fit them",
        remedy="Pass inputs like those that it was exported with, or none.",
    )


def _export_module(
    model: nn.Module,
    examples: Examples,
    positional: Sequence[str],
    sources: Sequence[Source],
    lora: LoraBranches | None,
) -> ExportedProgram:
    if unwrap(model).training and not isinstance(unwrap(model), fx.GraphModule):
        warn("the model is in training mode, and is compiled as in eval mode. Call model.eval() first.")
    _refuse_hooks_on_a_graph(unwrap(model))
    with borrowed(model) as module, contextlib.ExitStack() as contexts, torch.no_grad():
        for source in sources:
            contexts.enter_context(source.exporting(module))
        contexts.enter_context(without_debugging_aids())
        if lora is not None:
            lora.attach(module)
        _warn_of_nan_weights(module)
        tie_masks(module, examples, positional)
        tie_shared_dims(module, examples, positional)
        contexts.enter_context(tracking_paths(module))
        contexts.enter_context(padding_without_branches(module))
        if kernels_of(module, IN_A_STEP):
            contexts.enter_context(kernels_from(module, UNROLLED))
            bound_sizes(module, examples, positional)
        contexts.enter_context(keyed_pytrees())
        if examples.dynamic_shapes is not None:
            contexts.enter_context(keeping_sizes_symbolic(module))
        fixed_sizes = FixedSizes(module, examples, positional, contexts)
        try:
            program = _trace(module, examples)
        except TrtQuantError:
            raise
        except Exception as error:
            if fixed_sizes.error is not None and (
                fixed_sizes.must_vary or "Constraints violated" in str(error)
            ):
                raise fixed_sizes.error from error
            empty = [name for name, parameter in module.named_parameters() if parameter.is_meta]
            if empty and "meta" in str(error):
                raise not_loaded(empty[0]) from error
            raise ExportError(
                f"torch.export failed: {type(error).__name__}: {str(error).strip()[:2000]}",
                where=type(module).__name__,
                remedy="Check that the model runs on these inputs, and that torch.export.export takes it.",
            ) from error
    apply_tracked_paths(program)
    return program


def _refuse_hooks_on_a_graph(model: nn.Module) -> None:
    """Export interprets a ``GraphModule`` instead of calling it, which would skip the user's hooks."""
    hooks = (*model._forward_pre_hooks.values(), *model._forward_hooks.values())
    is_users = (not str(getattr(hook, "__module__", "")).startswith("torch.") for hook in hooks)
    if isinstance(model, fx.GraphModule) and any(is_users):
        raise TrtQuantError(
            "it is a graph with a forward hook, which torch.export would skip",
            where=type(model).__name__,
            remedy="Remove the hook, or wrap the graph in a module that calls it.",
        )


def _warn_of_nan_weights(model: nn.Module) -> None:
    """Warn of FP8 weights that hold NaN. torchao stores it for a row of zeros, whose scale is zero."""
    packed = {path: m for path, m in model.named_modules() if isinstance(m, PackedWeight)}
    if broken := [path.removesuffix(PACKED_SUFFIX) for path, weight in packed.items() if weight.holds_nan()]:
        warn(
            f"{abridged(broken)}: its FP8 codes hold NaN, so the model and the engine both return NaN where "
            "they are used. torchao does this to a row of zeros: quantize that layer per tensor, or to INT8."
        )


def _trace(module: nn.Module, examples: Examples) -> ExportedProgram:
    def attempt() -> ExportedProgram:
        return torch.export.export(
            module, examples.args, examples.kwargs, dynamic_shapes=examples.dynamic_shapes
        )

    try:
        return attempt()
    except TrtQuantError:
        raise
    except Exception:
        has_unit_size = any(isinstance(leaf, Tensor) and 1 in leaf.shape for leaf in examples.leaves)
        if examples.dynamic_shapes is None or not has_unit_size:
            raise
    # By default export specializes an example's size of 1, even if it is marked dynamic.
    with fx_config.patch(backed_size_oblivious=True):
        return attempt()


def table_rows(program: ExportedProgram) -> dict[str, int]:
    """Return, for each input whose values all index a table, the rows of the smallest such table."""
    inputs, rows = user_inputs(program), dict[str, int]()
    for node in program.graph.find_nodes(op="call_function", target=aten.embedding.default):
        indices: Any = node.args[1]
        while operator_of(indices) in _KEEP_EVERY_VALUE:
            indices = indices.args[0]
        count = fake_of(node.args[0]).shape[0]
        if indices in inputs and isinstance(count, int) and not fake_of(indices).is_floating_point():
            rows[indices.name] = min(count, rows.get(indices.name, count))
    return rows
