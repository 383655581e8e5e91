"""Hands a plan to Torch-TensorRT's own runtime. Everything here needs a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from trt_quant.upstream import torch_tensorrt
from trt_quant.upstream.settings import make_settings

if TYPE_CHECKING:
    from trt_quant.runtime.engine import Engine


def runtime_arguments(engine: Engine, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "serialized_engine": engine.plan,
        "input_binding_names": [spec.name for spec in engine.inputs],
        "output_binding_names": [spec.name for spec in engine.outputs],
        "name": engine.name,
        "settings": make_settings(settings),
    }


def load_runtime(engine: Engine, device: torch.device) -> torch.nn.Module:
    arguments = runtime_arguments(
        engine, {**engine._runtime_settings, "device": device, "lazy_engine_init": False}
    )
    module = torch_tensorrt.dynamo.runtime.TorchTensorRTModule(**arguments)
    # Or the next call would write over the tensors that this one returned.
    module.set_output_tensors_as_unowned(True)
    return module  # type: ignore[no-any-return]
