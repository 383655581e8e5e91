"""Proves, before anything is written, that `from_pretrained` would build this very model again."""

from __future__ import annotations

import copy
import importlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trt_quant.checkpoints import diffusion, skeleton
from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.folder import CONFIG, WEIGHTS_KEY
from trt_quant.checkpoints.names import Names, TransformersNames, library_of
from trt_quant.common.quiet import warn
from trt_quant.common.text import abridged
from trt_quant.detection.experts.packed import ExpertInputs, ExpertWeights
from trt_quant.errors import TrtQuantError
from trt_quant.formats import InputQuantizer, PackedWeight
from trt_quant.formats.state import QuantizationState

_OTHERWISE = "Compile it and save the engine, or save the module with torch.save."
_WHOLE = "If it is a part, save the whole model. Else compile it and save the engine, or use torch.save."
_WITHOUT_ADAPTER = (
    "Merge the adapter before quantizing. Or save the quantized base model alone, and the adapter from the "
    "float model."
)


class Storable(NamedTuple):
    """A model, as its checkpoint's reader will see it.

    Attributes:
        config: What ``config.json`` holds, apart from the quantization.
        empty: The model that a reader builds from that, with no weights.
        floats: The parameters and buffers that are not packed, tied ones under each name.
    """

    config: dict[str, Any]
    empty: Any
    names: Names
    state: QuantizationState
    floats: dict[str, Tensor]


def as_storable(model: Any) -> Storable:
    _check_modules(model)
    if (library := library_of(model)) is None:
        cause = "only models of transformers and diffusers have a checkpoint layout"
        raise TrtQuantError(cause, where=type(model).__name__, remedy=_OTHERWISE)
    state, floats = QuantizationState.of(model), _float_tensors(model)
    # Not ``model.dtype``, which needs a float parameter.
    dtypes = [
        one.dtype for one in floats.values() if isinstance(one, nn.Parameter) and one.is_floating_point()
    ]
    dtypes += [weight.dtype for weight in state.weights.values()]
    dtype = dtypes[0] if dtypes else torch.float32
    name = _known_class(model, library)
    try:
        if library == "diffusers":
            config = json.loads(model.to_json_string()) | {"_class_name": name}
        else:
            config = _transformers_config(model, name, dtype)
        for key in (WEIGHTS_KEY, "_name_or_path"):
            config.pop(key, None)
        build = diffusion.build if library == "diffusers" else skeleton.build
        empty = build(Settings(Path(type(model).__name__, CONFIG), config), dtype)
    except (TrtQuantError, TypeError, ValueError) as error:
        cause = f"{library} can't build it again from its config ({getattr(error, 'cause', error)})"
        raise TrtQuantError(cause, where=type(model).__name__, remedy=_WHOLE) from error
    if not empty.state_dict():  # An abstract base class.
        cause = f"{library} doesn't export this class, and a checkpoint's own code is never loaded"
        raise TrtQuantError(cause, where=type(model).__name__, remedy=_WHOLE)
    skeleton.drop_unstored_pooler(empty, [*floats, *state.weights], hasattr(model, "sentence_head"))
    names = Names(empty) if library == "diffusers" else TransformersNames(empty)
    storable = Storable(config, empty, names, state, floats)
    _check_tensors(storable, type(model).__name__)
    if name != type(model).__name__:
        warn(f"{type(model).__name__} is saved as the {name} that it derives from, without its own code.")
    return storable


def _check_modules(model: nn.Module) -> None:
    """Refuse adapters, and what other libraries' checkpoints can have but neither of our layouts can."""
    for path, module in model.named_modules():
        remedy = "Keep the checkpoint that it came from, or save the module with torch.save."
        if type(module).__module__.startswith("peft."):
            feature, remedy = "a PEFT adapter together with quantized weights", _WITHOUT_ADAPTER
        elif isinstance(module, ExpertInputs) or (
            isinstance(module, ExpertWeights) and module.factor is not None
        ):
            feature = "scales or input quantizers for each expert"
        elif "output_quantizer" in module._modules:
            feature = "a quantizer on a layer's output"
        elif skeleton.was_conv1d(module) and "weight" in module._parameters:
            feature = "a float Conv1D with a transposed weight"
        else:
            continue
        where = path or type(model).__name__
        raise TrtQuantError(f"save_pretrained can't store {feature}", where=where, remedy=remedy)


def _float_tensors(model: nn.Module) -> dict[str, Tensor]:
    modules = model.named_modules(remove_duplicate=False)
    ours = {path for path, module in modules if isinstance(module, PackedWeight | InputQuantizer)}
    tensors = model.state_dict(keep_vars=True)
    return {key: tensor for key, tensor in tensors.items() if key.rpartition(".")[0] not in ours}


def _known_class(model: nn.Module, library: str) -> str:
    """Return the name of the nearest class that the library exports, since no other is ever loaded."""
    package = importlib.import_module(library)
    return next(cls.__name__ for cls in type(model).__mro__ if getattr(package, cls.__name__, None) is cls)


def _transformers_config(model: Any, name: str, dtype: torch.dtype) -> dict[str, Any]:
    copies: dict[int, Any] = {}
    config = copy.deepcopy(model.config, copies)
    config.architectures, config.dtype = [name], dtype
    for module in filter(skeleton.used_cache, model.modules()):
        if id(module.config) in copies:
            copies[id(module.config)].use_cache = True
    return json.loads(config.to_json_string())


def _check_tensors(storable: Storable, where: str) -> None:
    """Refuse a model that was changed in a way that its config doesn't tell, such as by a new head."""
    wanted, floats, weights = storable.empty.state_dict(), storable.floats, storable.state.weights
    stored: dict[str, Any] = {**floats, **weights}

    def fits(name: str) -> bool:
        # A packed matrix has its inputs last, whatever its module has.
        order = sorted if name in weights else list
        return order(stored[name].shape) == order(wanted[name].shape)

    modules = dict(storable.empty.named_modules(remove_duplicate=False))
    faults = {
        "has no place for": [name for name in stored if name not in wanted]
        + [path for path in storable.state.inputs if path not in modules],
        "needs": [name for name in wanted if name not in stored and not storable.names.may_be_missing(name)],
        "has another shape for": [name for name in stored if name in wanted and not fits(name)],
    }
    for fault, names in faults.items():
        if names:
            cause = (
                f"it could not be read back: the model that its config describes {fault} {abridged(names)}"
            )
            raise TrtQuantError(cause, where=where, remedy="Make the config match, or use torch.save.")
    if empty := [name for name, tensor in floats.items() if tensor.is_meta]:
        raise TrtQuantError("it is on the meta device", where=empty[0], remedy="Load the weights first.")
