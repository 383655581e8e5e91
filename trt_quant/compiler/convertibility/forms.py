"""The operators that may enter an engine, each with the types that its operands and results may have.

``tests/end_to_end/conformance`` fails unless a sample reaches an engine for each operator in each of its
types, and with dynamic sizes.
"""

from __future__ import annotations

import operator
from typing import Any

import torch

from trt_quant.ir.operators import aten

FLOATS = frozenset({torch.float32, torch.float16, torch.bfloat16})
NUMBERS = FLOATS | {torch.int8, torch.int32, torch.int64}
ANY = NUMBERS | {torch.bool}

_ATEN: dict[frozenset[torch.dtype], str] = {
    ANY: """
        add.Tensor add.Scalar mul.Tensor mul.Scalar div.Tensor div.Scalar maximum minimum clamp clamp.Tensor
        atan2 sign isnan isinf exp expm1 log log1p log2 log10 sqrt erf sigmoid tanh
        sin cos tan sinh cosh asin acos atan asinh acosh atanh
        eq.Tensor eq.Scalar ne.Tensor ne.Scalar lt.Tensor lt.Scalar le.Tensor le.Scalar
        gt.Tensor gt.Scalar ge.Tensor ge.Scalar
        logical_and logical_or logical_xor logical_not where.self _to_copy
        sum sum.dim_IntList prod prod.dim_int cumsum amax amin max max.dim min min.dim sort
        any any.dim any.dims all all.dim all.dims
        reshape permute unsqueeze squeeze.dim squeeze.dims expand repeat cat slice.Tensor flip roll
        split.Tensor split_with_sizes constant_pad_nd
        select.int index_select gather index.Tensor index_put scatter.src scatter.value
        full sym_size.int
    """,
    NUMBERS: """
        sub.Tensor sub.Scalar div.Tensor_mode div.Scalar_mode floor_divide floor_divide.Scalar
        remainder.Tensor remainder.Scalar fmod.Tensor fmod.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
        pow.Scalar abs neg floor ceil round trunc relu argmax argmin topk arange.start_step scalar_tensor
        embedding reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d
    """,
    FLOATS: """
        gelu leaky_relu elu hardsigmoid softplus _prelu_kernel _softmax mean mean.dim
        linear matmul mm bmm addmm mv dot convolution
        native_layer_norm native_group_norm _native_batch_norm_legit_no_training
        max_pool2d max_pool3d avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
        upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec upsample_linear1d.vec
        upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_bicubic2d.vec grid_sampler_2d
    """,
    FLOATS | {torch.bool}: "scaled_dot_product_attention",
    ANY - FLOATS: "bitwise_not",
    frozenset({torch.bool}): """
        bitwise_and.Tensor bitwise_and.Scalar bitwise_or.Tensor bitwise_or.Scalar
        bitwise_xor.Tensor bitwise_xor.Scalar
    """,
}
_ON_SIZES = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod),
    *(operator.pow, operator.neg, operator.abs, operator.and_, operator.or_),
    *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
    *(torch.sym_max, torch.sym_min, torch.sym_float, torch.sym_not, torch.sym_ite),
)


def _overload(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


TESTED_TYPES: dict[Any, frozenset[torch.dtype]] = {
    **{_overload(name): types for types, names in _ATEN.items() for name in names.split()},
    **dict.fromkeys(_ON_SIZES, frozenset()),
}
