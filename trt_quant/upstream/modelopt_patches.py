"""Makes ModelOpt's layers match their eager results, in a form that can be traced and run on the CPU."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trt_quant.errors import TrtQuantError

# These ask for the export mode only to choose a traceable kernel.
_SAME_NUMBERS = ("utils", "core_utils", "tensor_quantizer", "quant_linear")
# ModelOpt's operator takes the bits and exponent bits of the elements, and then those of the block scales.
_NVFP4_BITS = (4, 2, 8, 4)


@contextlib.contextmanager
def eager_numbers() -> Iterator[None]:
    """Hide ``export_torch_mode`` from the layers whose results it changes, and replace the Conv3d kernel.

    In that mode a recurrent layer skips its quantizers, and a weight is quantized even where a parent module
    or a LoRA adapter reads it in float.
    """
    replacements = {"is_torch_export_mode": lambda: False, "conv3d_implicit_gemm_cuda": _conv3d}
    with contextlib.ExitStack() as stack:
        for path, module in list(sys.modules.items()):
            if path.startswith("modelopt.torch.quantization.") and not path.endswith(_SAME_NUMBERS):
                for name in replacements.keys() & getattr(module, "__dict__", {}).keys():
                    stack.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, replacements[name])
        yield


def _conv3d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Any,
    dilation: Sequence[int],
    act_amax: Tensor,
    quant_act: bool,
    fp4_block_size: int,
) -> Tensor:
    """Compute what ModelOpt's CUDA kernel for an NVFP4 ``Conv3d`` does.

    The kernel is an implicit matmul: it quantizes each window of the input, flattened over channels and
    positions, in blocks. Writing the windows out also lets TensorRT use its NVFP4 matmul.
    """
    if isinstance(padding, str):
        raise TrtQuantError(
            f"ModelOpt's NVFP4 Conv3d does not take padding={padding!r}",
            remedy="Give the padding as numbers.",
        )
    if not quant_act:
        return F.conv3d(x, w, bias, tuple(stride), padding, tuple(dilation))
    windows = (
        F.pad(x, [side for amount in reversed(padding) for side in (amount, amount)]) if any(padding) else x
    )
    # From the last dimension on, each spatial one becomes two: the window's position, and the offset in it.
    for axis in (2, 1, 0):
        size, step, gap = w.shape[2 + axis], stride[axis], dilation[axis]
        count = (windows.shape[2 + axis] - gap * (size - 1) - 1) // step + 1
        starts, offsets = (torch.arange(n, device=x.device) for n in (count, size))
        index = (starts[:, None] * step + offsets * gap).flatten()
        windows = windows.index_select(2 + axis, index).unflatten(2 + axis, (count, size))
    rows = windows.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4).contiguous()
    rows = torch.ops.tensorrt.dynamic_block_quantize_op(rows, fp4_block_size, act_amax, *_NVFP4_BITS)
    return F.linear(rows, w.flatten(1), bias).permute(0, 4, 1, 2, 3).contiguous()
