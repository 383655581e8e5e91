"""Calibration: runs the float model on the data, and collects activation statistics one block at a time."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trt_quant.common.gpu import CPU, device_of
from trt_quant.common.progress import Progress, track
from trt_quant.common.quiet import warn
from trt_quant.data.batches import Batch
from trt_quant.data.example_inputs import longest_sequence
from trt_quant.data.padding import tokens_of
from trt_quant.data.running import blaming, run
from trt_quant.detection.borrowing import borrowed, unwrap
from trt_quant.errors import TrtQuantError
from trt_quant.quality.noise import Baseline
from trt_quant.quantization.blocks import BlockCalls, ReplayError, find_blocks
from trt_quant.quantization.devices import compute_device, moved, on_gpu_if_it_fits
from trt_quant.quantization.half_precision import PeakActivation
from trt_quant.quantization.statistics import Statistics
from trt_quant.quantization.usage import Usage, UsageTracer, watching
from trt_quant.quantization.weights import Weight, copy_model

_RANDOM_BATCHES, _RANDOM_LENGTH = 8, 128


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """Layers that read the same input. They share a format, so that they can merge into one matmul.

    `statistics` is None if there is no data, or if it never reaches them.
    """

    weights: tuple[Weight, ...]
    usage: Usage
    statistics: Statistics | None = None


class Calibration:
    """Runs a copy of the model, which shares the float weights unless it is on another device.

    Attributes:
        device: Holds the statistics.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Sequence[Weight],
        batches: Sequence[Batch],
        peak: PeakActivation,
        device: torch.device | None = None,
    ) -> None:
        self._weights, self._batches, self._peak = weights, batches, peak
        self._tracer, self._calls = UsageTracer(), BlockCalls()
        self._masks = [{side: one.mask for side, one in tokens_of(model, batch).items()} for batch in batches]
        self._sides = _sides_of(unwrap(model))
        self.device = self._running_on = device or compute_device(model)
        self.model = self.place(copy_model(model, list(weights))[0])
        if device_of(self.model) != device_of(model):
            try:
                self._run(0)
            except TrtQuantError as error:
                # A plain attribute stays behind in a move, as does a tensor that is made with no device.
                warn(f"on {self.device}, {error.cause}, so the model is calibrated where it is.")
                self.model, self._running_on = copy_model(model, list(weights))[0], device_of(model) or CPU

    def place(self, copy: nn.Module) -> nn.Module:
        """Move a copy of the model to where the model is run."""
        return on_gpu_if_it_fits(copy, self._running_on)

    def blocks(self, progress: Progress) -> Generator[list[LayerGroup], None, None]:
        """Yield the groups outside the blocks, and then those of each block."""
        blocks = find_blocks(self.model)
        homes = {weight: _block_of(weight, blocks) for weight in self._weights}
        outside = [weight for weight, home in homes.items() if home is None]
        yield self._groups(outside, self._record(blocks, outside, progress))
        # A block's layer may be called from elsewhere too, or never.
        strays = [w for w, home in homes.items() if home and self._tracer.usage[w].blocks != {home}]
        if strays:
            yield self._groups(strays, self._collect(strays, self._run_all))
        order, can_replay = list(self._calls.calls), True
        for path in track(progress, order, "block"):
            weights = [weight for weight, home in homes.items() if home == path and weight not in strays]
            block = self.model.get_submodule(path)
            found = self._replayed(path, block, weights) if can_replay else None
            if found is None:
                # The block depends on more than its arguments, so from here on the whole model runs for each.
                can_replay, self._calls = False, BlockCalls()
                found = self._collect(weights, self._run_all)
            self._calls.forget(path)
            yield self._groups(weights, found)

    def _record(
        self, blocks: list[str], outside: list[Weight], progress: Progress
    ) -> dict[Weight, Statistics]:
        """Run all batches: trace usage, record the blocks' calls, and observe the layers outside them."""
        found: dict[Weight, Statistics] = {}

        def see(weight: Weight, values: Tensor, output: Tensor) -> None:
            self._tracer.see(weight, values, output, self._calls.current)
            if weight in outside:
                if weight not in found:
                    found[weight] = Statistics(weight, len(self._batches), self.device)
                found[weight].add(self._without_padding(weight, values))

        with (
            watching(self.model, self._weights, see),
            self._tracer.of(self.model, self._weights),
            self._calls.of(self.model, blocks),
            self._peak.of(self.model),
        ):
            for index in track(progress, range(len(self._batches)), "batch"):
                self._run(index)
        return found

    def _replayed(
        self, path: str, block: nn.Module, weights: list[Weight]
    ) -> dict[Weight, Statistics] | None:
        try:
            with moved(block, self._running_on), borrowed(block):
                return self._collect(weights, lambda: self._calls.replay(path, block, self._running_on))
        except ReplayError as error:
            if isinstance(error.__cause__, TrtQuantError):
                raise error.__cause__ from None
            return None

    def _collect(self, weights: list[Weight], run_them: Callable[[], None]) -> dict[Weight, Statistics]:
        calls = {
            group[0]: len(self._tracer.usage[group[0]].tensors) for group in self._tracer.groups(weights)
        }
        found = {weight: Statistics(weight, count, self.device) for weight, count in calls.items() if count}

        def see(weight: Weight, values: Tensor, _: Tensor) -> None:
            found[weight].add(self._without_padding(weight, values))

        with watching(self.model, list(found), see):
            if found or run_them != self._run_all:
                run_them()
        return found

    def _without_padding(self, weight: Weight, values: Tensor) -> Tensor:
        """Return a layer's input without the rows that are padding by each mask that could be theirs."""
        rows = values if weight.kind == "matrix" else values.movedim(1, -1)
        masks = self._masks[self._calls.batch]
        sides = next((sides for start, sides in self._sides.items() if weight.path.startswith(start)), masks)
        laid_out = (_for_rows(masks[side], rows.shape[:-1]) for side in sides if side in masks)
        fitting = [mask for mask in laid_out if mask is not None]
        if not fitting or (real := torch.stack(fitting).any(0)).all():
            return values
        return rows[real.to(rows.device)]

    def _groups(self, weights: list[Weight], found: dict[Weight, Statistics]) -> list[LayerGroup]:
        usage = self._tracer.usage
        return [
            LayerGroup(group, usage[group[0]], found.get(group[0]) if usage[group[0]].tensors else None)
            for group in self._tracer.groups(weights)
        ]

    def _run(self, index: int) -> Any:
        self._calls.batch = index
        with blaming(index):
            return run(self.model, self._batches[index])

    def _run_all(self) -> None:
        for index in range(len(self._batches)):
            self._run(index)


