"""Gives an ordinary module a packed weight, keeping the module's own code."""

from __future__ import annotations

import functools
import inspect
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from trt_quant.formats.activation import InputQuantizer
from trt_quant.formats.read_only import ReadOnlyWeight, write_error
from trt_quant.formats.weight import PackedWeight

PACKED_SUFFIX = "_packed"


def attach_weight(module: nn.Module, weight: PackedWeight, name: str = "weight") -> None:
    """Replace a parameter. ``module.weight`` then dequantizes ``module.weight_packed`` on each use.

    It can't be written to or assigned.
    """
    module._parameters.pop(name, None)
    module._buffers.pop(name, None)
    module.add_module(name + PACKED_SUFFIX, weight)
    if not isinstance(getattr(type(module), name, None), _Dequantizing):
        module.__class__ = _with_packed(type(module), name)  # type: ignore[arg-type]


def add_placeholders(model: nn.Module) -> None:
    """Give an empty parameter to each part that has none left, but reads its type or device from one."""
    for module in reversed(list(model.modules())):
        names = getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_names", ())
        asks = module is model or hasattr(type(module), "dtype") or "parameters" in names
        if asks and not any(one.is_floating_point() for one in module.parameters()):
            for weight in itertools.islice(
                (one for one in module.modules() if isinstance(one, PackedWeight)), 1
            ):
                weight.add_placeholder()


def attach_input_quantizer(
    module: nn.Module, quantizer: InputQuantizer, output_quantizer: InputQuantizer | None = None
) -> None:
    """Pass the module's first argument through `quantizer`, and optionally its result through another."""
    if quantizer.restores_scale and quantizer.format is None:
        # Only the weight needs these scales.
        module.add_module("input_smoothing", quantizer)
        return
    module.add_module("input_quantizer", quantizer)
    # A file may name one module by several paths.
    if _quantize_input not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_quantize_input, with_kwargs=True)
    if output_quantizer is not None:
        module.add_module("output_quantizer", output_quantizer)
        module.register_forward_hook(_quantize_output)


def input_quantizer_of(module: nn.Module) -> InputQuantizer | None:
    """Return what `attach_input_quantizer` gave the module."""
    found = module._modules.get("input_quantizer", module._modules.get("input_smoothing"))
    return found if isinstance(found, InputQuantizer) else None


class _Dequantizing(property):
    pass


@functools.cache
def _with_packed(base: type, name: str) -> type:
    """Return a subclass, under the base's own name, in which the attribute `name` dequantizes."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        # pickle finds a class by its name, which would give the base.
        steps, origin = [name], base
        while "_packed_attribute" in vars(origin):
            steps, origin = [vars(origin)["_packed_attribute"], *steps], origin.__bases__[0]
        return _new_packed_module, (origin, steps), module.__getstate__()

    def read(module: nn.Module) -> Tensor:
        packed: Any = module._modules[name + PACKED_SUFFIX]
        quantizer = input_quantizer_of(module)
        scales = quantizer.pre_scale if quantizer and quantizer.restores_scale else None
        values = packed.forward() if scales is None else packed.times_inputs(scales)
        return values if torch.compiler.is_compiling() else ReadOnlyWeight.of(values, where)

    def assign(module: nn.Module, attribute: str, value: Any) -> None:
        if attribute == name:
            raise write_error(where)
        base.__setattr__(module, attribute, value)  # type: ignore[call-arg, arg-type]

    where = f"{base.__name__}.{name}"
    members = {
        name: _Dequantizing(read),
        "__setattr__": assign,
        "_packed_attribute": name,
        "__module__": base.__module__,
        "__reduce_ex__": reduce,
    }
    return type(base.__name__, (base,), members)


def _new_packed_module(base: type, names: list[str]) -> Any:
    """Return an empty module for pickle to fill. Pickles name this function, so it must not move."""
    return object.__new__(functools.reduce(_with_packed, names, base))


def _quantize_input(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if args:
        return (module.input_quantizer(args[0]), *args[1:]), kwargs
    first = next(iter(kwargs))
    return args, {**kwargs, first: module.input_quantizer(kwargs[first])}


def _quantize_output(module: Any, args: tuple[Any, ...], output: Tensor) -> Tensor:
    return module.output_quantizer(output)
