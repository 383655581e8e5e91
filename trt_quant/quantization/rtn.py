"""Round-to-nearest (RTN) weight quantization, with scales that minimize the squared error."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_quant.detection.experts.packed import as_expert_weights
from trt_quant.formats import FP8, INT4, INT8, NVFP4, PER_ROW, WHOLE, Format, PackedWeight, arithmetic
from trt_quant.formats.noise import estimate_sqnr_db
from trt_quant.quantization.weights import Weight
from trt_quant.targets import capabilities, limits
from trt_quant.targets.quirks import Quirk
from trt_quant.targets.toolchain import Toolchain

# Multiples of the scale at which a block's largest value just fits.
_INT4_CANDIDATES = tuple(1.04 - 0.025 * step for step in range(16))
# FP4's grid is finer below 4, so a larger scale often wins. These are about one FP8 step apart.
_FP4_CANDIDATES = (1.0, 0.84, 0.92, 1.09, 1.19, 1.3, 1.41, 1.53)
# Few enough for the search to stay in a CPU's cache, and on a GPU enough to keep it busy.
_VALUES_AT_ONCE = {"cpu": 2**16}
_VALUES_AT_ONCE_ELSEWHERE = 2**24

FLOAT = "float"

# The MX formats are left out: for weights alone MXFP8 is larger than INT8 and coarser, and MXFP4 saves 6% of
# NVFP4's bytes for about half as much noise again.
FORMATS = {
    "int8": Format(INT8, PER_ROW),
    "fp8": Format(FP8, PER_ROW),
    "int4/128": Format(INT4, (1, 128)),
    "int4/64": Format(INT4, (1, 64)),
    "int4/32": Format(INT4, (1, 32)),
    "nvfp4": NVFP4,
}


@dataclass(frozen=True)
class Grid:
    """The scales of a matrix in a format, in the types in which they are stored."""

    format: Format
    scale: Tensor
    global_scale: Tensor | None = None

    def steps(self, shape: torch.Size) -> Tensor:
        """Return the value of code 1 at each place of the matrix."""
        scale = self.scale.float() if self.global_scale is None else self.scale.float() * self.global_scale
        return arithmetic.spread(scale, self.format, shape).expand(shape)

    def nearest(self, matrix: Tensor) -> Tensor:
        return arithmetic.to_codes(matrix, self.steps(matrix.shape), None, self.format)

    def pack(self, codes: Tensor, dtype: torch.dtype, rows: slice = slice(None)) -> PackedWeight:
        return PackedWeight.from_codes(
            codes[rows], self.scale[rows].clone(), self.format, dtype, global_scale=self.global_scale
        )


def fit_grid(matrix: Tensor, format: Format, dtype: torch.dtype, importance: Tensor | None = None) -> Grid:
    """Choose the scales for an FP32 matrix ``[outputs, inputs]`` of a model whose type is `dtype`.

    `importance` weighs each column's squared error. Eight bits clip nothing, so only four are searched.
    """
    if format.element.bits == 8:
        return Grid(format, covering_scale(matrix, format, dtype))
    global_scale = None
    if format.is_microscaled:
        # A power of two survives the reciprocal that checkpoints store.
        ideal = float(matrix.abs().max()) * max(_FP4_CANDIDATES) / (format.high * FP8.high)
        global_scale = matrix.new_tensor(2.0 ** math.ceil(math.log2(max(ideal, 2.0**-100))))
    blocks = arithmetic.split_last_dimension(matrix, format.block[-1])
    if importance is not None:
        importance = arithmetic.split_last_dimension(importance / importance.max(), format.block[-1])
    rows = max(_VALUES_AT_ONCE.get(matrix.device.type, _VALUES_AT_ONCE_ELSEWHERE) // matrix.shape[1], 1)
    scale = torch.cat([_search(part, format, global_scale, importance) for part in blocks.split(rows)])
    return Grid(format, scale if format.is_microscaled else _in_16_bits(scale, dtype), global_scale)


def covering_scale(values: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    """Return the smallest scales in `dtype` that reach each block's largest magnitude."""
    # Half the range, so that an integer type's extra negative code is used too.
    ideal = arithmetic.block_amax(values, format) / ((format.high - format.low) / 2)
    # An engine holds the scales in the weight's type, so the codes are picked for those.
    scale = ideal.to(dtype)
    return torch.where(scale < ideal, scale.nextafter(scale.new_tensor(torch.inf)), scale)


