"""Calibration: runs the float model on the data, and collects activation statistics one block at a time."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from trt_quant.common.progress import Progress, track
from trt_quant.data.batches import Batch
from trt_quant.data.example_inputs import longest_sequence
from trt_quant.data.running import blaming, device_of, run
from trt_quant.detection.borrowing import borrowed
from trt_quant.errors import TrtQuantError
from trt_quant.quality.noise import Baseline
from trt_quant.quantization.blocks import Recording, ReplayError, find_blocks, version_of
from trt_quant.quantization.half_precision import Peak
from trt_quant.quantization.statistics import Statistics
from trt_quant.quantization.weights import Weight, copy_model

_ADDS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__}

_SHARE_OF_GPU_MEMORY = 0.5
_RANDOM_BATCHES, _RANDOM_LENGTH = 8, 128


@contextlib.contextmanager
def watching(
    model: nn.Module, weights: Sequence[Weight], see: Callable[[Weight, Tensor, Tensor], Tensor | None]
) -> Iterator[None]:
    """Call ``see(weight, input, output)`` after each layer. What it returns replaces the output."""
    with contextlib.ExitStack() as hooks:
        for weight in weights:

            def after(_: Any, args: Any, kwargs: Any, output: Any, weight: Weight = weight) -> Any:
                values = (*args, *kwargs.values())[0]
                # A subclass may take or return anything.
                if not (isinstance(values, Tensor) and isinstance(output, Tensor) and values.dim()):
                    return None
                fits = weight.kind != "matrix" or values.shape[-1] == weight.inputs
                return see(weight, values, output) if fits and values.is_floating_point() else None

            for path in weight.layers:
                hooks.enter_context(model.get_submodule(path).register_forward_hook(after, with_kwargs=True))
        yield


@dataclass
class Usage:
    """One weight's calls, summed over all batches.

    Attributes:
        tensors: A number for the input of each call, equal wherever the tensor is the same.
        blocks: The blocks that were running; None stands for none.
        residual: For a convolution, the module around it whose input it reads, and which adds that input
            to its result.
        reads_argument: Whether its input is an argument of the model, which no earlier kernel can quantize.
        has_bias: Whether its layer adds one.
        is_without_norms: Whether the model has no norm, whose kernel could take on a layer's epilogue.
    """

    tensors: list[tuple[int, int]] = field(default_factory=list)
    blocks: set[str | None] = field(default_factory=set)
    inputs: int = 0
    outputs: int = 0
    residual: str | None = None
    reads_argument: bool = False
    has_bias: bool = False
    is_without_norms: bool = False


class Survey(TorchFunctionMode):
    """Collects each weight's `Usage`. Call `see` for each layer, within `of`."""

    def __init__(self) -> None:
        super().__init__()
        self.usage: dict[Weight, Usage] = defaultdict(Usage)
        self._numbers, self._next = WeakIdKeyDictionary(), itertools.count()
        self._arguments: list[Any] = []
        self._open: list[tuple[str, Any, list[Weight]]] = []

    @contextlib.contextmanager
    def of(self, model: nn.Module, weights: Sequence[Weight]) -> Iterator[None]:
        convolutions = [path for weight in weights if weight.kind != "matrix" for path in weight.layers]
        around = {path.rsplit(".", up)[0] for path in convolutions for up in range(1, path.count(".") + 1)}
        has_norms = any(
            "Norm" in (name := type(one).__name__) and "Batch" not in name for one in model.modules()
        )
        for weight in weights:
            biases = (getattr(model.get_submodule(path), "bias", None) for path in weight.layers)
            self.usage[weight].is_without_norms = not has_norms
            self.usage[weight].has_bias = any(bias is not None for bias in biases)

        def begin(_: Any, args: Any, kwargs: Any) -> None:
            self._arguments = pytree.tree_leaves((args, kwargs))

        with contextlib.ExitStack() as stack:
            stack.enter_context(model.register_forward_pre_hook(begin, with_kwargs=True))
            for path in around:

                def enter(_: Any, args: Any, path: str = path) -> None:
                    self._open.append((path, args[0] if args else None, []))

                def leave(*_: Any) -> None:
                    self._open.pop()

                stack.enter_context(model.get_submodule(path).register_forward_pre_hook(enter))
                stack.enter_context(model.get_submodule(path).register_forward_hook(leave))
            if around:
                stack.enter_context(self)
            yield

    def see(self, weight: Weight, values: Tensor, output: Tensor, block: str | None) -> None:
        if not values.numel():
            return
        usage = self.usage[weight]
        usage.tensors.append((self._numbers.setdefault(values, next(self._next)), version_of(values)))
        usage.blocks.add(block)
        usage.reads_argument |= any(values is argument for argument in self._arguments)
        usage.inputs += values.numel()
        usage.outputs += output.numel()
        for _, entered_with, readers in self._open:
            if entered_with is values and weight.kind != "matrix":
                readers.append(weight)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in _ADDS and self._open:
            path, entered_with, readers = self._open[-1]
            if any(operand is entered_with for operand in args):
                for weight in readers:
                    self.usage[weight].residual = path
        return func(*args, **(kwargs or {}))

    def groups(self, weights: Sequence[Weight]) -> list[tuple[Weight, ...]]:
        """Group the weights that read the same tensor in every call, such as query, key and value."""
        groups: dict[object, list[Weight]] = defaultdict(list)
        for weight in weights:
            tensors = tuple(self.usage[weight].tensors)
            alone = weight.is_table or weight.is_head or not tensors
            groups[weight if alone else (weight.kind, weight.parameter.dtype, tensors)].append(weight)
        return [tuple(group) for group in groups.values()]


