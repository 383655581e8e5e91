"""Compiles a language model: its decoding step with a KV cache, and its encoder or vision tower."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram
from transformers import PreTrainedTokenizerBase

from trt_quant.checkpoints.preprocessors import find_tokenizer, load_processor
from trt_quant.checkpoints.sources import is_causal_model, is_encoder_decoder
from trt_quant.common.quiet import quiet, warn
from trt_quant.common.text import first_line
from trt_quant.compiler.diagnostics.omissions import warn_of
from trt_quant.compiler.diagnostics.reporting import join_reports
from trt_quant.compiler.export.examples import make_examples
from trt_quant.compiler.export.recurrences import SELECTIVE_SCAN
from trt_quant.compiler.options import Options
from trt_quant.compiler.pipeline import run_pipeline
from trt_quant.data.example_inputs import check_length, default_length, longest_sequence
from trt_quant.data.image_prompts import is_whole, takes_images
from trt_quant.detection import sources_of
from trt_quant.errors import EngineBuildError, ExportError, TrtQuantError
from trt_quant.generation.images.compiling import Tower, TowerCompiler, is_beyond_us
from trt_quant.generation.inspection import CacheLayout, inspect_model, mel_shape, refusal, vocabulary_of
from trt_quant.generation.kv_cache import Past
from trt_quant.generation.obstacles import check_fixed_step
from trt_quant.generation.preprocessors import pack_processor, pack_tokenizer
from trt_quant.generation.rotary import refills_at, switch_of
from trt_quant.generation.steps import Encoder, FixedStep, Step, without_peft
from trt_quant.runtime.artifact import ENCODER, Artifact, LanguageModel
from trt_quant.signature.inputs import Input
from trt_quant.signature.shapes import Range
from trt_quant.upstream.transformers_patches import kernels_of

PREFILL_CHUNK = 256
"""The most tokens in one step. It bounds the scratch memory, and is enough to be compute-bound."""
# Mamba's scan keeps a state for each token, which at 256 takes gigabytes and more time than the weights.
_SCAN_CHUNK = 32


class _Program(NamedTuple):
    """A module to compile, with its keyword inputs. `token_inputs` are as in `Options`.

    `check` sees the exported program, and raises if it must not be compiled.
    """

    module: nn.Module
    inputs: dict[str, Any]
    token_inputs: tuple[str, ...] = ()
    check: Callable[[ExportedProgram], None] | None = None


class LanguageModelCompiler:
    """Checks and inspects a model when it is made, so that a mistake shows before a long quantization.

    The min of `batch` and `length` is ignored: the engine always takes sizes from 1.
    """

    def __init__(
        self,
        model: Any,
        batch: Range,
        length: Range | None,
        tokenizer: Any,
        processor: Any,
        growing: bool,
        key_lengths: bool,
        images: bool,
    ) -> None:
        if not is_causal_model(model) and not is_encoder_decoder(model):
            raise TrtQuantError(
                f"a {type(model).__name__} is no causal language model or encoder-decoder of transformers",
                remedy="Pass one with its head, as AutoModelForCausalLM loads it, or use trt_quant.compile.",
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase | None):
            raise TrtQuantError(
                f"`tokenizer` is a {type(tokenizer).__name__}", remedy="Pass what AutoTokenizer loads."
            )
        if growing and is_encoder_decoder(model):
            raise TrtQuantError("an encoder-decoder has no growing cache", remedy="Leave growing_cache out.")
        for name, switch in {"key_lengths": key_lengths, "images": images}.items():
            if not isinstance(switch, bool):
                raise TrtQuantError(f"`{name}` is {switch!r:.40}", remedy="Pass True or False.")
        if growing and key_lengths:
            raise TrtQuantError("key_lengths applies only to a fixed cache", remedy="Leave one of them out.")
        self._tower = TowerCompiler(model, processor) if images and takes_images(model) else None
        for_images = self._tower.usual_length if self._tower and not growing else 0
        self._batch, self._length = batch._replace(min=1), _checked_length(model, length, for_images)
        self._growing, self._key_lengths, self._dtype = growing, key_lengths, model.dtype
        self._layout = inspect_model(model)
        self._switch = switch_of(model, self._length.max)
        if growing and self._layout.layers:
            raise TrtQuantError(
                "a model with sparse attention or with recurrent or convolution states has no growing cache",
                where=type(model).__name__,
                remedy="Leave growing_cache out.",
            )
        if (window := self._layout.unused_window) and window < self._length.max:
            warn(
                f"{type(model).__name__}'s config has a window of {window}, but its code applies none, and "
                "nor does the engine. transformers' generate drops older tokens, so it differs beyond that "
                "length. Remove the window from the config."
            )
        # The user's own template goes before that of a processor that we found.
        self._chats_by_tokenizer = bool(getattr(tokenizer, "chat_template", None)) and not is_whole(processor)
        tokenizer = getattr(processor, "tokenizer", None) if tokenizer is None and self._tower else tokenizer
        self.tokenizer = find_tokenizer(model) if tokenizer is None else tokenizer
        whole = self._tower.processor if self._tower and is_whole(self._tower.processor) else None
        # What turns calibration data into batches.
        self.preparer = self.tokenizer if whole is None else whole
        for_audio = None if self._tower else _processor_of(model, processor)
        self._attachments = pack_tokenizer(self.tokenizer, model) | pack_processor(for_audio)

    def compile(self, model: Any, arguments: dict[str, Any]) -> Artifact:
        """Compile the model or its quantized copy. `arguments` are those of `trt_quant.compile`."""
        if arguments.get("lora_rank") and self._layout.cross:
            raise TrtQuantError(
                "lora_rank applies only to a model with one program",
                remedy="Merge the adapter into the weights.",
            )
        # Each program and each attempt reads the settings again.
        arguments = {name: list(one) if isinstance(one, Iterator) else one for name, one in arguments.items()}
        # The cache has the model's type, which quantizing may have changed.
        layout = self._layout if model.dtype == self._dtype else inspect_model(model)
        build = self._with_images if self._tower else self._with_either_cache
        artifact = build(model, layout, arguments)
        warn_of(artifact.report.left_out)
        return artifact.attach(self._attachments)

    def _with_images(self, model: Any, layout: CacheLayout, arguments: dict[str, Any]) -> Artifact:
        """Compile it with its vision tower, or else for text alone, with a warning."""
        assert self._tower is not None
        try:
            if self._growing or layout.why_not_fixed:
                raise ExportError("images need a fixed cache")
            if arguments.get("lora_rank"):
                raise ExportError("lora_rank applies only to a model with one program")
            with quiet():
                tower = self._tower.compile(
                    model, self._batch.max, self._length.max, lambda *one: _compile(_Program(*one), arguments)
                )
                return self._with_fixed_cache(model, layout, arguments, tower)
        except TrtQuantError as error:
            if not is_beyond_us(error):
                raise
            reason = first_line(error)
        artifact = self._with_either_cache(model, layout, arguments)
        warn(f"{type(model).__name__} is compiled for text, and takes no images: {reason.rstrip('.')}.")
        return _described(artifact, why_no_images=reason)

    def _with_either_cache(self, model: Any, layout: CacheLayout, arguments: dict[str, Any]) -> Artifact:
        if self._growing:
            return self._with_growing_cache(model, layout, arguments)
        if (reason := layout.why_not_fixed) is None:
            try:
                return self._with_fixed_cache(model, layout, arguments)
            except TrtQuantError as error:
                # The step's inputs are ours, so one that doesn't fit is the doing of the model's code.
                is_of_the_code = isinstance(error, ExportError) or (error.where or "").startswith("input ")
                if layout.layers and is_of_the_code:
                    raise refusal(model, error.cause) from error
                if (
                    layout.cross
                    or layout.layers
                    or not (is_of_the_code or isinstance(error, EngineBuildError))
                ):
                    raise
                reason = first_line(error)
        try:
            artifact = self._with_growing_cache(model, layout, arguments)
        except TrtQuantError as error:
            # Cached and new tokens have a range each, and a table of positions must hold their sum.
            limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
            if not limit or 2 * self._length.max <= limit:
                raise
            raise TrtQuantError(
                f"it can't take a fixed cache ({reason}), and a growing one fails ({error.cause})",
                where=type(model).__name__,
                remedy=f"Ask for a max_length (--length) of at most {limit // 2}.",
            ) from error
        warn(f"{type(model).__name__} gets a growing cache, which is slower. With a fixed one: {reason}")
        return _described(artifact, counts_padding=True)

    def _with_growing_cache(self, model: Any, layout: CacheLayout, arguments: dict[str, Any]) -> Artifact:
        if self._switch:
            raise TrtQuantError(
                f"its rotary embedding (longrope) changes beyond {self._switch} tokens, which needs a "
                "fixed cache",
                where=type(model).__name__,
                remedy=f"Ask for a max_length (--length) of at most {self._switch}.",
            )
        # The opt shapes are those of decoding: one new token after a cache.
        batch, new, slots = self._batch, Range(1, 1, self._length.max), self._length._replace(min=1)
        past = Past(_integers(batch, slots), *(_resized(side, batch, slots) for side in layout[:2]))
        tokens = _integers(batch, new)
        step = _Program(Step(model), past.arguments(tokens, tokens, tokens, _integers(new)))
        return _compile(step, arguments).replace(language_model=_describe(model, layout))

    def _with_fixed_cache(
        self, model: Any, layout: CacheLayout, arguments: dict[str, Any], tower: Tower | None = None
    ) -> Artifact:
        batch, slots = self._batch, self._length.max
        chunk = _SCAN_CHUNK if kernels_of(model, [SELECTIVE_SCAN]) else PREFILL_CHUNK
        new = Range(1, 1, min(slots, max(chunk, tower.block if tower else 1)))
        encoder, from_encoder = (
            (None, tower.step_inputs(batch, new)) if tower else self._encoder(model, layout)
        )
        # The newest chunk must not overwrite what its first token still sees.
        each = [min(slots, window + new.max) if window else slots for window in layout.windows]
        inputs = {
            "input_ids": _integers(batch, new),
            "position_ids": _integers(batch, new),
            "logit_indices": _integers(new),
            "cache_lengths": Input.of_ranges((batch,), torch.int32),
            "cache_keys": _resized(layout.keys, batch, each),
            "cache_values": _resized(layout.values, batch, each),
            **({"cache_states": _resized(layout.states, batch)} if layout.states else {}),
            **({"is_long": Input.of_ranges((batch,), torch.bool)} if self._switch else {}),
            **from_encoder,
        }
        # A decoder's rows all start from one token, and grow together.
        check = functools.partial(
            check_fixed_step, slots=slots, has_unequal_rows=batch.max > 1 and not layout.cross
        )
        step = FixedStep(model, slots, self._key_lengths, layout.layers)
        artifact = _compile(_Program(step, inputs, ("input_ids", "logit_indices"), check), arguments)
        if encoder is not None:
            artifact = _with_program(artifact, ENCODER, _compile(encoder, arguments))
        for name, stage in reversed(tower.programs.items()) if tower else ():
            artifact = _with_program(artifact, name, stage)
        description = dataclasses.replace(
            _describe(model, layout),
            has_fixed_cache=True,
            has_windows=any(window and window < slots for window in layout.windows),
            key_lengths=self._key_lengths,
            max_length=slots,
            rotary_switch=self._switch,
            refills_at_switch=self._switch is not None and refills_at(without_peft(model), self._switch),
            chats_by_tokenizer=self._chats_by_tokenizer,
            **(tower.description if tower else {}),
        )
        if tower is not None:
            report = dataclasses.replace(artifact.report, left_out=tower.left_out(artifact.report.left_out))
            artifact = artifact.replace(report=report).attach(tower.attachments)
        return artifact.replace(language_model=description)

    def _encoder(self, model: Any, layout: CacheLayout) -> tuple[_Program | None, dict[str, Any]]:
        """Return the encoder, if any, and the step's inputs that take its results."""
        batch, source = self._batch, self._length._replace(min=1)
        if not layout.cross:
            return None, {}
        if model.main_input_name != "input_ids":
            features = Input.of_ranges((batch, *mel_shape(model)), model.dtype)
            cross = {name: _resized(side, batch) for name, side in layout.cross.items()}
            return _Program(Encoder(model), {"input_features": features}), cross
        tokens = _integers(batch, source)
        cross = {name: _resized(side, batch, source) for name, side in layout.cross.items()}
        encoder = _Program(Encoder(model), {"input_ids": tokens, "attention_mask": tokens})
        return encoder, {**cross, "cross_mask": tokens}


