"""The modules that are exported: one decoding step with its KV cache as tensors, and the encoders before it.

The model's own code runs unchanged: it gets our cache and masks through transformers' interfaces for those.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from trt_quant.detection.borrowing import unwrap
from trt_quant.generation.fixed_layers import make_mask
from trt_quant.generation.images.splicing import splicing
from trt_quant.generation.rotary import RotaryTables
from trt_quant.generation.states import continuing
from trt_quant.generation.step_cache import Layer, StepCache, keys_and_values
from trt_quant.upstream.transformers_patches import masks_from


class Step(nn.Module):
    """One step of a causal model, for both prefill and decode. `Past` describes the arguments.

    It has the model's children as its own, so that reports and `verify` use the model's module paths.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        model = unwrap(model)
        shared = ("training", "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(model)[name] for name in shared})
        self._call_model = model.__call__
        self._accepted = tuple(inspect.signature(without_peft(model).forward).parameters)
        self.config: Any = model.config

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor,
        logit_indices: Tensor,
        past_mask: Tensor,
        past_keys: list[Tensor],
        past_values: list[Tensor],
    ) -> dict[str, Any]:
        _tie(0, input_ids, attention_mask, position_ids, past_mask, *past_keys, *past_values)
        _tie(1, input_ids, attention_mask, position_ids)
        for tensor in (*past_keys, *past_values):
            torch._check(tensor.shape[2] == past_mask.shape[1])
        cache = self.make_cache(past_keys, past_values)
        # The first slot holds no token, so only the masks may count it.
        cache.get_seq_length = lambda layer_idx=0: cache.layers[layer_idx].get_seq_length() - 1
        with masks_from(lambda original, _, **asked: original(**asked | {"q_offset": asked["q_offset"] + 1})):
            mask = torch.cat([past_mask, attention_mask], 1)
            return _outputs(self.logits(cache, mask, input_ids, position_ids, logit_indices), cache)

    def logits(
        self,
        cache: Cache,
        mask: Tensor | None,
        input_ids: Tensor,
        position_ids: Tensor,
        logit_indices: Tensor,
        cross_keys: list[Tensor] | None = None,
        cross_values: list[Tensor] | None = None,
        cross_mask: Tensor | None = None,
        **images: Any,
    ) -> Tensor:
        """Call the model with this cache, and with this mask over the cached and the new tokens.

        `images` are for `splicing`.
        """
        if cross_keys and cross_values:
            arguments = self._for_a_decoder(cache, cross_keys, cross_values, cross_mask)
            arguments |= {"decoder_input_ids": input_ids, "decoder_attention_mask": mask}
        else:
            arguments = {
                "input_ids": input_ids,
                "attention_mask": mask,
                cache_argument(self._accepted): cache,
            }
        optional = {
            "decoder_position_ids" if cross_keys else "position_ids": position_ids,
            "logits_to_keep": logit_indices,
        }
        arguments |= {name: value for name, value in optional.items() if self.accepts(name)}
        with splicing(self.get_base_model(), position_ids, **images) if images else contextlib.nullcontext():
            logits = self._call_model(**arguments, use_cache=True, return_dict=True).logits
        return logits if "logits_to_keep" in arguments else logits[:, logit_indices]

    def _for_a_decoder(
        self, cache: Cache, keys: list[Tensor], values: list[Tensor], mask: Tensor | None
    ) -> dict[str, Any]:
        """Give the decoder its cross-attention's keys and values, so that it needs no encoder."""
        both = EncoderDecoderCache(cache, DynamicCache())
        both.cross_attention_cache = self.make_cache(keys, values)
        both.is_updated = dict.fromkeys(range(len(keys)), True)
        rows, _, length, _ = keys[0].shape
        if mask is not None:
            torch._check(mask.shape[1] == length)
        unread = keys[0].new_zeros(rows, length, getattr(self.config, "hidden_size", 1))
        return {"past_key_values": both, "encoder_outputs": BaseModelOutput(unread), "attention_mask": mask}

    @property
    def could_use_sdpa(self) -> bool:
        """Whether the model was loaded with attention as matmuls, though its class has the fused form."""
        return self.config._attn_implementation == "eager" and self.get_base_model()._supports_sdpa

    def accepts(self, argument: str) -> bool:
        return argument in self._accepted

    def get_base_model(self) -> Any:
        """Return the model of transformers, as PEFT's wrapper does. An adapter's names follow its class."""
        return without_peft(self._call_model.__self__)  # type: ignore[attr-defined]

    def make_cache(self, keys: list[Tensor], values: list[Tensor]) -> Any:
        """Wrap the tensors in a transformers cache that keeps every token.

        A sliding window is applied by the model's own masks.
        """
        cache = DynamicCache()
        for key, value in zip(keys, values, strict=True):
            layer = cache.layer_class_to_replicate()
            layer.lazy_initialization(key, value)
            layer.keys, layer.values = key, value
            cache.layers.append(layer)
        return cache


