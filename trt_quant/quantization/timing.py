"""Times a choice of formats by the kernel list of a real build, with one block of each kind."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_quant.data.batches import Batch
from trt_quant.data.running import run
from trt_quant.ir.graph import clean_path
from trt_quant.quantization.blocks import find_blocks
from trt_quant.quantization.search import Choice
from trt_quant.quantization.solver import QuantizedGroup
from trt_quant.report.kernels import Kernel
from trt_quant.targets.cost import LAUNCH_MS

ListKernels = Callable[[nn.Module], Sequence[Kernel]]
"""Builds a model as the user will, and returns its kernels."""


class NoKernels(Exception):
    """A trial model can't be built here, or the builder lists no kernels."""


class Timing(NamedTuple):
    """An engine's estimated time and launches, and the part of the time that each group accounts for.

    A group's part leaves out its own launch, which no format saves.
    """

    ms: float
    launches: float
    of_group: dict[QuantizedGroup, float]


class Timer:
    """Builds trial models. Of blocks that are alike in shapes and formats, only the first is built."""

    def __init__(
        self, model: nn.Module, batch: Batch, trial: Callable[[Choice], nn.Module], list_kernels: ListKernels
    ) -> None:
        self._trial, self._list_kernels = trial, list_kernels
        self._repeats = _repeated_blocks(model, batch)
        self._timings: dict[frozenset[QuantizedGroup], Timing] = {}

    def time(self, choice: Choice) -> Timing:
        if (key := frozenset(choice)) not in self._timings:
            self._timings[key] = self._build(choice)
        return self._timings[key]

    def _build(self, choice: Choice) -> Timing:
        model, built_as = self._trial(choice), {one: one for one in choice}
        firsts: dict[Hashable, list[QuantizedGroup]] = {}
        for path, (kind, before) in self._repeats.items():
            own = [one for one in choice if one.weights[0].holders[0][0].startswith(f"{path}.")]
            first = firsts.setdefault((kind, *(_form(one, path) for one in own)), own)
            if first is not own:
                _skip(model.get_submodule(path), model.get_submodule(before))
                built_as.update(zip(own, first, strict=True))
        kernels, counts = self._list_kernels(model), Counter(built_as.values())
        owners = {clean_path(path): one for one in counts for w in one.weights for path, _ in w.holders}
        ms = launches = 0.0
        parts: dict[QuantizedGroup, float] = defaultdict(float)
        for kernel, groups in zip(kernels, _sharing(kernels, owners), strict=True):
            repeats = sum(counts[one] for one in groups) / len(groups) if groups else 1
            ms, launches = ms + repeats * kernel.estimated_ms, launches + repeats
            for one in groups:
                parts[one] += kernel.estimated_ms / len(groups)
        return Timing(
            ms, launches, {one: parts[own] - LAUNCH_MS for one, own in built_as.items() if own in parts}
        )


def _sharing(kernels: Sequence[Kernel], owners: Mapping[str, QuantizedGroup]) -> list[list[QuantizedGroup]]:
    """Return the groups that share each kernel's time: those that it computes, or else those around it."""
    computed = [
        list(dict.fromkeys(owners[name] for name in kernel.layers if name in owners))
        if kernel.multiply_adds and kernel.kind != "attention"
        else []
        for kernel in kernels
    ]
    return [
        own or [*next(filter(None, computed[index::-1]), ()), *next(filter(None, computed[index:]), ())]
        for index, own in enumerate(computed)
    ]


def _form(group: QuantizedGroup, block: str) -> Hashable:
    """Return all that a group's kernels depend on, within a block of a given kind."""
    inputs = tuple(
        (path.removeprefix(block), one.format, one.pre_scale is None) for path, one in group.inputs.items()
    )
    return tuple(weight.holders[0][0].removeprefix(block) for weight in group.weights), group.scheme, inputs


def _repeated_blocks(model: nn.Module, batch: Batch) -> dict[str, tuple[Hashable, str]]:
    """Return each block that runs between two of its own kind, with that kind and the block before it.

    The first and the last of a run fuse with other neighbours.
    """
    calls: list[tuple[str, Hashable]] = []
    with contextlib.ExitStack() as hooks:
        for path in find_blocks(model):

            def see(block: nn.Module, args: Any, kwargs: Any, output: Any, path: str = path) -> None:
                values = (*block.parameters(), *pytree.tree_leaves((args, kwargs, output)))
                shapes = tuple(one.shape for one in values if isinstance(one, Tensor))
                calls.append((path, (tuple(map(type, block.modules())), shapes)))

            hooks.enter_context(model.get_submodule(path).register_forward_hook(see, with_kwargs=True))
        run(model, batch)
    counts = Counter(path for path, _ in calls)
    return {
        path: (kind, before)
        for (before, previous), (path, kind), (_, following) in zip(calls, calls[1:], calls[2:], strict=False)
        if previous == kind == following and counts[path] == counts[before] == 1
    }


def _skip(block: nn.Module, before: nn.Module) -> None:
    """Make a block return what the one before it did, whatever the structure of that is."""
    outputs: list[Any] = []
    before.register_forward_hook(lambda _, args, output: outputs.append(output))
    vars(block)["forward"] = lambda *args, **kwargs: outputs.pop()
