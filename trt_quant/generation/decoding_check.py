"""Checks a language model's step against the model with transformers' own KV cache and masks.

The exported step shares our cache and masks with the engine, so comparing those two can't show a fault in
them. Each trial here starts from a cache in which every slot that no token may see holds a large value.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import DynamicCache

from trt_quant.generation.fixed_layers import halves_of, join_halves
from trt_quant.generation.inspection import CacheLayout, inspect_model
from trt_quant.generation.kv_cache import IMAGE_INPUTS, specs_of
from trt_quant.generation.runner import LanguageModelRunner
from trt_quant.generation.states import continuing
from trt_quant.generation.step_cache import Layer, load_states, stored_states
from trt_quant.generation.steps import Step
from trt_quant.report.verification import LayerCheck
from trt_quant.runtime.artifact import MAIN
from trt_quant.signature.probe import Probe
from trt_quant.upstream.transformers_patches import with_every_mask
from trt_quant.verification.comparing import run_trial
from trt_quant.verification.recording import EagerRun, record
from trt_quant.verification.reference import Roundings

_TOKENS = 4
_MOST_ROWS = 4
# Keys a few times too large take the softmax, and still can't overflow FP16 scores.
_KEY_FACTOR, _UNUSED_VALUE = 4.0, 1000.0
_SIDES = ("keys", "values")


class _WithOwnCache(Step):
    """Takes a step's arguments, and moves the cached tokens to transformers' cache, padded on the left."""

    def __init__(self, model: nn.Module, layout: CacheLayout) -> None:
        super().__init__(model)
        self._layers = layout.layers or [Layer(has_keys=True)] * len(layout.keys)
        # With a config, the cache would drop tokens even for a window that the model never applies.
        self._cache_config = self.config if any(layout.windows) or layout.layers else None

    def forward(self, **arguments: Any) -> dict[str, Any]:  # type: ignore[override]
        is_fixed = "cache_lengths" in arguments
        given = [arguments.pop(f"{'cache' if is_fixed else 'past'}_{side}") for side in _SIDES]
        ids = arguments["input_ids"]
        states, _ = arguments.pop("cache_states", ()), arguments.pop("is_long", None)
        # With no mask, the attention of a model such as PaliGemma is not causal.
        masks = contextlib.nullcontext() if arguments.pop("sees_ahead", None) is None else with_every_mask()
        if is_fixed:
            lengths = arguments.pop("cache_lengths").long()[:, None]
            positions = lengths + torch.arange(-int(lengths.max()), 0, device=ids.device)
            past = pytree.tree_map(lambda one: one.gather(2, _slots(one, positions)), given)
            mask = torch.cat([(positions >= 0).long(), torch.ones_like(ids)], 1)
        else:
            past = pytree.tree_map(lambda one: one[:, :, 1:], given)
            mask = torch.cat([arguments.pop("past_mask")[:, 1:], arguments.pop("attention_mask")], 1)
        cache: Any = DynamicCache(config=self._cache_config)
        attending = [index for index, layer in enumerate(self._layers) if layer.has_keys]
        indexing = [index for index, layer in enumerate(self._layers) if layer.has_indexer]
        if mask.shape[1] > ids.shape[1]:
            pairs = zip(*past, strict=True)
            for index in attending:
                cache.update(*next(pairs), index)
            for index in indexing:
                cache.update_indexer(join_halves(*next(pairs)), index)
            if states:
                load_states(cache, self._layers, states)
        results, update, update_indexer = [list(side) for side in given], cache.update, cache.update_indexer

        def update_ours(at: int, *pair: Tensor) -> None:
            for side, new in zip(results, pair, strict=True):
                if is_fixed:
                    places = _slots(side[at], lengths + torch.arange(ids.shape[1], device=ids.device))
                    side[at] = side[at].scatter(2, places, new)
                else:
                    side[at] = torch.cat([side[at], new], 2)

        def update_both(keys: Tensor, values: Tensor, index: int, *rest: Any, **options: Any) -> Any:
            update_ours(attending.index(index), keys, values)
            return update(keys, values, index, *rest, **options)

        def update_both_indexers(keys: Tensor, index: int) -> Any:
            update_ours(len(attending) + indexing.index(index), *halves_of(keys))
            return update_indexer(keys, index)

        cache.update, cache.update_indexer = update_both, update_both_indexers
        with masks, continuing(self, cache):
            logits = self.logits(cache, mask if attending else None, **arguments)
        output = {"logits": logits, **dict(zip(_SIDES, results, strict=True))}
        return output | ({"states": stored_states(cache, self._layers)} if states else {})


def _slots(cache: Tensor, positions: Tensor) -> Tensor:
    """Return the index, for ``gather`` or ``scatter``, of these positions of each row."""
    _, heads, slots, size = cache.shape
    return (positions % slots)[:, None, :, None].expand(-1, heads, -1, size)


def check_decoding(
    model: Any, step: nn.Module, runner: LanguageModelRunner, given: Mapping[str, Any]
) -> Iterator[tuple[LayerCheck, dict[str, Any]]]:
    """Prefill a few tokens and then decode one, at each edge. Yield each step's check, and its arguments.

    `step` is the module that was exported, and `given` has arguments for it, whose first row is used.
    """
    artifact = runner.artifact.replace(programs={MAIN: runner.artifact.main})
    layout = inspect_model(model)
    reference, steps = _WithOwnCache(model, layout), _Steps(runner, given, layout.windows)
    roundings = Roundings.of(artifact)
    first = steps.prefill([0])
    every = {probe for engine in artifact.engines for probe in engine.probes}
    ours, theirs = (record(one, (), first, every, roundings=roundings) for one in (step, reference))
    # A value for each key, such as a score, is laid out by each cache in its own way.
    probes = {p for p in ours.values.keys() & theirs.values if ours.values[p].shape == theirs.values[p].shape}

    def check(arguments: dict[str, Any], recording: EagerRun) -> LayerCheck:
        verdicts = run_trial(reference, artifact, (), arguments, recording, probes).verdicts
        failed = ((place, verdict) for place, verdict in verdicts.items() if not verdict.passed)
        place, worst = next(failed, min(verdicts.items(), key=lambda item: item[1].sqnr_db))
        where = place.module if isinstance(place, Probe) else "_".join(map(str, place.keys))
        problem = None if worst.passed else f"at {where}: {worst.problem or 'the agreement is too low'}"
        positions = arguments["position_ids"]
        lengths = ", ".join(map(str, positions[:, 0].tolist()))
        name = f"{'decoding' if positions.shape[1] == 1 else 'prefill'} after {lengths} tokens"
        return LayerCheck(name, "decoding", worst.sqnr_db, worst.required_db, problem)

    yield check(first, theirs), first
    steps.learn_from(theirs.output)
    for lengths in steps.edges():
        prefill = steps.prefill(lengths)
        recording = record(reference, (), prefill, probes, roundings=roundings)
        yield check(prefill, recording), prefill
        decode = steps.decode(prefill, recording.output)
        yield check(decode, record(reference, (), decode, probes, roundings=roundings)), decode


class _Steps:
    """Makes the steps' arguments. A long past repeats the model's keys and values for a few tokens."""

    def __init__(
        self, runner: LanguageModelRunner, given: Mapping[str, Any], windows: Sequence[int | None]
    ) -> None:
        self._runner, self._windows = runner, dict(enumerate(windows))
        self._is_fixed, self._specs = runner.description.has_fixed_cache, specs_of(runner.artifact.main)
        self._prefix = "cache" if self._is_fixed else "past"
        self._chunk = self._specs["input_ids"].max_shape[1]
        self._given = pytree.tree_map(lambda tensor: tensor[:1].cpu(), dict(given))
        self._count = min(_TOKENS, self._chunk, runner.max_length - 1)
        self._tokens = [
            [torch.ones(1, spec.max_shape[1], 1, spec.max_shape[3]) for spec in self._specs_of(side)]
            for side in _SIDES
        ]
        self._states = [
            torch.zeros(1, *spec.max_shape[1:], dtype=spec.dtype)
            for spec in self._specs.get("cache_states", ())
        ]

    def edges(self) -> list[list[int]]:
        """Return the rows' lengths, batch by batch, from which the steps cross an edge or reach the end."""
        runner, slots = self._runner, {spec.max_shape[2] for spec in self._specs_of("keys")}
        edges = {
            self._chunk,
            *slots,
            *filter(None, (*self._windows.values(), runner.description.rotary_switch)),
        }
        last = runner.max_length - self._count - 1
        lengths = sorted({min(max(edge - self._count // 2, 1), last) for edge in edges})
        rows = 1 if runner.encoder_specs else min(runner.max_batch, _MOST_ROWS)
        if rows == 1:
            return [[length] for length in lengths]
        # The first row is the shortest, so that a model which gives its length to the others shows.
        return [[min(1, last), *lengths[at : at + rows - 1]] for at in range(0, len(lengths), rows - 1)]

    def learn_from(self, output: Mapping[str, Any]) -> None:
        """Take the keys, values and states that a prefill of an empty cache gave."""
        self._states = [one.cpu() for one in output.get("states", ())]
        start = 0 if self._is_fixed else 1
        self._tokens = [
            [one[:, :, start : start + self._count].cpu() for one in output[side]] for side in _SIDES
        ]

    def prefill(self, lengths: Sequence[int]) -> dict[str, Any]:
        counts = torch.tensor(lengths)[:, None]
        arguments = self._new_tokens(counts, self._count)
        if self._is_fixed:
            arguments["cache_lengths"] = counts[:, 0].int()
        else:
            arguments["past_mask"] = (counts + torch.arange(-max(lengths) - 1, 0) >= 0).long()
        for side, layers in zip(_SIDES, self._tokens, strict=True):
            specs = self._specs_of(side)
            arguments[f"{self._prefix}_{side}"] = [
                self._filled(tokens, counts, spec, self._windows.get(index), side)
                for index, (tokens, spec) in enumerate(zip(layers, specs, strict=True))
            ]
        if self._states:
            # Each row has its own, so that one which reads another's shows.
            shares = (torch.linspace(1, 0.5, len(lengths)) * (counts[:, 0] > 0)).view(-1, 1, 1, 1)
            arguments["cache_states"] = [(one * shares).to(one.dtype).contiguous() for one in self._states]
        return arguments

    def decode(self, before: Mapping[str, Any], output: Mapping[str, Any]) -> dict[str, Any]:
        """Return the step that follows a prefill, from its arguments and its output."""
        arguments = self._new_tokens(before["position_ids"][:, -1:] + 1, 1)
        if self._is_fixed:
            arguments["cache_lengths"] = before["cache_lengths"] + self._count
        else:
            arguments["past_mask"] = torch.cat([before["past_mask"], before["attention_mask"]], 1)
        kept = (name for name in output if name != "logits")
        return arguments | {f"{self._prefix}_{name}": [one.cpu() for one in output[name]] for name in kept}

    def _new_tokens(self, lengths: Tensor, count: int) -> dict[str, Any]:
        positions = lengths + torch.arange(count)
        arguments = {"position_ids": positions, "logit_indices": torch.arange(count)}
        for name, one in self._given.items():
            if name == "sees_ahead":  # The model's own masks are causal, when it is given no images.
                arguments[name] = one.new_zeros(*positions.shape, one.shape[2])
            elif name in ("input_ids", *IMAGE_INPUTS):
                arguments[name] = pytree.tree_map(lambda each: each[0, positions % each.shape[1]], one)
            elif name.startswith("cross_"):
                arguments[name] = one
        if switch := self._runner.description.rotary_switch:
            # The model's own rotary embedding switches for all rows at once.
            arguments["is_long"] = (positions.max() >= switch).repeat(len(positions))
        return arguments | ({} if self._is_fixed else {"attention_mask": torch.ones_like(positions)})

    def _filled(self, tokens: Tensor, lengths: Tensor, spec: Any, window: int | None, side: str) -> Tensor:
        """Return a layer's cache, with the tokens that the next one sees and large values elsewhere."""
        if self._is_fixed:
            ages = (lengths - 1 - torch.arange(spec.max_shape[2])) % spec.max_shape[2] + 1
        else:
            ages = torch.arange(int(lengths.max()) + 1, 0, -1).expand(len(lengths), -1)
        cache = tokens[0][:, (lengths - ages) % tokens.shape[2]].transpose(0, 1).to(spec.dtype)
        is_seen = (ages <= lengths) & (ages < (window or torch.inf))
        unused = cache * _KEY_FACTOR if side == "keys" else _UNUSED_VALUE
        return torch.where(is_seen[:, None, :, None], cache, unused).contiguous()

    def _specs_of(self, side: str) -> Any:
        return self._specs[f"{self._prefix}_{side}"]
