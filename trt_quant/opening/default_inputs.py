"""The inputs to compile a model for: those that the user described, or what its config implies."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_quant.errors import TrtQuantError
from trt_quant.inputs import Input
from trt_quant.opening.shapes import (
    DEFAULT_BATCH,
    DEFAULT_IMAGE_SIZE,
    DEFAULT_LENGTH,
    InputShape,
    Range,
    Shapes,
)

_DESCRIBE = "Describe each input with --input NAME=SHAPE[:TYPE]."


def inputs_for(model: Any, shapes: Shapes) -> dict[str, Input] | None:
    """Keyword inputs for `compile`; None for a program that keeps the inputs that it was exported with."""
    if isinstance(model, ExportedProgram):
        return _program_inputs(model, shapes)
    accepted = inspect.signature(model.forward).parameters
    described = shapes.inputs or _defaults(model, shapes, accepted)
    for shape in described:
        if shape.name not in accepted:
            raise TrtQuantError(
                f"{type(model).__name__} has no input {shape.name!r}",
                remedy=f"Choose among {', '.join(accepted)}.",
            )
        if shape.name.endswith("input_ids") and shape.dimensions:
            _check_length(model, shape.dimensions[-1])
    return {
        shape.name: _as_input(shape, torch.int64 if shape.name.endswith(("_ids", "_mask")) else model.dtype)
        for shape in described
    }


def longest_sequence(model: Any) -> int | None:
    """The most tokens that the model has positions for, if it says."""
    limit = getattr(model.config, "max_position_embeddings", None)
    # RoBERTa and its relatives count positions from behind the padding token's.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    unused = -1 if getattr(table, "padding_idx", None) is None else table.padding_idx  # type: ignore[union-attr]
    return limit - unused - 1 if isinstance(limit, int) and limit > 0 else None


def _defaults(model: Any, shapes: Shapes, accepted: Any) -> list[InputShape]:
    config, batch = model.config, shapes.batch or DEFAULT_BATCH
    is_text, is_image = (model.main_input_name == name for name in ("input_ids", "pixel_values"))
    if not (is_text or is_image) or {"input_ids", "pixel_values"} <= accepted.keys():
        raise TrtQuantError(f"{type(model).__name__} has no default inputs", remedy=_DESCRIBE)
    if unused := "--image-size" * bool(is_text and shapes.image_size) or "--length" * bool(
        is_image and shapes.length
    ):
        raise TrtQuantError(f"{unused} does not apply to a {type(model).__name__}", remedy="Leave it out.")
    if is_image:
        size = getattr(config, "image_size", None) or DEFAULT_IMAGE_SIZE
        height, width = (size, size) if isinstance(size, int) else size
        sides = (shapes.image_size or _fixed(side) for side in (height, width))
        return [InputShape("pixel_values", (batch, _fixed(getattr(config, "num_channels", 3)), *sides))]
    limit = longest_sequence(model) or DEFAULT_LENGTH.most
    length = shapes.length or Range(*(min(size, limit) for size in DEFAULT_LENGTH))
    # Those that the model's tokenizer returns.
    wanted = {
        "input_ids": True,
        "attention_mask": True,
        "token_type_ids": getattr(config, "type_vocab_size", 0) > 1,
        "decoder_input_ids": getattr(config, "is_encoder_decoder", False),
    }
    return [InputShape(name, (batch, length)) for name in accepted if wanted.get(name)]


def _check_length(model: Any, length: Range) -> None:
    if (limit := longest_sequence(model)) and length.most > limit:
        raise TrtQuantError(
            f"{type(model).__name__} has positions for {limit} tokens, not for {length.most}",
            remedy=f"Ask for a length of at most {limit}.",
        )


def _program_inputs(program: ExportedProgram, shapes: Shapes) -> dict[str, Input] | None:
    if shapes.batch or shapes.length or shapes.image_size:
        raise TrtQuantError("a .pt2 file has no config to take default inputs from", remedy=_DESCRIBE)
    if not shapes.inputs and not program.example_inputs:
        raise TrtQuantError("the program was saved without example inputs", remedy=_DESCRIBE)
    placeholders = program.graph.find_nodes(op="placeholder")
    types = {node.name: getattr(node.meta.get("val"), "dtype", torch.float32) for node in placeholders}
    return {
        shape.name: _as_input(shape, types.get(shape.name, torch.float32)) for shape in shapes.inputs
    } or None


def _fixed(size: int) -> Range:
    return Range(size, size, size)


def _as_input(shape: InputShape, default_type: torch.dtype) -> Input:
    least, usual, most = ([size[index] for size in shape.dimensions] for index in range(3))
    dtype = getattr(torch, shape.dtype) if shape.dtype else default_type
    return Input(min_shape=least, opt_shape=usual, max_shape=most, dtype=dtype)
