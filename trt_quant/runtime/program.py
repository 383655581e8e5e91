"""A compiled model as a flat list of steps: engines, and the PyTorch calls between them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

import trt_quant.ir.custom_ops  # A saved program may call these operators.
import trt_quant.ir.recurrence  # noqa: F401
from trt_quant.common.gpu import require_gpu
from trt_quant.runtime.engine import Engine
from trt_quant.signature.signature import Signature, check_indices

RunEngine = Callable[[Engine, Sequence[Tensor], torch.device], Sequence[Tensor]]


@dataclass(frozen=True)
class Reference:
    """An input, a constant or an earlier step's result, by name."""

    name: str


@dataclass(frozen=True)
class TorchCall:
    """An operator that PyTorch runs. Its arguments may hold a `Reference` to other values."""

    result: str
    operator: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(eq=False)
class Block:
    """Steps that run in order: a program's body, or a branch or loop body within it.

    `constants` holds the tensors that PyTorch calls read, and the blocks that control flow runs.
    """

    inputs: tuple[str, ...]
    steps: tuple[Engine | TorchCall, ...]
    outputs: tuple[Any, ...]
    constants: Mapping[str, Tensor | Block]
    _on_device: dict[torch.device, dict[str, Any]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.is_cut:
            for engine in (engines := self.engines):
                engine.shares_scratch, engine.turns = True, engines[0].turns

    @property
    def engines(self) -> list[Engine]:
        return [step for step in self.steps if isinstance(step, Engine)]

    @property
    def is_cut(self) -> bool:
        """Whether an engine was cut for its size. Only then does one directly follow another."""
        return any(all(isinstance(one, Engine) for one in pair) for pair in itertools.pairwise(self.steps))

    @functools.cached_property
    def between_engines(self) -> dict[str, Engine]:
        """The results of engines that only other engines read, each with the last of those."""
        results = {spec.name for one in self.engines for spec in one.outputs if spec.name not in one.aliases}
        calls = [(step.args, dict(step.kwargs)) for step in self.steps if isinstance(step, TorchCall)]
        map_aggregate((calls, self.outputs), lambda item: results.discard(getattr(item, "name", "")))
        return {spec.name: one for one in self.engines for spec in one.inputs if spec.name in results}

    def run(self, run_engine: RunEngine, device: torch.device, *inputs: Any) -> tuple[Any, ...]:
        values = {**self._constants_on(device), **dict(zip(self.inputs, inputs, strict=True))}

        def resolve(item: Any) -> Any:
            if isinstance(item, Reference):
                return values[item.name]
            # The graph names the device that it was exported on.
            return device if isinstance(item, torch.device) else item

        for step in self.steps:
            if isinstance(step, Engine):
                results = run_engine(step, [values[spec.name] for spec in step.inputs], device)
                for name in (name for name, last in self.between_engines.items() if last is step):
                    del values[name]
                values.update({spec.name: result for spec, result in zip(step.outputs, results, strict=True)})
            else:
                args, kwargs = map_aggregate((step.args, dict(step.kwargs)), resolve)
                values[step.result] = step.operator(*args, **kwargs)
        # A caller may write into what it gets.
        return tuple(
            resolve(item).clone() if getattr(item, "name", None) in self.constants else resolve(item)
            for item in self.outputs
        )

    def launcher(
        self, inputs: Sequence[Any], device: torch.device, simulate: bool
    ) -> Callable[[], Sequence[Any]]:
        moved = [value.to(device) if isinstance(value, Tensor) else value for value in inputs]
        results = {spec.name for engine in self.engines for spec in engine.outputs}
        are_results = all(getattr(item, "name", None) in results for item in self.outputs)
        if len(self.engines) < len(self.steps) or not are_results:
            return functools.partial(self.run, Engine.simulate if simulate else Engine.run, device, *moved)
        bound = {**self._constants_on(device), **dict(zip(self.inputs, moved, strict=True))}
        engines, read = self.engines, {spec.name for engine in self.engines for spec in engine.inputs}
        launches: dict[Engine, Callable[[], Sequence[Tensor]]] = {}

        def launch() -> Sequence[Any]:
            values = {}
            for engine in engines:
                if engine not in launches:
                    own = [bound[spec.name] for spec in engine.inputs], device
                    launches[engine] = (
                        functools.partial(engine.simulate, *own) if simulate else engine.launcher(*own)
                    )
                for spec, result in zip(engine.outputs, launches[engine](), strict=True):
                    values[spec.name] = result
                    if spec.name in engine.aliases:
                        bound[spec.name] = result
                    elif spec.name in read:
                        # The next engine's CUDA graph holds the address that it first read.
                        kept = bound.get(spec.name)
                        bound[spec.name] = result.clone() if kept is None else kept.copy_(result)
                        if spec.name in self.between_engines:
                            del values[spec.name]
            return [values[item.name] for item in self.outputs]

        return launch

    def _constants_on(self, device: torch.device) -> dict[str, Any]:
        if device not in self._on_device:
            self._on_device[device] = {
                name: item.to(device)
                if isinstance(item, Tensor)
                else functools.partial(item.run, Engine.run, device)
                for name, item in self.constants.items()
            }
        return self._on_device[device]


@dataclass(frozen=True, eq=False)
class Program:
    """One compiled function: how it is called, and the steps that compute it."""

    signature: Signature
    body: Block

    @property
    def engines(self) -> list[Engine]:
        return self.body.engines

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], simulate: bool) -> Any:
        """Check the arguments, and run the plans on a GPU or simulate their networks on the CPU."""
        inputs = self.signature.flatten(args, kwargs)
        for spec, value in zip(self.signature.inputs, inputs, strict=True):
            if rows := self.signature.table_rows.get(spec.name):
                check_indices(spec.name, value, rows)
        if simulate:
            return self.run(inputs, Engine.simulate, torch.device("cpu"))
        return self.run(inputs, Engine.run, self.choose_gpu(inputs))

    def run(self, inputs: Sequence[Any], run_engine: RunEngine, device: torch.device) -> Any:
        """Compute the model's output from flat inputs, with `run_engine` called for each engine."""
        return self.signature.unflatten(self.run_flat(inputs, run_engine, device))

    def run_flat(self, inputs: Sequence[Any], run_engine: RunEngine, device: torch.device) -> Sequence[Any]:
        moved = (value.detach().to(device) if isinstance(value, Tensor) else value for value in inputs)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return self.body.run(run_engine, device, *moved)

    def launcher(
        self, inputs: Sequence[Any], device: torch.device, simulate: bool
    ) -> Callable[[], Sequence[Any]]:
        """Return a function from what these flat inputs then hold to the program's flat outputs.

        For a program of engines alone, it does none of the work of `call` again.
        """
        return self.body.launcher(inputs, device, simulate)

    def choose_gpu(self, inputs: Sequence[Any] = ()) -> torch.device:
        """Return the first GPU that holds an input, or else the current one."""
        if not torch.cuda.is_available():
            for engine in self.engines:
                engine.check_tensorrt()
        require_gpu(
            "running an engine", "Call simulate() with the same arguments to evaluate its network on the CPU."
        )
        on_gpu = (value.device for value in inputs if isinstance(value, Tensor) and value.is_cuda)
        return next(on_gpu, torch.device("cuda", torch.cuda.current_device()))
