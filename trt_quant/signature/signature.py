"""A compiled model's inputs and outputs: their structure, types and shape ranges."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from trt_quant.errors import TrtQuantError
from trt_quant.signature.shapes import ShapeRange
from trt_quant.signature.sizes import as_linear
from trt_quant.signature.structure import leaves_of


@dataclass(frozen=True)
class TensorSpec(ShapeRange):
    """A tensor's type and shapes.

    Attributes:
        symbols: For each dynamic dimension, its size as an expression such as ``s0`` or ``2*s0``.
            Dimensions with the same expression are equal.
    """

    name: str
    dtype: torch.dtype
    symbols: tuple[str | None, ...]

    def check(self, value: object, sizes: dict[str, tuple[int, str]]) -> None:
        """Raise unless the value is a tensor of this type and within this range.

        `sizes` is shared by the inputs of one call. It maps each symbol to its value and the input that set
        it, so that tied dimensions are checked against each other.
        """
        where = f"input {self.name!r}"
        if not isinstance(value, Tensor) or not _holds_its_values(value):
            raise TrtQuantError(f"got {_kind_of(value)}", where=where, remedy="Pass a dense tensor.")
        if value.dtype != self.dtype:
            raise TrtQuantError(
                f"got {value.dtype}, but the engine was compiled for {self.dtype}",
                where=where,
                remedy=f"Pass it with .to({self.dtype}).",
            )
        if not self.admits(value.shape):
            raise TrtQuantError(
                f"shape {list(value.shape)} is outside the compiled range {self.describe_shape()}",
                where=where,
                remedy="Compile with a range that includes it, through `dynamic_shapes` or trt_quant.Input.",
            )
        for axis, (expression, size) in enumerate(zip(self.symbols, value.shape, strict=True)):
            if expression is None:
                continue
            symbol, factor, offset = as_linear(expression)
            multiple, rest = divmod(size - offset, factor)
            if rest:
                raise TrtQuantError(
                    f"dimension {axis} is {size}, but the model takes only steps of {factor} there",
                    where=where,
                    remedy=f"Pad it to {size - rest + factor}.",
                )
            settled, origin = sizes.setdefault(symbol, (multiple, self.name))
            if multiple != settled:
                raise TrtQuantError(
                    f"dimension {axis} is {size}, but the model ties it to {origin!r}, by which it must be "
                    f"{settled * factor + offset}",
                    where=where,
                    remedy="Give them sizes that agree.",
                )


def _holds_its_values(tensor: Tensor) -> bool:
    """Whether the tensor is plain dense memory. A subclass with kernels of its own is not."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (is_wrapper or tensor.is_nested or tensor.is_meta)


def _kind_of(value: object) -> str:
    if type(value) is not Tensor:
        return type(value).__name__
    kind = (
        "nested" if value.is_nested else "meta" if value.is_meta else str(value.layout).removeprefix("torch.")
    )
    return f"a {kind} tensor"


@dataclass(frozen=True)
class FixedValue:
    """An argument that is not a tensor. Its value is built into the engine."""

    name: str
    value: Any

    def check(self, value: object, sizes: object) -> None:
        is_plain = isinstance(value, int | float | str | None)
        if not is_plain or (value != self.value and repr(value) != repr(self.value)):  # NaN equals nothing.
            raise TrtQuantError(
                f"the engine was compiled for the value {self.value!r}",
                where=f"input {self.name!r}",
                remedy="Pass that value, or compile again with the new one.",
            )


