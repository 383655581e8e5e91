"""Traces the float model, to learn which layers read the same input and how much work each does."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from trt_quant.quantization.blocks import version_of
from trt_quant.quantization.weights import Weight

_ADDS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__}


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
        tensors: The identity and version of each call's input.
        blocks: The blocks that were running; None stands for none.
        residual: For a convolution that reads a residual block's input, the block's path.
        reads_argument: Whether its input is an argument of the model, which no earlier kernel can quantize.
        has_bias: Whether its layer adds one.
        is_without_norms: Whether the model has no norm, into whose kernel a layer's epilogue could fuse.
    """

    tensors: list[tuple[int, int]] = field(default_factory=list)
    blocks: set[str | None] = field(default_factory=set)
    inputs: int = 0
    outputs: int = 0
    residual: str | None = None
    reads_argument: bool = False
    has_bias: bool = False
    is_without_norms: bool = False


class UsageTracer(TorchFunctionMode):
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
            alone = weight.is_table or weight.is_head or weight.stays_float or not tensors
            groups[weight if alone else (weight.kind, weight.parameter.dtype, tensors)].append(weight)
        return [tuple(group) for group in groups.values()]
