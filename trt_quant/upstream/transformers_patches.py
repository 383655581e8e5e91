"""Patches of transformers: its masks, its recurrences, its downloads, and the padding of its Swin models."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_quant.common.context import EXCLUSIVE

# The layer cuts its padding off again only if these say that there is some. Cutting off none is harmless.
_SOME_PADDING = (1,) * 6
_PRIME = 1009


@contextlib.contextmanager
def masks_from(make: Callable[..., Any]) -> Iterator[None]:
    """Let transformers get its masks from ``make(original, is_boolean, **arguments)``, in this thread.

    Registering an attention implementation under a new name would not do: models branch on that name.
    """
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as functions

    def dispatch(name: str, original: Callable[..., Any], **asked: Any) -> Any:
        is_ours = threading.get_ident() == thread
        return make(original, name == "sdpa", **asked) if is_ours else original(**asked)

    def restore(name: str, original: Callable[..., Any]) -> None:
        del functions[name]
        if functions[name] is not original:  # The user had overridden it too.
            functions[name] = original

    thread = threading.get_ident()
    with contextlib.ExitStack() as stack:
        for name in ("sdpa", "eager"):
            stack.callback(restore, name, functions[name])
            functions[name] = functools.partial(dispatch, name, functions[name])
        yield


def with_every_mask() -> contextlib.AbstractContextManager[None]:
    """Let transformers make its masks even where it would leave them to the attention's defaults."""

    def make(original: Callable[..., Any], _: bool, **asked: Any) -> Any:
        return original(**asked | {name: False for name in asked if name.startswith("allow_is_")})

    return masks_from(make)


def collected_outputs() -> int:
    """Return how many hidden states and attentions the running model's hooks have collected so far."""
    from transformers.utils.output_capturing import _active_collector

    return len(pytree.tree_leaves(_active_collector.get() or {}))


@contextlib.contextmanager
def without_the_hub() -> Iterator[None]:
    """Refuse every request to the Hub. A config or a processor may name a part for transformers to fetch."""
    with EXCLUSIVE, mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        yield


def kernels_of(model: nn.Module, names: Collection[str]) -> list[tuple[ModuleType, str]]:
    """Return which of these functions are in the files of transformers that define the model's classes."""
    files = {kind.__module__ for own in set(map(type, model.modules())) for kind in own.__mro__}
    sources = (sys.modules[name] for name in files if name.startswith("transformers.models."))
    return [(source, name) for source in sources for name in names if name in vars(source)]


@contextlib.contextmanager
def kernels_from(model: nn.Module, ours: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Let the model call our functions in place of those of these names, in this thread."""

    def dispatch(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return (ours[name] if threading.get_ident() == thread else original)(*args, **kwargs)

    thread = threading.get_ident()
    with contextlib.ExitStack() as stack:
        for source, name in kernels_of(model, ours):
            replacement = functools.partial(dispatch, name, getattr(source, name))
            stack.enter_context(mock.patch.object(source, name, replacement))
        yield


@contextlib.contextmanager
def padding_without_branches(model: nn.Module) -> Iterator[None]:
    """Replace the ``maybe_pad`` methods of Swin models by ones that have no branch on a size.

    Theirs pad only if a size does not divide, so export would follow the example's branch for all sizes. They
    also use remainders, of which export can't see that they round the size up.
    """
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            method: Any = getattr(type(module), "maybe_pad", None)
            if getattr(method, "__module__", "").startswith("transformers."):
                # The first parameter tells which of three methods it is.
                _, first, *sizes = inspect.signature(method).parameters
                if first in _PADDINGS and sizes == ["height", "width"] and _pads_alike(module, first):
                    ours = functools.partial(_PADDINGS[first], module)
                    stack.enter_context(mock.patch.object(module, "maybe_pad", ours))
        yield


def _pads_alike(module: Any, kind: str) -> bool:
    """Some models pad only what is smaller than a window. A large prime size tells them apart."""
    arguments = torch.empty((_PRIME,) * 4, device="meta"), _PRIME, _PRIME
    results = module.maybe_pad(*arguments), _PADDINGS[kind](module, *arguments)
    theirs, ours = (pytree.tree_leaves(result)[0].shape for result in results)
    return bool(theirs == ours)


def _up_to_multiples(values: Tensor, height: Any, width: Any, steps: Any, *, channels_last: bool) -> Tensor:
    below, right = (
        (size + step - 1) // step * step - size for size, step in zip((height, width), steps, strict=True)
    )
    return F.pad(values, (0, 0) * channels_last + (0, right, 0, below))


def _to_patches(module: Any, pixels: Tensor, height: Any, width: Any) -> Tensor:
    return _up_to_multiples(pixels, height, width, module.patch_size, channels_last=False)


def _to_pairs(module: Any, features: Tensor, height: Any, width: Any) -> Tensor:
    return _up_to_multiples(features, height, width, (2, 2), channels_last=True)


def _to_windows(module: Any, states: Tensor, height: Any, width: Any) -> tuple[Tensor, tuple[int, ...]]:
    return _up_to_multiples(
        states, height, width, (module.window_size,) * 2, channels_last=True
    ), _SOME_PADDING


_PADDINGS: dict[str, Any] = {
    "pixel_values": _to_patches,
    "input_feature": _to_pairs,
    "hidden_states": _to_windows,
}