def _search(blocks: Tensor, format: Format, global_scale: Tensor | None, importance: Tensor | None) -> Tensor:
    low, high = blocks.aminmax(dim=-1)
    fitting = torch.maximum(high / format.high, low / format.low)
    if global_scale is None:
        scales = fitting * fitting.new_tensor(_INT4_CANDIDATES)[:, None, None]
    else:
        scales = FP8.round(fitting / global_scale * fitting.new_tensor(_FP4_CANDIDATES)[:, None, None])
    errors = []
    for steps in (scales if global_scale is None else scales * global_scale).unsqueeze(-1):
        codes = format.element.round(blocks / steps.clamp(min=1e-30)).clamp_(format.low, format.high)
        error = codes.mul_(steps).sub_(blocks).square_()
        errors.append((error if importance is None else error.mul_(importance)).sum(-1))
    return scales.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def _in_16_bits(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Narrow block scales, which are a tenth of the bytes in FP32. They must be normal in FP16."""
    if dtype != torch.float32:
        return scale.to(dtype)
    limits = torch.finfo(torch.float16)
    fits = (scale == 0) | ((scale >= limits.smallest_normal) & (scale <= limits.max))
    return scale.half() if fits.all() else scale


class _InputsFirst(PackedWeight):
    """A packed weight that returns its transpose, for modules such as GPT-2's ``Conv1D``.

    It is stored with its blocks along the rows, as TensorRT requires.
    """

    def forward(self) -> Tensor:
        return super().forward().t()


def formats_of(toolchain: Toolchain) -> list[str]:
    """Return the formats that all targets support. TensorRT documents no INT4 in blocks of 32."""
    return [
        name
        for name, format in FORMATS.items()
        if capabilities.has_type(format.family, toolchain.oldest, toolchain.rtx) and name != "int4/32"
    ]


def suits(weight: Weight, name: str) -> bool:
    """Whether the weight can have this format. TensorRT has block formats only for matrices."""
    return weight.kind == "matrix" or name in ("int8", "fp8", FLOAT)


def int4_that_divides(weight: Weight) -> str:
    """Return the INT4 format with the largest block that divides the weight's rows, or else blocks of 32."""
    return f"int4/{next((block for block in (128, 64) if weight.inputs % block == 0), 32)}"


def pack(weight: Weight, name: str) -> PackedWeight:
    """Round the weight to the named format, with scales that clip nothing."""
    values, format = weight.parameter.detach(), FORMATS[name]
    if weight.kind == "convolution":
        axis = limits.output_axis(transposed=weight.transposed)
        block = tuple(1 if other == axis else WHOLE for other in range(values.dim()))
        return _round(values, format.replace(block=block))
    rows = (values.mT.contiguous() if weight.transposed else values).flatten(0, -2)
    return for_module(weight, _round(rows, format))


def pack_like_torchao(weight: Weight, name: str) -> PackedWeight:
    """Like `pack`, for a linear layer, but it multiplies by the scale's reciprocal as torchao does.

    A block's largest value lies halfway between two integer codes, so that last bit decides which it gets.
    """
    values, format = weight.parameter.detach(), FORMATS[name]
    if format.family not in ("int8", "int4") or weight.transposed:
        return pack(weight, name)
    grid = Grid(format, covering_scale(values, format, values.dtype))
    # The reciprocal of a scale of zero is infinite.
    quotients = (values.float() * grid.steps(values.shape).reciprocal()).nan_to_num(0)
    return for_module(weight, grid.pack(quotients.round().clamp(format.low, format.high), values.dtype))


def pack_searched(
    weight: Weight, name: str, device: torch.device | None = None, rows: Tensor | None = None
) -> PackedWeight:
    """Like `pack`, with the scales that leave the least error. `rows` multiplies a matrix's rows first."""
    if weight.kind == "convolution":
        return pack(weight, name)
    matrix, dtype = weight.matrix(device), weight.parameter.dtype
    matrix = matrix if rows is None else matrix * rows.to(matrix.device)[:, None]
    grid = fit_grid(matrix, FORMATS[name], dtype)
    return for_module(weight, grid.pack(grid.nearest(matrix), dtype))


def for_module(weight: Weight, packed: PackedWeight) -> PackedWeight:
    """Return the packed ``[outputs, inputs]`` in the layout and on the device of the weight's module."""
    if weight.is_stack:
        packed = as_expert_weights(packed, len(weight.parameter), transposed=weight.transposed)
    elif weight.transposed and weight.kind == "matrix":
        parts = packed.payload, packed.scale, packed.global_scale, packed.offset
        packed = _InputsFirst(*parts, packed.shape, packed.format, packed.dtype)
    return packed.to(weight.parameter.device)


def relative_error(packed: PackedWeight) -> float:
    """Estimate the rounding noise over the weight's power."""
    return 10 ** (-(estimate_sqnr_db(packed) or math.inf) / 10)


def _round(values: Tensor, format: Format) -> PackedWeight:
    if format.is_microscaled:
        return PackedWeight.quantize(values, format, values.abs().max().float() / (format.high * FP8.high))
    grid = Grid(format, covering_scale(values, format, values.dtype))
    return grid.pack(grid.nearest(values), values.dtype)


def stored_bytes(weight: Weight, packed: PackedWeight, toolchain: Toolchain) -> int:
    """Return the weight's size in a plan, with padded last blocks and any upcast of a table's FP8 scales."""
    size = packed.nbytes
    if not packed.format.is_microscaled:
        # A plan holds the scales in the weight's type.
        size += packed.scale.numel() * (packed.dtype.itemsize - packed.scale.itemsize)
    if packed.format.is_blocked:
        size += packed.format.element.payload_bytes(
            math.prod(packed.shape[:-1]) * (-packed.shape[-1] % packed.format.block[-1])
        )
    if packed.format.is_microscaled and weight.is_table and Quirk.FOLDED_FP8 in toolchain.quirks:
        size += packed.scale.numel() * (packed.dtype.itemsize - 1)
    return size
