"""`Input`: a description of an input, instead of an example tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trt_quant.errors import TrtQuantError
from trt_quant.signature.shapes import Range, ShapeRange


@dataclass(frozen=True, init=False)
class Input(ShapeRange):
    """An input with one `shape`, or with any shape from `min_shape` to `max_shape`.

    TensorRT tunes for `opt_shape`, which defaults to `max_shape`. `profiles` are several such ranges, as
    dicts with those three keys. Each becomes an optimization profile. `shared_dims` names axes, and those
    with one name are equal across the inputs.
    """

    dtype: torch.dtype
    profiles: tuple[ShapeRange, ...] = field(default=(), repr=False)
    shared_dims: tuple[tuple[int, str], ...] = field(default=(), repr=False)

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        profiles: Sequence[Mapping[str, Sequence[int]]] | None = None,
        shared_dims: Mapping[int, str] | None = None,
    ) -> None:
        ranges = _read_profiles(profiles) if profiles else ()
        if ranges:
            if any(one is not None for one in (shape, min_shape, opt_shape, max_shape)):
                raise TrtQuantError("an Input has both profiles and a shape", remedy="Give only one of them.")
            min_shape = tuple(map(min, zip(*(one.min_shape for one in ranges), strict=True)))
            max_shape = tuple(map(max, zip(*(one.max_shape for one in ranges), strict=True)))
            # The builder lists the last profile's kernels, so the report describes that one.
            opt_shape = ranges[-1].opt_shape
        ranged = (min_shape, max_shape if opt_shape is None else opt_shape, max_shape)
        if shape is not None and ranged == (None, None, None):
            ranged = (shape, shape, shape)
        elif shape is not None or None in ranged:
            raise TrtQuantError("an Input needs one shape or a range", remedy=_USAGE)
        if not all(isinstance(s, Sequence) and all(type(size) is int for size in s) for s in ranged):
            raise TrtQuantError("an Input's shape is a sequence of integers", remedy=_USAGE)
        low, opt, high = (tuple(s or ()) for s in ranged)
        if not len(low) == len(opt) == len(high) or not all(
            0 <= a <= b <= c for a, b, c in zip(low, opt, high, strict=True)
        ):
            raise TrtQuantError(
                f"the Input shapes {list(low)}, {list(opt)} and {list(high)} are no range",
                remedy="Give them one rank, and 0 <= min <= opt <= max in each dimension.",
            )
        if not isinstance(dtype, torch.dtype):
            raise TrtQuantError(f"an Input's dtype is a torch.dtype, not {dtype!r}", remedy=_USAGE)
        vars(self).update(min_shape=low, opt_shape=opt, max_shape=high, dtype=dtype)
        vars(self).update(profiles=ranges, shared_dims=_read_names(shared_dims or {}, len(low)))

    @staticmethod
    def of_ranges(dimensions: Iterable[Range | int], dtype: torch.dtype) -> Input:
        return Input(**vars(ShapeRange.of(dimensions)), dtype=dtype)


_USAGE = (
    "Write Input((8, 3), dtype=torch.half) or Input(min_shape=(1, 3), opt_shape=(8, 3), max_shape=(32, 3))."
)


def _read_profiles(profiles: Any) -> tuple[ShapeRange, ...]:
    keys = {"min_shape", "opt_shape", "max_shape"}
    if not isinstance(profiles, Sequence) or not all(
        isinstance(one, Mapping) and one.keys() <= keys for one in profiles
    ):
        raise TrtQuantError(
            f"an Input's profiles can't be {profiles!r:.60}",
            remedy="Give a list of dicts, each with min_shape, opt_shape and max_shape.",
        )
    ranges = tuple(ShapeRange.of(Input(**one).dimensions) for one in profiles)
    if len({len(one.min_shape) for one in ranges}) > 1:
        raise TrtQuantError("an Input's profiles differ in rank", remedy="Give them one rank.")
    return ranges


def _read_names(names: Any, rank: int) -> tuple[tuple[int, str], ...]:
    if not isinstance(names, Mapping) or not all(
        type(axis) is int and -rank <= axis < rank for axis in names
    ):
        raise TrtQuantError(
            f"an Input's shared_dims can't be {names!r:.60}", remedy='Name its axes, as in {0: "batch"}.'
        )
    return tuple(sorted((axis % rank, str(name)) for axis, name in names.items()))


def as_input(value: Any) -> Any:
    """Convert Torch-TensorRT's ``Input`` to ours. Any other value is returned unchanged."""
    if type(value).__name__ != "Input" or not type(value).__module__.startswith("torch_tensorrt"):
        return value
    dtype = value.dtype.to(torch.dtype, use_default=True)
    if isinstance(value.shape, dict):
        profiles = getattr(value, "profiles", None)
        shapes = {"profiles": profiles} if profiles else value.shape
        return Input(**shapes, dtype=dtype, shared_dims=getattr(value, "shared_dims", None))
    return Input(tuple(value.shape), dtype=dtype)
