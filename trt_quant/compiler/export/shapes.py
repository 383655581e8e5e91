"""The range of each symbolic size, the guards that export put on it, and each tensor's `TensorSpec`."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from trt_quant.common.quiet import warn
from trt_quant.compiler.export.examples import Examples
from trt_quant.errors import TrtQuantError
from trt_quant.signature.shapes import Range, ShapeRange
from trt_quant.signature.signature import TensorSpec
from trt_quant.upstream.torch_patches import is_about_layout

ASSUMED = "export assumed"
"""In the warning that the graph may be wrong for a part of a range."""

_OPEN_RANGE_FACTOR = 8

_MULTIPLES_TRIED, _HALVINGS_TRIED = 16, 7


class SymbolRanges:
    """The min, opt and max value of each symbol in the inputs' shapes."""

    def __init__(
        self, names: Sequence[str], fakes: Sequence[Any], examples: Examples, constraints: Any
    ) -> None:
        self._bounds: dict[Any, ValueRanges[Any]] = {}
        self._optimum: dict[Any, int] = {}
        self._steps: dict[Any, Any] = {}
        asks_for_two = any(
            getattr(dim, "min", None) == 2 for dim in pytree.tree_leaves(examples.dynamic_shapes)
        )
        for name, fake, example, spec in zip(names, fakes, examples.leaves, examples.specs, strict=True):
            sizes: Any = fake.shape if isinstance(fake, Tensor) else ()
            for axis, size in enumerate(sizes):
                expression = _expression(size)
                if len(expression.free_symbols) != 1:
                    continue
                (symbol,) = expression.free_symbols
                allowed = constraints.get(symbol) or size.node.shape_env.var_to_range[symbol]
                # Export reports 2 as the minimum of any dimension, though its graph holds for 1.
                lower = (
                    int(allowed.lower) if allowed.lower > 2 or (allowed.lower == 2 and asks_for_two) else 0
                )
                upper = int(allowed.upper) if allowed.upper.is_Integer else None
                if spec is None:
                    optimum = _solve(expression, example.shape[axis])
                    lower = max(lower, 1)
                else:
                    low, optimum, high = (
                        _solve(expression, shape[axis])
                        for shape in (spec.min_shape, spec.opt_shape, spec.max_shape)
                    )
                    if low < lower or (upper is not None and high > upper):
                        raise TrtQuantError(
                            f"the model's code limits dimension {axis} to {lower}..{upper or ''}",
                            where=f"input {name!r}",
                            remedy="Narrow the Input's range, or that of --length or --image-size.",
                        )
                    lower, upper = low, high
                if symbol in self._bounds:
                    continue
                if upper is None:
                    upper = _OPEN_RANGE_FACTOR * optimum
                    warn(
                        f"input {name!r}: dimension {axis} has no upper bound, so the engine takes up to "
                        f"{expression.subs(symbol, upper)}. Give one with Dim(max=...) or trt_quant.Input."
                    )
                self._bounds[symbol], self._optimum[symbol] = ValueRanges(lower, upper), optimum
        self._check_assumptions(names, fakes)

    def _check_assumptions(self, names: Sequence[str], fakes: Sequence[Any]) -> None:
        """Export silently follows the example's branch. Find the guards that then fail within the range.

        If they hold for the multiples of some step, the engine takes only those. Otherwise warn.
        """
        places = {
            _expression(size): (name, axis, size.node.shape_env)
            for name, fake in zip(names, fakes, strict=True)
            for axis, size in enumerate(getattr(fake, "shape", ()))
            if _expression(size) in self._bounds
        }
        for symbol, (name, axis, shape_env) in places.items():
            guards = dict.fromkeys(
                shape_env.replace(one.expr) for one in shape_env.guards if not is_about_layout(one)
            )
            sizes = Range(
                int(self._bounds[symbol].lower), self._optimum[symbol], int(self._bounds[symbol].upper)
            )
            assumptions = Assumptions(guards, symbol, sizes, self._optimum)
            if (broken := assumptions.first_broken()) is None:
                continue
            if (step := assumptions.step()) is not None:
                self._steps[symbol] = step * symbol
                continue
            warn(
                f"input {name!r}: {ASSUMED} {broken[0]}, which is false where dimension {axis} "
                f"({symbol}) is {broken[1]}. If the model's code branches on that, the engine takes the "
                "example's branch. Run verify() at that size, or narrow the range."
            )

    def tuned_for_most(self, size: torch.SymInt) -> SymbolRanges:
        """Return a copy in which the optimum of this input size is its max."""
        other, symbol = copy.copy(self), _expression(size)
        other._optimum = self._optimum | {symbol: int(self._bounds[symbol].upper)}
        return other

    def from_two(self, size: torch.SymInt) -> SymbolRanges:
        """Return a copy in which this input size is at least 2."""
        other, symbol = copy.copy(self), _expression(size)
        other._bounds = self._bounds | {symbol: ValueRanges(2, self._bounds[symbol].upper)}
        return other

    def fixed_at_one(self, sizes: Sequence[torch.SymInt]) -> SymbolRanges:
        """Return a copy in which these input sizes are 1."""
        other, symbols = copy.copy(self), [_expression(size) for size in sizes]
        other._bounds = self._bounds | dict.fromkeys(symbols, ValueRanges(1, 1))
        other._optimum = self._optimum | dict.fromkeys(symbols, 1)
        return other

    def within(self, ranges: Iterable[tuple[str, Tensor, ShapeRange]]) -> SymbolRanges:
        """Return a copy for one profile, from the name, the fake value and the range of some inputs."""
        other = copy.copy(self)
        other._bounds, chosen = dict(self._bounds), dict[Any, int]()
        for name, fake, shapes in ranges:
            for axis, (size, sizes) in enumerate(zip(fake.shape, shapes.dimensions, strict=True)):
                if len((expression := _expression(size)).free_symbols) != 1:
                    continue
                (symbol,) = expression.free_symbols
                low, optimum, high = (_solve(expression, one) for one in sizes)
                low, high = max(low, other._bounds[symbol].lower), min(high, other._bounds[symbol].upper)
                if low > high:
                    raise TrtQuantError(
                        f"dimension {axis} is tied to one that is never {sizes.min}..{sizes.max}",
                        where=f"input {name!r}",
                        remedy="Give tied dimensions the same range in each profile.",
                    )
                other._bounds[symbol] = ValueRanges(low, high)
                chosen[symbol] = int(min(max(chosen.get(symbol, optimum), low), high))
        other._optimum = self._optimum | chosen
        return other

    def knows(self, size: int | torch.SymInt) -> bool:
        """Whether the size follows from the inputs' shapes, and not from their data."""
        return isinstance(size, int) or _expression(size).free_symbols <= self._optimum.keys()

    def fixed(self, size: int | torch.SymInt) -> int | torch.SymInt:
        """Return the size as a number, if it has only one value in these ranges."""
        if isinstance(size, int) or not self.knows(size):
            return size
        low, high = self._bounds_of(_expression(size))
        return low if low == high else size

    def optimum(self, size: int | torch.SymInt) -> int:
        """Return the size at the opt shapes. One that depends on data counts as 1."""
        if isinstance(size, int):
            return size
        expression = _expression(size)
        return int(
            expression.subs({symbol: self._optimum.get(symbol, 1) for symbol in expression.free_symbols})
        )

    def spec(self, name: str, fake: Tensor) -> TensorSpec:
        expressions = [_expression(size) for size in fake.shape]
        bounds = [self._bounds_of(expression) for expression in expressions]
        return TensorSpec(
            tuple(max(low, 0) for low, _ in bounds),
            tuple(self.optimum(size) for size in fake.shape),
            tuple(high for _, high in bounds),
            name,
            fake.dtype,
            tuple(str(one.xreplace(self._steps)) if one.free_symbols else None for one in expressions),
        )

    def _bounds_of(self, expression: Any) -> tuple[int, int]:
        bounds = bound_sympy(expression, self._bounds)
        if bounds.lower.is_Integer and bounds.upper.is_Integer:
            return int(bounds.lower), int(bounds.upper)
        # Interval arithmetic has no bound for a quotient whose divisor it can't keep from 0.
        ends = {one: (self._bounds[one].lower, self._bounds[one].upper) for one in expression.free_symbols}
        corners = (dict(zip(ends, corner, strict=True)) for corner in itertools.product(*ends.values()))
        sizes = [int(expression.xreplace(corner)) for corner in corners]
        return min(sizes), max(sizes)


