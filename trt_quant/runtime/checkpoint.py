"""Names a value of the user's model in a way that an eager run and an exported graph agree on."""

from __future__ import annotations

from typing import NamedTuple

MODULE_INPUT = "input"

_KINDS = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"), "matmul"),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "convolution"), "convolution"),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), "convolution"),
    "scaled_dot_product_attention": "attention",
    "embedding": "embedding",
    **dict.fromkeys(("quantize_per_tensor", "quantize_per_channel", "quantize_per_token"), "quantizer"),
    **dict.fromkeys(("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"), "quantizer"),
    **dict.fromkeys(("quantize_affine", "quantize_affine_float8_non_decomposed"), "quantizer"),
}


class Checkpoint(NamedTuple):
    """The n-th value of a kind within a module: a layer's result, or a quantizer's or the module's input."""

    module: str
    kind: str
    occurrence: int


def kind_of(function: object) -> str | None:
    """The kind of a torch function, tensor method or operator, if it makes a checkpoint."""
    return _KINDS.get(getattr(function, "__name__", "").split(".")[0].removeprefix("__").removesuffix("__"))
