"""Computes torchao's result for a linear layer on the CPU, even where its kernel needs a GPU.

This is what our formats are checked against, so it must not use them.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def reference_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear`` for a float or torchao weight, on any device."""
    without_kernel = _WITHOUT_KERNEL.get(type(weight).__name__)
    return without_kernel(x, weight, bias) if without_kernel else F.linear(x, weight, bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Compute a linear layer in FP32, as the kernels do when they accumulate exact products."""
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(dtype)


def _int8(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    options, scale = weight.act_quant_kwargs, weight.act_quant_scale
    # torchao's forward ignores a weight's zero point, and wants a static scale to have the input's rank.
    has_zero_point = weight.zero_point is not None and bool(weight.zero_point.any())
    # In FP16 it also overflows, as it applies the weight's scale last.
    if not has_zero_point and x.dtype != torch.float16 and (scale is None or scale.dim() == x.dim()):
        return F.linear(x.contiguous(), weight, bias)
    rounded = x if weight.act_pre_scale is None else x * weight.act_pre_scale
    if options is not None:
        if scale is not None and scale.numel() == 1:
            scale = scale.reshape([1] * x.dim())
        rounded = type(weight).from_hp(
            rounded.contiguous(),
            options.granularity,
            mapping_type=options.mapping_type,
            scale=scale,
            zero_point=weight.act_quant_zero_point,
            reduce_range=options.reduce_range,
        )
        rounded = rounded.dequantize(torch.float32)
    return _product(rounded, weight.dequantize(torch.float32), bias, x.dtype)


def _round_to_float8(values: Tensor, options: Any, scale: Tensor | None) -> Tensor:
    from torchao.quantization import quant_primitives as primitives
    from torchao.quantization.utils import get_block_size

    if options is None:
        return values
    values = values.contiguous()
    if scale is None:
        scale = primitives._choose_scale_float8(
            values,
            list(get_block_size(values.shape, options.granularity)),
            options.float8_dtype,
            hp_value_lb=options.hp_value_lb,
            hp_value_ub=options.hp_value_ub,
        )
        # A row of zeros would become 0 / 0, which torchao's GPU kernels avoid.
        scale = torch.where(scale == 0, 1.0, scale)
    elif scale.numel() == 1:
        scale = scale.reshape(())
    codes = primitives._quantize_affine_float8(values, scale, options.float8_dtype)
    return primitives._dequantize_affine_float8(codes, scale, torch.float32)


def _float8(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    rounded = _round_to_float8(x, weight.act_quant_kwargs, getattr(weight, "act_quant_scale", None))
    weight_type = x.dtype if weight.act_quant_kwargs is None else torch.float32
    result = _product(rounded, weight.dequantize(weight_type), bias, x.dtype)
    options = getattr(weight, "output_act_quant_kwargs", None)
    return _round_to_float8(result, options, getattr(weight, "output_act_quant_scale", None)).to(x.dtype)


def _int4(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """Compute ``Int4Tensor``'s layer from the layout that MSLK's kernels read. torchao has no CPU code."""
    from torchao.quantization import PerRow
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    pairs = weight.qdata.view(torch.int8)
    codes = torch.stack([(pairs << 4) >> 4, pairs >> 4], dim=-1).flatten(-2)
    group = torch.arange(codes.shape[-1], device=codes.device) // weight.block_size[-1]
    values = codes * weight.scale.float()[group].T + weight.zero_point.float()[group].T
    rounded = x if weight.act_pre_scale is None else x * weight.act_pre_scale
    if weight.activation_dtype == torch.float8_e4m3fn:
        rounded = _round_to_float8(rounded.float(), QuantizeTensorToFloat8Kwargs(granularity=PerRow()), None)
    return _product(rounded, values, bias, x.dtype)


def _nvfp4(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    from torchao.prototype.mx_formats.nvfp4_tensor import per_tensor_amax_to_scale

    options = weight.act_quant_kwargs
    if options is None:
        return F.linear(x.contiguous(), weight, bias)
    scale = weight.act_per_tensor_scale
    if options.use_dynamic_per_tensor_scale:
        scale = per_tensor_amax_to_scale(x.abs().max()) if x.any() else None
    rows = x.float().reshape(-1, x.shape[-1]).contiguous()
    rounded = type(weight).to_nvfp4(rows, options.block_size, scale).dequantize(torch.float32)
    return _product(rounded.reshape(x.shape), weight.dequantize(torch.float32), bias, x.dtype)


def _mx(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    options, rows = weight.act_quant_kwargs, x.float().reshape(-1, x.shape[-1]).contiguous()
    if options is not None:
        quantized = type(weight).to_mx(rows, options.elem_dtype, options.block_size, options.scaling_mode)
        rows = quantized.dequantize(torch.float32)
    return _product(rows.reshape(x.shape), weight.dequantize(torch.float32), bias, x.dtype)


_WITHOUT_KERNEL = {
    "Int8Tensor": _int8,
    "Float8Tensor": _float8,
    "PrototypeFloat8Tensor": _float8,
    "Int4Tensor": _int4,
    "NVFP4Tensor": _nvfp4,
    "MXTensor": _mx,
}
