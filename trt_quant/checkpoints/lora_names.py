"""Has diffusers rename an adapter that was trained on a model's original code, as Kohya's scripts do.

diffusers has a loader for each family of pipelines, and an engine does not know its family. So each is asked,
and an answer counts only if it places the whole adapter in the engine's layers.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from trt_quant.common.quiet import quiet
from trt_quant.errors import TrtQuantError

Adapter = dict[str, tuple[Tensor, Tensor]]
"""``down`` and the scaled ``up`` of each layer."""

Locate = Callable[[str], tuple[str, str] | None]
"""Gives a key's layer in the engine, and its role there."""


def renamed_by_diffusers(
    tensors: Mapping[str, Tensor], ups: list[Tensor], config: Any, locate: Locate, where: str
) -> Adapter | None:
    """`tensors` have a scale of 1, and `ups` are their up projections. None means that no loader fits."""
    if importlib.util.find_spec("diffusers") is None:
        cause = "its layers are not named as the engine's are, and only diffusers can rename them"
        raise TrtQuantError(cause, where=where, remedy="Run: pip install diffusers")
    # Loaders split fused layers, and silently drop the keys that they don't know.
    values = sum(int(up.count_nonzero()) for up in ups)
    found: Adapter | None = None
    with quiet():
        for answer in _answers(tensors, config):
            adapter = _placed(answer, locate)
            if not adapter or sum(int(up.count_nonzero()) for _, up in adapter.values()) != values:
                continue
            if found is not None and not _are_equal(found, adapter):
                remedy = "Convert it with your pipeline's lora_state_dict, and save the result."
                raise TrtQuantError("diffusers reads its names in several ways", where=where, remedy=remedy)
            found = adapter
    return found


def _answers(tensors: Mapping[str, Tensor], config: Any) -> Iterator[Mapping[str, Tensor]]:
    from diffusers import loaders

    for name in dir(loaders):
        if name.endswith("LoraLoaderMixin"):
            try:
                copy = {key: tensor.clone() for key, tensor in tensors.items()}
                answer = getattr(loaders, name).lora_state_dict(copy, unet_config=config)
            except Exception:  # A loader may raise anything for another family's names.
                continue
            yield answer[0] if isinstance(answer, tuple) else answer


def _placed(tensors: Mapping[str, Tensor], locate: Locate) -> Adapter | None:
    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if (place := locate(key)) is None:
            return None
        parts.setdefault(place[0], {})[place[1]] = tensor
    if not all(
        {"down", "up"} <= one.keys() and len(one["down"]) == one["up"].shape[1] for one in parts.values()
    ):
        return None
    return {path: (one["down"], one["up"]) for path, one in parts.items()}


def _are_equal(one: Adapter, other: Adapter) -> bool:
    return one.keys() == other.keys() and all(all(map(torch.equal, one[p], other[p])) for p in one)
