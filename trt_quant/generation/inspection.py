"""Runs a model on a few tokens, to find the layout of its KV cache and check that our step reproduces it."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from trt_quant.checkpoints.sources import is_causal_model
from trt_quant.common.gpu import CPU, device_of
from trt_quant.common.text import first_line
from trt_quant.data.image_prompts import takes_images
from trt_quant.detection import sources_of
from trt_quant.detection.borrowing import borrowed
from trt_quant.errors import TrtQuantError
from trt_quant.generation.kv_cache import Past, count_positions
from trt_quant.generation.step_cache import (
    Layer,
    keeps_more_than_keys,
    keys_and_values,
    layers_of,
    load_states,
    stored_states,
)
from trt_quant.generation.steps import FixedStep, Step, cache_argument, without_peft
from trt_quant.signature.inputs import Input
from trt_quant.upstream.transformers_patches import masks_from

_PLAIN_ENGINE = "For an engine without a cache, use trt_quant.compile, or --no-cache on the command line."

_LAYER_TYPES = (
    *("full_attention", "sliding_attention", "chunked_attention", "indexed_attention"),
    *("linear_attention", "conv", "hybrid", "hybrid_sliding", "moe", "mlp"),
)
_OWN_STATE = "it keeps a state outside of transformers' cache"
_KEPT = ("keys", "values", "states")
_CROSS = ("cross_keys", "cross_values")
# The short row comes first, so that a model which gives the first row's length to all shows.
_MASK = ((0, 1, 1), (1, 1, 1))

_TRIAL_SLOTS = 8
# Quantization noise stays far above this SQNR. A wrong mask or position does not.
_TRIAL_DB = 15.0
# For two runs of the same arithmetic.
_SAME_DB = 40.0


class CacheLayout(NamedTuple):
    """What a model's KV cache looks like. Each list has one spec for each layer, at the trial's sizes.

    Attributes:
        positions_skip_padding: Whether the model, given no positions, counts only unmasked tokens.
        why_not_fixed: Why the model's code does not work with a cache of fixed size, if it does not.
        windows: For each layer, the window that its attention is masked to. None is full attention.
        unused_window: A window that the config names, and no mask applies.
        cross: An encoder-decoder's cross-attention keys and values, by the step's names for them.
        layers: For a model with states or indexers, what each layer holds. `keys_and_values` orders the keys.
        states: Its recurrent and convolution states, layer by layer.
    """

    keys: list[Input]
    values: list[Input]
    positions_skip_padding: bool = False
    why_not_fixed: str | None = None
    windows: Sequence[int | None] = ()
    unused_window: int | None = None
    cross: Mapping[str, list[Input]] = {}
    layers: Sequence[Layer] = ()
    states: Sequence[Input] = ()


def inspect_model(model: Any) -> CacheLayout:
    """Run the model, and check that our step reproduces it. Raise if it can't be compiled with a cache."""
    if is_causal := is_causal_model(model):
        _check_config(model)
    ids = torch.arange(3, 9, device=device_of(model) or CPU).view(2, 3) % vocabulary_of(model)
    try:
        with runnable(model), torch.random.fork_rng(devices=[]):
            if not is_causal:
                return _inspect_decoder(model, ids)
            return _inspect_hybrid(model, ids) if keeps_more_than_keys(model) else _inspect_causal(model, ids)
    except TrtQuantError:
        raise
    except Exception as error:  # A model's code may raise anything.
        raise refusal(model, _fails(error)) from error


def _inspect_causal(model: Any, ids: Tensor) -> CacheLayout:
    mask, own = torch.tensor(_MASK, device=ids.device), DynamicCache()
    windows, unused = _windows(model, ids, mask, own)
    if not own.layers or any(getattr(layer.keys, "ndim", 0) != 4 for layer in own.layers):
        raise refusal(model, "it does not keep keys and values for each layer")
    keys, values = _specs(own)
    past = Past.empty(len(ids), keys, values, ids.device)
    # The first layer's keys depend on the tokens and positions alone, so quantization noise does not affect
    # this.
    # PaliGemma counts from 1. A rotary embedding sees only the distances, so a text may count from 0.
    is_rotary = takes_images(model) and getattr(model.config.get_text_config(), "rope_parameters", None)
    for first, skip_padding in itertools.product((0, 1) if is_rotary else (0,), (False, True)):
        found = _first_keys(model, past, ids, mask, first + count_positions(mask, skip_padding))
        if torch.allclose(_unmasked(found, mask), _unmasked(own.layers[0].keys, mask), atol=1e-6):
            return CacheLayout(keys, values, skip_padding, _why_not_fixed(model, ids, mask), windows, unused)
    raise refusal(model, "it computes position ids in a non-standard way")


