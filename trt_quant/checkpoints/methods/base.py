"""What the quantization methods share: their interface, a layer's stored tensors, and bit unpacking."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trt_quant.checkpoints.folder import DOWNLOAD_AGAIN
from trt_quant.checkpoints.shards import FLOAT_TYPES, Shards
from trt_quant.detection.torchao.tensors import LayerQuantization
from trt_quant.errors import TrtQuantError
from trt_quant.formats import INT4, INT8, WHOLE, Format


@dataclass
class QuantizedLayer:
    """A module and its stored tensors, each named by the last part of its key, such as ``weight_scale``.

    Attributes:
        name: The module's path in the model.
        stored_name: Its path in the checkpoint.
        keys: The full key of each tensor.
    """

    name: str
    stored_name: str
    module: nn.Module
    shards: Shards
    keys: dict[str, str] = field(default_factory=dict)

    def __contains__(self, part: str) -> bool:
        return part in self.keys

    @property
    def weight(self) -> Tensor:
        """The module's weight on the meta device, whose shape and type the checkpoint must match."""
        weight = self.module._parameters.get("weight")
        if weight is None or weight.dim() < 2:
            cause = f"is stored for a {type(self.module).__name__}, which has no weight to quantize"
            raise self.error(max(self.keys, key=len), cause)
        return weight

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        if len(self.shape) != 2:
            cause = f"is packed as a matrix, but the model's weight has shape {list(self.shape)}"
            raise self.error(next(iter(self.keys)), cause, "Leave this layer out when quantizing.")
        return self.shape[0], self.shape[1]

    def has_codes(self, part: str = "weight") -> bool:
        """Whether the checkpoint has this tensor in a quantized type, and not in a plain float type."""
        return part in self and self.shards.entries[self.keys[part]].dtype not in FLOAT_TYPES

    def stored_shape(self, part: str) -> tuple[int, ...]:
        if part not in self:
            raise self.error(part, "is missing")
        return self.shards.entries[self.keys[part]].shape

    def take(self, part: str, shape: Sequence[int] | None = None, dtypes: Sequence[str] = ()) -> Tensor:
        """Read a required tensor, checking its type and its shape. Dimensions of size 1 may differ."""
        found = self.stored_shape(part)
        dtype = self.shards.entries[self.keys[part]].dtype
        if dtypes and dtype not in dtypes:
            raise self.error(part, f"is {dtype}, but the config calls for {' or '.join(dtypes)}")
        if shape is not None and _squeezed(found) != _squeezed(shape):
            raise self.error(part, f"has shape {list(found)}, but the config calls for {list(shape)}")
        tensor = self.shards.take(self.keys[part])
        if "scale" in part and not tensor.float().isfinite().all():
            raise self.error(part, "holds NaN or infinity", "Calibrate and export the model again.")
        return tensor if shape is None else tensor.reshape(tuple(shape))

    def scale(self, part: str, shape: Sequence[int]) -> Tensor:
        return self.take(part, shape, FLOAT_TYPES)

    def positive_scalar(self, part: str) -> Tensor:
        scale = self.scale(part, ()).float()
        if scale <= 0:
            raise self.error(
                part, f"is {float(scale)}, not positive", "Calibrate and export the model again."
            )
        return scale

    def microscales(self, part: str, shape: Sequence[int], scale_type: str) -> Tensor:
        if scale_type == "fp8":
            return self.take(part, shape, ["F8_E4M3"])
        exponents = self.take(part, shape, ["U8", "F8_E8M0"]).view(torch.uint8)
        if (exponents == 255).any():
            raise self.error(part, "holds NaN", "Calibrate and export the model again.")
        return exponents

    def error(self, part: str, cause: str, remedy: str = DOWNLOAD_AGAIN) -> TrtQuantError:
        return self.shards.error(self.keys.get(part, f"{self.stored_name}.{part}"), cause, remedy)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


class Method:
    """Reads one way of storing quantized weights. The base class itself reads a float checkpoint.

    Attributes:
        quantizes_kv_cache: Whether the config asks for a quantized KV cache.
        missing_input_scales: The keys of static input scales that the config calls for and no file has.
    """

    def __init__(self) -> None:
        self.quantizes_kv_cache = False
        self.missing_input_scales: list[str] = []

    def prepare(self, model: nn.Module) -> None:
        """Change the empty model's structure as the library that wrote the checkpoint did."""

    def read(self, layer: QuantizedLayer) -> dict[str, LayerQuantization]:
        """Read a layer's quantized parameters, by name. The loader reads the rest as plain tensors."""
        return {}

    def input_scale(self, layer: QuantizedLayer, part: str) -> Tensor | None:
        if part in layer:
            return layer.positive_scalar(part)
        self.missing_input_scales.append(f"{layer.stored_name}.{part}")
        return None


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Unpack the first `count` unsigned fields along the last dimension, lowest bits first, as int16."""
    octets = words.flatten().contiguous().view(torch.uint8).reshape(*words.shape[:-1], -1)
    if 8 % bits == 0:
        fields = torch.stack([octets >> shift for shift in range(0, 8, bits)], dim=-1).flatten(-2)
        return (fields[..., :count] & (2**bits - 1)).to(torch.int16)
    # A field may straddle two bytes.
    start = torch.arange(count) * bits
    padded = F.pad(octets, (0, 1)).to(torch.int32)
    pairs = padded[..., start // 8] | (padded[..., start // 8 + 1] << 8)
    return ((pairs >> (start % 8).int()) & (2**bits - 1)).to(torch.int16)


def centred(fields: Tensor, bits: int) -> Tensor:
    """Shift unsigned codes or zero points into the signed range, which keeps their differences."""
    return (fields - 2 ** (bits - 1)).to(torch.int8)


def integer_format(bits: int, block: tuple[int, ...]) -> Format:
    return Format(INT4 if bits <= 4 else INT8, block)


def column_order(layer: QuantizedLayer, part: str, group_size: int) -> Tensor | None:
    """Return the permutation that sorts the columns by their stored group index; None if they are sorted."""
    if part not in layer:
        return None
    columns = layer.matrix_shape[1]
    groups = layer.take(part, (columns,), ["I32", "I64"]).long()
    in_order = torch.arange(columns) // (columns if group_size == WHOLE else group_size)
    # compressed-tensors fills an unused index with -1.
    if torch.equal(groups, in_order) or (groups == -1).all():
        return None
    ascending, order = groups.sort(stable=True)
    if not torch.equal(ascending, in_order):
        raise layer.error(part, f"doesn't split the {columns} columns into groups of {group_size}")
    return order
