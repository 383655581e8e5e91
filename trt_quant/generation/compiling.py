"""Compiles a language model: its decoding step with a KV cache, and its encoder or vision tower."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from trt_quant.common.gpu import CPU, device_of
from trt_quant.common.text import first_line
from trt_quant.errors import TrtQuantError
from trt_quant.generation.inspection import CacheLayout, refusal, runnable, vocabulary_of
from trt_quant.generation.kv_cache import Past
from trt_quant.generation.steps import Encoder, FixedStep, Step, VisionTower, takes_images
from trt_quant.report.kernels import Cost
from trt_quant.report.layer import Omission
from trt_quant.runtime.artifact import ENCODER, Artifact
from trt_quant.signature.inputs import Input
from trt_quant.signature.ranges import Range

PREFILL_CHUNK = 256
"""The most tokens in one step. It bounds the scratch memory, and is enough to be bound by arithmetic."""

_TRIAL_SLOTS = 8
# Rounding, of quantized activations too, stays far above this. A wrong mask or position does not.
_TRIAL_DB = 15.0


class ProgramSpec(NamedTuple):
    """A module to compile, with its keyword inputs."""

    module: nn.Module
    inputs: dict[str, Any]


class NoFixedCache(Exception):
    """The model's code does not work with a cache of fixed size. The message says why."""


def growing_layout(model: nn.Module, layout: CacheLayout, batch: Range, length: Range) -> ProgramSpec:
    """The opt shapes are those of decoding: one new token after a cache."""
    new, slots = Range(1, 1, length.max), length._replace(min=1)
    keys, values = ([_like(seen, batch, slots) for seen in side] for side in (layout.keys, layout.values))
    tokens = _integers(batch, new)
    inputs = Past(_integers(batch, slots), keys, values).arguments(tokens, tokens, tokens, _integers(new))
    return ProgramSpec(Step(model), inputs)


def fixed_layouts(
    model: Any, layout: CacheLayout, batch: Range, length: Range
) -> tuple[ProgramSpec, ProgramSpec | None, bool]:
    """Return a causal model's step, its vision tower if it has one, and whether it has sliding windows."""
    inputs, tower = _step_inputs(layout.keys, layout.values, batch, length), None
    if takes_images(model):
        vision, table = model.config.vision_config, model.get_input_embeddings()
        pixels = Input((1, vision.num_channels, vision.image_size, vision.image_size), dtype=model.dtype)
        tower, new = (
            ProgramSpec(VisionTower(model), {"pixel_values": pixels}),
            inputs["input_ids"].dimensions[1],
        )
        inputs["image_embeddings"] = Input.of_ranges((batch, new, table.embedding_dim), model.dtype)
        inputs["is_image"] = Input.of_ranges((batch, new), torch.bool)
    return ProgramSpec(FixedStep(model), inputs), tower, _try_fixed_step(model, layout, length.max)


def decoder_layouts(model: Any, batch: Range, length: Range) -> tuple[ProgramSpec, ProgramSpec]:
    """Return an encoder-decoder's step and its encoder, after checking that they reproduce it."""
    is_text, source = model.main_input_name == "input_ids", length._replace(min=1)
    inputs = {"input_ids": _integers(batch, source), "attention_mask": _integers(batch, source)}
    if not is_text:
        frames = model.config.max_source_positions * 2
        inputs = {"input_features": Input.of_ranges((batch, model.config.num_mel_bins, frames), model.dtype)}
    try:
        with runnable(model):
            own = _try_decoder(model, inputs)
    except TrtQuantError:
        raise
    except Exception as error:  # A model's code may raise anything.
        raise refusal(model, f"it fails with one ({type(error).__name__}: {first_line(error)})") from error
    step = _step_inputs(*_specs(own.self_attention_cache), batch, length)
    for name, side in zip(("cross_keys", "cross_values"), _specs(own.cross_attention_cache), strict=True):
        step[name] = [_like(seen, batch, source if is_text else seen.max_shape[2]) for seen in side]
    if is_text:
        step["cross_mask"] = inputs["attention_mask"]
    return ProgramSpec(FixedStep(model), step), ProgramSpec(Encoder(model), inputs)


def _step_inputs(keys: list[Input], values: list[Input], batch: Range, length: Range) -> dict[str, Any]:
    new = Range(1, 1, min(length.max, PREFILL_CHUNK))
    return {
        "input_ids": _integers(batch, new),
        "position_ids": _integers(batch, new),
        "logit_indices": _integers(new),
        "cache_lengths": Input.of_ranges((batch,), torch.int32),
        "cache_keys": [_like(seen, batch, length.max) for seen in keys],
        "cache_values": [_like(seen, batch, length.max) for seen in values],
    }


def _try_fixed_step(model: Any, layout: CacheLayout, slots: int) -> bool:
    """Continue rows of unequal lengths, and compare with the model. Return whether it has sliding windows."""
    ids = _trial_tokens(model)
    mask = torch.ones_like(ids)
    mask[1, 0], step, own = 0, FixedStep(model), DynamicCache()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    try:
        with runnable(model):
            given = {"position_ids": positions} if step.accepts("position_ids") else {}
            expected = model(
                input_ids=ids, attention_mask=mask, past_key_values=own, use_cache=True, **given
            ).logits
            before = [[torch.stack([one[0, :, :2], one[1, :, 1:]]) for one in side] for side in _tensors(own)]
            result = step(**_last_token(ids, mask.sum(1) - 1, before, max(min(slots, _TRIAL_SLOTS), 3)))
            config = model.config.get_text_config(decoder=True)
    except Exception as error:  # A model's code may raise anything.
        raise NoFixedCache(f"it fails with one ({type(error).__name__}: {first_line(error)})") from error
    # The first layer's keys depend on the tokens and positions alone, so no rounding blurs them.
    found, wanted = result["keys"][0][1, :, 1], own.layers[0].keys[1, :, 2]
    if not torch.allclose(found, wanted, rtol=0.02, atol=0.02 * float(wanted.abs().mean())):
        raise NoFixedCache("it takes its positions from the cache's length")
    if not _agrees(expected[:, -1:], result["logits"]):
        raise NoFixedCache("it makes its masks in a way of its own")
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return any(window and window < slots for window in windows)


