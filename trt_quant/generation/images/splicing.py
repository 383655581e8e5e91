"""Gives a model's text decoder, inside a step, what the host worked out for each token of a prompt."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from trt_quant.errors import ExportError


@contextlib.contextmanager
def splicing(
    model: Any,
    position_ids: Tensor,
    image_embeddings: Tensor,
    is_image: Tensor,
    position_offsets: Tensor | None = None,
    decoder_inputs: Mapping[str, Any] | None = None,
) -> Iterator[None]:
    """Change the decoder's arguments at the very place where `decoder_call` read them.

    Whatever the model does to a text's embeddings before that is then done once, as it should be.
    """
    extra = pytree.tree_map(lambda one: one if one.dim() == 2 else one.flatten(0, 1), decoder_inputs or {})
    masks = [one for one in pytree.tree_leaves(extra) if one.dtype == torch.bool]

    def change(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        embedded = torch.where(is_image[..., None], image_embeddings, kwargs["inputs_embeds"])
        kwargs = {**kwargs, **extra, "inputs_embeds": embedded}
        if position_offsets is not None:
            axes = (position_ids[..., None] + position_offsets).permute(2, 0, 1)
            kwargs["position_ids"] = axes if len(axes) > 1 else axes[0]
        return args, kwargs

    with (
        model.get_decoder().register_forward_pre_hook(change, with_kwargs=True),
        _EveryToken(masks) if masks else contextlib.nullcontext(),
    ):
        yield


class _EveryToken(TorchFunctionMode):
    """Makes ``states[mask]`` give all tokens, so that no shape depends on values.

    The features that go with it have a row for each token too, and only the masked ones are written back.
    """

    def __init__(self, masks: Sequence[Tensor]) -> None:
        super().__init__()
        self._masks = list(masks)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" or not any(map(self._is_mask, pytree.tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if name == "to" and func(*args, **kwargs).dtype == torch.bool:
            return args[0]
        if name in ("__getitem__", "__setitem__"):
            states, (mask, *rest) = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if self._is_mask(mask) and states.dim() == 3 and rest in ([], [slice(None)]):
                if name == "__getitem__":
                    return states.flatten(0, 1)
                states.copy_(torch.where(mask[..., None], args[2].view_as(states), states))
                return None
        raise ExportError(f"its decoder passes the mask of the image tokens to {name}")

    def _is_mask(self, value: Any) -> bool:
        return any(value is mask for mask in self._masks)
