"""Reads torchao's tensor classes, live or from a file, into packed weights and input quantizers.

It needs no torchao.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trt_quant.detection.torchao import activations
from trt_quant.errors import TrtQuantError
from trt_quant.formats import (
    FP4,
    FP8,
    INT4,
    INT8,
    NVFP4,
    PER_TENSOR,
    WHOLE,
    Element,
    Format,
    InputQuantizer,
    PackedWeight,
)

_FLOAT_TYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}


@dataclass(frozen=True)
class TensorParts:
    """What a tensor subclass is made of.

    Attributes:
        kind: The name of torchao's class.
        tensors: The components that are present, such as ``qdata`` and ``scale``.
        attributes: Types and enum members by name; a dataclass as a dict with its class under ``"kind"``.
    """

    kind: str
    tensors: Mapping[str, Tensor]
    attributes: Mapping[str, Any]

    @classmethod
    def of_tensor(cls, tensor: Tensor) -> TensorParts:
        def fields(group: str) -> dict[str, Any]:
            names = [*getattr(tensor, group, ()), *getattr(tensor, f"optional_{group}", ())]
            return {name: getattr(tensor, name) for name in names}

        return cls(
            type(tensor).__name__,
            {name: part.detach() for name, part in fields("tensor_data_names").items() if part is not None},
            {name: _from_object(value) for name, value in fields("tensor_attribute_names").items()},
        )

    @classmethod
    def of_metadata(cls, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> TensorParts:
        """Read a tensor's entry in the header of a safetensors file."""
        attributes = {name: _from_json(value) for name, value in metadata["_data"].items()}
        return cls(metadata["_type"], tensors, attributes)


