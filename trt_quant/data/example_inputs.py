"""The inputs to compile or verify a model with: described by the user, its checkpoint's, or random."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.export import ExportedProgram

from trt_quant.data.batches import Batch
from trt_quant.data.media import KINDS
from trt_quant.data.processed_shapes import processed_shapes
from trt_quant.errors import TrtQuantError
from trt_quant.signature.inputs import Input
from trt_quant.signature.shapes import (
    DEFAULT_BATCH,
    DEFAULT_IMAGE_SIZE,
    DEFAULT_LENGTH,
    InputShape,
    Range,
    Shapes,
)
from trt_quant.signature.signature import TensorSpec, user_inputs

HOW_TO_WRITE = "Write it with safetensors.torch.save_file, with {}."

_DESCRIBE = "Describe each input with --input NAME=SHAPE[:TYPE]."

# Guidance doubles a batch of one image.
_BATCH = Range(1, 2, 2)
_CLIP_TOKENS, _SD3_TOKENS, _T5_TOKENS = 77, 333, 512
_FLUX_SIDE = 128


def random_tensor(name: str, spec: TensorSpec | Input, vocabulary: int, generator: torch.Generator) -> Tensor:
    if "mask" in name:
        return torch.ones(spec.opt_shape, dtype=spec.dtype)
    if spec.dtype.is_floating_point:
        return torch.randn(spec.opt_shape, generator=generator).to(spec.dtype)
    above = vocabulary if name.endswith("input_ids") else 256 if spec.dtype == torch.uint8 else 2
    return torch.randint(above, spec.opt_shape, generator=generator).to(spec.dtype)


def read_tensors(file: str, wanted: str) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise TrtQuantError(
            f"it can't be read ({error})", where=file, remedy=HOW_TO_WRITE.format(wanted)
        ) from error


def inputs_for(model: Any, shapes: Shapes) -> Batch:
    """Return the `Input` specs to compile for. If there are none, an exported program keeps its own."""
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
            check_length(model, shape.dimensions[-1])
    named = {
        shape.name: _as_input(shape, torch.int64 if _holds_integers(shape.name) else model.dtype)
        for shape in described
    }
    return Batch((), named)


def _holds_integers(name: str) -> bool:
    # Flux's positions are floats.
    return name.endswith(("_ids", "_mask")) and name not in ("img_ids", "txt_ids")


def longest_sequence(model: Any) -> int | None:
    """Return the number of tokens that the model has positions for, or None if its config doesn't say."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    # RoBERTa and its relatives count positions from behind the padding token's.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    unused = -1 if getattr(table, "padding_idx", None) is None else table.padding_idx  # type: ignore[union-attr]
    return limit - unused - 1 if isinstance(limit, int) and limit > 0 else None


def _defaults(model: Any, shapes: Shapes, accepted: Any) -> list[InputShape]:
    if type(model).__module__.startswith("diffusers."):
        return diffusion_inputs(model, shapes)
    config, batch = model.config, shapes.batch or DEFAULT_BATCH
    kind = KINDS.get(model.main_input_name)
    if kind is None or {"input_ids", "pixel_values"} <= accepted.keys():
        raise TrtQuantError(f"{type(model).__name__} has no default inputs", remedy=_DESCRIBE)
    if shapes.image_size and kind != "images":
        raise _inapplicable("--image-size", model)
    if kind != "text":
        return _media_defaults(model, kind, shapes, accepted)
    length = shapes.length or default_length(model)
    # Those that the model's tokenizer returns.
    wanted = {
        "input_ids": True,
        "attention_mask": True,
        "token_type_ids": getattr(config, "type_vocab_size", 0) > 1,
        "decoder_input_ids": getattr(config, "is_encoder_decoder", False),
    }
    return [InputShape(name, (batch, length)) for name in accepted if wanted.get(name)]


def _media_defaults(model: Any, kind: str, shapes: Shapes, accepted: Any) -> list[InputShape]:
    """Those that the checkpoint's processor makes. An image model without one goes by its config."""
    made = processed_shapes(model, kind)
    rows = {name: one for name in accepted for one in made if one.name == name}
    channels = getattr(model.config, "num_channels", None)
    if "pixel_values" in rows and channels not in (None, rows["pixel_values"].dimensions[0].opt):
        rows = {}
    if model.main_input_name not in rows:
        if kind != "images":
            cause = f"{type(model).__name__} has no feature extractor to take default inputs from"
            raise TrtQuantError(cause, remedy=_DESCRIBE)
        rows = {"pixel_values": _shape("pixel_values", channels or 3, *configured_sides(model))}
    main, has_decoder = rows[model.main_input_name].dimensions, "decoder_input_ids" in accepted
    # A mask has the same ranges as the input that it is for.
    chosen: dict[Range, Range] = {}
    if shapes.image_size:
        chosen = dict.fromkeys(main[-2:], shapes.image_size)
    if shapes.length and not has_decoder:
        if kind == "images" or not (lengths := [size for size in main if size.min != size.max]):
            raise _inapplicable("--length", model)
        chosen = dict.fromkeys(lengths, shapes.length)
    batch = shapes.batch or DEFAULT_BATCH
    inputs = [
        _shape(name, batch, *(chosen.get(size, size) for size in one.dimensions), dtype=one.dtype)
        for name, one in rows.items()
    ]
    if has_decoder:
        inputs.append(_shape("decoder_input_ids", batch, shapes.length or default_length(model)))
    return inputs


def configured_sides(model: Any) -> tuple[int, ...]:
    """Return the height and width of an image, by the model's config."""
    size = getattr(model.config, "image_size", None) or DEFAULT_IMAGE_SIZE
    return (size, size) if isinstance(size, int) else tuple(size)


