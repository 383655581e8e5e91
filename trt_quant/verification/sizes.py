"""Makes inputs of other sizes from the user's: the min, the max and an odd size of each dynamic dimension."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_quant.signature.signature import Signature, TensorSpec
from trt_quant.signature.sizes import as_linear

Sizes = dict[str, int]
"""A value for each symbol in the inputs' shapes."""

# Limits on the values that one comparison records, which bound its memory and time.
_VALUES_WITH_ALL_AT_MAX = 2**22
_VALUES_WITH_ONE_AT_MAX = 2**27


class Resizer:
    """Chooses the sizes to try, and truncates or tiles the given inputs to fit them."""

    def __init__(self, signature: Signature, inputs: Sequence[Any], recorded_values: int) -> None:
        self._signature, self._inputs, self._recorded_values = signature, inputs, recorded_values
        self._given: Sizes = {}
        self._min: Sizes = {}
        self._max: Sizes = {}
        spec: Any
        for spec, tensor in zip(signature.inputs, inputs, strict=True):
            for axis, (symbol, factor, offset) in _varying_axes(spec):
                low, high = (
                    -((offset - spec.min_shape[axis]) // factor),
                    (spec.max_shape[axis] - offset) // factor,
                )
                self._given[symbol] = (tensor.shape[axis] - offset) // factor
                self._min[symbol] = max(low, self._min.get(symbol, low))
                self._max[symbol] = min(high, self._max.get(symbol, high))

    def plan(self) -> tuple[list[Sizes], list[Sizes]]:
        """Return the sizes to try, and those at a max that are too large to simulate."""
        tried, too_large = [self._min, self._odd()], []
        if self._cost(self._max) <= _VALUES_WITH_ALL_AT_MAX:
            tried.append(self._max)
        else:
            for symbol, size in self._max.items():
                sizes = {**self._min, symbol: size}
                if self._cost(sizes) > _VALUES_WITH_ONE_AT_MAX:
                    too_large.append(sizes)
                    fitting = int(size * _VALUES_WITH_ONE_AT_MAX / self._cost(sizes))
                    sizes = {**sizes, symbol: max(fitting, self._min[symbol])}
                tried.append(sizes)
        known = [self._given, *tried]
        return [sizes for index, sizes in enumerate(tried, 1) if sizes not in known[:index]], too_large

    def resize(self, sizes: Sizes) -> dict[str, Tensor]:
        """Return the tensor inputs at these sizes, by name."""
        tensors, generator = {}, torch.Generator().manual_seed(0)
        for spec, tensor in zip(self._signature.inputs, self._inputs, strict=True):
            if isinstance(spec, TensorSpec):
                tensor = tensor.detach().cpu()
                for axis, (symbol, factor, offset) in _varying_axes(spec):
                    tensor = _resized(tensor, axis, sizes[symbol] * factor + offset, generator)
                tensors[spec.name] = tensor
        return tensors

    def describe(self, sizes: Sizes) -> str:
        """Return the shapes of the first inputs that have each symbol, such as ``x [1, 7]``."""
        shapes = []
        shown: set[str] = set()
        for spec in self._signature.inputs:
            axes = dict(_varying_axes(spec))
            if isinstance(spec, TensorSpec) and (new := {symbol for symbol, _, _ in axes.values()} - shown):
                shown |= new
                shape = list(spec.min_shape)
                for axis, (symbol, factor, offset) in axes.items():
                    shape[axis] = sizes[symbol] * factor + offset
                shapes.append(f"{spec.name} {shape}")
        return ", ".join(shapes)

    def _odd(self) -> Sizes:
        """Return small odd sizes that differ from each other, from the min and from the given ones."""
        sizes: Sizes = {}
        for symbol, given in self._given.items():
            odd = range((self._min[symbol] + 1) | 1, self._max[symbol] + 1, 2)
            unused = (size for size in odd if size not in (1, given, *sizes.values()))
            sizes[symbol] = next(
                unused, odd[-1] if odd else min(max(given, self._min[symbol]), self._max[symbol])
            )
        return sizes

    def _cost(self, sizes: Sizes) -> float:
        growth = (max(size, 1) / max(self._given[symbol], 1) for symbol, size in sizes.items())
        return self._recorded_values * math.prod(growth)


def _varying_axes(spec: Any) -> Iterator[tuple[int, tuple[str, int, int]]]:
    for axis, expression in enumerate(getattr(spec, "symbols", ())):
        if expression is not None:
            yield axis, as_linear(expression)


def _resized(tensor: Tensor, axis: int, size: int, generator: torch.Generator) -> Tensor:
    """Truncate or tile a tensor along an axis, which keeps token ids, masks and the like valid."""
    have = tensor.shape[axis]
    if size <= have:
        return tensor.narrow(axis, 0, size).contiguous()
    if not have:
        return tensor.new_zeros([*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]])
    more = tensor.index_select(axis, torch.arange(size - have) % have)
    if tensor.is_floating_point() and not torch.equal(tensor, tensor.round()):
        # Exact copies would hide rows that are mixed up, and would tie in every sort.
        more = (more.float() * (1 - torch.rand(more.shape, generator=generator) / 2)).to(tensor.dtype)
    return torch.cat([tensor, more], axis)
