"""The table of decompositions: Torch-TensorRT's, with ours in place of those that are wrong or missing.

Each function is traced into the graph. One that returns `NotImplemented` leaves its call as it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_quant.ir.graph import always
from trt_quant.ir.operators import aten
from trt_quant.ir.recurrence import RECURRENCE, in_chunks
from trt_quant.upstream import registry

prims = torch.ops.prims

_MAX_UNROLLED = 64
_COMBINATIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "amax": torch.maximum,
    "amin": torch.minimum,
}


@functools.cache
def decompositions(
    experimental: bool = False, attention: bool = False, fp32_accumulation: bool = False
) -> Mapping[Any, Callable[..., Any]]:
    """Return the table for Torch-TensorRT's settings of these names."""
    table = {**registry.decompositions(experimental, attention, fp32_accumulation), **SCATTERS, **_OURS}
    if attention:
        table[aten.scaled_dot_product_attention.default] = _attention
    return table


def _upcast(values: Tensor) -> Tensor:
    return values.float() if values.element_size() < 4 else values


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention as two matmuls. The scores are in FP32, as in torch: in 16 bits they overflow or blur."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = _upcast(query) @ _upcast(key).transpose(-2, -1)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = torch.where(columns > rows.unsqueeze(1), -torch.inf, scores)
    if attn_mask is None:
        return scores.softmax(-1).to(value.dtype) @ value
    mask, attends = open_empty_rows(attn_mask, scores.dtype)
    scores = torch.where(mask, scores, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).to(value.dtype) @ value * attends.to(value.dtype)


