"""Checks the user's inputs, makes example tensors for `Input` specs, and ties the sizes that must agree."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils import _pytree as pytree

from trt_quant.common.gpu import CPU, device_of, tensors_of
from trt_quant.detection.borrowing import unwrap
from trt_quant.errors import TrtQuantError
from trt_quant.signature.inputs import Input, as_input
from trt_quant.signature.shapes import Range
from trt_quant.signature.structure import flatten_with_paths

_FIXED_TYPES = (bool, int, float, str, type(None))

_PAIRS = (("input_ids", "attention_mask"), ("decoder_input_ids", "decoder_attention_mask"))


@dataclass(frozen=True)
class Examples:
    """The example arguments for ``torch.export``.

    `specs` has an entry for each leaf of ``(args, kwargs)``: the `Input` that it was made from, or None.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    specs: list[Input | None]
    dynamic_shapes: Any

    @property
    def leaves(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))


def as_arguments(inputs: Any, kwarg_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the user's inputs as ``(args, kwargs)``.

    `inputs` may also be a single tensor, or a mapping such as a tokenizer's output.
    """
    if kwarg_inputs is not None and not isinstance(kwarg_inputs, Mapping):
        raise TrtQuantError(f"`kwarg_inputs` is a {type(kwarg_inputs).__name__}", remedy="Pass a dict.")
    kwargs = dict(kwarg_inputs or {})
    if inputs is None:
        return (), kwargs
    if isinstance(inputs, Mapping):
        return (), {**inputs, **kwargs}
    if isinstance(as_input(inputs), Tensor | Input):
        return (inputs,), kwargs
    if not isinstance(inputs, Sequence) or isinstance(inputs, str):
        raise TrtQuantError(
            f"`inputs` is a {type(inputs).__name__}",
            remedy="Pass a sequence of example tensors or trt_quant.Input specs.",
        )
    return tuple(inputs), kwargs


def make_examples(
    model: nn.Module | ExportedProgram, inputs: Any, kwarg_inputs: Any, dynamic_shapes: Any
) -> Examples:
    """Check the user's inputs, and turn `Input` specs into example tensors and dynamic shapes."""
    arguments = as_arguments(inputs, kwarg_inputs)
    if inputs is None and kwarg_inputs is None and isinstance(model, ExportedProgram):
        arguments = model.example_inputs or arguments
    leaves, structure = flatten_with_paths(arguments), pytree.tree_structure(arguments)
    specs: list[Input | None] = []
    examples: list[Any] = []
    ranges, devices = ShapesCollection(), list({tensor.device for tensor in tensors_of(model)})
    is_graph = isinstance(model, ExportedProgram) or isinstance(unwrap(model), fx.GraphModule)
    named: dict[str, Any] = {}
    shared_sizes: dict[str, int] = {}
    for path, leaf in leaves:
        leaf = as_input(leaf)
        specs.append(leaf if isinstance(leaf, Input) else None)
        if isinstance(leaf, Input):
            examples.append(_example(leaf, device_of(model) or CPU, shared_sizes))
            if leaf.dynamic_axes:
                ranges[examples[-1]] = _dims(leaf, named if is_graph else None)
        elif isinstance(leaf, Tensor):
            # A new tensor each, or export would merge two arguments that were given the same example.
            example = leaf.detach().clone(memory_format=torch.contiguous_format)
            # A model takes a scalar from the CPU wherever it is itself.
            examples.append(example.to(devices[0]) if len(devices) == 1 and leaf.dim() else example)
        elif isinstance(leaf, _FIXED_TYPES):
            examples.append(leaf)
        else:
            raise TrtQuantError(
                f"it is a {type(leaf).__name__}",
                where=("inputs", "kwarg_inputs")[path[0].idx] + pytree.keystr(path[1:]),  # type: ignore[attr-defined]
                remedy="Pass tensors, trt_quant.Input specs or plain values, in tuples, lists or dicts.",
            )
    if not any(isinstance(example, Tensor) for example in examples):
        raise TrtQuantError("no input is a tensor", remedy="Pass example tensors or trt_quant.Input specs.")
    if len(ranges) and dynamic_shapes is not None:
        raise TrtQuantError(
            "both `dynamic_shapes` and an Input give shape ranges", remedy="Use one of the two ways."
        )
    _check_shared_dims(specs)
    args, kwargs = pytree.tree_unflatten(examples, structure)
    return Examples(tuple(args), kwargs, specs, ranges if len(ranges) else dynamic_shapes)


def _dims(spec: Input, named: dict[str, Any] | None) -> dict[int, Any]:
    """Return export's description of the dynamic axes. Those with a name share one from `named`, if given.

    A named ``Dim`` makes export refuse every guard, so it is only for a graph, whose hooks export skips.
    """
    dims = {}
    for axis in spec.dynamic_axes:
        largest, name = _largest(spec, axis), dict(spec.shared_dims).get(axis)
        if name is None or named is None:
            dims[axis] = Dim.DYNAMIC(max=largest)
        else:
            dims[axis] = named.setdefault(
                name, Dim(f"shared_{len(named)}", min=spec.min_shape[axis], max=largest)
            )
    return dims


def _largest(spec: Input, axis: int) -> int:
    # Export would specialize a size that is at most 2.
    return max(spec.max_shape[axis], 3)


def _check_shared_dims(specs: Sequence[Input | None]) -> None:
    ranges: dict[str, Range] = {}
    for spec in filter(None, specs):
        for axis, name in spec.shared_dims:
            own = spec.dimensions[axis]
            if (first := ranges.setdefault(name, own))[::2] != own[::2]:
                raise TrtQuantError(
                    f"the dimension {name!r} is both {first.min}..{first.max} and {own.min}..{own.max}",
                    remedy="Give it one range in all inputs.",
                )


def positional_names(model: nn.Module, examples: Examples) -> tuple[str, ...]:
    """Check that ``forward`` accepts the examples, and return the names of its positional parameters."""
    signature = inspect.signature(model.forward)
    try:
        signature.bind(*examples.args, **examples.kwargs)
    except TypeError as error:
        raise TrtQuantError(
            f"the inputs do not fit ({error})",
            where=f"{type(model).__name__}.forward",
            remedy=f"Give one input for each of ({', '.join(signature.parameters)}).",
        ) from None
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [name for name, parameter in signature.parameters.items() if parameter.kind in kinds]
    return (*names, *(f"args_{index}" for index in range(len(examples.args) - len(names))))


def _example(spec: Input, device: torch.device, shared_sizes: dict[str, int]) -> Tensor:
    # Export specializes sizes of 0 and 1.
    shape = [max(size, 2) if axis in spec.dynamic_axes else size for axis, size in enumerate(spec.opt_shape)]
    for axis, name in spec.shared_dims:
        shape[axis] = shared_sizes.setdefault(name, shape[axis])
    # Export reads no value, and a KV cache that is never written takes no memory.
    make = torch.empty if spec.dtype.is_floating_point else torch.ones
    return make(shape, dtype=spec.dtype, device=device)


def tie_shared_dims(model: nn.Module, examples: Examples, positional: Sequence[str]) -> None:
    """Add a hook that requires equal sizes of the axes to which the `Input`s give one name."""

    def require_equal_sizes(_: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        sizes = dict[str, Any]()
        for leaf, spec in _with_specs(examples, positional, args, kwargs):
            for axis, name in spec.shared_dims:
                torch._check(sizes.setdefault(name, leaf.shape[axis]) == leaf.shape[axis])

    if any(spec and spec.shared_dims for spec in examples.specs) and not isinstance(model, fx.GraphModule):
        model.register_forward_pre_hook(require_equal_sizes, prepend=True, with_kwargs=True)


def bound_sizes(model: nn.Module, examples: Examples, positional: Sequence[str]) -> None:
    """Add a hook that states each size's maximum, which export otherwise learns only after tracing."""

    def state_maxima(_: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for leaf, spec in _with_specs(examples, positional, args, kwargs):
            for axis in spec.dynamic_axes:
                torch._check(leaf.shape[axis] <= _largest(spec, axis))

    model.register_forward_pre_hook(state_maxima, prepend=True, with_kwargs=True)


def _with_specs(
    examples: Examples, positional: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]
) -> list[tuple[Tensor, Input]]:
    """Pair the tensors of a call with the `Input`s that their examples were made from."""
    given = {**dict(zip(positional, args, strict=False)), **kwargs}
    leaves = pytree.tree_leaves([given[one] for one in (*positional[: len(examples.args)], *examples.kwargs)])
    return [(leaf, spec) for leaf, spec in zip(leaves, examples.specs, strict=True) if spec]


def tie_masks(model: nn.Module, examples: Examples, positional: Sequence[str]) -> None:
    """Add a hook that requires equal shapes of each mask and its ids, if their `Input`s have equal ranges.

    The exported graph indexes the mask by the ids' positions, so export sees no need for equal sizes. But the
    engine would read beyond a smaller mask, and no server could tell that the two share their batch.
    """

    def by_name(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(positional, args, strict=False)), **kwargs}

    given = by_name(examples.args, examples.kwargs)
    is_transformer = any(cls.__module__.startswith("transformers.") for cls in type(model).__mro__)
    # With a cache, the mask covers the earlier tokens too.
    if not is_transformer or given.get("past_key_values") is not None:
        return
    ranges = {
        id(leaf): (spec.min_shape, spec.opt_shape, spec.max_shape)
        for leaf, spec in zip(examples.leaves, examples.specs, strict=True)
        if spec is not None
    }
    pairs = [
        (ids, mask)
        for ids, mask in _PAIRS
        if id(given.get(ids)) in ranges and ranges[id(given[ids])] == ranges.get(id(given.get(mask)))
    ]

    def require_equal_shapes(_: nn.Module, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> None:
        values = by_name(args, kwargs)
        for ids, mask in pairs:
            for size, mask_size in zip(values[ids].shape, values[mask].shape, strict=True):
                torch._check(size == mask_size)

    if pairs:
        model.register_forward_pre_hook(require_equal_shapes, prepend=True, with_kwargs=True)
