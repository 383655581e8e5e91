"""A model of transformers with almost no weights, whose own code prepares prompts and calls the engines."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_quant.common.context import EXCLUSIVE
from trt_quant.errors import ExportError
from trt_quant.generation.images.decoder_call import read_prompt, replacing_forward
from trt_quant.generation.images.stages import PREVIOUS, Stage
from trt_quant.runtime.artifact import IMAGES
from trt_quant.upstream.transformers_patches import without_the_hub

WEIGHTS = "images.safetensors"

RunStage = Callable[[str, Stage, dict[str, Tensor]], list[Tensor]]
"""Takes a program's name, its stage and its inputs, and returns the results that are kept."""

_ATTENTIONS = ("sdpa", "eager")
# Some of these can name code to download.
_UNREAD = ("auto_map", "quantization_config", "_implementation", "_implementation_internal", "name_or_path")


def pack_host(
    model: Any, stages: Mapping[str, Stage], on_host: set[str], read_weights: set[str]
) -> dict[str, bytes]:
    """Return the attachments for a `Host`. `on_host` and `read_weights` are as in a `Trace`."""
    if getattr(transformers, type(model).__name__, None) is not type(model):
        raise ExportError("its class is not one of transformers' own, and a file holds no code")
    described = {
        "class": type(model).__name__,
        "config": json.loads(model.config.to_json_string(use_diff=False)),
        "attention": {name: one._attn_implementation for name, one in _configs(model.config).items()},
        "dtype": str(model.dtype).removeprefix("torch."),
        "stages": {name: stage.encode() for name, stage in stages.items()},
    }
    weights = {}
    for path, module in _skeleton(described).named_modules():
        for name in _tensors_of(module):
            if path in on_host or f"{path}.{name}".lstrip(".") in read_weights:
                # A packed weight reads as its dequantized values.
                values = getattr(model.get_submodule(path), name).detach().as_subclass(Tensor)
                weights[f"{path}.{name}".lstrip(".")] = values.cpu().clone().contiguous()
    return {IMAGES: json.dumps(described).encode(), WEIGHTS: safetensors.torch.save(weights)}


def _configs(config: Any) -> dict[str, Any]:
    found = {"": config} | {name: getattr(config, name, None) for name in config.sub_configs}
    return {name: one for name, one in found.items() if one is not None}


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    held = {**vars(module), **module._parameters, **module._buffers}
    return {name: one for name, one in held.items() if isinstance(one, Tensor)}


def _plain(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _plain(value) for key, value in config.items() if not key.endswith(_UNREAD)}


def _skeleton(described: Mapping[str, Any]) -> Any:
    kind = getattr(transformers, described["class"])
    if not issubclass(kind, transformers.PreTrainedModel):
        raise TypeError(kind)
    attention = {name: one if one in _ATTENTIONS else "eager" for name, one in described["attention"].items()}
    with without_the_hub():
        config = kind.config_class.from_dict(_plain(described["config"]))
        config._attn_implementation = attention
        with torch.device("meta"):
            return kind(config).eval()


class Host:
    """Raises whatever the attachments' damage makes transformers raise."""

    def __init__(self, attachments: Mapping[str, bytes]) -> None:
        described, weights = json.loads(attachments[IMAGES]), safetensors.torch.load(attachments[WEIGHTS])
        self.stages = {name: Stage.decode(one) for name, one in described["stages"].items()}
        self._model, dtype = _skeleton(described), getattr(torch, described["dtype"])
        of_decoder = set(self._model.get_decoder().modules())
        for path, module in self._model.named_modules():
            for name, meta in _tensors_of(module).items():
                # With no elements, a weight that the file lacks fails if it is used.
                missing = torch.empty(0, dtype=dtype if meta.is_floating_point() else meta.dtype)
                if module in of_decoder and meta.is_floating_point():  # It belongs to the text, which is NaN.
                    missing = torch.tensor(torch.nan, dtype=dtype).expand(meta.shape)
                values = weights.get(f"{path}.{name}".lstrip("."), missing)
                is_parameter = isinstance(meta, nn.Parameter)
                setattr(module, name, nn.Parameter(values, requires_grad=False) if is_parameter else values)

    def read(self, inputs: Mapping[str, Any], run: RunStage) -> dict[str, Any]:
        """Return the result of `read_prompt`. Threads take turns, since the model is patched."""
        with EXCLUSIVE, contextlib.ExitStack() as stack:
            for name, stage in self.stages.items():
                pending: dict[str, Tensor] = {}
                for index, call in enumerate(stage.calls):
                    stand_in = functools.partial(_call, run, name, stage, index, pending)
                    stack.enter_context(replacing_forward(self._model.get_submodule(call.module), stand_in))
            return read_prompt(self._model, inputs)


def _call(
    run: RunStage,
    name: str,
    stage: Stage,
    index: int,
    pending: dict[str, Tensor],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Collect a call's inputs in `pending`. The stage's last call runs the program."""
    call, (leaves, structure) = stage.calls[index], pytree.tree_flatten((args, kwargs))
    if index == 0:
        pending.clear()

    def fits(leaf: Any, wanted: Mapping[str, Any]) -> bool:
        if "fixed" in wanted or not isinstance(leaf, Tensor):
            return not isinstance(leaf, Tensor) and {"fixed": leaf} == wanted
        return pending.setdefault(wanted["input"], leaf) is leaf

    if structure != call.structure or not all(map(fits, leaves, call.leaves)):
        raise ExportError(f"its {call.module} gets other arguments than it was compiled for")
    if index + 1 < len(stage.calls):
        pending[PREVIOUS] = torch.empty(0, device="meta")
        return pending[PREVIOUS]
    results = iter(run(name, stage, {key: one for key, one in pending.items() if key != PREVIOUS}))
    return pytree.tree_unflatten([next(results) if is_kept else None for is_kept in stage.kept], stage.result)