def _compile(program: _Program, arguments: dict[str, Any]) -> Artifact:
    module = program.module
    sources = sources_of(module)
    options = dataclasses.replace(Options.for_model(module, **arguments), token_inputs=program.token_inputs)
    examples = make_examples(module, None, program.inputs, None)
    return run_pipeline(module, sources, examples, options, program.check)


def _with_program(step: Artifact, name: str, before: Artifact) -> Artifact:
    for index, engine in enumerate(before.engines):
        engine.name = f"{name}_{index}"
    programs = {**step.programs, name: before.main}
    return step.replace(programs=programs, report=join_reports(before.report, step.report))


def _describe(model: Any, layout: CacheLayout) -> LanguageModel:
    defaults = json.loads(model.generation_config.to_json_string())
    return LanguageModel(vocabulary_of(model), layout.positions_skip_padding, defaults)


def _described(artifact: Artifact, **changes: Any) -> Artifact:
    assert artifact.language_model is not None
    return artifact.replace(language_model=dataclasses.replace(artifact.language_model, **changes))


def _integers(*sizes: Range | int) -> Any:
    return Input.of_ranges(sizes, torch.int64)


def _resized(seen: Sequence[Input], batch: Range, slots: Range | list[int] | None = None) -> Any:
    """Return the specs ``[batch, heads, slots, head size]`` with this batch, and these slots if given."""
    each: Any = slots if isinstance(slots, list) else itertools.repeat(slots)
    return [
        Input.of_ranges((batch, one.max_shape[1], own or one.max_shape[2], one.max_shape[3]), one.dtype)
        for one, own in zip(seen, each, strict=False)
    ]


