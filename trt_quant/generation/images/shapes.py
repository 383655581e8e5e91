"""Chooses the shapes that a stage's engine takes, from those that it got for a few images."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from trt_quant.generation.images.stages import BOUNDARIES
from trt_quant.signature.inputs import Input
from trt_quant.signature.shapes import Range, ShapeRange

# Beyond one prompt's images, an input grows only to this size, since scratch memory grows with it.
_ROOMY_ELEMENTS = 2**25
# Tiles of this size in all fill a GPU.
_FEW_TILES_ELEMENTS = 2**22
# A mask with this many rows and columns is still within TensorRT's limit on a tensor.
_LONGEST_MASKED = 2**15


class Sample(NamedTuple):
    """A stage's inputs in one call, and the number of image tokens that they make."""

    inputs: Mapping[str, Tensor]
    tokens: float


def input_ranges(samples: Sequence[Sample], max_length: int, max_batch: int) -> dict[str, Input] | None:
    """Return ranges that hold any prompt's images; None if a tensor has two free sizes besides its rows.

    Sizes that are equal in every sample are tied. An engine checks its inputs, so a wrong guess is an error.
    """
    first = samples[0].inputs
    if any(sample.inputs[name].dim() != one.dim() for sample in samples for name, one in first.items()):
        return None
    seen = {
        name: [tuple(sample.inputs[name].shape[axis] for sample in samples) for axis in range(one.dim())]
        for name, one in first.items()
    }
    varying = list(dict.fromkeys(sizes for axes in seen.values() for sizes in axes if len(set(sizes)) > 1))
    if any(len({*axes[1:]}.intersection(varying)) > 1 for axes in seen.values()):
        return None
    is_packed = any(name.startswith(BOUNDARIES) for name in seen)
    is_masked = any(name.startswith(BOUNDARIES) and seen[name][0] in varying for name in seen)

    def range_of(sizes: tuple[int, ...]) -> Range:
        if sizes not in varying:
            return Range.fixed(sizes[0])
        most = max_length * max(size / one.tokens for size, one in zip(sizes, samples, strict=True))
        holders = [axes for axes in seen.values() if sizes in axes]
        if not is_packed:  # Packed images go through one at a time.
            most = max(most, min(most * max_batch, *(_roomy(axes, sizes) for axes in holders)))
        if is_masked or any(axes.count(sizes) > 1 for axes in holders):
            most = min(most, _LONGEST_MASKED)
        least = 1
        if any(name.startswith(BOUNDARIES) and sizes in seen[name] for name in seen):
            least, most = 2, max_length + 1  # In a narrow image, each token may have a window of its own.
        most = max(math.ceil(most), 2)
        return Range(least, min(sorted({*sizes})[len({*sizes}) // 2], most), most)

    return {
        name: Input(
            **vars(ShapeRange.of(map(range_of, axes))),
            dtype=first[name].dtype,
            shared_dims={
                axis: f"size_{varying.index(one)}" for axis, one in enumerate(axes) if one in varying
            },
        )
        for name, axes in seen.items()
    }


def with_few_tiles(inputs: dict[str, Input]) -> dict[str, Input]:
    """Return narrower ranges, if only the number of tiles varies. They suit independent tiles."""
    if any(len(one.max_shape) < 3 or one.shared_dims != ((0, "size_0"),) for one in inputs.values()):
        return inputs
    most = max(_FEW_TILES_ELEMENTS // max(math.prod(one.max_shape[1:]) for one in inputs.values()), 2)

    def narrowed(one: Input) -> Input:
        tiles, *rest = one.dimensions
        shapes = ShapeRange.of([Range(*(min(count, most) for count in tiles)), *rest])
        return Input(**vars(shapes), dtype=one.dtype, shared_dims=dict(one.shared_dims))

    return {name: narrowed(one) for name, one in inputs.items()}


def _roomy(axes: Sequence[tuple[int, ...]], sizes: tuple[int, ...]) -> float:
    rest = math.prod(max(other) for other in axes if other != sizes)
    return float((_ROOMY_ELEMENTS / rest) ** (1 / axes.count(sizes)))
