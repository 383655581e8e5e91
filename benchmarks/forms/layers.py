"""The kinds of layer, each with its formats and the choices that make its forms."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.forms.network import Network
from trt_quant.signature.shapes import Range

_WIDTH = 1024
_SCALES = ("channel_fp32", "channel_fp16", "tensor", "channel_after")


class Layer(NamedTuple):
    """`add` gets the network, the format and a value of each choice, and returns the network's outputs."""

    input_shape: Sequence[int | Range]
    formats: Sequence[str]
    choices: Mapping[str, Sequence[str]]
    add: Callable[..., Sequence[Any]]


def _operands(net: Network, values: Any, shape: Sequence[int], format: str, scales: str) -> tuple[Any, Any]:
    per_channel = scales in ("channel_fp32", "channel_fp16")
    scale_type = torch.half if scales == "channel_fp16" else torch.float32
    weight = net.weight(shape, format, shape[:1] if per_channel else (), scale_type)
    return net.rounded(values, format, scale_type), weight


def _epilogue(net: Network, values: Any, channels: Sequence[int], scales: str, bias: str) -> Any:
    if scales == "channel_after":
        values = net.elementwise("PROD", values, net.floats(channels))
    if bias == "after":
        values = net.elementwise("SUM", values, net.floats(channels))
    return net.relu(values)


def _linears(net: Network, format: str, scales: str, bias: str) -> list[Any]:
    values = net.input
    for _ in range(2):
        values = net.linear(*_operands(net, values, (_WIDTH, _WIDTH), format, scales))
        values = _epilogue(net, values, (1, _WIDTH), scales, bias)
    return [values]


def _convolutions(net: Network, format: str, scales: str, bias: str) -> list[Any]:
    values = net.input
    for _ in range(2):
        inside = net.floats([64]) if bias == "inside" else None
        values = net.convolution(*_operands(net, values, (64, 64, 3, 3), format, scales), inside)
        values = _epilogue(net, values, (1, 64, 1, 1), scales, bias)
    return [values]


def _weight_only(net: Network, format: str, scales: str, rows: str) -> list[Any]:
    shape = (_WIDTH, _WIDTH // 128) if format == "INT4" else (_WIDTH,)
    weight = net.weight((_WIDTH, _WIDTH), format, shape, torch.half if scales == "fp16" else torch.float32)
    values = net.relu(net.input)
    if rows == "as_given":
        return [net.linear(values, net.reshaped(weight, (1, _WIDTH, _WIDTH)))]
    values = net.reshaped(values, (-1, _WIDTH))
    if rows == "fenced":
        values = net.negated(net.negated(values))
    return [net.linear(values, weight)]


def _projections(net: Network, format: str, layers: str) -> list[Any]:
    count, outputs = (1, 3 * _WIDTH) if layers == "merged" else (3, _WIDTH)
    values = net.input if format == "INT4" else net.rounded(net.input, format)
    scales = (outputs, _WIDTH // 128) if format == "INT4" else ()
    return [net.linear(values, net.weight((outputs, _WIDTH), format, scales)) for _ in range(count)]


LAYERS = {
    "linear": Layer((512, _WIDTH), ("INT8", "FP8"), {"scales": _SCALES, "bias": ("after", "none")}, _linears),
    "convolution": Layer(
        (8, 64, 56, 56),
        ("INT8", "FP8"),
        {"scales": _SCALES, "bias": ("inside", "after", "none")},
        _convolutions,
    ),
    "weight-only": Layer(
        (4, Range(1, 32, 128), _WIDTH),
        ("INT8", "INT4", "FP8"),
        {"scales": ("fp32", "fp16"), "rows": ("as_given", "flattened", "fenced")},
        _weight_only,
    ),
    "projections": Layer(
        (512, _WIDTH), ("INT8", "FP8", "INT4"), {"layers": ("apart", "merged")}, _projections
    ),
}
