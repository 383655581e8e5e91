"""What a packed layer's ``weight`` returns. It is computed anew each time, so a write is refused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trt_quant.errors import TrtQuantError

_PRODUCTS = ("linear", "matmul", "__matmul__", "__rmatmul__", "mm", "einsum")
_AUGMENTED = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED)}


def write_error(where: str) -> TrtQuantError:
    return TrtQuantError(
        "it is quantized, so it can't be written to",
        where=where,
        remedy="Change the float model, or merge its adapter, and then quantize. For a copy, use .clone().",
    )


class ReadOnlyWeight(Tensor):
    """Raises if an operation changes it or one of its views. All other results are plain tensors.

    A write that changes nothing loses nothing: a masked convolution applies its mask again in every call.
    """

    owner: str

    @classmethod
    def of(cls, values: Tensor, where: str) -> ReadOnlyWeight:
        guarded = values.as_subclass(cls)
        guarded.owner = where
        return guarded

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        targets = [one for one in pytree.tree_leaves(written_by(func, args, kwargs)) if _is_guarded(one)]
        if _name_of(func) in _PRODUCTS and any(
            torch.is_tensor(one) and one.dtype == torch.float32 for one in args
        ):
            # A model that was cast to 16 bits still returns FP32, which its user may multiply by a weight.
            args = [one.float() if torch.is_tensor(one) and one.itemsize == 2 else one for one in args]
        with torch._C.DisableTorchFunctionSubclass():
            before = [target.clone() for target in targets]
            result, first = func(*args, **kwargs), next(iter(args), NotImplemented)
            for target, values in zip(targets, before, strict=True):
                if (target.dtype, target.device) != (values.dtype, values.device) or not target.equal(values):
                    target.data = values
                    raise write_error(target.owner)
            if not _is_guarded(first):
                return result
            if func in (Tensor.numpy, Tensor.__array__):
                result.flags.writeable = result.flags.owndata

            def guard(one: Tensor) -> Tensor:
                is_view = (
                    type(one) is Tensor
                    and one.layout == torch.strided
                    and one.untyped_storage() is first.untyped_storage()
                )
                return cls.of(one, first.owner) if is_view else one

            return pytree.tree_map_only(Tensor, guard, result) if _has_tensors(result) else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.clone())


def _is_guarded(value: Any) -> bool:
    # A parameter that was made from one keeps its class, and has the values for good.
    return isinstance(value, ReadOnlyWeight) and not isinstance(value, torch.nn.Parameter)


def _name_of(func: Any) -> str:
    return getattr(func, "__name__", "").partition(".")[0]


def _has_tensors(result: Any) -> bool:
    # pytree would turn a shape into a tuple.
    return isinstance(result[0] if isinstance(result, tuple | list) and result else result, Tensor)


def written_by(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the argument that the call changes in place, if any."""
    name = _name_of(func)
    is_in_place = name.endswith("_") and not name.endswith("__")
    sets_data = name == "__set__" and func.__self__.__name__ == "data"
    if is_in_place or sets_data or name in _WRITING_OPERATORS or kwargs.get("inplace"):
        return (*args, *kwargs.values())[0]
    return kwargs.get("out")