def _expression(size: Any) -> Any:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def _solve(expression: Any, size: int) -> int:
    """The value of the expression's one symbol at which it gives `size`."""
    return size if expression.is_Symbol else int(sympy.solve(expression - size)[0])


class Assumptions:
    """The guards on one symbol, with the other symbols at their `optimums`."""

    def __init__(self, guards: Iterable[Any], symbol: Any, sizes: Range, optimums: Mapping[Any, int]) -> None:
        self._symbol, self._sizes = symbol, sizes
        self._others = {other: sympy.Integer(max(size, 2)) for other, size in optimums.items()}
        self._guards = [
            one for one in guards if symbol in one.free_symbols and one.free_symbols <= optimums.keys()
        ]

    def first_broken(self) -> tuple[Any, int] | None:
        """Return a guard and a size at which it is false, if a few tries find one."""
        low, high = max(self._sizes.min, 2), self._sizes.max
        # A model that halves a size several times fails only some way beyond a multiple of its stride.
        tried = {low, high - 1, high, *(low + 2**power for power in range(_HALVINGS_TRIED))}
        for guard in self._guards:
            if (size := self._failure(guard, tried)) is not None:
                return guard, size
        return None

    def step(self) -> int | None:
        """Return the smallest common divisor of the min, opt and max for whose multiples all guards hold."""
        low, _, high = self._sizes
        for step in sympy.divisors(math.gcd(*self._sizes))[1:]:
            multiples = range(low, high + 1, step)
            tried = {
                *multiples[:_MULTIPLES_TRIED],
                high,
                *(low + step * 2**n for n in range(_HALVINGS_TRIED)),
            }
            if all(self._failure(guard, tried, step) is None for guard in self._guards):
                return int(step)
        return None

    def _failure(self, guard: Any, sizes: set[int], step: int = 1) -> int | None:
        # Export makes many harmless assumptions about a size of 1.
        low, high = max(self._sizes.min, 2), self._sizes.max
        for size in sorted(sizes | {abs(int(number)) for number in guard.atoms(sympy.Integer)}):
            if low <= size <= high and size % step == 0:
                with contextlib.suppress(ArithmeticError, AssertionError):
                    if guard.xreplace({**self._others, self._symbol: sympy.Integer(size)}) is sympy.false:
                        return size
        return None
