"""One TensorRT plan, with the network that it was built from."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trt_quant import simulator
from trt_quant.errors import TrtQuantError
from trt_quant.runtime.checkpoint import Checkpoint
from trt_quant.runtime.signature import TensorSpec
from trt_quant.targets import Toolchain

RUNTIME_SETTINGS = ("hardware_compatible", "dynamically_allocate_resources", "enable_weight_streaming")
"""The settings that Torch-TensorRT's runtime reads."""


@dataclass(eq=False)
class Engine:
    """`plan` is the serialized engine, whose tensors are named as `inputs` and `outputs` say."""

    name: str
    plan: bytes = field(repr=False)
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    _toolchain: Toolchain = field(repr=False)
    _runtime_settings: Mapping[str, Any] = field(repr=False)
    _network: simulator.Network | None = field(repr=False)
    _checkpoints: Mapping[Checkpoint, str] = field(repr=False)
    _file_name: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self._runtimes: dict[torch.device, torch.nn.Module] = {}
        self._lock = threading.Lock()

    def _run(self, inputs: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
        # An execution context serves one call at a time.
        with self._lock, torch.cuda.device(device):
            if device not in self._runtimes:
                from trt_quant.upstream.running import load_runtime

                self._runtimes[device] = load_runtime(self, device)
            outputs = self._runtimes[device](*(tensor.to(device).contiguous() for tensor in inputs))
        return [outputs] if isinstance(outputs, Tensor) else outputs  # type: ignore[no-any-return]

    def _simulate(self, inputs: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
        results = simulator.run(self._kept_network(), self._bind(inputs))
        return [results[spec.name] for spec in self.outputs]

    def _bind(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        return {spec.name: tensor for spec, tensor in zip(self.inputs, inputs, strict=True)}

    def _kept_network(self) -> simulator.Network:
        if self._network is None:
            raise TrtQuantError(
                "it was saved without its network, so it runs only on a GPU",
                where=self._file_name or self.name,
                remedy="Save it with simulator=True, or compile it with --simulator.",
            )
        return self._network

    def __getstate__(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if name not in ("_runtimes", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()
