"""Runs a model's own ``generate`` up to its text decoder, and turns that call into the step's inputs.

All that the model does to a prompt with images happens before: the tower, the places of its features, the
positions and the masks. An argument that a step could not reproduce is refused.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import GenerationConfig

from trt_quant.common.gpu import CPU, device_of
from trt_quant.errors import ExportError
from trt_quant.generation.kv_cache import count_positions
from trt_quant.upstream.transformers_patches import with_every_mask

_OF_EVERY_STEP = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "logits_to_keep")
_KINDS_OF_MASK = ("full_attention", "sliding_attention")


class _Reached(Exception):
    """Stops the model at its decoder, and carries the arguments."""


@contextlib.contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """The module's hooks still run, as transformers needs to collect hidden states."""
    with mock.patch.object(module, "forward", forward):
        yield


def read_prompt(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return all of the step's `IMAGE_INPUTS` for a processor's output, on the CPU."""
    with _without_the_text(model):
        arguments = _decoder_arguments(model, inputs)
    embedded, is_kept = arguments.get("inputs_embeds"), inputs["attention_mask"].bool().cpu()
    if embedded is None or embedded.shape[:2] != is_kept.shape:
        raise ExportError("its decoder does not get one embedding for each token")
    is_image = ~embedded.isnan().all(-1)
    if not is_image.any() and any(
        torch.is_tensor(one) and one.is_floating_point() for one in inputs.values()
    ):
        raise ExportError("no features of the images take the place of a token's embedding")
    return {
        "image_embeddings": embedded.masked_fill(~is_image[..., None], 0),
        "is_image": is_image,
        "position_offsets": _offsets(arguments.get("position_ids"), is_kept),
        "sees_ahead": _sees_ahead(arguments.get("attention_mask"), is_kept, model.config.get_text_config()),
        "decoder_inputs": dict(_own_inputs(model.get_decoder(), arguments, is_image)),
    }


def check_text_is_untouched(model: Any, inputs: Mapping[str, Any], tokens: Mapping[str, Any]) -> None:
    """Raise if images change what the step computes from token ids alone. `tokens` are `read_prompt`'s."""
    theirs = _decoder_arguments(model, inputs)
    ours = _decoder_arguments(model, {name: inputs[name] for name in ("input_ids", "attention_mask")})
    for name in _named_by(model.get_decoder()) & theirs.keys() - {
        "attention_mask",
        *tokens["decoder_inputs"],
    }:
        wanted, found = theirs[name], ours.get(name)
        if torch.is_tensor(wanted) and wanted.is_floating_point():
            rows = ~tokens["is_image"] if name == "inputs_embeds" else ...
            if found is None or not torch.equal(wanted[rows], found[rows]):
                raise ExportError(f"the images also change its decoder's `{name}` for the text")


@contextlib.contextmanager
def _without_the_text(model: Any) -> Iterator[None]:
    """Let the tables of tokens give NaN. What is still NaN at the decoder is left to the step."""

    def blank(table: Any, ids: Tensor) -> Tensor:
        return torch.full((*ids.shape, table.embedding_dim), torch.nan, dtype=model.dtype, device=ids.device)

    tables = (one for one in model.get_decoder().modules() if isinstance(one, nn.Embedding))
    with contextlib.ExitStack() as stack:
        for table in {model.get_input_embeddings(), *tables}:
            stack.enter_context(replacing_forward(table, functools.partial(blank, table)))
        yield


def _named_by(decoder: nn.Module) -> set[str]:
    """The model passes on whatever it was given, but a module must name an argument to use it."""
    kinds = {type(module) for module in decoder.modules()}
    return {name for kind in kinds for name in inspect.signature(kind.forward).parameters}


def _decoder_arguments(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    decoder, device = model.get_decoder(), device_of(model) or CPU
    names = list(inspect.signature(decoder.forward).parameters)

    def stop(*args: Any, **kwargs: Any) -> None:
        if args:
            raise ExportError(f"its decoder gets `{names[0]}` by position")
        raise _Reached(kwargs)

    def placed(one: Tensor) -> Tensor:
        return one.to(device, model.dtype if one.is_floating_point() else None)

    with (
        replacing_forward(decoder, stop),
        # An engine's arguments must not depend on whether this prompt happens to have padding.
        with_every_mask(),
        # A checkpoint's own settings may ask for beams, or for a cache that takes memory.
        mock.patch.object(model, "generation_config", GenerationConfig(max_new_tokens=1, use_cache=True)),
        torch.no_grad(),
    ):
        try:
            model.generate(**pytree.tree_map_only(Tensor, placed, dict(inputs)))
        except _Reached as reached:
            return pytree.tree_map_only(Tensor, Tensor.cpu, reached.args[0])
    raise ExportError("it does not call its text decoder")


def _offsets(positions: Tensor | None, is_kept: Tensor) -> Tensor:
    """Return ``[batch, tokens, axes]``: how far each position is from the count of the tokens before it."""
    counted = count_positions(is_kept.long(), skip_padding=True)
    axes = counted[None] if positions is None else positions if positions.dim() == 3 else positions[None]
    if axes.is_floating_point() or axes.shape[1:] != counted.shape:
        raise ExportError(f"its position ids are {axes.dtype} of the shape {list(axes.shape)}")
    return ((axes - counted) * is_kept).permute(1, 2, 0).contiguous()


def _sees_ahead(masks: Any, is_kept: Tensor, config: Any) -> Tensor:
    """Return ``[batch, tokens, 2]``: the later tokens that each one sees, without and with a window."""
    window = getattr(config, "sliding_window", None)
    if not isinstance(masks, Mapping):
        return _reach_of(masks, is_kept, (None, window))[..., None].repeat(1, 1, 2)
    for kind in masks.keys() - _KINDS_OF_MASK:
        if _reach_of(masks[kind], is_kept, ()).any():
            raise ExportError(f"its tokens see later ones in its {kind} layers")
    pairs = zip(_KINDS_OF_MASK, (None, window), strict=True)
    return torch.stack([_reach_of(masks.get(kind), is_kept, (own,)) for kind, own in pairs], -1)


def _reach_of(mask: Tensor | None, is_kept: Tensor, windows: tuple[int | None, ...]) -> Tensor:
    """Raise unless each token sees a run of tokens, back to the start or to one of these windows."""
    if mask is None or mask.dim() == 2:  # The decoder makes its own, as it does in the step.
        return torch.zeros_like(is_kept, dtype=torch.int32)
    pairs, counted = is_kept[:, :, None] & is_kept[:, None], is_kept.cumsum(1).int()
    seen = (mask if mask.dtype == torch.bool else mask == 0)[:, 0] & pairs
    distance = counted[:, None] - counted[:, :, None]
    ahead = (seen & (distance > 0)).sum(-1, dtype=torch.int32)
    run = pairs & (distance <= ahead[..., None])
    if windows and not any(seen.equal(run & (distance > -one) if one else run) for one in windows):
        raise ExportError("its attention mask is neither causal nor causal between blocks of tokens")
    return ahead


def _own_inputs(decoder: nn.Module, arguments: Mapping[str, Any], is_image: Tensor) -> Iterator[Any]:
    """Yield the decoder's further arguments: the mask of the image tokens, or features for each of them."""
    named = _named_by(decoder).difference(_OF_EVERY_STEP)

    def is_mask(one: Any) -> bool:
        return torch.is_tensor(one) and one.dtype == torch.bool and one.equal(is_image)

    def for_each_token(name: str, one: Any) -> Tensor:
        if is_mask(one):
            return one
        is_features = torch.is_tensor(one) and one.is_floating_point() and one.shape[:-1] == (is_image.sum(),)
        if not is_features or not any(map(is_mask, arguments.values())):
            raise ExportError(f"its decoder also takes `{name}`")
        return one.new_zeros(*is_image.shape, one.shape[1]).index_put((is_image,), one)

    for name, value in arguments.items():
        is_of_the_text = torch.is_tensor(value) and value.isnan().all()
        if name in named and pytree.tree_any(torch.is_tensor, value) and not is_of_the_text:
            yield name, pytree.tree_map(lambda one: for_each_token(name, one), value)  # noqa: B023
