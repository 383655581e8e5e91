"""The inputs that diffusers' pipelines give their denoisers and autoencoders, from the model's config."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trt_quant.errors import TrtQuantError
from trt_quant.signature.ranges import Range
from trt_quant.signature.shapes import InputShape, Shapes

# Guidance doubles a batch of one image.
_BATCH = Range(1, 2, 2)
_CLIP_TOKENS, _SD3_TOKENS, _T5_TOKENS = 77, 333, 512
_FLUX_SIDE = 128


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
