"""A compiled model as a flat list of steps: engines, and the PyTorch calls between them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from trt_quant.runtime.engine import Engine

RunEngine = Callable[[Engine, Sequence[Tensor], torch.device], Sequence[Tensor]]


@dataclass(frozen=True)
class Reference:
    """An input, a constant or an earlier step's result, by name."""

    name: str


@dataclass(frozen=True)
class TorchCall:
    result: str
    operator: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(eq=False)
class Program:
    """`constants` holds the tensors that PyTorch calls read, and the branches of control flow as programs."""

    inputs: tuple[str, ...]
    steps: tuple[Engine | TorchCall, ...]
    outputs: tuple[Any, ...]
    constants: Mapping[str, Tensor | Program]
    _on_device: dict[torch.device, dict[str, Any]] = field(default_factory=dict, init=False, repr=False)

    @property
    def engines(self) -> list[Engine]:
        return [step for step in self.steps if isinstance(step, Engine)]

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
                values.update({spec.name: result for spec, result in zip(step.outputs, results, strict=True)})
            else:
                args, kwargs = map_aggregate((step.args, dict(step.kwargs)), resolve)
                values[step.result] = step.operator(*args, **kwargs)
        # A caller may write into what it gets.
        return tuple(
            resolve(item).clone() if getattr(item, "name", None) in self.constants else resolve(item)
            for item in self.outputs
        )

    def _constants_on(self, device: torch.device) -> dict[str, Any]:
        if device not in self._on_device:
            self._on_device[device] = {
                name: item.to(device)
                if isinstance(item, Tensor)
                else functools.partial(item.run, Engine._run, device)
                for name, item in self.constants.items()
            }
        return self._on_device[device]
