"""Lets us adjust and run the user's model for a while, and then restores it."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trt_quant.common.context import EXCLUSIVE
from trt_quant.common.tensors import as_bytes
from trt_quant.detection.experts.routed import route_while_exporting

# State is small, like a counter or a norm's statistics. Saving the weights would double the model's memory.
_LARGEST_SAVED_TENSOR = 2**14
_CONTAINERS = (OrderedDict, dict, list, set, deque)


def unwrap(model: nn.Module) -> nn.Module:
    """Return the module inside ``torch.compile``'s wrapper, or the model itself if it has none."""
    while isinstance(inner := model._modules.get("_orig_mod"), nn.Module):
        model = inner
    return model


def rescales_its_weights(module: nn.Module) -> bool:
    """Whether its next call divides its weights in place, as RWKV's does unless ``rescale_every`` is 0."""
    return vars(module).get("layers_are_rescaled") is False


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the model in eval mode, without ``torch.compile``, and with transformers' ``use_cache`` off.

    On exit every module has its old class, attributes, children and hooks again, whatever we or its own
    ``forward`` changed. We don't work on a copy, because closures would still refer to the original.
    """
    with EXCLUSIVE:
        snapshot = _Snapshot(model)
        try:
            for module in list(model.modules()):
                # Directly, because an exported module refuses eval().
                vars(module).update(training=False, _compiled_call_impl=None)
                module._modules.update(
                    {name: unwrap(child) for name, child in module._modules.items() if child is not None}
                )
                config = vars(module).get("config")
                if getattr(config, "use_cache", None) is True and "use_cache" in getattr(
                    config, "__dict__", ()
                ):
                    snapshot.add(vars(config))
                    vars(config)["use_cache"] = False
                if rescales_its_weights(module):
                    snapshot.add(vars(config))
                    vars(config)["rescale_every"] = 0
            route_while_exporting(model)
            yield unwrap(model)
        finally:
            snapshot.restore()


class _Snapshot:
    """The state of every module, container, record and small tensor that can be reached from a model."""

    def __init__(self, model: nn.Module) -> None:
        self._seen: dict[int, object] = {}
        self._classes: list[tuple[nn.Module, type]] = []
        self._containers: list[tuple[Any, Any, list[Any]]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self.add(model)

    def add(self, root: object) -> None:
        pending = [root]
        while pending:
            item = pending.pop()
            if not isinstance(item, str | int | float | None) and id(item) not in self._seen:
                self._seen[id(item)] = item
                pending += self._save(item)

    def _save(self, item: Any) -> list[Any]:
        """Save one object, and return those within it."""
        if isinstance(item, _CONTAINERS):
            base = next(base for base in _CONTAINERS if isinstance(item, base))
            self._containers.append((item, base, content := _content(item, base)))
            return content
        if isinstance(item, nn.Module):
            self._classes.append((item, type(item)))
            return [vars(item)]
        if type(item) is Tensor and _may_be_state(item):
            self._tensors.append((item, item.detach().clone()))
        elif isinstance(item, tuple):
            return list(item)
        elif isinstance(item, types.MethodType):
            return [item.__self__]
        elif isinstance(item, types.SimpleNamespace) or dataclasses.is_dataclass(type(item)):
            return [getattr(item, "__dict__", None)]
        return []

    def restore(self) -> None:
        """Write back only what changed, and through the built-in types: a subclass may forbid changes."""
        for module, cls in self._classes:
            if type(module) is not cls:
                object.__setattr__(module, "__class__", cls)
        for container, base, content in self._containers:
            now = _content(container, base)
            if len(now) != len(content) or any(map(operator.is_not, now, content)):
                _refill(container, base, content)
        for tensor, saved in self._tensors:
            if tensor.shape == saved.shape and not torch.equal(as_bytes(tensor), as_bytes(saved)):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(saved)


def _content(container: Any, base: Any) -> list[Any]:
    """Return the items, or for a mapping the keys followed by the values."""
    items = list(base.__iter__(container))
    return [*items, *base.values(container)] if issubclass(base, dict) else items


def _refill(container: Any, base: Any, content: list[Any]) -> None:
    base.clear(container)
    if issubclass(base, dict):
        half = len(content) // 2
        for key, value in zip(content[:half], content[half:], strict=True):
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, content)


def _may_be_state(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (
        tensor.is_meta or tensor.is_quantized or tensor.is_nested
    )
    return is_dense and 0 < tensor.numel() <= _LARGEST_SAVED_TENSOR
