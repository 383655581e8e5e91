"""Runs a model on a few tokens, to find the layout of its KV cache and check that our step reproduces it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from trt_quant.common.text import first_line
from trt_quant.detection import sources_of
from trt_quant.detection.borrowing import borrowed
from trt_quant.errors import TrtQuantError
from trt_quant.generation.kv_cache import Past, count_positions
from trt_quant.generation.steps import Step, without_peft
from trt_quant.signature.inputs import Input

_PLAIN_ENGINE = "For an engine without a cache, use trt_quant.compile, or --no-cache on the command line."

_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
_MASK = ((1, 1, 1), (0, 1, 1))


class CacheLayout(NamedTuple):
    """Each layer's key and value specs, at the trial's batch and length, and how positions are counted."""

    keys: list[Input]
    values: list[Input]
    positions_skip_padding: bool


def inspect_model(model: Any, max_length: int | None = None) -> CacheLayout:
    """Run the model, and check that `Step` reproduces it. Raise if it can't be compiled with a cache."""
    _check_config(model)
    _check_rotations(model, max_length)
    mask = torch.tensor(_MASK, device=model.get_input_embeddings().weight.device)
    ids = torch.arange(3, 3 + mask.numel(), device=mask.device).view_as(mask) % vocabulary_of(model)
    own = DynamicCache()
    try:
        with runnable(model):
            model(input_ids=ids, attention_mask=mask, past_key_values=own, use_cache=True)
            if not own.layers or any(getattr(layer.keys, "ndim", 0) != 4 for layer in own.layers):
                raise refusal(model, "it does not keep keys and values for each layer")
            keys = [Input(layer.keys.shape, dtype=layer.keys.dtype) for layer in own.layers]
            values = [Input(layer.values.shape, dtype=layer.values.dtype) for layer in own.layers]
            past = Past.empty(len(ids), keys, values, mask.device)
            # The first layer's keys depend on the tokens and positions alone, so no rounding blurs this.
            for skip_padding in (False, True):
                found = _first_keys(model, past, ids, mask, count_positions(mask, skip_padding))
                if torch.allclose(_unmasked(found, mask), _unmasked(own.layers[0].keys, mask), atol=1e-6):
                    return CacheLayout(keys, values, skip_padding)
    except TrtQuantError:
        raise
    except Exception as error:  # A model's code may raise anything.
        raise refusal(model, f"it fails with one ({type(error).__name__}: {first_line(error)})") from error
    raise refusal(model, "it numbers its positions in a way of its own")


def vocabulary_of(model: Any) -> int:
    return int(model.config.get_text_config(decoder=True).vocab_size)


def _check_config(model: Any) -> None:
    config = model.config.get_text_config(decoder=True)
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - set(_LAYER_TYPES)):
        raise refusal(model, f"it has {', '.join(others)} layers")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise refusal(model, "its PEFT adapter puts learnt tokens before the prompt")
    if "past_key_values" not in inspect.signature(without_peft(model).forward).parameters:
        raise refusal(model, "it keeps a state of another kind than keys and values")


def _check_rotations(model: Any, max_length: int | None) -> None:
    """A rotation that changes with the length would leave the keys in the cache out of date."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind == "dynamic":
                raise refusal(model, "its rotary embedding (dynamic) changes with the length")
            if kind == "longrope":
                parameters = module.config.rope_parameters
                limit = parameters.get(layer_type, parameters)["original_max_position_embeddings"]
                if max_length is None or max_length > limit:
                    raise TrtQuantError(
                        f"its rotary embedding (longrope) changes beyond {limit} tokens",
                        where=type(model).__name__,
                        remedy=f"Ask for a max_length (--length) of at most {limit}. {_PLAIN_ENGINE}",
                    )


@contextlib.contextmanager
def runnable(model: nn.Module) -> Iterator[None]:
    """Prepare the model as for export, and disable ModelOpt's quantizers, some of which need CUDA."""
    with borrowed(model), contextlib.ExitStack() as contexts, torch.no_grad():
        for source in sources_of(model):
            contexts.enter_context(source.exporting(model))
        for module in model.modules():
            if type(module).__module__.startswith("modelopt.") and getattr(module, "fake_quant", False):
                module.disable()  # type: ignore[operator]
        yield


class _Reached(Exception):
    """Stops the forward pass at the first layer, and carries that layer's keys."""


def _first_keys(model: nn.Module, past: Past, ids: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
    def stop(keys: Tensor, *_: Any, **__: Any) -> None:
        raise _Reached(keys)

    class Stopping(Step):
        def make_cache(self, keys: list[Tensor], values: list[Tensor]) -> Any:
            cache = super().make_cache(keys, values)
            cache.layers[0].update = stop
            return cache

    try:
        Stopping(model)(**past.arguments(ids, mask, positions, ids.new_zeros(1)))
    except _Reached as reached:
        return reached.args[0]
    raise refusal(model, "it does not use the cache that it is given")


def _unmasked(keys: Tensor, mask: Tensor) -> Tensor:
    return keys.transpose(1, 2)[mask.bool()]


def refusal(model: nn.Module, reason: str) -> TrtQuantError:
    return TrtQuantError(
        f"it can't be compiled with a cache: {reason}", where=type(model).__name__, remedy=_PLAIN_ENGINE
    )