def _inapplicable(flag: str, model: Any) -> TrtQuantError:
    return TrtQuantError(f"{flag} does not apply to a {type(model).__name__}", remedy="Leave it out.")


def default_length(model: Any) -> Range:
    limit = longest_sequence(model) or getattr(model.config, "max_target_positions", None)
    return Range(*(min(size, limit or size) for size in DEFAULT_LENGTH))


def check_length(model: Any, length: Range) -> None:
    if (limit := longest_sequence(model)) and length.max > limit:
        raise TrtQuantError(
            f"{type(model).__name__} has positions for {limit} tokens, not for {length.max}",
            remedy=f"Ask for a length of at most {limit}.",
        )


def _program_inputs(program: ExportedProgram, shapes: Shapes) -> Batch:
    if shapes.batch or shapes.length or shapes.image_size:
        raise TrtQuantError("a .pt2 file has no config to take default inputs from", remedy=_DESCRIBE)
    if not shapes.inputs:
        if not program.example_inputs:
            raise TrtQuantError("the program was saved without example inputs", remedy=_DESCRIBE)
        return Batch((), {})
    args, kwargs = program.call_spec.in_spec.children()
    fakes = {node.name: node.meta.get("val") for node in user_inputs(program)}
    is_flat = all(child.is_leaf() for child in (*args.children(), *kwargs.children()))
    if not is_flat or not all(isinstance(fake, torch.Tensor) for fake in fakes.values()):
        raise TrtQuantError(
            "--input describes plain tensors, but the program takes other arguments too",
            remedy="Export it with the shapes that it should have, and leave --input out.",
        )
    described = {shape.name: shape for shape in shapes.inputs}
    if described.keys() != fakes.keys():
        raise TrtQuantError(f"the program's inputs are {', '.join(fakes)}", remedy=_DESCRIBE)
    inputs = [_as_input(described[name], fake.dtype) for name, fake in fakes.items()]
    return Batch(
        tuple(inputs[: args.num_children]),
        dict(zip(kwargs.context, inputs[args.num_children :], strict=True)),
    )


def _as_input(shape: InputShape, default_type: torch.dtype) -> Input:
    return Input.of_ranges(shape.dimensions, getattr(torch, shape.dtype) if shape.dtype else default_type)


def diffusion_inputs(model: Any, shapes: Shapes) -> list[InputShape]:
    """``--image-size`` is the side of the model's own input, which for a denoiser is the latent."""
    name, config = type(model).__name__, model.config
    needs_more = any(
        config.get(key) for key in ("addition_embed_type", "class_embed_type", "time_cond_proj_dim")
    )
    if name not in _INPUTS or needs_more:
        raise TrtQuantError(
            f"this {name} has no default inputs",
            remedy="Describe each with --input NAME=SHAPE[:TYPE], or let trt_quant.compile_submodule record "
            "them from the pipeline.",
        )
    size = config.get("sample_size") or _FLUX_SIDE
    sides = [
        shapes.image_size or Range.fixed(side) for side in ((size, size) if isinstance(size, int) else size)
    ]
    return _INPUTS[name](config, shapes.batch or _BATCH, sides, shapes.length)


def _shape(name: str, *sizes: Range | int, dtype: str | None = None) -> InputShape:
    return InputShape(
        name, tuple(size if isinstance(size, Range) else Range.fixed(size) for size in sizes), dtype
    )


def _autoencoder(config: Any, batch: Range, sides: list[Range], length: Range | None) -> list[InputShape]:
    return [_shape("sample", batch, config.in_channels, *sides)]


def _unet(config: Any, batch: Range, sides: list[Range], length: Range | None) -> list[InputShape]:
    inputs = [_shape("sample", batch, config.in_channels, *sides), _shape("timestep", dtype="float32")]
    if width := config.get("encoder_hid_dim") or config.get("cross_attention_dim"):
        width = width if isinstance(width, int) else width[0]
        inputs.append(_shape("encoder_hidden_states", batch, length or _CLIP_TOKENS, width))
    return inputs


def _sd3(config: Any, batch: Range, sides: list[Range], length: Range | None) -> list[InputShape]:
    return [
        _shape("hidden_states", batch, config.in_channels, *sides),
        _shape("encoder_hidden_states", batch, length or _SD3_TOKENS, config.joint_attention_dim),
        _shape("pooled_projections", batch, config.pooled_projection_dim),
        _shape("timestep", batch, dtype="float32"),
    ]


def _flux(config: Any, batch: Range, sides: list[Range], length: Range | None) -> list[InputShape]:
    # Its pipeline packs each 2 x 2 of the latent into a token.
    patches = Range(*(max(height // 2 * (width // 2), 1) for height, width in zip(*sides, strict=True)))
    tokens, axes = length or _T5_TOKENS, len(config.axes_dims_rope)
    return [
        _shape("hidden_states", batch, patches, config.in_channels),
        _shape("encoder_hidden_states", batch, tokens, config.joint_attention_dim),
        _shape("pooled_projections", batch, config.pooled_projection_dim),
        _shape("timestep", batch),
        *([_shape("guidance", batch, dtype="float32")] if config.guidance_embeds else []),
        _shape("img_ids", patches, axes),
        _shape("txt_ids", tokens, axes),
    ]


_INPUTS: dict[str, Callable[[Any, Range, list[Range], Range | None], list[InputShape]]] = {
    "AutoencoderKL": _autoencoder,
    "FluxTransformer2DModel": _flux,
    "SD3Transformer2DModel": _sd3,
    "UNet2DConditionModel": _unet,
    "UNet2DModel": _unet,
}
