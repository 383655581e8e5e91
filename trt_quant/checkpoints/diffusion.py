"""Builds the diffusers model that a config describes, with no memory for its weights."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.names import Names
from trt_quant.common.text import first_line
from trt_quant.errors import TrtQuantError

WEIGHTS = "diffusion_pytorch_model"
# The attention of older autoencoders, Stable Diffusion 1's among them.
_OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def is_diffusers_config(config: Settings) -> bool:
    return "_diffusers_version" in config.values or (
        "_class_name" in config.values and "model_type" not in config.values
    )


class DiffusersNames(Names):
    def _model_key(self, key: str) -> str:
        prefix, _, part = key.rpartition(".")
        parent, _, name = prefix.rpartition(".")
        return (
            key
            if prefix in self._modules or name not in _OLD_NAMES
            else f"{parent}.{_OLD_NAMES[name]}.{part}"
        )


def build(config: Settings, dtype: torch.dtype) -> Any:
    import diffusers

    name = config.get("_class_name", str)
    model_class: Any = getattr(diffusers, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
        cause = f"names {name!r}, which is no model of diffusers {diffusers.__version__}"
        raise config.error("_class_name", cause, "Only diffusers' own models can be loaded. Check the name.")
    values = {key: value for key, value in config.values.items() if key != "quantization_config"}
    try:
        with _empty_parameters(dtype):
            model = model_class.from_config(values)
    except TrtQuantError:
        raise
    except Exception as error:  # A model's constructor may raise anything for a bad value.
        cause = f"diffusers can't build {name} from it ({first_line(error)})"
        raise TrtQuantError(cause, where=str(config.file), remedy="Correct the config.") from error
    model.register_to_config(_name_or_path=str(config.file.parent.absolute()))
    kept_in_fp32 = set(model._keep_in_fp32_modules or ())
    for key, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            wanted = dtype if kept_in_fp32.isdisjoint(key.split(".")) else torch.float32
            tensor.data = tensor.data.to(wanted)
    return model.eval()


@contextlib.contextmanager
def _empty_parameters(dtype: torch.dtype) -> Iterator[None]:
    """Put new parameters on the meta device. Buffers are computed, since checkpoints leave most out."""
    thread, before = threading.get_ident(), torch.get_default_dtype()

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return (
            nn.Parameter(parameter.to("meta"), requires_grad=False)
            if threading.get_ident() == thread
            else None
        )

    torch.set_default_dtype(dtype)
    try:
        with register_module_parameter_registration_hook(emptied), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_default_dtype(before)