def _try_decoder(model: Any, inputs: dict[str, Input]) -> Any:
    """Return the model's own cache after three tokens, after checking the step against it."""
    ids, own = _trial_tokens(model), EncoderDecoderCache(DynamicCache(), DynamicCache())
    source: dict[str, Tensor] = {"input_ids": ids.flip(1), "attention_mask": torch.ones_like(ids)}
    if spec := inputs.get("input_features"):
        source = {"input_features": torch.randn(len(ids), *spec.max_shape[1:]).to(ids.device, spec.dtype)}
    expected = model(**source, decoder_input_ids=ids, past_key_values=own, use_cache=True)
    before = [[one[:, :, :2] for one in side] for side in _tensors(own.self_attention_cache)]
    cross = dict(zip(("cross_keys", "cross_values"), _tensors(own.cross_attention_cache), strict=True))
    arguments = _last_token(ids, ids.new_full((len(ids),), 2), before, _TRIAL_SLOTS)
    result = FixedStep(model)(**arguments, **cross, cross_mask=source.get("attention_mask"))
    if not _agrees(expected.logits[:, -1:], result["logits"]):
        raise refusal(model, "its decoder makes its masks or positions in a way of its own")
    return own


def _last_token(ids: Tensor, lengths: Tensor, before: list[list[Tensor]], slots: int) -> dict[str, Any]:
    keys, values = before

    def padded(side: list[Tensor]) -> list[Tensor]:
        # Not zeros, so that a slot which should be masked shows.
        return [torch.nn.functional.pad(one, (0, 0, 0, slots - one.shape[2]), value=9.0) for one in side]

    return {
        "input_ids": ids[:, -1:],
        "position_ids": lengths[:, None],
        "logit_indices": ids.new_zeros(1),
        "cache_lengths": lengths.int(),
        "cache_keys": padded(keys),
        "cache_values": padded(values),
    }


def _trial_tokens(model: Any) -> Tensor:
    return torch.arange(3, 9, device=device_of(model) or CPU).view(2, 3) % vocabulary_of(model)


def _tensors(cache: Any) -> tuple[list[Tensor], list[Tensor]]:
    return [layer.keys for layer in cache.layers], [layer.values for layer in cache.layers]


def _specs(cache: Any) -> tuple[list[Input], list[Input]]:
    keys, values = ([Input(one.shape, dtype=one.dtype) for one in side] for side in _tensors(cache))
    return keys, values


def _agrees(expected: Tensor, actual: Tensor) -> bool:
    expected, actual = (one.float() - one.float().mean(-1, keepdim=True) for one in (expected, actual))
    return bool((expected - actual).norm() <= expected.norm() * 10 ** (-_TRIAL_DB / 20))


def _integers(*sizes: Range | int) -> Any:
    return Input.of_ranges(sizes, torch.int64)


def _like(seen: Input, batch: Range, slots: Range | int) -> Any:
    return Input.of_ranges((batch, seen.max_shape[1], slots, seen.max_shape[3]), seen.dtype)


def join(first: Artifact, step: Artifact) -> Artifact:
    """Return the step's artifact with the first program in it. The report counts each of them once."""
    for index, engine in enumerate(first.engines):
        engine.name = f"{ENCODER}_{index}"
    before, after = first.report, step.report
    summed = (
        "layers",
        "embeddings",
        "fallbacks",
        "kernels",
        "advice",
        "engine_count",
        "plan_bytes",
        "weight_bytes",
    )
    changes: dict[str, Any] = {name: getattr(before, name) + getattr(after, name) for name in summed}
    changes |= {name: _sum(getattr(before, name), getattr(after, name)) for name in ("cost", "fp16_cost")}
    changes["seconds"] = {
        name: before.seconds.get(name, 0) + after.seconds.get(name, 0)
        for name in before.seconds | after.seconds
    }
    changes["unused_quantizers"] = [
        name for name in after.unused_quantizers if name in before.unused_quantizers
    ]
    changes["left_out"] = _left_out(before.left_out, after.left_out)
    return step.replace(
        programs={**step.programs, ENCODER: first.main}, report=dataclasses.replace(after, **changes)
    )


def _left_out(first: list[Omission], second: list[Omission]) -> list[Omission]:
    """A weight is unused only if neither program uses it."""

    def is_real(one: Omission, others: list[Omission]) -> bool:
        unused = (other.name for other in others if other.kind == "unused_weights")
        return one.kind != "unused_weights" or any(f"{one.name}.".startswith(f"{name}.") for name in unused)

    real = [one for own, others in ((first, second), (second, first)) for one in own if is_real(one, others)]
    return list({(one.name, one.kind): one for one in real}.values())


def _sum(first: Cost | None, second: Cost | None) -> Cost | None:
    if first is None or second is None:
        return None
    scratch = None if first.scratch_bytes is None else first.scratch_bytes + (second.scratch_bytes or 0)
    totals: Any = {
        name: getattr(first, name) + getattr(second, name)
        for name in ("launches", "bytes_moved", "estimated_ms")
    }
    return dataclasses.replace(second, **totals, scratch_bytes=scratch)