def _from_object(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if dataclasses.is_dataclass(value):
        fields = {field.name: _from_object(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"kind": type(value).__name__, **fields}
    return value


def _from_json(value: Any) -> Any:
    if not isinstance(value, dict) or "_type" not in value:
        return value
    if not isinstance(value["_data"], dict):
        return value["_data"]
    return {"kind": value["_type"], **{name: _from_json(item) for name, item in value["_data"].items()}}


@dataclass(frozen=True)
class LayerQuantization:
    """How one layer is quantized: it computes ``output(op(input(x), weight()))``.

    An embedding ignores `input`.
    """

    weight: PackedWeight
    input: InputQuantizer | None = None
    output: InputQuantizer | None = None


def is_torchao_tensor(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and any(
        base.__module__.partition(".")[0] == "torchao" for base in type(tensor).__mro__
    )


def read_tensor(tensor: Tensor, where: str) -> LayerQuantization:
    """Read a live torchao tensor. The result shares its memory where the layouts agree."""
    return read_parts(TensorParts.of_tensor(tensor), where)


def read_parts(parts: TensorParts, where: str) -> LayerQuantization:
    """Read a torchao tensor's parts. `where` names the tensor in errors."""
    try:
        if parts.kind not in _READERS:
            raise TrtQuantError(f"torchao's {parts.kind} can't be read", remedy=_readable_packing(parts.kind))
        reader, known = _READERS[parts.kind]
        if unknown := sorted(set(parts.tensors) - {"qdata", "scale", *known}):
            raise TrtQuantError(
                f"this {parts.kind} has the component {unknown[0]!r}, whose meaning is unknown",
                remedy="Quantize with torchao 0.18.",
            )
        return reader(parts)
    except TrtQuantError as error:
        raise TrtQuantError(error.cause, where=where, remedy=error.remedy) from None
    except KeyError as error:
        raise TrtQuantError(
            f"this {parts.kind} lacks, or has an unknown value for, {error}",
            where=where,
            remedy="Quantize with torchao 0.18.",
        ) from None


def _readable_packing(kind: str) -> str:
    if kind.startswith("Int4"):
        return 'Quantize with int4_packing_format="plain", or with IntxWeightOnlyConfig(torch.int4).'
    if kind.startswith("Intx"):
        return 'Quantize with intx_packing_format="unpacked_to_int8".'
    if kind.startswith("Float8"):
        return "Quantize with packing_format=Float8PackingFormat.PLAIN."
    return f"Use a config that gives one of {', '.join(_READERS)}."


def _int8(parts: TensorParts) -> LayerQuantization:
    tensors = parts.tensors
    quantizer = activations.int8(
        parts.attributes.get("act_quant_kwargs"),
        tensors.get("act_quant_scale"),
        tensors.get("act_quant_zero_point"),
        tensors.get("act_pre_scale"),
    )
    return LayerQuantization(_unpacked_weight(parts, INT8, torch.int8), quantizer)


def _intx(parts: TensorParts) -> LayerQuantization:
    narrow = parts.attributes["target_dtype"] in ("int1", "int2", "int3", "int4")
    weight = _unpacked_weight(parts, INT4 if narrow else INT8, torch.int8)
    return LayerQuantization(
        weight, activations.intx(parts.attributes["activation_quantization"], weight.dtype)
    )


def _float8(parts: TensorParts) -> LayerQuantization:
    tensors, attributes = parts.tensors, parts.attributes
    activations.require_e4m3(str(tensors["qdata"].dtype).removeprefix("torch."))
    return LayerQuantization(
        _unpacked_weight(parts, FP8, torch.float8_e4m3fn),
        activations.float8(attributes.get("act_quant_kwargs"), tensors.get("act_quant_scale")),
        activations.float8(attributes.get("output_act_quant_kwargs"), tensors.get("output_act_quant_scale")),
    )


def _unpacked_weight(parts: TensorParts, element: Element, stored: torch.dtype) -> PackedWeight:
    codes, scale, zero_point = _codes(parts, stored), parts.tensors["scale"], parts.tensors.get("zero_point")
    if element == INT4 and (codes.min() < INT4.low or codes.max() > INT4.high):
        raise TrtQuantError("qdata has values that don't fit in 4 bits", remedy="Quantize the model again.")
    # Float8Tensor may leave its block size out.
    extents = parts.attributes.get("block_size") or [
        size // count for size, count in zip(codes.shape, scale.shape or (1,) * codes.dim(), strict=True)
    ]
    format = Format(element, _block(extents, codes.shape))
    _check_scales(format, codes.shape, scale=scale, zero_point=zero_point)
    dtype = _FLOAT_TYPES[parts.attributes.get("dtype") or "float32"]
    return PackedWeight.from_codes(codes, scale, format, dtype, zero_point=zero_point)


def _int4(parts: TensorParts) -> LayerQuantization:
    payload, shape = _codes(parts, torch.int8, torch.uint8), tuple(parts.attributes["shape"])
    if payload.shape != (*shape[:-1], shape[-1] // 2) or parts.attributes["block_size"][-2] != 1:
        raise _transposed(parts)
    # Stored as [groups, rows]. The "zero point" is a float that is added after scaling.
    scale, offset = (parts.tensors[name].mT.contiguous() for name in ("scale", "zero_point"))
    format = Format(INT4, _block(parts.attributes["block_size"], shape))
    _check_scales(format, shape, scale=scale, zero_point=offset)
    return LayerQuantization(
        PackedWeight(payload, scale, None, offset, shape, format, scale.dtype),
        activations.int4(parts.attributes.get("activation_dtype"), parts.tensors.get("act_pre_scale")),
    )


def _nvfp4(parts: TensorParts) -> LayerQuantization:
    attributes, tensors = parts.attributes, parts.tensors
    global_scale = tensors.get("per_tensor_scale")
    if global_scale is not None and global_scale.numel() > 1:
        raise TrtQuantError(
            "NVFP4 with a global scale for each expert can't be read",
            remedy="Quantize with use_dynamic_per_tensor_scale=False.",
        )
    return LayerQuantization(
        _microscaled_weight(parts, NVFP4.replace(block=(1, attributes["block_size"])), global_scale),
        activations.nvfp4(attributes.get("act_quant_kwargs"), tensors.get("act_per_tensor_scale")),
    )


def _mx(parts: TensorParts) -> LayerQuantization:
    format = activations.mx_format(parts.attributes["elem_dtype"], parts.attributes["block_size"])
    return LayerQuantization(
        _microscaled_weight(parts, format, None), activations.mx(parts.attributes["act_quant_kwargs"])
    )


def _microscaled_weight(parts: TensorParts, format: Format, global_scale: Tensor | None) -> PackedWeight:
    stored = (torch.uint8, torch.float4_e2m1fn_x2) if format.element == FP4 else (torch.float8_e4m3fn,)
    payload, scale = _codes(parts, *stored), parts.tensors["scale"]
    if payload.stride(-2) < payload.stride(-1):
        raise _transposed(parts)
    shape = (*payload.shape[:-1], payload.shape[-1] * 8 // format.element.bits)
    if parts.attributes.get("is_swizzled_scales"):
        scale = _unswizzle(scale, format.scale_shape(shape))
    if format.scale_type == "fp8" and scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e4m3fn)
    _check_scales(format, shape, scale=scale)
    dtype = _FLOAT_TYPES[parts.attributes["orig_dtype"]]
    return PackedWeight(payload.view(torch.uint8), scale, global_scale, None, shape, format, dtype)


def _unswizzle(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo cuBLAS's layout: tiles of 128 x 4 scales, in which rows 32 apart are neighbours."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    down, across = -(-rows // 128), -(-columns // 4)
    if scale.numel() != down * across * 512:
        raise TrtQuantError(
            f"scale has {scale.numel()} values, not the {down * across * 512} of {list(shape)} swizzled",
            remedy="Quantize the model again.",
        )
    tiles = scale.view(torch.uint8).reshape(down, across, 32, 4, 4)
    padded = tiles.permute(0, 3, 2, 1, 4).reshape(down * 128, across * 4)
    return padded[:rows, :columns].reshape(tuple(shape)).contiguous().view(scale.dtype)


def _codes(parts: TensorParts, *dtypes: torch.dtype) -> Tensor:
    codes = parts.tensors["qdata"]
    if codes.dtype not in dtypes:
        raise TrtQuantError(f"qdata is {codes.dtype}, not {dtypes[0]}", remedy="Quantize the model again.")
    return codes


def _block(extents: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    block = tuple(WHOLE if extent == size else extent for extent, size in zip(extents, shape, strict=True))
    return PER_TENSOR if set(block) == {WHOLE} else block


def _check_scales(format: Format, shape: Sequence[int], **parts: Tensor | None) -> None:
    expected = format.scale_shape(shape)
    for name, part in parts.items():
        if part is not None and [n for n in part.shape if n != 1] != [n for n in expected if n != 1]:
            raise TrtQuantError(
                f"{name} has shape {list(part.shape)}, but a weight of shape {list(shape)} in "
                f"{format.describe()} needs {list(expected)}",
                remedy="Quantize the model again.",
            )


def _transposed(parts: TensorParts) -> TrtQuantError:
    return TrtQuantError(
        f"this {parts.kind} is not packed along its last dimension",
        remedy="Quantize the weight after transposing it, not before.",
    )


# Each class's reader, and the components that it uses besides qdata and scale.
_READERS: dict[str, tuple[Callable[[TensorParts], LayerQuantization], tuple[str, ...]]] = {
    "Int8Tensor": (_int8, ("zero_point", "act_quant_scale", "act_quant_zero_point", "act_pre_scale")),
    "IntxUnpackedToInt8Tensor": (_intx, ("zero_point",)),
    "Int4Tensor": (_int4, ("zero_point", "act_pre_scale")),
    "Float8Tensor": (_float8, ()),
    "PrototypeFloat8Tensor": (_float8, ("act_quant_scale", "output_act_quant_scale")),
    "NVFP4Tensor": (_nvfp4, ("per_tensor_scale", "act_per_tensor_scale")),
    "MXTensor": (_mx, ()),
}
