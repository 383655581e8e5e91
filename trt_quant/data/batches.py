"""Reads the user's batches as calls of a model."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_quant.errors import TrtQuantError

_REMEDY = "Pass a list of batches, each a tuple of inputs or a dict of them."
_LABELS = ("label", "labels")


class Batch(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def to(self, device: torch.device) -> Batch:
        """Return a copy on the device."""
        return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), self)

    def for_type(self, dtype: torch.dtype | None) -> Batch:
        """Cast the floating-point tensors to a model's type, unless some have it already.

        Then the others are meant as they are, like the FP32 time steps of a 16-bit diffusion model.
        """
        if any(getattr(leaf, "dtype", None) == dtype for leaf in pytree.tree_leaves(self)):
            return self
        return pytree.tree_map_only(
            Tensor, lambda one: one.to(dtype) if one.is_floating_point() else one, self
        )


def each_batch(batches: Any, argument: str = "batches") -> Iterator[Batch]:
    """Yield a copy of each batch on the CPU, since a generator may fill the same tensors again."""
    if not isinstance(batches, Iterable) or isinstance(batches, Tensor | Mapping | str):
        raise TrtQuantError(f"`{argument}` is a {type(batches).__name__}", remedy=_REMEDY)
    index = -1
    for index, batch in enumerate(batches):
        if isinstance(batch, Mapping):
            batch = Batch((), dict(batch))
        elif not isinstance(batch, Tensor | tuple | list):
            raise TrtQuantError(f"it is a {type(batch).__name__}", where=f"batch {index}", remedy=_REMEDY)
        elif not isinstance(batch, Batch):
            batch = Batch((batch,) if isinstance(batch, Tensor) else tuple(batch), {})
        yield batch.to(torch.device("cpu"))
    if index < 0:
        raise TrtQuantError(f"`{argument}` is empty", remedy=_REMEDY)


def without_labels(batch: Batch, model: nn.Module) -> Batch:
    """Drop the labels that a `DataLoader` yields beside the inputs."""
    parameters = inspect.signature(model.forward).parameters.values()
    args, kwargs = batch
    names = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    if not any(one.kind == one.VAR_POSITIONAL for one in parameters):
        args = args[: len(names)]
    needed = {one.name for one in parameters if one.default is one.empty}
    # An encoder-decoder makes its decoder's input from the labels.
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        needed |= set() if "decoder_input_ids" in kwargs else {"labels"}
    if 1 < len(args) <= len(names) and names[len(args) - 1] in set(_LABELS) - needed:
        args = args[:-1]
    return Batch(args, {name: v for name, v in kwargs.items() if name not in _LABELS or name in needed})
