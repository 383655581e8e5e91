"""Builds the transformers model that a config describes on the meta device, after checking its sizes.

The model is built on the meta device, and each weight's shape is checked when it is loaded. That leaves the
counts that constructors loop over, and the buffers that are computed instead of stored.

Every use of transformers' private names is here or in `names`.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import math
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from trt_quant.checkpoints import timm_models
from trt_quant.checkpoints.config import Settings
from trt_quant.checkpoints.shards import Shards
from trt_quant.common.text import first_line
from trt_quant.errors import TrtQuantError

_COUNT = re.compile(r"(?!max_)(\w+_)?(layers?|depths?|blocks|labels|experts|stages|codebooks)")
# A count up to this is cheap in a config. It may describe a part that is not stored, such as a head.
_HARMLESS_COUNT = 2**17
# Generous: many modules have no tensor, and some repeat tied ones.
_MODULES_PER_TENSOR, _SPARE_MODULES = 8, 2000
_HARMLESS_BYTES = 2**30
_REMEDY = "Check that config.json belongs to these weights."

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

_STORED_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# These can name a kernel on the Hub, which transformers would download and run.
_KERNEL_KEY = re.compile(r"_?(attn|experts)_implementation.*")
_NO_REMOTE_CODE = "Only transformers' own models can be loaded, never a checkpoint's code. Check the name."


@contextlib.contextmanager
def limiting_modules(config: Settings, shards: Shards) -> Iterator[None]:
    """Refuse a number of layers, labels or experts that exceeds anything in the checkpoint.

    Also stop a constructor in this thread once it has made far more modules than the tensors can fill.
    """
    sizes = (size for entry in shards.entries.values() for size in entry.shape)
    _refuse_counts_above(max(_HARMLESS_COUNT, len(shards.entries), *sizes), config, shards)
    limit = _MODULES_PER_TENSOR * len(shards.entries) + _SPARE_MODULES
    thread, made = threading.get_ident(), itertools.count()

    def count(*_: Any) -> None:
        if threading.get_ident() == thread and next(made) > limit:
            _refuse_counts_above(len(shards.entries), config, shards)
            cause = f"it describes over {limit} modules, but only {len(shards.entries)} tensors are stored"
            raise TrtQuantError(cause, where=str(config.file), remedy=_REMEDY)

    with register_module_module_registration_hook(count):
        yield


def check_computed(model: nn.Module, names: Iterable[str], config: Settings, shards: Shards) -> None:
    """Refuse tensors that are to be computed, such as a causal mask, if they dwarf the stored ones."""
    tensors = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict()
    sizes = {name: tensors[name].nbytes for name in names}
    stored = sum(math.prod(entry.shape) for entry in shards.entries.values())
    if sum(sizes.values()) > max(_HARMLESS_BYTES, 4 * stored):
        name = max(sizes, key=sizes.__getitem__)
        cause = f"its sizes give {name} the shape {list(tensors[name].shape)}, far beyond the stored tensors"
        raise TrtQuantError(cause, where=str(config.file), remedy=_REMEDY)


def _refuse_counts_above(limit: int, config: Settings, shards: Shards) -> None:
    for key, value in config.values.items():
        if isinstance(value, dict):
            _refuse_counts_above(limit, config.child(key), shards)
        elif _COUNT.fullmatch(key):
            for count in value if isinstance(value, list) else [value]:
                if isinstance(count, int | float) and count > limit:
                    cause = f"is {count}, but only {len(shards.entries)} tensors are stored"
                    raise config.error(key, cause, _REMEDY)


def build(config: Settings, dtype: torch.dtype, *, headless: bool = False) -> Any:
    """With `headless`, leave out the head that the config names, as sentence-transformers does."""
    import transformers

    config = timm_models.as_transformers_config(config)
    model_type = config.get("model_type", str)
    if model_type not in transformers.CONFIG_MAPPING:
        cause = f"is {model_type!r}, which transformers {transformers.__version__} doesn't have"
        raise config.error("model_type", cause, _NO_REMOTE_CODE)
    config_class = transformers.CONFIG_MAPPING[model_type]
    model_class = _model_class(config, config_class, headless)
    try:
        parsed = config_class.from_dict(config_class._decode_special_floats(_cleaned(config.values)))
        parsed.name_or_path, parsed.dtype = str(config.file.parent.absolute()), dtype
        with contextlib.ExitStack() as on_meta_device:
            for context in model_class.get_init_context(dtype, False, False, False):
                on_meta_device.enter_context(context)
            model = model_class._from_config(parsed, dtype=dtype)
    except TrtQuantError:
        raise
    except Exception as error:  # A model's constructor may raise anything for a bad value.
        cause = f"transformers can't build {model_class.__name__} from it ({first_line(error)})"
        raise TrtQuantError(cause, where=str(config.file), remedy="Correct the config.") from error
    if kept_in_fp32 := model._get_dtype_plan(dtype):
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and any(
                re.search(part.replace("*", ".*"), name) for part in kept_in_fp32
            ):
                tensor.data = tensor.data.float()
    _set_generation_config(model, config)
    # torch.export can't return a cache. generate() has its own setting, and still uses one.
    for module in [one for one in model.modules() if getattr(vars(one).get("config"), "use_cache", False)]:
        module.config.use_cache, module._used_cache = False, True
    return model.eval()


def used_cache(module: nn.Module) -> bool:
    """Whether `build` turned off ``use_cache`` in its config, which a saved one must have on again."""
    return "_used_cache" in vars(module)


def drop_unstored_pooler(model: Any, keys: Iterable[str], is_pooled_otherwise: bool) -> None:
    """An encoder from within a larger model may have no pooler, which its config doesn't tell."""
    is_optional = is_pooled_otherwise or "add_pooling_layer" in inspect.signature(type(model)).parameters
    if is_optional and hasattr(model, "pooler") and not any("pooler" in key for key in keys):
        model.pooler = None


