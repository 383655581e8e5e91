"""What passes record about a node, as one typed value in `Node.meta`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx

from trt_quant.formats.format import Format
from trt_quant.report.reasons import Mode, Reason, Verdict
from trt_quant.signature.probe import Probe

_KEY = "trt_quant"

LayerKind = Literal["linear", "matmul", "experts", "convolution", "attention", "embedding"]
FindScale = Callable[[Tensor, Format], Tensor]


@dataclass(frozen=True)
class Precision:
    """How an operand reaches its layer: in a quantized `format`, or else as plain `dtype`.

    Attributes:
        requantized: For a weight that is requantized at run time, that format.
    """

    dtype: torch.dtype
    format: Format | None = None
    is_weight: bool = False
    requantized: Format | None = None

    @property
    def name(self) -> str:
        """The format's family or the type's name, such as ``int8`` or ``float16``."""
        return self.format.family if self.format else str(self.dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Decision:
    """What lowering decided for one convolution, matmul, attention or embedding of the user's model.

    `weight` is the second operand, also where that is an activation. `softmax` is the format that an
    attention's weights are quantized to, if any.
    """

    module: str
    kind: LayerKind
    verdict: Verdict
    input: Precision | None
    weight: Precision
    weight_bytes: int
    multiply_adds: int
    weight_sqnr_db: float | None
    softmax: Format | None = None

    @property
    def mode(self) -> Mode:
        return self.verdict.mode

    @property
    def reason(self) -> Reason | None:
        return self.verdict.reason

    def overruled(self, mode: Mode, reason: Reason) -> Decision:
        return dataclasses.replace(self, verdict=Verdict(mode, reason))


class Adopted(NamedTuple):
    """The meaning of a library's own quantize operator. `find_scale` gets the operator's second argument."""

    format: Format
    find_scale: FindScale


@dataclass(frozen=True)
class Marks:
    """A node's marks. Most nodes have none.

    Attributes:
        probes: The places in the user's model that hold the same value as the node.
        decisions: On a layer. A merged matmul has one for each original layer.
        direct: On a layer: its converter must add nothing between it and the dequantizes of its operands.
        adopted: On a library's quantize operator that stays in the graph, because it has a converter.
        emulated: On a quantizer: the builder must not see a Q/DQ that it could try to fuse.
        scalar_scale: On a quantizer: its scale must stay a scalar, so that the layer before can fuse it.
        stored: On a packed weight: it is in a form that one TensorRT dequantize takes.
        requantized: On a packed weight: emit floats and a quantize, which the builder packs again.
        routed: It is a step of a mixture of experts, which shuffles the tokens and then restores their order.
        exposed: It is an output of its engine though nothing reads it, which fixes its layout in memory.
        for_gemv: On a matmul of a decoding step: what the user must change for it to be a product and a sum.
        in_fp32: Autocasting must leave the call, and those that it is decomposed into, in FP32.
        unbounded: Its result may be too large for 16 bits, too.
    """

    probes: tuple[Probe, ...] = ()
    decisions: tuple[Decision, ...] = ()
    direct: bool = False
    adopted: Adopted | None = None
    emulated: bool = False
    scalar_scale: bool = False
    stored: bool = False
    requantized: bool = False
    routed: bool = False
    exposed: bool = False
    for_gemv: tuple[str, ...] = ()
    in_fp32: bool = False
    unbounded: bool = False

    @property
    def decision(self) -> Decision | None:
        """The first decision. Those of one node share their mode, kind and input."""
        return self.decisions[0] if self.decisions else None


_NONE = Marks()


def marks(node: Any) -> Marks:
    """Return the node's marks. Anything that is no node has none."""
    return getattr(node, "meta", {}).get(_KEY, _NONE)


def mark(node: fx.Node, **changes: Any) -> fx.Node:
    """Change some of the node's marks, and return the node."""
    node.meta[_KEY] = dataclasses.replace(marks(node), **changes)
    return node


def add_probes(node: fx.Node, *probes: Probe) -> None:
    if probes:
        mark(node, probes=(*marks(node).probes, *probes))
