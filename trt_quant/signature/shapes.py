"""Ranges of sizes and shapes, as users write them: ``8``, ``1..8``, ``1..4..8``, ``x=1..8,3:float16``."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trt_quant.errors import TrtQuantError

LARGEST_SIZE = 2**31 - 1


class Range(NamedTuple):
    """The sizes that one dimension may have. TensorRT tunes for `opt`."""

    min: int
    opt: int
    max: int

    @classmethod
    def fixed(cls, size: int) -> Range:
        return cls(size, size, size)

    @classmethod
    def parse(cls, text: str | int, where: str) -> Range:
        parts = [part.strip() for part in str(text).split("..")]
        sizes = [int(part) for part in parts if re.fullmatch(r"[0-9]{1,10}", part)]
        if len(sizes) != len(parts) or len(sizes) > 3 or sizes != sorted(sizes):
            raise TrtQuantError(
                f"{text!r:.60} is no size or range",
                where=where,
                remedy="Write a size such as 8, or MIN..MAX such as 1..8, or MIN..OPT..MAX.",
            )
        if sizes[0] < 1 or sizes[-1] > LARGEST_SIZE:
            raise TrtQuantError(
                f"{text} is out of bounds", where=where, remedy=f"Keep within 1..{LARGEST_SIZE}."
            )
        return cls(sizes[0], sizes[min(1, len(sizes) - 1)], sizes[-1])


@dataclass(frozen=True)
class ShapeRange:
    """The shapes that a tensor may have, as in TensorRT's optimization profiles."""

    min_shape: tuple[int, ...]
    opt_shape: tuple[int, ...]
    max_shape: tuple[int, ...]

    @staticmethod
    def of(dimensions: Iterable[Range | int]) -> ShapeRange:
        ranges = [size if isinstance(size, Range) else Range.fixed(size) for size in dimensions]
        return ShapeRange(*(tuple(size[bound] for size in ranges) for bound in range(3)))

    @property
    def dimensions(self) -> list[Range]:
        return [Range(*sizes) for sizes in zip(self.min_shape, self.opt_shape, self.max_shape, strict=True)]

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.dimensions) if size.min != size.max]

    def admits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.min_shape) and all(
            low <= size <= high for low, size, high in zip(self.min_shape, shape, self.max_shape, strict=True)
        )

    def describe_shape(self) -> str:
        """Return the range as text, such as ``[1..8, 3]``."""
        sizes = (
            str(size.min) if size.min == size.max else f"{size.min}..{size.max}" for size in self.dimensions
        )
        return f"[{', '.join(sizes)}]"


FLOAT_TYPES = ("float32", "float16", "bfloat16")
INPUT_TYPES = (*FLOAT_TYPES, "int64", "int32", "int8", "uint8", "bool")

_ALIASES = {"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_INPUT = re.compile(r"\s*(\w+)\s*=\s*[\[(]?([^:\])]*)[\])]?\s*(?::\s*(\S+))?\s*")


DEFAULT_BATCH = Range(1, 4, 8)
DEFAULT_LENGTH = Range(1, 128, 512)
DEFAULT_IMAGE_SIZE = 224


class InputShape(NamedTuple):
    """One ``--input`` flag: a name, a range for each dimension, and a type unless the model's is meant."""

    name: str
    dimensions: tuple[Range, ...]
    dtype: str | None = None

    @classmethod
    def parse(cls, text: str) -> InputShape:
        if not (match := _INPUT.fullmatch(text)):
            raise TrtQuantError(
                f"{text!r:.80} does not describe an input",
                remedy="Write NAME=SHAPE or NAME=SHAPE:TYPE, such as pixel_values=1..8,3,224,224:float16.",
            )
        where = f"input {match[1]!r}"
        sizes = re.split(r"[,x]", match[2]) if match[2].strip() else []
        dtype = parse_dtype(match[3], INPUT_TYPES, where) if match[3] else None
        return cls(match[1], tuple(Range.parse(size, where) for size in sizes), dtype)


def parse_dtype(text: str, allowed: Sequence[str] = FLOAT_TYPES, where: str = "dtype") -> str:
    name = text.lower().removeprefix("torch.")
    if (name := _ALIASES.get(name, name)) not in allowed:
        raise TrtQuantError(
            f"{text!r:.40} is not supported", where=where, remedy=f"Choose among {', '.join(allowed)}."
        )
    return name


@dataclass(frozen=True)
class Shapes:
    """The shape flags that the user gave. If `inputs` is not empty, it replaces the default inputs."""

    batch: Range | None = None
    length: Range | None = None
    image_size: Range | None = None
    inputs: tuple[InputShape, ...] = ()

    @classmethod
    def parse(
        cls,
        batch: str | int | None = None,
        length: str | int | None = None,
        image_size: str | int | None = None,
        inputs: Sequence[str] = (),
    ) -> Shapes:
        written = {"batch": batch, "length": length, "image_size": image_size}
        ranges = {
            name: Range.parse(text, name.replace("_", " "))
            for name, text in written.items()
            if text is not None
        }
        shapes = cls(**ranges, inputs=tuple(map(InputShape.parse, inputs)))
        if ranges and shapes.inputs:
            raise TrtQuantError(
                "--input replaces the default inputs, which --batch, --length and --image-size adjust",
                remedy="Use one of the two ways.",
            )
        names = [shape.name for shape in shapes.inputs]
        if twice := [name for name in names if names.count(name) > 1]:
            raise TrtQuantError("it is described twice", where=f"input {twice[0]!r}", remedy="Keep one.")
        return shapes
