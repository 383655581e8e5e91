"""Calibration: runs the float model on the data, and collects activation statistics one block at a time."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trt_quant.common.gpu import CPU, device_of
from trt_quant.common.progress import Progress, track
from trt_quant.data.batches import Batch
from trt_quant.data.example_inputs import longest_sequence
from trt_quant.data.running import blaming, run
from trt_quant.detection.borrowing import borrowed
from trt_quant.errors import TrtQuantError
from trt_quant.quality.noise import Baseline
from trt_quant.quantization.blocks import BlockCalls, ReplayError, find_blocks
from trt_quant.quantization.half_precision import PeakActivation
from trt_quant.quantization.statistics import Statistics
from trt_quant.quantization.usage import Usage, UsageTracer, watching
from trt_quant.quantization.weights import Weight, copy_model

_SHARE_OF_GPU_MEMORY = 0.5
_RANDOM_BATCHES, _RANDOM_LENGTH = 8, 128


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """Layers that read the same input. They share a format, so that they can merge into one matmul.

    `statistics` is None if there is no data, or if it never reaches them.
    """

    weights: tuple[Weight, ...]
    usage: Usage
    statistics: Statistics | None = None


@dataclass(frozen=True)
class CalibratedBlock:
    """A block with its groups, or the whole model with the groups outside the blocks.

    Attributes:
        run_once: Returns its output for one batch.
        called_outside: Modules that are also called outside their block, which `run_once` would not show.
    """

    path: str
    groups: list[LayerGroup]
    run_once: Callable[[], Any]
    called_outside: frozenset[str] = frozenset()


def compute_device(model: nn.Module) -> torch.device:
    """Return the model's own GPU, or else the current one, or else the CPU."""
    own = device_of(model) or CPU
    is_idle = own.type == "cpu" and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if is_idle else own


def on_gpu_if_it_fits(copy: nn.Module) -> nn.Module:
    """Move a copy of the model to the GPU, if that leaves room to work."""
    device = compute_device(copy)
    if device == device_of(copy):
        return copy
    size = sum(tensor.nbytes for tensor in itertools.chain(copy.parameters(), copy.buffers()))
    return copy.to(device) if size < _SHARE_OF_GPU_MEMORY * torch.cuda.mem_get_info(device)[0] else copy


class Calibration:
    """Runs a copy of the model, which shares the float weights unless it is on another device."""

    def __init__(
        self, model: nn.Module, weights: Sequence[Weight], batches: Sequence[Batch], peak: PeakActivation
    ) -> None:
        self.device = compute_device(model)
        self.model = on_gpu_if_it_fits(copy_model(model, list(weights))[0])
        self._weights, self._batches, self._peak = weights, batches, peak
        self._tracer, self._calls = UsageTracer(), BlockCalls()
        self._called_outside: set[str] = set()

    def blocks(self, progress: Progress) -> Generator[CalibratedBlock, None, None]:
        """Yield the layers outside the blocks, and then each block. Each is valid until the next."""
        blocks = find_blocks(self.model)
        homes = {weight: _block_of(weight, blocks) for weight in self._weights}
        outside = [weight for weight, home in homes.items() if home is None]
        yield self._whole(outside, self._record(blocks, outside, progress))
        # A block's layer may be called from elsewhere too, or never.
        strays = [w for w, home in homes.items() if home and self._tracer.usage[w].blocks != {home}]
        if strays:
            yield self._whole(strays, self._collect(strays, self._run_all))
        order, can_replay = list(self._calls.calls), True
        for path in track(progress, order, "block"):
            weights = [weight for weight, home in homes.items() if home == path and weight not in strays]
            block = self.model.get_submodule(path)
            with _moved(block, self.device), borrowed(block):
                if can_replay and (replayed := self._replayed(path, block, weights)):
                    yield replayed
                    self._calls.forget(path)
                    continue
            # The block depends on more than its arguments, so from here on the whole model runs for each.
            can_replay, self._calls = False, BlockCalls()
            yield self._whole(weights, self._collect(weights, self._run_all), path)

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
                found[weight].add(values)

        with (
            watching(self.model, self._weights, see),
            self._tracer.of(self.model, self._weights),
            self._calls.of(self.model, blocks),
            self._peak.of(self.model),
            self._noting_outside_calls(blocks),
        ):
            for index in track(progress, range(len(self._batches)), "batch"):
                self._run(index)
        return found

    @contextlib.contextmanager
    def _noting_outside_calls(self, blocks: list[str]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for block in blocks:
                for path, module in self.model.get_submodule(block).named_modules(prefix=block):

                    def note(*_: Any, block: str = block, path: str = path) -> None:
                        if self._calls.current != block:
                            self._called_outside.add(path)

                    if path != block and "weight" in module._parameters:
                        hooks.enter_context(module.register_forward_hook(note))
            yield

    def _replayed(self, path: str, block: nn.Module, weights: list[Weight]) -> CalibratedBlock | None:
        try:
            found = self._collect(weights, lambda: self._calls.replay(path, block, self.device))
        except ReplayError as error:
            if isinstance(error.__cause__, TrtQuantError):
                raise error.__cause__ from None
            return None
        run_once = functools.partial(self._calls.run_one, path, block, self.device)
        return CalibratedBlock(path, self._groups(weights, found), run_once, frozenset(self._called_outside))

    def _collect(self, weights: list[Weight], run_them: Callable[[], None]) -> dict[Weight, Statistics]:
        calls = {
            group[0]: len(self._tracer.usage[group[0]].tensors) for group in self._tracer.groups(weights)
        }
        found = {weight: Statistics(weight, count, self.device) for weight, count in calls.items() if count}
        with watching(self.model, list(found), lambda weight, values, _: found[weight].add(values)):
            if found or run_them != self._run_all:
                run_them()
        return found

    def _whole(
        self, weights: list[Weight], found: dict[Weight, Statistics], path: str = ""
    ) -> CalibratedBlock:
        return CalibratedBlock(path, self._groups(weights, found), lambda: self._run(0))

    def _groups(self, weights: list[Weight], found: dict[Weight, Statistics]) -> list[LayerGroup]:
        usage = self._tracer.usage
        return [
            LayerGroup(group, usage[group[0]], found.get(group[0]) if usage[group[0]].tensors else None)
            for group in self._tracer.groups(weights)
        ]

    def _run(self, index: int) -> Any:
        with blaming(index):
            return run(self.model, self._batches[index])

    def _run_all(self) -> None:
        for index in range(len(self._batches)):
            self._run(index)


def _block_of(weight: Weight, blocks: Sequence[str]) -> str | None:
    inside = (block for block in blocks if all(path.startswith(f"{block}.") for path, _ in weight.holders))
    return next(inside, None)


@contextlib.contextmanager
def _moved(block: nn.Module, device: torch.device) -> Iterator[None]:
    """Move the block to the device for a while. Its original tensors are restored, not copied back."""
    own = [(tensor, tensor.data) for tensor in itertools.chain(block.parameters(), block.buffers())]
    try:
        for tensor, data in own:
            tensor.data = data.to(device)
        yield
    finally:
        for tensor, data in own:
            tensor.data = data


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
