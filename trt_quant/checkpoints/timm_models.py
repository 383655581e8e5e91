"""timm's checkpoints, which transformers wraps in a model of its own."""

from __future__ import annotations

import dataclasses
import importlib.util
from typing import Any

import torch

from trt_quant.checkpoints.config import Settings
from trt_quant.errors import TrtQuantError

MODEL_TYPE = "timm_wrapper"

# With these, timm would fetch other weights, or unpickle a file.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir")
_OWN_WEIGHTS = "Only the weights beside the config are loaded. Remove it."


def as_transformers_config(config: Settings) -> Settings:
    """Name the wrapper in a config that timm wrote. Any other config is returned as it is."""
    from transformers.utils import is_timm_config_dict

    if config.values.get("model_type", is_timm_config_dict(config.values) and MODEL_TYPE) != MODEL_TYPE:
        return config
    if importlib.util.find_spec("timm") is None:
        raise TrtQuantError("this is a model of timm", where=str(config.file), remedy="Run: pip install timm")
    if ":" in config.get("architecture", str):
        raise config.error("architecture", "names another checkpoint", "Write the name of a model of timm.")
    arguments = config.child("model_args")
    for key in (key for key in arguments.values if key.startswith(_LOADING_ARGUMENTS)):
        raise arguments.error(key, "would make timm load other files", _OWN_WEIGHTS)
    name = "TimmWrapperForImageClassification" if config.get("num_classes", int, 0) else "TimmWrapperModel"
    values = {"model_type": MODEL_TYPE, "architectures": [name], **config.values}
    # The wrapper passes this one itself.
    values["model_args"] = {key: value for key, value in arguments.values.items() if key != "num_classes"}
    return dataclasses.replace(config, values=values)


def compute_buffers(model: Any) -> None:
    """Take the buffers that are not stored, such as Swin's masks, from a model that timm itself builds.

    Its layers compute them on their weights' device, or only in their constructors.
    """
    unstored = dict(model.timm_model.named_buffers(remove_duplicate=False))
    for name in model.timm_model.state_dict():
        unstored.pop(name, None)
    if not unstored:
        return
    import timm

    with torch.random.fork_rng(devices=[]):
        own = timm.create_model(model.config.architecture, num_classes=0, **model.config.model_args)
    for name, buffer in unstored.items():
        path, _, leaf = name.rpartition(".")
        setattr(model.timm_model.get_submodule(path), leaf, own.get_buffer(name).to(buffer.dtype))