def _windows(model: Any, ids: Tensor, mask: Tensor, own: Any) -> tuple[list[int | None], int | None]:
    """Fill the cache `own`. Return each attention's window, and one of the config that no mask applies."""
    masked_to: set[int | None] = set()

    def note_window(original: Callable[..., Any], _: bool, **asked: Any) -> Any:
        masked_to.add(asked.get("local_size"))
        return original(**asked)

    with masks_from(note_window):
        _logits(model, own, input_ids=ids, attention_mask=mask)
    stated = [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=model.config).layers]
    each = zip(layers_of(model, own), itertools.chain(stated, itertools.repeat(None)), strict=False)
    windows = [one if one in masked_to else None for layer, one in each if layer.has_keys]
    windows += [None] * (len(keys_and_values(own)[0]) - len(windows))
    return windows, next((one for one in stated if one and one not in masked_to), None)


def _logits(model: Any, cache: Any, **arguments: Any) -> Tensor:
    name = cache_argument(inspect.signature(without_peft(model).forward).parameters)
    return model(**arguments, **{name: cache}, use_cache=True).logits


def _inspect_hybrid(model: Any, ids: Tensor) -> CacheLayout:
    """Inspect a model with states or indexers, which has no growing cache to fall back on."""
    mask = torch.tensor(_MASK, device=ids.device)
    own, padded, counted, zeroed = (DynamicCache(config=model.config) for _ in range(4))
    windows, unused = _windows(model, ids, mask, padded)
    expected = _logits(model, own, input_ids=ids)
    layers, (keys, values) = layers_of(model, own), _specs(own)
    if not any(layer.states or layer.has_indexer for layer in layers) or any(
        len(one.max_shape) != 4 for one in keys
    ):
        raise refusal(model, _OWN_STATE)
    zeros = [torch.zeros_like(one) for one in stored_states(own, layers)]
    load_states(zeroed, layers, zeros)
    if not _agrees(expected, _logits(model, zeroed, input_ids=ids), _SAME_DB):
        raise refusal(model, "its states do not start from zeros")
    step, rows = FixedStep(model, _TRIAL_SLOTS, layers=layers), []
    empty = [[one[:1, :, :0] for one in side] for side in keys_and_values(own)]
    for row, count in enumerate((1, 2)):
        arguments = _step_arguments(ids[row : row + 1, :count], ids.new_zeros(1), empty)
        rows.append(step(**arguments, cache_states=[one[:1] for one in zeros]))
    before = {
        name: [*map(torch.cat, zip(*(row.get(name, ()) for row in rows), strict=True))] for name in _KEPT
    }
    arguments = _step_arguments(
        ids[:, 1:].diag()[:, None], mask.sum(1) - 1, [before["keys"], before["values"]]
    )
    found = step(**arguments, cache_states=before["states"])["logits"]
    if not _agrees(expected[[0, 1], [1, 2]], found[:, 0]):
        raise refusal(model, "it computes its masks, position ids or states in a non-standard way")
    skips_padding = False
    if step.accepts("position_ids"):
        _logits(model, counted, input_ids=ids, attention_mask=mask, position_ids=count_positions(mask, True))
        skips_padding = all(map(torch.equal, keys_and_values(counted)[0], keys_and_values(padded)[0]))
    states = [Input(one.shape, dtype=one.dtype) for one in zeros]
    return CacheLayout(keys, values, skips_padding, None, windows, unused, {}, layers, states)