def _checked_length(model: Any, length: Range | None, for_images: int) -> Range:
    # Whisper's config limits its decoder under another name.
    limit = getattr(model.config, "max_target_positions", None)
    if length is None:
        length = default_length(model)
        most = length.max + math.ceil(for_images / PREFILL_CHUNK) * PREFILL_CHUNK
        length = length._replace(max=min(most, longest_sequence(model) or most))
    if limit and length.max > limit:
        raise TrtQuantError(
            f"{type(model).__name__} has positions for {limit} tokens, not for {length.max}",
            remedy=f"Ask for a length of at most {limit}.",
        )
    check_length(model, length)
    if length.max < 2:
        raise TrtQuantError("a length of 1 leaves no room to generate", remedy="Ask for 2 or more.")
    return length


def _processor_of(model: Any, given: Any) -> Any:
    """Return the processor for the model's audio; None if it takes none, or has none."""
    is_audio = model.main_input_name == "input_features"
    if given is not None:
        given = getattr(given, "feature_extractor", given)
        if not hasattr(given, "to_json_string") or not is_audio:
            raise TrtQuantError(
                f"`processor` is a {type(given).__name__}, which this model has no use for",
                remedy="Leave it out, unless the model takes speech or images.",
            )
        return given
    if is_audio:
        with contextlib.suppress(TrtQuantError):
            return load_processor(model, "AutoFeatureExtractor")
    return None
