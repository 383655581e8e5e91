"""Tells a batch's tokens from its padding, in the inputs and in a model's outputs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trt_quant.data.batches import Batch
from trt_quant.data.running import float_outputs, run


class Tokens(NamedTuple):
    """Which positions of a batch's sequences are real, and the names of the inputs that share them."""

    mask: Tensor
    inputs: tuple[str, ...]


def named_inputs(model: nn.Module, batch: Batch) -> dict[str, Any]:
    return dict(zip(inspect.signature(model.forward).parameters, batch.args, strict=False)) | batch.kwargs


def tokens_of(model: nn.Module, batch: Batch) -> dict[str, Tokens]:
    """Return the tokens of the "input" and of the "decoder", where a mask or their ids tell them."""
    inputs = {name: one for name, one in named_inputs(model, batch).items() if isinstance(one, Tensor)}
    masks = {"input": inputs.get("attention_mask"), "decoder": _decoder_mask(model, inputs)}
    # torch's own layers mark the padding, not the tokens.
    if (padded := inputs.get("src_key_padding_mask", inputs.get("key_padding_mask"))) is not None:
        masks["input"] = padded == 0
    own = {name for name in inputs if name.startswith("decoder_")}
    own |= {"labels"} if masks["decoder"] is not None else set()
    found = {}
    for side, mask in masks.items():
        if mask is not None and mask.dim() == 2 and ((mask == 0) | (mask == 1)).all():
            names = (name for name, one in inputs.items() if one.shape[:2] == mask.shape)
            found[side] = Tokens(mask.bool(), tuple(n for n in names if (n in own) == (side == "decoder")))
    return found


def _decoder_mask(model: nn.Module, inputs: Mapping[str, Tensor]) -> Tensor | None:
    config = getattr(model, "config", None)
    ids, padding = inputs.get("decoder_input_ids"), getattr(config, "pad_token_id", None)
    if "decoder_attention_mask" in inputs:
        return inputs["decoder_attention_mask"]
    if ids is not None:
        mask = torch.ones_like(ids, dtype=torch.bool) if padding is None else ids != padding
        # The decoder may start with the padding token.
        mask[..., 0] = True
        return mask
    if "labels" in inputs and getattr(config, "is_encoder_decoder", False):
        # Collators pad labels with a negative number, and tokenizers with their own token.
        is_end = padding == getattr(config, "eos_token_id", None)
        return (inputs["labels"] >= 0) & (padding is None or is_end or inputs["labels"] != padding)
    return None


class Padding:
    """Finds the padding in a model's outputs.

    Sizes alone don't show which axes run over tokens, since an embedding may be as wide as a batch is long.
    So the first padded batch runs once more, one token shorter: those axes shrink with it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._axes: dict[str, dict[str, list[int]]] = {}

    def real_parts(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each output with padding, return a CPU mask that broadcasts to it, and is False there."""
        found: dict[str, Tensor] = {}
        sides = tokens_of(self._model, batch)
        for side, tokens in sides.items():
            if tokens.mask.all():
                continue
            if side not in self._axes or outputs.keys() - self._axes[side].keys():
                self._axes[side] = self._token_axes(batch, tokens, outputs, side, "decoder" in sides)
            for name, output in outputs.items():
                axes = self._axes[side][name]
                for axis in axes:
                    if (mask := _along(tokens.mask.cpu(), output.shape, axis, axes)) is not None:
                        found[name] = found.get(name, mask) & mask
                # A speech model's mask is of samples, and its outputs are of frames.
                in_frames = getattr(self._model, "_get_feature_vector_attention_mask", None)
                if in_frames and "decoder" not in sides and output.dim() == 3 and name not in found:
                    found[name] = in_frames(output.shape[1], tokens.mask.long()).cpu().unsqueeze(-1)
        return found

    def _token_axes(
        self, batch: Batch, tokens: Tokens, outputs: Mapping[str, Tensor], side: str, has_decoder: bool
    ) -> dict[str, list[int]]:
        inputs = {
            name: one[:, :-1].contiguous() if name in tokens.inputs else one
            for name, one in named_inputs(self._model, batch).items()
        }
        args = [inputs.pop(name) for name in list(inputs) if name not in batch.kwargs]
        try:
            shorter = float_outputs(run(self._model, Batch(tuple(args), inputs)))
            return {
                name: [axis for axis, size in enumerate(one.shape) if size != shorter[name].shape[axis]]
                for name, one in outputs.items()
            }
        except Exception:
            # The model takes this length only.
            return {name: _usual_axes(name, one, side, has_decoder) for name, one in outputs.items()}


def _usual_axes(name: str, output: Tensor, side: str, has_decoder: bool) -> list[int]:
    """Return the token axes that an output has in transformers' models."""
    own = "decoder" if has_decoder and "encoder_" not in name else "input"
    if "attentions" in name and output.dim() == 4:
        keys = "input" if "cross_" in name else own
        return [axis for axis, its in ((2, own), (3, keys)) if its == side]
    has_tokens = output.dim() > 2 or "start_logits" in name or "end_logits" in name
    return [1] if has_tokens and own == side else []


def without_padding(output: Tensor, real: Tensor | None) -> Tensor:
    """Return the output with zeros for its padding, which add nothing to a signal or to its noise."""
    return output if real is None else output.masked_fill(~real.to(output.device), 0)


def _along(mask: Tensor, shape: torch.Size, axis: int, token_axes: list[int]) -> Tensor | None:
    """Lay the mask out with its tokens along the axis, if they fit there."""
    sizes = [size if index == axis else 1 for index, size in enumerate(shape)]
    # All rows' tokens in one axis, as in a router's logits.
    if shape[axis] == mask.numel():
        return mask.reshape(sizes)
    rows = next((i for i, size in enumerate(shape) if size == len(mask) and i not in token_axes), None)
    if rows is None or shape[axis] != mask.shape[1]:
        return None
    sizes[rows] = len(mask)
    return (mask if rows < axis else mask.t()).reshape(sizes)