def _block_of(weight: Weight, blocks: Sequence[str]) -> str | None:
    inside = (block for block in blocks if all(path.startswith(f"{block}.") for path, _ in weight.holders))
    return next(inside, None)


def _sides_of(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """Return the masks that can apply within some parts. In a decoder both can, by cross-attention."""
    own = getattr(model, "main_input_name", None)
    sides: dict[str, tuple[str, ...]] = {}
    for path, module in model.named_modules():
        if path and getattr(type(module), "main_input_name", own) not in (own, "input_ids") and own:
            # A vision tower's patches may be as many as the tokens.
            sides[f"{path}."] = ()
        elif path.rpartition(".")[2] == "encoder":
            sides[f"{path}."] = ("input",)
    return sides


def _for_rows(mask: Tensor, shape: torch.Size) -> Tensor | None:
    """Lay a mask out as ``[batch, tokens]``, ``[tokens, batch]`` or flat, whichever the shape starts with."""
    for layout in (mask, mask.t(), mask.flatten()):
        if shape[: layout.dim()] == layout.shape:
            return layout.reshape(*layout.shape, *[1] * (len(shape) - layout.dim())).expand(shape)
    return None


def random_tokens(model: Any) -> list[Batch]:
    """Return batches of seeded random tokens; none if the model does not run on tokens alone.

    A transformer's outlier channels hardly depend on the text, so random tokens can calibrate its weights.
    """
    if getattr(model, "main_input_name", None) != "input_ids":
        return []
    names = ["input_ids", *{"decoder_input_ids"} & inspect.signature(model.forward).parameters.keys()]
    generator = torch.Generator().manual_seed(0)
    try:
        length = min(_RANDOM_LENGTH, longest_sequence(model) or _RANDOM_LENGTH)
        shape = _RANDOM_BATCHES, _RANDOM_LENGTH // length, length
        tokens = torch.randint(model.get_input_embeddings().num_embeddings, shape, generator=generator)
        batches = [Batch((), dict.fromkeys(names, ids)) for ids in tokens]
        Baseline(model, batches[:1])
    except (TrtQuantError, AttributeError, NotImplementedError):
        return []
    return batches
