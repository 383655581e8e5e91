"""Lets a model that was cast to 16 bits take and return FP32, through any of its modules and public methods.

Only the outermost call of a module converts, so between its own parts it stays in 16 bits. A part that is
given 16 bits also returns them. A method's own code, which calibration never judged, stays in FP32.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from trt_quant.common.quiet import warn
from trt_quant.data.running import float_type_of
from trt_quant.formats.exact_buffers import ExactBuffers
from trt_quant.formats.read_only import written_by

# They fail on FP32, which a branch that calibration never took may make for them.
_STRICT_LAYERS = (
    *(nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, nn.PReLU),
    *(nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase),
)
# The methods of these only call modules, which convert for themselves.
_GENERIC_BASES = re.compile(r"torch\.|transformers\.(?!models\.\w+\.modeling_)")
_CALLER_USES_16_BITS = ContextVar("caller_uses_16_bits", default=False)
_IS_IN_METHOD = ContextVar("is_in_method", default=False)


def convert_calls(model: nn.Module) -> None:
    """Convert at the calls of the model itself."""
    model.register_forward_pre_hook(cast_inputs, with_kwargs=True, prepend=True)
    model.register_forward_hook(cast_outputs)


def convert_parts_and_methods(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, ExactBuffers) or float_type_of(module) is None:
            continue
        if module is model:
            module.register_forward_hook(_warn_of_overflow)
        else:
            module.register_forward_pre_hook(_cast_part_inputs, with_kwargs=True, prepend=True)
            module.register_forward_hook(_cast_part_outputs)
        for name in _public_methods(type(module)):
            vars(module).setdefault(name, _Method(module, name))


def has_boundaries(module: Any) -> bool:
    hooks = module._forward_pre_hooks.values() if isinstance(module, nn.Module) else ()
    return cast_inputs in hooks or _cast_part_inputs in hooks


def _public_methods(cls: type) -> list[str]:
    # A subclass's member replaces its base's.
    members = {name: (base, one) for base in reversed(cls.__mro__) for name, one in vars(base).items()}
    return [
        name
        for name, (base, member) in members.items()
        if inspect.isfunction(member)
        and not (name.startswith("_") or hasattr(nn.Module, name) or _GENERIC_BASES.match(base.__module__))
    ]


# Pickles name this class and the hooks, so they must not move.
class _Method:
    """Stands in for a method on the instance, since the model must keep its class."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.__self__, self.__name__ = module, name

    @property
    def __wrapped__(self) -> Any:
        return getattr(type(self.__self__), self.__name__).__get__(self.__self__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_outermost(own_calls=0):
            return self.__wrapped__(*args, **kwargs)
        token = _IS_IN_METHOD.set(True)
        try:
            with _Promoting(self.__self__):
                return _widened(self.__self__, self.__wrapped__(*args, **kwargs))
        finally:
            _IS_IN_METHOD.reset(token)


class _Promoting(TorchFunctionMode):
    """Repeats in FP32 a call that refuses to mix it with 16 bits, such as ``features @ self.projection``."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._dtype = float_type_of(module)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            found = {getattr(one, "dtype", None) for one in pytree.tree_leaves((args, kwargs))}
            if self._dtype not in found - {torch.float32} or torch.float32 not in found:
                raise
        # What a call changes in place keeps its type.
        target = getattr(written_by(func, args, kwargs or {}), "dtype", torch.float32)
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda one: one.to(target) if one.is_floating_point() else one, (args, kwargs)
        )
        return func(*args, **(kwargs or {}))


def cast_inputs(model: nn.Module, args: Any, kwargs: Any) -> Any:
    return _narrowed(model, args, kwargs)


def cast_outputs(model: nn.Module, args: Any, output: Any) -> Any:
    return _widened(model, output)


def _cast_part_inputs(part: nn.Module, args: Any, kwargs: Any) -> Any:
    if _is_outermost():
        types = {one.dtype for one in pytree.tree_leaves((args, kwargs)) if isinstance(one, Tensor)}
        _CALLER_USES_16_BITS.set(float_type_of(part) in types and torch.float32 not in types)
    elif not isinstance(part, _STRICT_LAYERS):
        return None
    return _narrowed(part, args, kwargs)


def _cast_part_outputs(part: nn.Module, args: Any, output: Any) -> Any:
    if not _is_outermost():
        return None
    _warn_of_overflow(part, args, output)
    return None if _CALLER_USES_16_BITS.get() else _widened(part, output)


def _warn_of_overflow(module: nn.Module, args: Any, output: Any) -> None:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or float_type_of(module) != torch.float16:
        return
    floats = (one for one in pytree.tree_leaves(output) if torch.is_tensor(one) and one.is_floating_point())
    # Masked scores are minus infinity.
    if not all(one.is_meta or not one.numel() or bool(one.max() < torch.inf) for one in floats):
        warn(
            f"{type(module).__name__}'s result is not finite. It computes in FP16, which suited the "
            "calibration data; for other ranges, call .bfloat16() or .float() on the quantized model."
        )


def _is_outermost(own_calls: int = 1) -> bool:
    """Whether no other module of a cast model is running.

    It reads the stack, since a count of open calls would be wrong for good after a ``KeyboardInterrupt``.
    """
    # Dynamo has no stack to read, and nearly always traces the whole model.
    if torch.compiler.is_dynamo_compiling():
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    # A ``forward`` that is called directly has no hooks, so only a method around it can mend mixed types.
    names = ("_call_impl",) if _IS_IN_METHOD.get() else ("_call_impl", "forward")
    calls = (one for one in frames if one.f_code.co_name in names)
    running = (one for one in calls if has_boundaries(one.f_locals.get("self")))
    return next(itertools.islice(running, own_calls, None), None) is None


def _narrowed(module: nn.Module, args: Any, kwargs: Any) -> Any:
    dtype = float_type_of(module) or torch.float32

    def in_range(name: str, value: Any) -> Any:
        # FP32's lowest number would become infinite, and a row of those gives NaN in a softmax.
        is_mask = (
            "mask" in name and isinstance(value, Tensor) and value.dtype == torch.float32 and value.dim() == 4
        )
        return value.clamp(min=torch.finfo(dtype).min) if is_mask else value

    return _converted(
        (args, {name: in_range(name, one) for name, one in kwargs.items()}), torch.float32, dtype
    )


def _widened(module: nn.Module, values: Any) -> Any:
    return _converted(values, float_type_of(module), torch.float32)


def _converted(values: Any, old: torch.dtype | None, new: torch.dtype | None) -> Any:
    """Cast the tensors of one type. Parameters, KV caches and containers with none keep their identity."""

    def is_opaque(value: Any) -> bool:
        return not (isinstance(value, tuple | list | Mapping) or dataclasses.is_dataclass(value))

    def changes(value: Any) -> bool:
        return isinstance(value, Tensor) and value.dtype == old and not isinstance(value, nn.Parameter)

    def is_leaf(value: Any) -> bool:
        return is_opaque(value) or not any(map(changes, pytree.tree_leaves(value, is_leaf=is_opaque)))

    if old == new:
        return values
    return pytree.tree_map(lambda value: value.to(new) if changes(value) else value, values, is_leaf=is_leaf)
