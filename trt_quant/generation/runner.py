"""Runs a language model's programs: the encoder or vision tower, prefill, and a plain forward call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trt_quant.common.gpu import CPU
from trt_quant.common.quiet import warn
from trt_quant.errors import TrtQuantError
from trt_quant.generation.cache_memory import CacheMemory, kept_memory
from trt_quant.generation.images.inputs import ImageInputs
from trt_quant.generation.kv_cache import Cache, FixedCache, GrowingCache, count_positions, specs_of
from trt_quant.generation.preprocessors import unpack_tokenizer
from trt_quant.generation.switching_cache import SwitchingCache
from trt_quant.runtime.artifact import ENCODER, Artifact
from trt_quant.runtime.engine import Engine
from trt_quant.runtime.program import Program
from trt_quant.signature.signature import Signature, TensorSpec, check_indices
from trt_quant.signature.structure import SavedClass

# transformers' own options, at the one value that fits a single call.
_IDLE_OPTIONS = {"use_cache": False, "return_dict": True}
_ENCODED = "encoder_last_hidden_state"
_CAUSAL_OUTPUT = SavedClass("transformers.modeling_outputs.CausalLMOutputWithPast", ["logits"])
_DECODER_OUTPUT = SavedClass("transformers.modeling_outputs.Seq2SeqLMOutput", ["logits", _ENCODED])
_WARNED: weakref.WeakSet[Engine] = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class EncoderOutputs:
    """The encoder's or vision tower's outputs, as arguments of the step.

    Attributes:
        cross: A decoder's cross-attention, which every step reads.
        images: The `IMAGE_INPUTS` of a prompt's tokens, which only its prefill reads.
        source: The tokens that the encoder read, which some generation settings refer to.
    """

    cross: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    images: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    encoded: Tensor | None = None
    source: Tensor | None = None

    def for_rows(self, rows: int) -> EncoderOutputs:
        """Repeat each row for the beams and samples of its prompt."""

        def repeat(tensor: Tensor) -> Tensor:
            return tensor if len(tensor) == rows else tensor.repeat_interleave(rows // len(tensor), 0)

        return EncoderOutputs(*pytree.tree_map(repeat, (dict(self.cross), dict(self.images))))


class LanguageModelRunner:
    """Calls a language model's programs, and fills in the KV cache. It needs only torch.

    Attributes:
        encoder_specs: The arguments of a decoder's encoder; empty for a causal model.
    """

    def __init__(self, artifact: Artifact) -> None:
        if artifact.language_model is None:
            raise TrtQuantError(
                "it was not compiled as a language model with a cache",
                where=artifact.file_name,
                remedy="Compile a language model with trt_quant.compile_language_model, or with "
                "`trt-quant compile` and neither --no-cache nor --input.",
            )
        self.artifact, self.description = artifact, artifact.language_model
        specs = specs_of(artifact.main)
        tokens: TensorSpec = specs["input_ids"]
        self.max_batch, self.max_length = tokens.max_shape
        if self.description.max_length is not None:
            self.max_length = self.description.max_length
        elif self.description.has_fixed_cache:
            self.max_length = specs["cache_keys"][0].max_shape[2]
        self.encoder_specs = specs_of(artifact.programs[ENCODER]) if "cross_keys" in specs else {}
        self._reads_cross_mask, self._has_states = "cross_mask" in specs, "cache_states" in specs

        def like_tokens(name: str) -> TensorSpec:
            symbols = (tokens.symbols[0], "tokens")
            return dataclasses.replace(
                tokens, name=name, max_shape=(self.max_batch, self.max_length), symbols=symbols
            )

        own = (
            ("decoder_input_ids",) if self.encoder_specs else ("input_ids", "attention_mask", "position_ids")
        )
        # The encoder's program has symbols of its own.
        self._specs = {
            name: dataclasses.replace(
                spec, symbols=(tokens.symbols[0], *(one and "source" for one in spec.symbols[1:]))
            )
            for name, spec in self.encoder_specs.items()
        } | {name: like_tokens(name) for name in own}
        self._positional = tuple(name for name in self._specs if name != "position_ids")

    @functools.cached_property
    def tokenizer(self) -> Any:
        return unpack_tokenizer(self.artifact)

    @functools.cached_property
    def images(self) -> ImageInputs:
        return ImageInputs(self.artifact, self.description)

    @property
    def signature(self) -> Signature:
        """The signature of `call`, which takes the model's own arguments. Servers use it."""
        leaf, output = pytree.treespec_leaf(), _DECODER_OUTPUT if self.encoder_specs else _CAUSAL_OUTPUT
        mixing = (program.signature.rows_mix_at for program in (self.artifact.main, *self._encoder()))
        return Signature(
            self._positional,
            dict.fromkeys(self._positional, leaf),
            tuple(self._specs[name] for name in self._positional),
            pytree.TreeSpec(SavedClass, output, [leaf] * (2 if self.encoder_specs else 1)),
            next(filter(None, mixing), None),
        )

    def choose_device(self, simulate: bool, inputs: Sequence[Any] = ()) -> torch.device:
        return CPU if simulate else self.artifact.main.choose_gpu(inputs)

    def borrow_memory(self, device: torch.device) -> AbstractContextManager[CacheMemory | None]:
        """Hold the memory that a fixed cache keeps on this GPU, for `start`. Threads take turns."""
        engines = self.artifact.main.engines
        if device == CPU or not (self.description.has_fixed_cache and engines):
            return contextlib.nullcontext()
        return kept_memory(engines[0], device).lent(device)

    def new_cache(
        self,
        rows: int,
        simulate: bool,
        context: EncoderOutputs | None = None,
        like: Sequence[Any] = (),
        memory: CacheMemory | None = None,
    ) -> Cache:
        """Return an empty cache, on the GPU of the tensors in `like` if they have one."""
        step, device = self.artifact.main, self.choose_device(simulate, like)
        if not self.description.has_fixed_cache:
            return GrowingCache(step, rows, device, simulate)
        if not simulate:
            self._warn_of_key_lengths()
        given = context.cross if context else {}
        if memory is not None:
            given = memory.empty_buffers(step, rows, device, given)
        if switch := self.description.rotary_switch:
            refills = self.description.refills_at_switch
            return SwitchingCache(step, rows, device, simulate, given, switch=switch, refills=refills)
        return FixedCache(step, rows, device, simulate, given)

    def _warn_of_key_lengths(self) -> None:
        asked, file, engines = (
            self.description.key_lengths,
            self.artifact.file_name,
            self.artifact.main.engines,
        )
        # Whoever has just compiled with them knows this GPU. A file may have come from another.
        if asked is False or (asked and file is None) or all(engine in _WARNED for engine in engines):
            return
        _WARNED.update(engines)
        remedy = (
            "Rebuild it without key_lengths, unless `trt-quant doctor --full` clears this GPU."
            if asked
            else "Rebuild it with this release, whose attention takes a mask."
        )
        warn(
            f"{file or 'this model'}: its attention takes key lengths, with which some GPUs give wrong "
            f"tokens and no error. {remedy}"
        )

    def start(
        self,
        ids: Tensor,
        mask: Tensor,
        simulate: bool,
        context: EncoderOutputs,
        memory: CacheMemory | None = None,
        **how: Any,
    ) -> tuple[Cache, Tensor]:
        """Prefill an empty cache, and return it with the logits. `how` is for its ``prefill``."""
        runs = (mask.bool().long().diff(dim=1, prepend=mask.new_zeros(len(mask), 1)) > 0).sum(1)
        if self.description.has_windows and int(runs.max()) > 1:
            raise TrtQuantError(
                "it masks tokens between others, which a sliding window would count but a fixed cache drops",
                where="input 'attention_mask'",
                remedy="Pad only at the ends, or compile with growing_cache=True (--growing-cache).",
            )
        if self._has_states and int(runs.max()) > 1:
            raise TrtQuantError(
                "it masks tokens between others, which would still decay the model's states",
                where="input 'attention_mask'",
                remedy="Pad only at the ends.",
            )
        self.images.check_present(bool(context.images))
        context = context.for_rows(len(ids))
        cache: Any = self.new_cache(len(ids), simulate, context, [ids], memory)
        with torch.no_grad(), torch.autocast("cpu" if simulate else "cuda", enabled=False):
            return cache, cache.prefill(ids, mask, images=context.images or None, **how)

    def logits(
        self, ids: Tensor, mask: Tensor, simulate: bool, context: EncoderOutputs, **how: Any
    ) -> Tensor:
        """Return the logits of `start`, for a caller that does not go on to decode."""
        with self.borrow_memory(self.choose_device(simulate, [ids])) as memory:
            return self.start(ids, mask, simulate, context, memory, **how)[1]

    def encode(self, inputs: Mapping[str, Tensor], simulate: bool) -> EncoderOutputs:
        """Run a decoder's encoder."""
        result = dict(self.artifact.programs[ENCODER].call((), inputs, simulate))
        encoded = result.pop(_ENCODED)
        cross = result | ({"cross_mask": inputs["attention_mask"]} if self._reads_cross_mask else {})
        return EncoderOutputs(cross, {}, encoded, inputs.get("input_ids"))

    def encode_images(
        self, images: Mapping[str, Any], ids: Tensor, mask: Tensor, simulate: bool
    ) -> EncoderOutputs:
        return EncoderOutputs(images=self.images.encode(images, ids, mask, simulate))

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], simulate: bool) -> Any:
        """Return the model's output, with the logits of every token."""
        images, given = self.images.arguments(kwargs), self.bind(args, kwargs)
        if (
            images
            and kwargs.get("position_ids") is not None
            and "position_offsets" in specs_of(self.artifact.main)
        ):
            raise TrtQuantError(
                "the images decide this model's position ids", remedy="Leave position_ids out."
            )
        with using(self.choose_device(simulate, [*given.values(), *images.values()])):
            ids, mask, context = self.read_prompt(given, images, simulate)
            logits = self.logits(
                ids, mask, simulate, context, positions=given.get("position_ids"), every_logit=True
            )
        if self.encoder_specs:
            return _DECODER_OUTPUT.build([logits, context.encoded])
        return _CAUSAL_OUTPUT.build([logits])

    def read_prompt(
        self, given: Mapping[str, Tensor], images: Mapping[str, Any], simulate: bool
    ) -> tuple[Tensor, Tensor, EncoderOutputs]:
        """Return the tokens to prefill from the result of `bind`, their mask, and the encoder's outputs."""
        if self.encoder_specs:
            ids, inputs = given["decoder_input_ids"], {name: given[name] for name in self.encoder_specs}
            return ids, torch.ones_like(ids), self.encode(inputs, simulate)
        ids, mask = given["input_ids"], given["attention_mask"]
        return ids, mask, self.encode_images(images, ids, mask, simulate)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Check the model's own arguments, and return them by name, with the defaults of those left out."""
        given = {**dict(zip(self._positional, args, strict=False)), **kwargs}
        is_complete = len(given) == len(args) + len(kwargs)
        given = {
            name: value
            for name, value in given.items()
            if value is not None and value is not _IDLE_OPTIONS.get(name) and name not in self.images.names
        }
        optional = [name for name in self._specs if name in ("attention_mask", "position_ids")]
        required = [name for name in self._specs if name not in optional]
        if not is_complete or set(required) - given.keys() or given.keys() - self._specs.keys():
            got = f"{len(args)} positional" + "".join(f", {name}=" for name in kwargs)
            others = f", and optionally {' and '.join(optional)}" * bool(optional)
            raise TrtQuantError(
                f"this language model takes {' and '.join(required)}{others}, but got ({got})",
                remedy="Pass only those. To continue a text with the cache, call generate().",
            )
        name = required[-1]
        ids = given[name]
        if isinstance(ids, Tensor) and ids.dim() == 2 and ids.shape[1] > self.max_length:
            raise TrtQuantError(
                f"it has {ids.shape[1]} tokens, outside the compiled range of 1..{self.max_length}",
                where=f"input {name!r}",
                remedy="Shorten it, or compile with a larger max_length (--length).",
            )
        sizes: dict[str, tuple[int, str]] = {}
        for spec in (spec for spec in self._specs.values() if spec.name in given):
            spec.check(given[spec.name], sizes)
        check_indices(name, ids, self.description.vocabulary)
        # Beyond a switch, positions index their table only after a sum, which the signature can't see.
        limit = self.max_length if self.description.rotary_switch else None
        limit = self.artifact.main.signature.table_rows.get("position_ids") or limit
        if limit and "position_ids" in given:
            check_indices("position_ids", given["position_ids"], limit)
        if "attention_mask" in optional:
            given.setdefault("attention_mask", torch.ones_like(given["input_ids"]))
        if "position_ids" in optional:
            given.setdefault(
                "position_ids",
                count_positions(given["attention_mask"], self.description.positions_skip_padding),
            )
        return given

    def _encoder(self) -> list[Program]:
        return [self.artifact.programs[ENCODER]] if self.encoder_specs else []


def using(device: torch.device) -> AbstractContextManager[Any]:
    """Make a GPU the current one, so that every program of the model runs there."""
    return contextlib.nullcontext() if device == CPU else torch.cuda.device(device)


def entry_point(artifact: Artifact) -> LanguageModelRunner | Program:
    """Return what takes the model's own arguments. Both kinds have `signature` and `call`."""
    return artifact.main if artifact.language_model is None else LanguageModelRunner(artifact)