def open_empty_rows(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the mask with each fully masked row unmasked, and a factor that is 0 for those rows.

    Left padding makes such rows. Torch's attention gives zeros for them, but a softmax gives NaN.
    """
    is_bool = mask.dtype == torch.bool
    attends = (mask if is_bool else mask > -torch.inf).to(dtype).amax(-1, keepdim=True)
    is_empty = attends == 0
    return torch.logical_or(mask, is_empty) if is_bool else torch.where(is_empty, 0, mask.to(dtype)), attends


def narrow_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast an additive mask, and keep a finite fill value finite: a row of those attends to all its keys."""
    if mask.dtype == dtype:
        return mask
    largest = min(torch.finfo(one).max for one in (dtype, mask.dtype))
    return torch.where(mask == -torch.inf, mask, mask.clamp(-largest, largest)).to(dtype)


def _log_softmax(values: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Subtract the log of the sum. ``log(softmax(x))`` is infinite where the softmax underflows."""
    shifted = _upcast(values)
    shifted = shifted - shifted.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(values.dtype)


def _variance(values: Tensor, dims: list[int] | None, correction: Any = 1, **options: Any) -> Tensor:
    """Divide the sum of squared deviations by a count that may vary."""
    count = math.prod(values.shape[axis] for axis in dims) if dims else values.numel()
    deviations = values - values.mean(dims, keepdim=True)
    return (deviations * deviations).sum(dims) / torch.sym_max(count - correction, 0)


def _add_matmul(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """With a `beta` of 0, torch ignores even a NaN in the bias."""
    return left.mm(right) * alpha if isinstance(beta, int | float) and beta == 0 else NotImplemented


def _gates(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = _upcast(values @ weight.t())
    return product if bias is None else product + _upcast(bias)


def _lstm_cell(
    values: Tensor, state: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> tuple[Tensor, Tensor]:
    """One LSTM step, in FP32 after the matmuls. Its terms cancel, so 16-bit roundings would add up."""
    hidden, cell = state
    gates = _gates(values, w_ih, b_ih) + _gates(hidden, w_hh, b_hh)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * _upcast(cell) + admit.sigmoid() * candidate.tanh()
    return (emit.sigmoid() * cell.tanh()).to(values.dtype), cell.to(values.dtype)


def _gru_cell(
    values: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Tensor:
    """One GRU step, in FP32 after the matmuls."""
    fresh, kept = _gates(values, w_ih, b_ih).chunk(3, 1), _gates(hidden, w_hh, b_hh).chunk(3, 1)
    reset, update = ((fresh[gate] + kept[gate]).sigmoid() for gate in (0, 1))
    candidate = (fresh[2] + reset * kept[2]).tanh()
    return (candidate + update * (_upcast(hidden) - candidate)).to(values.dtype)


def _batch_norm(values: Tensor, *arguments: Any) -> Any:
    """Torch's own asks about the batch size, in order to choose a kernel."""
    *parameters, training, momentum, eps, _ = arguments
    if training:
        return NotImplemented
    return aten._native_batch_norm_legit_no_training(values, *parameters, momentum, eps)[0]


def _distances(left: Tensor, right: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(left.unsqueeze(-2) - right.unsqueeze(-3), p, -1)


def _copy(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    extra = max(source.dim() - destination.dim(), 0)
    source = source.reshape(source.shape[extra:]) if extra else source
    return source.to(destination.dtype).expand(destination.shape)


def _windows(values: Tensor, dimension: int, size: Any, step: Any) -> Tensor:
    """Gather the windows of ``Tensor.unfold``. Torch's own decomposition relies on strides."""
    if values.dim() == 0:
        return values.unsqueeze(0).narrow(0, 0, size)
    axis = dimension % values.dim()
    starts = torch.arange((values.shape[axis] - size) // step + 1, device=values.device) * step
    positions = starts.unsqueeze(1) + torch.arange(size, device=values.device)
    return aten.index.Tensor(values, [None] * axis + [positions]).movedim(axis + 1, -1)


def _fold(columns: Tensor, sizes: Sequence[Any], *windows: Sequence[int]) -> Tensor:
    """``F.fold``: each pixel gathers its terms, one axis at a time. TensorRT's scatter can't add them."""
    axes = list(zip(sizes, *windows, strict=True))
    counts = [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, gap, pad, step in axes]
    # Taps and windows down, and then taps and windows across.
    values = columns.unflatten(-1, counts).unflatten(-3, (-1, *windows[0])).transpose(-3, -2)
    for (size, taps, gap, pad, step), count in zip(axes[::-1], counts[::-1], strict=True):
        tap = torch.arange(taps, device=columns.device)
        offsets = torch.arange(size, device=columns.device).unsqueeze(1) + pad - tap * gap
        window = offsets // step
        is_term = (offsets >= 0) & (window < count) & (window * step == offsets)
        # All other positions read the zero at the end.
        positions = torch.where(is_term, tap * count + window, taps * count)
        values = aten.constant_pad_nd(values.flatten(-2), [0, 1])
        values = aten.index.Tensor(values, [None] * (values.dim() - 1) + [positions]).sum(-1)
        values = values.movedim(-1, columns.dim() - 1)
    return values


def _diagonal(values: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    row, column = max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(values.shape[dim1] - row, values.shape[dim2] - column), 0)
    positions = torch.arange(length, device=values.device)
    matrices = values.movedim((dim1, dim2), (-2, -1))
    return aten.index.Tensor(matrices, [None] * (values.dim() - 2) + [positions + row, positions + column])


def _differences(
    values: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Tensor:
    """``torch.diff``. Torch's own decomposition asks how long the axis is."""
    parts = [part for part in (prepend, values, append) if part is not None]
    values = torch.cat(parts, dim) if n and len(parts) > 1 else values
    for _ in range(n):
        later, earlier = aten.slice.Tensor(values, dim, 1), aten.slice.Tensor(values, dim, 0, -1)
        values = later ^ earlier if values.dtype == torch.bool else later - earlier
    return values


def _pixel_shuffle(values: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = values.shape
    channels //= factor * factor
    blocks = values.reshape(*batch, channels, factor, factor, height, width).movedim((-4, -3), (-3, -1))
    return blocks.contiguous().view(*batch, channels, height * factor, width * factor)


def _pixel_unshuffle(values: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = values.shape
    height, width = height // factor, width // factor
    blocks = values.reshape(*batch, channels, height, factor, width, factor).movedim((-3, -1), (-4, -3))
    return blocks.contiguous().view(*batch, channels * factor * factor, height, width)


def _gated(values: Tensor, dim: int = -1) -> Tensor:
    half = values.shape[dim] // 2
    return aten.slice.Tensor(values, dim, 0, half) * aten.slice.Tensor(values, dim, half).sigmoid()


def _broadcast(values: Tensor, shape: Sequence[Any], kept: Sequence[int]) -> Tensor:
    for axis in (axis for axis in range(len(shape)) if axis not in kept):
        values = values.unsqueeze(axis)
    return values.expand(shape)


def _uninitialized(
    shape: Sequence[Any], *strides: Any, dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    return torch.full(shape, 0, dtype=dtype or torch.get_default_dtype(), device=device)


_OURS: dict[Any, Callable[..., Any]] = {
    aten._cdist_forward.default: _distances,
    aten._log_softmax.default: _log_softmax,
    aten.addmm.default: _add_matmul,
    aten.batch_norm.default: _batch_norm,
    aten.col2im.default: _fold,
    aten.copy.default: _copy,
    aten.diagonal.default: _diagonal,
    aten.diagonal_copy.default: _diagonal,
    aten.diff.default: _differences,
    aten.empty.memory_format: _uninitialized,
    aten.empty_permuted.default: _uninitialized,
    aten.empty_strided.default: _uninitialized,
    aten.glu.default: _gated,
    aten.gru_cell.default: _gru_cell,
    aten.lstm_cell.default: _lstm_cell,
    aten.pixel_shuffle.default: _pixel_shuffle,
    aten.pixel_unshuffle.default: _pixel_unshuffle,
    aten.t.default: lambda values: values.permute(1, 0) if values.dim() == 2 else values,
    aten.unfold.default: _windows,
    aten.unfold_copy.default: _windows,
    prims.broadcast_in_dim.default: _broadcast,
    prims.convert_element_type.default: lambda values, dtype: aten._to_copy.default(values, dtype=dtype),
    prims.div.default: lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    prims.sum.default: lambda values, dims, **_: values.sum(dims, dtype=values.dtype) if dims else values,
    prims.transpose.default: aten.permute.default,
    prims.var.default: _variance,
    prims.view_of.default: lambda values: values,
    RECURRENCE: in_chunks,
}


def _select_scatter(base: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    start = index + base.shape[dim] if index < 0 else index
    return _slice_scatter(base, source.unsqueeze(dim), dim, start, start + 1)


def _slice_scatter(
    base: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    """``base[start:end:step] = source`` becomes a concatenation, or else a gather and a select."""
    dim, source = dim % base.dim(), source.to(base.dtype)
    size, length = base.shape[dim], source.shape[dim]
    first = 0 if start is None else torch.sym_max(start + size, 0) if start < 0 else start
    if always(length == 0) or always(length == size):
        return base if always(length == 0) else source
    if all(isinstance(number, int) for number in (size, length, first)) and always(step == 1):
        parts = aten.slice.Tensor(base, dim, 0, first), source, aten.slice.Tensor(base, dim, first + length)
        return torch.cat([part for part in parts if part.shape[dim]], dim)
    # With dynamic sizes, asking which parts are empty would tie the graph to the example's.
    offsets = torch.arange(size, device=base.device) - first
    positions = offsets if always(step == 1) else offsets // step
    inside = (offsets >= 0) & (positions < length)
    if not always(step == 1):
        inside = inside & (positions * step == offsets)
    if not always(length > 0):
        source = aten.constant_pad_nd(source, [0, 0] * (base.dim() - 1 - dim) + [0, 1])
    picked = source.index_select(dim, positions * inside)
    return torch.where(inside.reshape([-1] + [1] * (base.dim() - 1 - dim)), picked, base)


def _index_put(base: Tensor, indices: Sequence[Any], source: Tensor, accumulate: bool = False) -> Any:
    """``base[mask] = number`` becomes a select, and accumulating along one axis becomes ``scatter_add``."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1:
        return NotImplemented
    ((axis, index),) = given
    if index.dtype == torch.bool and always(source.numel() == 1):
        mask = index.reshape([*index.shape] + [1] * (base.dim() - axis - index.dim()))
        number = source.reshape(()).to(base.dtype)
        return torch.where(mask, base + number if accumulate else number, base)
    if not accumulate or index.dim() != 1 or index.dtype == torch.bool or not _is_short(index.shape[0]):
        return NotImplemented
    shape = [*base.shape[:axis], index.shape[0], *base.shape[axis + 1 :]]
    index = torch.where(index < 0, index + base.shape[axis], index).long()
    index = index.reshape([-1] + [1] * (base.dim() - 1 - axis)).expand(shape)
    return _scatter_reduce(base, axis, index, source.to(base.dtype).expand(shape), "sum")


def _index_copy(base: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if base.dim() == 0:
        return source.reshape(())
    return aten.index_put.default(base, [None] * (dim % base.dim()) + [index.reshape(-1)], source)


def _scatter_reduce(
    base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str = "sum", *, include_self: bool = True
) -> Any:
    """TensorRT's scatter only overwrites. So combine one slice at a time: no position repeats within one."""
    ranks_differ = not base.dim() == index.dim() == source.dim() > 0
    if reduce not in _COMBINATIONS or not include_self or ranks_differ or not _is_short(index.shape[dim]):
        return NotImplemented
    for axis, size in enumerate(index.shape):
        source = source if always(source.shape[axis] == size) else aten.slice.Tensor(source, axis, 0, size)
    result, source = (x.float() if x.dtype in (torch.float16, torch.bfloat16) else x for x in (base, source))
    for position in range(index.shape[dim]):
        places, update = index.narrow(dim, position, 1), source.narrow(dim, position, 1)
        result = result.scatter(dim, places, _COMBINATIONS[reduce](result.gather(dim, places), update))
    return result.to(base.dtype)


def _is_short(length: Any) -> bool:
    return isinstance(length, int) and length <= _MAX_UNROLLED


SCATTERS: dict[Any, Callable[..., Any]] = {
    aten.index_copy.default: _index_copy,
    aten.index_put.default: _index_put,
    aten.scatter_add.default: _scatter_reduce,
    aten.scatter_reduce.two: _scatter_reduce,
    aten.select_scatter.default: _select_scatter,
    aten.slice_scatter.default: _slice_scatter,
}