def _why_not_fixed(model: Any, ids: Tensor, mask: Tensor) -> str | None:
    """Decode one token for rows of unequal lengths with a fixed cache, and compare with the model.

    Passing proves nothing. `obstacles` decides from the exported graph.
    """
    step, own = FixedStep(model, _TRIAL_SLOTS), DynamicCache()
    given = {"position_ids": count_positions(mask, skip_padding=True)} if step.accepts("position_ids") else {}
    try:
        expected = model(input_ids=ids, attention_mask=mask, past_key_values=own, use_cache=True, **given)
        before = [
            [torch.stack([one[0, :, 1:], one[1, :, :2]]) for one in side] for side in keys_and_values(own)
        ]
        result = step(**_step_arguments(ids[:, -1:], mask.sum(1) - 1, before))
    except Exception as error:  # A model's code may raise anything.
        return _fails(error)
    found, wanted = result["keys"][0][0, :, 1], own.layers[0].keys[0, :, 2]
    if not torch.allclose(found, wanted, rtol=0.02, atol=0.02 * float(wanted.abs().mean())):
        return "it takes its positions from the cache's length"
    if not _agrees(expected.logits[:, -1:], result["logits"]):
        return "it builds its attention masks in a non-standard way"
    return None


def _inspect_decoder(model: Any, ids: Tensor) -> CacheLayout:
    own = EncoderDecoderCache(DynamicCache(), DynamicCache())
    source = {"input_ids": ids.flip(1), "attention_mask": torch.ones_like(ids)}
    if model.main_input_name != "input_ids":
        source = {"input_features": torch.randn(len(ids), *mel_shape(model)).to(ids.device, model.dtype)}
    expected = model(**source, decoder_input_ids=ids, past_key_values=own, use_cache=True)
    before = [[one[:, :, :2] for one in side] for side in keys_and_values(own.self_attention_cache)]
    cross = dict(zip(_CROSS, keys_and_values(own.cross_attention_cache), strict=True))
    arguments = _step_arguments(ids[:, -1:], ids.new_full((len(ids),), 2), before)
    result = FixedStep(model, _TRIAL_SLOTS)(**arguments, **cross, cross_mask=source.get("attention_mask"))
    if not _agrees(expected.logits[:, -1:], result["logits"]):
        raise refusal(model, "its decoder computes its masks or position ids in a non-standard way")
    specs = dict(zip(_CROSS, _specs(own.cross_attention_cache), strict=True))
    return CacheLayout(*_specs(own.self_attention_cache), windows=[None] * len(before[0]), cross=specs)


def mel_shape(model: Any) -> tuple[int, int]:
    """Return the bins and frames of a speech model's input features."""
    return model.config.num_mel_bins, model.config.max_source_positions * 2


def _fails(error: Exception) -> str:
    return f"its forward pass fails with a KV cache ({type(error).__name__}: {first_line(error)})"


def vocabulary_of(model: Any) -> int:
    return int(model.config.get_text_config(decoder=True).vocab_size)


def _check_config(model: Any) -> None:
    config = model.config.get_text_config(decoder=True)
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - set(_LAYER_TYPES)):
        raise refusal(model, f"it has {', '.join(others)} layers")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise refusal(model, "its PEFT adapter puts learnt tokens before the prompt")
    accepted = inspect.signature(without_peft(model).forward).parameters
    if cache_argument(accepted) not in accepted:
        raise refusal(model, "its forward takes no cache of transformers")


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


def _step_arguments(ids: Tensor, lengths: Tensor, before: list[list[Tensor]]) -> dict[str, Any]:
    keys, values = before

    def padded(side: list[Tensor]) -> list[Tensor]:
        # Not zeros, so that a slot which should be masked shows.
        return [nn.functional.pad(one, (0, 0, 0, _TRIAL_SLOTS - one.shape[2]), value=9.0) for one in side]

    return {
        "input_ids": ids,
        "position_ids": lengths[:, None] + torch.arange(ids.shape[1], device=ids.device),
        "logit_indices": ids.new_zeros(1),
        "cache_lengths": lengths.int(),
        "cache_keys": padded(keys),
        "cache_values": padded(values),
    }


def _specs(cache: Any) -> tuple[list[Input], list[Input]]:
    keys, values = ([Input(one.shape, dtype=one.dtype) for one in side] for side in keys_and_values(cache))
    return keys, values


def _agrees(expected: Tensor, actual: Tensor, decibels: float = _TRIAL_DB) -> bool:
    expected, actual = (one.float() - one.float().mean(-1, keepdim=True) for one in (expected, actual))
    return bool((expected - actual).norm() <= expected.norm() * 10 ** (-decibels / 20))
