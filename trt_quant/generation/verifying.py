"""Makes the arguments with which `verify` calls a language model's programs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trt_quant.generation.kv_cache import Past, specs_of
from trt_quant.generation.runner import EncoderOutputs, LanguageModelRunner
from trt_quant.runtime.artifact import ENCODER, IMAGES, MAIN, Artifact

_RANDOM_TOKENS = 16


def program_arguments(
    artifact: Artifact, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """Return each program's arguments, from the model's own. The step's own arguments pass as they are."""
    runner, generator = LanguageModelRunner(artifact), torch.Generator().manual_seed(0)
    found = (
        {ENCODER: _random(specs_of(artifact.programs[ENCODER]), runner, generator)}
        if ENCODER in artifact.programs
        else {}
    )
    for name in sorted(artifact.programs.keys() - {MAIN, ENCODER}):
        found[name] = _for_a_stage(specs_of(artifact.programs[name]), generator)
    if "logit_indices" in kwargs and not args:
        return found | {MAIN: kwargs}
    given = pytree.tree_map(Tensor.cpu, runner.bind(args, kwargs))
    if runner.encoder_specs:
        found[ENCODER], ids = {name: given[name] for name in runner.encoder_specs}, given["decoder_input_ids"]
        positions = torch.arange(ids.shape[1]).repeat(len(ids), 1)
        return found | {
            MAIN: _first_chunk(runner, ids, positions, runner.encode(found[ENCODER], simulate=True))
        }
    ids, positions, context = given["input_ids"], given["position_ids"], EncoderOutputs()
    if not runner.description.has_fixed_cache:
        specs = specs_of(artifact.main)
        past = Past.empty(len(ids), specs["past_keys"], specs["past_values"], ids.device)
        return {MAIN: past.arguments(ids, given["attention_mask"], positions, torch.arange(ids.shape[1]))}
    images = runner.images.arguments(kwargs)
    if images and IMAGES in artifact.attachments:
        from trt_quant.generation.images.verifying import stage_arguments

        of_stages, context = stage_arguments(runner, {**images, **text_of(given)})
        found |= of_stages
    elif images:
        context = runner.encode_images(images, ids, given["attention_mask"], simulate=True)
        found[ENCODER] = {"pixel_values": images["pixel_values"][:1].to(found[ENCODER]["pixel_values"].dtype)}
    return found | {MAIN: _first_chunk(runner, ids, positions, context)}


def text_of(given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: given[name] for name in ("input_ids", "attention_mask")}


def _for_a_stage(specs: Mapping[str, Any], generator: torch.Generator) -> dict[str, Tensor]:
    """Return a few tiles or patches for a part of a vision tower, with masks that hide nothing."""
    # A tile costs far more than a patch.
    has_tiles = any(len(spec.min_shape) > 2 and spec.symbols[0] for spec in specs.values())
    count = 1 if has_tiles else _RANDOM_TOKENS

    def tensor(spec: Any) -> Tensor:
        sizes = zip(spec.min_shape, spec.max_shape, strict=True)
        shape = [min(least * count, most) for least, most in sizes]
        if spec.dtype.is_floating_point and "mask" not in spec.name:
            return torch.randn(shape, generator=generator).to(spec.dtype)
        return torch.full(shape, not spec.dtype.is_floating_point, dtype=spec.dtype)

    return {name: tensor(spec) for name, spec in specs.items()}


def _first_chunk(
    runner: LanguageModelRunner, ids: Tensor, positions: Tensor, context: EncoderOutputs
) -> dict[str, Any]:
    specs = specs_of(runner.artifact.main)
    count = min(ids.shape[1], specs["input_ids"].max_shape[1])
    tokens = {"input_ids": ids, "position_ids": positions, **context.images}
    given = pytree.tree_map(lambda one: one[:, :count], tokens) | {"logit_indices": torch.arange(count)}
    given |= context.cross
    rest = {name: spec for name, spec in specs.items() if name not in given}
    return given | pytree.tree_map(
        lambda spec: torch.zeros(_shape(spec, len(ids), count), dtype=spec.dtype), rest
    )


def repair_step(max_length: int, arguments: dict[str, Any]) -> dict[str, Any]:
    """Make resized arguments valid: logits must be of existing tokens, and the tokens must fit the cache."""
    count = arguments["input_ids"].shape[1]
    repaired = {**arguments, "logit_indices": arguments["logit_indices"] % count}
    if "cache_lengths" in arguments:
        return repaired | {"cache_lengths": arguments["cache_lengths"].clamp(max=max_length - count)}
    mask = arguments["attention_mask"].clone()
    mask[:, -1] = 1
    return repaired | {"attention_mask": mask}


def random_step(
    artifact: Artifact, generator: torch.Generator, count: int = _RANDOM_TOKENS
) -> dict[str, Any]:
    """Return a few random tokens after as many in a random cache, which exercises both prefill and decode."""
    runner = LanguageModelRunner(artifact)
    count = min(runner.max_length // 2, count)
    arguments = _random(specs_of(artifact.main), runner, generator, count)
    indices, rows = torch.arange(count), len(arguments["input_ids"])
    arguments |= {"logit_indices": indices, "position_ids": (indices + count).repeat(rows, 1)}
    if "cache_lengths" in arguments:
        arguments["cache_lengths"].fill_(count)
    return arguments


def _random(
    specs: Mapping[str, Any],
    runner: LanguageModelRunner,
    generator: torch.Generator,
    count: int = _RANDOM_TOKENS,
) -> dict[str, Any]:
    def tensor(spec: Any) -> Tensor:
        shape = _shape(spec, min(spec.max_shape[0], 2), count)
        if spec.dtype.is_floating_point:
            return torch.randn(shape, generator=generator).to(spec.dtype)
        if spec.name == "input_ids":
            return torch.randint(runner.description.vocabulary, shape, generator=generator)
        return torch.full(shape, spec.name != "is_image", dtype=spec.dtype)

    return pytree.tree_map(tensor, dict(specs))


def _shape(spec: Any, rows: int, count: int) -> list[int]:
    sizes = [
        min(count, most) if symbol else most
        for symbol, most in zip(spec.symbols, spec.max_shape, strict=True)
    ]
    return [rows, *sizes[1:]]