def cache_argument(accepted: Container[str]) -> str:
    """Return the model's name for its cache. Those without attention have another."""
    return "cache_params" if "cache_params" in accepted else "past_key_values"


def without_peft(model: Any) -> Any:
    """Return the model of transformers inside PEFT's wrapper, which forwards its keyword arguments."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


class FixedStep(Step):
    """The step of a causal model or of a decoder. `docs/language-models.md` describes its arguments.

    Without `layers`, each has keys and values and no state.
    """

    def __init__(
        self, model: Any, max_length: int, key_lengths: bool = False, layers: Sequence[Layer] = ()
    ) -> None:
        super().__init__(model)
        self._max_length, self._key_lengths, self._layers = max_length, key_lengths, layers
        self._rotations = RotaryTables(model, max_length)

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        logit_indices: Tensor,
        cache_lengths: Tensor,
        cache_keys: list[Tensor],
        cache_values: list[Tensor],
        cache_states: Sequence[Tensor] = (),
        is_long: Tensor | None = None,
        cross_keys: list[Tensor] | None = None,
        cross_values: list[Tensor] | None = None,
        cross_mask: Tensor | None = None,
        image_embeddings: Tensor | None = None,
        is_image: Tensor | None = None,
        position_offsets: Tensor | None = None,
        sees_ahead: Tensor | None = None,
        decoder_inputs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        crossing = [*(cross_keys or ()), *(cross_values or ())]
        images: dict[str, Any] = {"image_embeddings": image_embeddings, "is_image": is_image}
        images |= {"position_offsets": position_offsets, "decoder_inputs": decoder_inputs}
        images = {name: one for name, one in images.items() if one is not None}
        for_each_token = [position_ids, sees_ahead, *pytree.tree_leaves(images)]
        _tie(0, input_ids, cache_lengths, *cache_keys, *cache_values, *crossing, *for_each_token, cross_mask)
        _tie(0, input_ids, is_long, *cache_states)
        _tie(1, input_ids, *for_each_token)
        if crossing:
            _tie(2, *crossing)
        layers = self._layers or [Layer(has_keys=True)] * len(cache_keys)
        cache = StepCache(layers, cache_keys, cache_values, cache_states, cache_lengths, self._max_length)
        # Some models take the number of slots from this mask. What it hides is up to `make_mask`.
        every_slot = None if cache_states else input_ids.new_ones(input_ids.shape[0], self._max_length)
        context = cross_keys, cross_values, cross_mask
        masks = functools.partial(make_mask, cache_lengths, self._max_length, self._key_lengths, sees_ahead)
        # With two slots prefill would have one length, which TensorRT would then fix for decoding too.
        recurrences = continuing(self, cache, lengths=cache_lengths, two_forms=self._max_length > 2)
        with masks_from(masks), recurrences, self._rotations.in_use(is_long):
            logits = self.logits(
                cache, every_slot, input_ids, position_ids, logit_indices, *context, **images
            )
        return _outputs(logits, cache) | ({"states": cache.states()} if cache_states else {})


def _outputs(logits: Tensor, cache: Any) -> dict[str, Any]:
    keys, values = keys_and_values(cache)
    return {"logits": logits, "keys": keys, "values": values}


def _tie(axis: int, first: Tensor, *others: Tensor | None) -> None:
    """Tell torch.export that these dimensions are equal."""
    for tensor in others:
        if tensor is not None:
            torch._check(tensor.shape[axis] == first.shape[axis])


class Encoder(Step):
    """An encoder, with the keys and values that each of the decoder's cross-attentions makes of its result.

    It calls the whole model. The rest of the decoder leads to no output, so it is left out of the engine.
    """

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        input_features: Tensor | None = None,
    ) -> dict[str, Any]:
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "input_features": input_features}
        inputs = {name: tensor for name, tensor in given.items() if tensor is not None}
        first = next(iter(inputs.values()))
        for axis in (0, 1):
            _tie(axis, first, attention_mask)
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        start = first.new_zeros(first.shape[0], 1, dtype=torch.int64)
        result = self._call_model(
            **inputs, decoder_input_ids=start, past_key_values=cache, use_cache=True, return_dict=True
        )
        return {
            "cross_keys": [layer.keys for layer in cache.cross_attention_cache.layers],
            "cross_values": [layer.values for layer in cache.cross_attention_cache.layers],
            "encoder_last_hidden_state": result.encoder_last_hidden_state,
        }


class VisionTower(Step):
    """The one program that an older file of LLaVA has for images. Only `verify` still needs it."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._features = lambda pixels: model.get_image_features(pixel_values=pixels, return_dict=True)

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        return {"image_embeddings": self._features(pixel_values).pooler_output[0]}