@dataclass(frozen=True, eq=False)
class Group:
    """Layers that read one input. They get one format, so that they can be one matmul.

    `statistics` is None if there is no data, or if it never reaches them.
    """

    weights: tuple[Weight, ...]
    usage: Usage
    statistics: Statistics | None = None


@dataclass(frozen=True)
class Part:
    """A block with its groups, or the whole model with the groups outside the blocks.

    `run_once` returns its output for one batch. `strays` are the modules that are also called outside
    their block, where that run would not show a change to them.
    """

    path: str
    groups: list[Group]
    run_once: Callable[[], Any]
    strays: frozenset[str] = frozenset()


def compute_device(model: nn.Module) -> torch.device:
    """Return the model's own GPU, or else the current one, or else the CPU."""
    own = device_of(model)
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
        self, model: nn.Module, weights: Sequence[Weight], batches: Sequence[Batch], peak: Peak
    ) -> None:
        self.device = compute_device(model)
        self.model = on_gpu_if_it_fits(copy_model(model, list(weights))[0])
        self._weights, self._batches, self._peak = weights, batches, peak
        self._survey, self._recording = Survey(), Recording()
        self._strays: set[str] = set()

    def parts(self, progress: Progress) -> Generator[Part, None, None]:
        """Yield the layers outside the blocks, and then each block. A part is valid until the next."""
        blocks = find_blocks(self.model)
        homes = {weight: _block_of(weight, blocks) for weight in self._weights}
        outside = [weight for weight, home in homes.items() if home is None]
        yield self._whole(outside, self._record(blocks, outside, progress))
        # A block's layer may be called from elsewhere too, or never.
        strays = [w for w, home in homes.items() if home and self._survey.usage[w].blocks != {home}]
        if strays:
            yield self._whole(strays, self._collect(strays, self._run_all))
        order, can_replay = list(self._recording.calls), True
        for path in track(progress, order, "block"):
            weights = [weight for weight, home in homes.items() if home == path and weight not in strays]
            block = self.model.get_submodule(path)
            with _moved(block, self.device), borrowed(block):
                if can_replay and (part := self._replayed(path, block, weights)):
                    yield part
                    self._recording.forget(path)
                    continue
            # The block depends on more than its arguments, so from here on the whole model runs for each.
            can_replay, self._recording = False, Recording()
            yield self._whole(weights, self._collect(weights, self._run_all), path)

    def _record(
        self, blocks: list[str], outside: list[Weight], progress: Progress
    ) -> dict[Weight, Statistics]:
        """Run all batches: survey the layers, record the blocks' calls, and observe the layers outside."""
        found: dict[Weight, Statistics] = {}

        def see(weight: Weight, values: Tensor, output: Tensor) -> None:
            self._survey.see(weight, values, output, self._recording.current)
            if weight in outside:
                if weight not in found:
                    found[weight] = Statistics(weight, len(self._batches), self.device)
                found[weight].add(values)

        with (
            watching(self.model, self._weights, see),
            self._survey.of(self.model, self._weights),
            self._recording.of(self.model, blocks),
            self._peak.of(self.model),
            self._noting_strays(blocks),
        ):
            for index in track(progress, range(len(self._batches)), "batch"):
                self._run(index)
        return found

    @contextlib.contextmanager
    def _noting_strays(self, blocks: list[str]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for block in blocks:
                for path, module in self.model.get_submodule(block).named_modules(prefix=block):

                    def note(*_: Any, block: str = block, path: str = path) -> None:
                        if self._recording.current != block:
                            self._strays.add(path)

                    if path != block and "weight" in module._parameters:
                        hooks.enter_context(module.register_forward_hook(note))
            yield

    def _replayed(self, path: str, block: nn.Module, weights: list[Weight]) -> Part | None:
        try:
            found = self._collect(weights, lambda: self._recording.replay(path, block, self.device))
        except ReplayError as error:
            if isinstance(error.__cause__, TrtQuantError):
                raise error.__cause__ from None
            return None
        run_once = functools.partial(self._recording.run_one, path, block, self.device)
        return Part(path, self._groups(weights, found), run_once, frozenset(self._strays))

    def _collect(self, weights: list[Weight], run_them: Callable[[], None]) -> dict[Weight, Statistics]:
        calls = {
            group[0]: len(self._survey.usage[group[0]].tensors) for group in self._survey.groups(weights)
        }
        found = {weight: Statistics(weight, count, self.device) for weight, count in calls.items() if count}
        with watching(self.model, list(found), lambda weight, values, _: found[weight].add(values)):
            if found or run_them != self._run_all:
                run_them()
        return found

    def _whole(self, weights: list[Weight], found: dict[Weight, Statistics], path: str = "") -> Part:
        return Part(path, self._groups(weights, found), lambda: self._run(0))

    def _groups(self, weights: list[Weight], found: dict[Weight, Statistics]) -> list[Group]:
        usage = self._survey.usage
        return [
            Group(group, usage[group[0]], found.get(group[0]) if usage[group[0]].tensors else None)
            for group in self._survey.groups(weights)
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
    """Lend the block to the device. Its own tensors are put back, so that nothing is copied twice."""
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

    A transformer's outliers lie in the same channels whatever the text, so these show which weights matter.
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