@dataclass(frozen=True)
class Signature:
    """Turns a call into a flat list of values, and flat results into the model's output structure.

    Attributes:
        positional: The names that positional arguments take, in order.
        arguments: The structure of each argument that the model was compiled with.
        inputs: The leaves of those arguments, in order.
        rows_mix_at: The first call that is not proven independent across the batch, if there is one.
        table_rows: For each input that indexes an embedding table, the table's rows.
        profiles: If there are several, the ranges of the inputs by name in each. A call must fit one of them.
    """

    positional: tuple[str, ...]
    arguments: Mapping[str, pytree.TreeSpec]
    inputs: tuple[TensorSpec | FixedValue, ...]
    output_structure: pytree.TreeSpec
    rows_mix_at: str | None = None
    table_rows: Mapping[str, int] = field(default_factory=dict)
    profiles: tuple[Mapping[str, ShapeRange], ...] = ()

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Check a call's arguments, and return their leaves in the order of `inputs`."""
        given = {**dict(zip(self.positional, args, strict=False)), **kwargs}
        if len(given) != len(args) + len(kwargs) or given.keys() != self.arguments.keys():
            got = f"{len(args)} positional" + "".join(f", {name}=" for name in kwargs)
            raise TrtQuantError(
                f"the engine takes the arguments ({', '.join(self.arguments)}), but got ({got})",
                remedy="Pass the arguments that it was compiled with.",
            )
        values: list[Any] = []
        for name, structure in self.arguments.items():
            try:
                values += leaves_of(given[name], structure)
            except ValueError as error:
                raise TrtQuantError(
                    f"its structure differs from the example's ({error})",
                    where=f"input {name!r}",
                    remedy="Nest it as the example was nested.",
                ) from None
        sizes: dict[str, tuple[int, str]] = {}
        for spec, value in zip(self.inputs, values, strict=True):
            spec.check(value, sizes)
        if self.profiles:
            self._check_profiles({spec.name: one for spec, one in zip(self.inputs, values, strict=True)})
        return values

    def _check_profiles(self, values: Mapping[str, Any]) -> None:
        if any(all(one[name].admits(values[name].shape) for name in one) for one in self.profiles):
            return
        given = ", ".join(f"{name} {list(values[name].shape)}" for name in self.profiles[0])
        ranges = (", ".join(shapes.describe_shape() for shapes in one.values()) for one in self.profiles)
        raise TrtQuantError(
            f"no optimization profile takes {given}. They take {' or '.join(ranges)}",
            remedy="Pad the inputs to fit one, or compile with a profile that includes them.",
        )

    def for_each_profile(self) -> list[Signature]:
        """Return signatures that each take all the shapes between their min and their max."""

        def narrowed(ranges: Mapping[str, ShapeRange]) -> Signature:
            inputs = (
                dataclasses.replace(spec, **vars(ranges[spec.name])) if spec.name in ranges else spec
                for spec in self.inputs
            )
            return dataclasses.replace(self, inputs=tuple(inputs), profiles=())

        return [*map(narrowed, self.profiles)] or [self]

    def accepts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        try:
            self.flatten(args, kwargs)
        except TrtQuantError:
            return False
        return True

    @property
    def tensor_specs(self) -> list[TensorSpec]:
        """The `inputs` that are tensors."""
        return [spec for spec in self.inputs if isinstance(spec, TensorSpec)]

    def specs_as_arguments(self) -> dict[str, Any]:
        """Return a call's keyword arguments, with a `TensorSpec` in place of each tensor."""
        specs: Any = {spec.name: spec for spec in self.inputs}
        return self.arguments_from(specs)

    def arguments_from(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Build a call's keyword arguments from its tensors, which are keyed by their names in `inputs`."""
        leaves = iter(
            spec.value if isinstance(spec, FixedValue) else tensors[spec.name] for spec in self.inputs
        )
        return {
            name: structure.unflatten([next(leaves) for _ in range(structure.num_leaves)])
            for name, structure in self.arguments.items()
        }

    def as_call(self, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Split named arguments into ``(args, kwargs)``, with as many as possible passed by position."""
        named = dict(arguments)
        leading = itertools.takewhile(named.__contains__, self.positional)
        return tuple(named.pop(name) for name in leading), named

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        return pytree.tree_unflatten(outputs, self.output_structure)


def check_indices(name: str, indices: Tensor, rows: int) -> None:
    """Raise for an index outside a table. Indices on a GPU pass, since reading them would stall it."""
    if indices.is_cpu and indices.numel():
        lowest, highest = map(int, indices.aminmax())
        if lowest < 0 or highest >= rows:
            raise TrtQuantError(
                f"its indices run from {lowest} to {highest}, and the table has {rows} rows",
                where=f"input {name!r}",
                remedy=f"Pass values from 0 to {rows - 1}. Check that the tokenizer is the model's.",
            )


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    """Return the placeholders of the program's arguments, without those of its weights."""
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    return [node for node, spec in zip(placeholders, specs, strict=True) if spec.kind == InputKind.USER_INPUT]