def replaced_when_compressed(model: nn.Module) -> list[str]:
    """Return the modules that transformers builds otherwise for compressed-tensors: Llama 4's experts."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION as replacements

    kinds = {
        name for name, one in replacements.items() if "compressed-tensors" in one["quantization_methods"]
    }
    return [path for path, module in model.named_modules() if type(module).__name__ in kinds]


def initializes_without(model: Any, names: Iterable[str]) -> bool:
    """Whether transformers can finish loading the empty model if it lacks these parameters.

    It runs the model's initialization then too, which may read the ``weight`` that packing renames.
    """
    trial = copy.deepcopy(model)
    for name in names:
        path, _, leaf = name.rpartition(".")
        trial.get_submodule(path)._parameters.pop(leaf, None)
    for tensor in [*trial.parameters(), *trial.buffers()]:
        tensor._is_hf_initialized = True
    for module in trial.modules():
        module._is_hf_initialized = False
    try:
        with torch.device("meta"):
            trial.initialize_weights()
    except AttributeError:
        return False
    return True


def dequantizes_while_loading() -> bool:
    """Whether this transformers can do so for compressed-tensors, which is its only way to read experts."""
    from transformers.quantizers import quantizer_compressed_tensors

    return hasattr(quantizer_compressed_tensors, "CompressedTensorsDequantize")


def has_task_head(class_name: str) -> bool:
    return re.search("For[A-Z]|LMHead", class_name) is not None


def compute_unsaved(model: Any, optional: Iterable[str], config: Settings, shards: Shards) -> None:
    """Initialize what checkpoints leave out, such as rotary frequencies, while the rest is empty."""
    names = [*dict(model.named_non_persistent_buffers(remove_duplicate=False)), *optional]
    check_computed(model, names, config, shards)
    for name in names:
        set_tensor(model, name, torch.zeros_like(model.get_parameter_or_buffer(name), device="cpu"))
    if model.config.model_type == timm_models.MODEL_TYPE:
        timm_models.compute_buffers(model)
        return
    for tensor in [*model.parameters(), *model.buffers()]:
        tensor._is_hf_initialized = tensor.is_meta
    for module in model.modules():
        module._is_hf_initialized = False
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()


def get_tensor(model: nn.Module, name: str) -> torch.Tensor:
    path, _, leaf = name.rpartition(".")
    return getattr(model.get_submodule(path), leaf)


def set_tensor(model: nn.Module, name: str, value: torch.Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    if leaf in module._parameters and not isinstance(value, nn.Parameter):
        value = nn.Parameter(value, requires_grad=False)
    setattr(module, leaf, value)


def as_linear(module: nn.Module) -> None:
    """Turn GPT-2's Conv1D, a linear layer with a transposed weight, into nn.Linear. Call before loading."""
    from transformers.pytorch_utils import Conv1D

    if isinstance(module, Conv1D):
        linear: Any = module
        linear.__class__ = nn.Linear
        linear.in_features, linear.out_features = linear.weight.shape
        linear.weight = nn.Parameter(linear.weight.T)


def was_conv1d(module: nn.Module) -> bool:
    """Whether `as_linear` converted it, so that its weight is transposed against transformers' own."""
    return isinstance(module, nn.Linear) and hasattr(module, "nf")


def _model_class(config: Settings, config_class: type, headless: bool) -> Any:
    import transformers

    names = config.strings("architectures")
    if not names or (headless and has_task_head(names[0])):
        if config_class not in transformers.MODEL_MAPPING:
            raise config.error("architectures", "is missing")
        found = transformers.MODEL_MAPPING[config_class]
        return found[0] if isinstance(found, tuple | list) else found
    found = getattr(transformers, names[0], None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        cause = f"names {names[0]!r}, which is no model of transformers {transformers.__version__}"
        raise config.error("architectures", cause, _NO_REMOTE_CODE)
    return found


def own_dtype(config: Settings, shards: Shards) -> torch.dtype:
    name = config.get("dtype", str, None) or config.get("torch_dtype", str, "")
    if name.removeprefix("torch.") in DTYPES:
        return DTYPES[name.removeprefix("torch.")]
    stored = (entry.dtype for key, entry in shards.entries.items() if key.endswith(".weight"))
    return next((_STORED_DTYPES[dtype] for dtype in stored if dtype in _STORED_DTYPES), torch.float32)


def _cleaned(values: dict[str, Any]) -> dict[str, Any]:
    """Copy a config without the keys that make transformers load quantized layers or remote code."""
    return {
        key: _cleaned(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in values.items()
        if key not in (*_QUANTIZATION_KEYS, "auto_map", "dtype", "torch_dtype")
        and not (_KERNEL_KEY.fullmatch(key) and value not in ("eager", "sdpa"))
    }


def _set_generation_config(model: Any, config: Settings) -> None:
    from transformers import GenerationConfig

    if not model.can_generate():
        return
    saved = Settings.read_if_present(config.file.parent, "generation_config.json")
    try:
        if saved is None:
            model.generation_config = GenerationConfig.from_model_config(_cleaned(config.values))
        else:
            model.generation_config = GenerationConfig.from_dict(saved.values)
    except (TypeError, ValueError) as error:
        cause = f"invalid generation settings ({first_line(error)})"
        raise TrtQuantError(cause, where=str((saved or config).file), remedy="Correct them.") from error
