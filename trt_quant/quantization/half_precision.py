"""Casts the unquantized remainder of an FP32 model to 16 bits, where calibration shows it to be safe."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_quant.data.running import float_type_of
from trt_quant.errors import TrtQuantError
from trt_quant.formats import InputQuantizer, PackedWeight

HALF_TYPES = (torch.float16, torch.bfloat16)

# Other data may give larger values than the calibration data did.
_LARGEST_IN_FP16 = torch.finfo(torch.float16).max / 2
_MASKED = 1e30


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast the model in place. It still takes and returns FP32 tensors."""
    # As in transformers, computed buffers stay FP32: rotary frequencies need the precision.
    keeps_computed = hasattr(model, "save_pretrained")
    for module in model.modules():
        if isinstance(module, PackedWeight):
            module.dtype = dtype
        elif not isinstance(module, InputQuantizer):
            kept = module._non_persistent_buffers_set if keeps_computed else set()
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and tensor.dtype == torch.float32 and name not in kept:
                    tensor.data = tensor.data.to(dtype)
        config = vars(module).get("config")
        if getattr(config, "dtype", None) == torch.float32:
            config.dtype = dtype  # type: ignore[union-attr]
    model.register_forward_pre_hook(_cast_inputs, with_kwargs=True, prepend=True)
    model.register_forward_hook(_cast_outputs)


def was_cast(model: nn.Module) -> bool:
    return _cast_inputs in model._forward_pre_hooks.values()


def choose_type(model: nn.Module, peak: float, is_good: Callable[[torch.dtype], bool]) -> torch.dtype | None:
    """Return the first 16-bit type that `is_good` accepts, or None. `peak` is the largest activation."""
    if any(one.dtype != torch.float32 for one in model.parameters() if one.is_floating_point()):
        return None
    if getattr(model, "_keep_in_fp32_modules_strict", None):
        return None
    fits_fp16 = peak < _LARGEST_IN_FP16 and not getattr(model, "_keep_in_fp32_modules", None)
    for dtype in HALF_TYPES[0 if fits_fp16 else 1 :]:
        # A model that makes FP32 tensors of its own fails in 16 bits, as does a metric that feeds a part.
        with contextlib.suppress(TrtQuantError, RuntimeError):
            if is_good(dtype):
                return dtype
    return None


class PeakActivation:
    """The largest magnitude that any module has returned, apart from attention masks' fill values."""

    def __init__(self) -> None:
        self.value = 0.0

    @contextlib.contextmanager
    def of(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_forward_hook(self._see))
            yield

    def _see(self, module: nn.Module, args: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        if isinstance(first, Tensor) and first.dtype == torch.float32 and first.numel():
            sizes = (abs(float(end)) for end in first.aminmax())
            self.value = max([self.value, *(size for size in sizes if size < _MASKED)])


# Pickles name the two hooks, so they must not move.
def _cast_inputs(model: nn.Module, args: Any, kwargs: Any) -> Any:
    return _converted((args, kwargs), torch.float32, float_type_of(model))


def _cast_outputs(model: nn.Module, args: Any, output: Any) -> Any:
    return _converted(output, float_type_of(model), torch.float32)


def _converted(values: Any, old: torch.dtype | None, new: torch.dtype | None) -> Any:
    def is_leaf(value: Any) -> bool:
        # A KV cache must keep its identity.
        return not (isinstance(value, tuple | list | Mapping) or dataclasses.is_dataclass(value))

    def convert(value: Any) -> Any:
        return value.to(new) if isinstance(value, Tensor) and value.dtype == old else value

    return pytree.tree_map(convert, values, is_leaf=is_leaf)
