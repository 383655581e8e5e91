"""Reads the user's batches as calls of a model."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_quant.common.quiet import warn
from trt_quant.errors import TrtQuantError

_REMEDY = "Pass a list of batches, each a tuple of inputs or a dict of them."
_LABELS = ("label", "labels")
_SWITCHES = ("bool | None", "typing.Optional[bool]", "Optional[bool]")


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


def without_labels(batch: Batch, model: nn.Module, *, trims: bool = True) -> Batch:
    """Drop the labels that a `DataLoader` yields. `trims` drops all items beyond ``forward``'s too."""
    parameters = inspect.signature(model.forward).parameters.values()
    args, kwargs = batch
    by_place = [one for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    if trims and not any(one.kind == one.VAR_POSITIONAL for one in parameters):
        args = args[: len(by_place)]
    needed = {one.name for one in parameters if one.default is one.empty}
    # An encoder-decoder makes its decoder's input from the labels.
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        needed |= set() if "decoder_input_ids" in kwargs else {"labels"}
    # Labels come last, perhaps with an index behind them.
    while 1 < len(args) <= len(by_place) and (last := by_place[len(args) - 1]).name not in needed:
        if not _are_labels(args[-1], last, args[:-1]):
            break
        args = args[:-1]
    return Batch(args, {name: v for name, v in kwargs.items() if name not in _LABELS or name in needed})


def _are_labels(value: Any, parameter: inspect.Parameter, before: tuple[Any, ...]) -> bool:
    """Whether a tuple's item has an entry for each row, and can't be meant for the parameter in its place."""
    name = parameter.name
    inputs = [one for one in pytree.tree_leaves(before) if isinstance(one, Tensor) and one.dim()]
    # A loader gives the names of classes as a tuple.
    if "mask" in name and isinstance(value, tuple | list) and all(isinstance(one, str) for one in value):
        return bool(value)
    if name in _LABELS or not (
        inputs and isinstance(value, Tensor) and value.shape[:1] == inputs[0].shape[:1]
    ):
        return name in _LABELS
    if isinstance(parameter.default, bool) or str(parameter.annotation) in _SWITCHES:
        return True
    if name in ("token_type_ids", "position_ids"):
        return (
            value.shape[-1] != inputs[0].shape[-1]
            or value.dim() < inputs[0].dim()
            or _are_token_labels(value, name, inputs[0])
        )
    # Attention over an image's patches takes neither a map of its pixels nor a row of classes.
    is_of_pixels = inputs[0].dim() == 4 and (value.dim() == 2 or value.shape[-2:] == inputs[0].shape[-2:])
    if "mask" not in name or name.endswith(("positions", "index", "indices")):
        return False
    if _can_be_mask(value, inputs) and not (name == "attn_mask" and is_of_pixels):
        return False
    # Class numbers are so usual that they need no word.
    if value.dim() > 1 or value.is_floating_point():
        warn(f"a batch's last item is taken for labels, since it does not fit `{name}`. A dict can name it.")
    return True


def _are_token_labels(value: Tensor, name: str, ids: Tensor) -> bool:
    """Such labels repeat the ids or are negative where ignored. Positions and types count up, or stay."""
    steps = value.diff()
    share = 0.5 if name == "position_ids" else 0.25
    jumps = value.max() > 1 and ((steps < 0) | (steps > 1)).sum() > share * steps.numel()
    return bool(
        jumps or (value < -1).any() or (value.shape == ids.shape and value.equal(ids) and value.any())
    )


def _can_be_mask(value: Tensor, inputs: list[Tensor]) -> bool:
    """A mask holds no class numbers, and spans positions, not just the rows or the classes."""
    if not value.is_floating_point() and not ((value == 0) | (value == 1)).all():
        return False
    if value.dim() == 1:
        # One sequence with no axis for rows, or a switch for each row.
        return inputs[0].dim() == 1 or (inputs[0].is_floating_point() and value.dtype == torch.bool)
    if value.dim() > 2 or value.dtype == torch.bool or value.isinf().any():
        return True
    return any(value.shape[1] in one.shape[1:] for one in inputs if one.dim() < 4)
