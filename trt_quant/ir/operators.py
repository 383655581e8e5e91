"""The classes of operators, each listed once.

They go by name, so one list serves torch functions, exported and lowered graphs, and in-place forms.
"""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import fx

aten = torch.ops.aten

Kind = Literal["matmul", "convolution", "attention", "embedding", "quantizer"]

VIEWS = frozenset(
    {
        "view",
        "reshape",
        "flatten",
        "unflatten",
        "permute",
        "transpose",
        "t",
        "squeeze",
        "unsqueeze",
        "expand",
        "slice",
        "select",
    }
)
"""They select or rearrange the values of one tensor."""
SPLITS = frozenset({"split", "split_with_sizes", "chunk"})
"""They return several views."""
MOVES = VIEWS | {"contiguous", "clone", "dropout", "getitem", "to_copy", "alias"}
"""They leave each value as it is, so TensorRT carries a Q/DQ across them."""
GATHERS = frozenset({"cat", "index", "flip", "slice_scatter", "copy"})
"""They copy the values of one or more tensors into a new one."""
ACTIVATIONS = frozenset(
    {"relu", "relu6", "hardtanh", "clamp", "leaky_relu", "silu", "gelu", "hardswish", "sigmoid", "tanh"}
)
ARITHMETIC = frozenset({"add", "sub", "mul", "div"})

MATMULS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
"""Each with the position of the first of its two operands."""
CONVOLUTIONS = frozenset(
    {"convolution", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))}
)
ATTENTION = "scaled_dot_product_attention"

LOWERED_MATMULS = (aten.matmul.default, aten.mm.default, aten.bmm.default, aten.addmm.default)
"""What remains of `MATMULS` after decomposing, besides ``linear``."""
ADAPTIVE_POOLS = (
    aten.adaptive_avg_pool2d.default,
    aten.adaptive_avg_pool3d.default,
    aten._adaptive_avg_pool2d.default,
    aten._adaptive_avg_pool3d.default,
)

_QUANTIZERS = (
    *("quantize_per_tensor", "quantize_per_channel", "quantize_per_token"),
    *("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"),
    *("quantize_affine", "quantize_affine_float8_non_decomposed"),
)
_KINDS: dict[str, Kind] = {
    **dict.fromkeys((*MATMULS, "einsum", "expert_linear"), "matmul"),
    **dict.fromkeys(CONVOLUTIONS, "convolution"),
    ATTENTION: "attention",
    "embedding": "embedding",
    **dict.fromkeys(_QUANTIZERS, "quantizer"),
}


def operator_of(node: Any) -> str:
    """Return the bare name of a node's operator, such as ``relu`` for ``aten.relu_.default``."""
    is_call = getattr(node, "op", None) == "call_function"
    return getattr(node.target, "__name__", "").split(".")[0].strip("_") if is_call else ""


def is_view(node: fx.Node) -> bool:
    return operator_of(node) in VIEWS and node.target is not aten.view.dtype


def swamping_fill(dtype: torch.dtype) -> float:
    """Return the fill value from which on a mask of this type leaves nothing of the scores it is added to."""
    return max(-1e9, 0.9 * torch.finfo(dtype).min)


def kind_of(function: object) -> Kind | None:
    """Return the kind of layer or quantizer that a torch function, tensor method or operator computes."""
    return _KINDS.get(getattr(function, "__name__", "").split(".")[0].removeprefix("__").removesuffix("__"))
