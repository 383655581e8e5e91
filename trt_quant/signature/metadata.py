"""The model's config, dtype and attributes, which let a compiled module replace it in a pipeline."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trt_quant.common.quiet import quiet
from trt_quant.errors import TrtQuantError
from trt_quant.signature.signature import FixedValue, Signature
from trt_quant.signature.structure import Fields

METADATA = "module.json"

_LIBRARIES = ("transformers", "diffusers", "peft")
# SDXL's pipeline reads unet.add_embedding.linear_1.in_features.
_CHILD_LEVELS = 2
# No other text is kept, since a file may be shared.
_TEXTS = ("main_input_name", "base_model_prefix")
_OFF_BY_DEFAULT = ("output_attentions", "output_hidden_states", "output_router_logits")


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    """Plain data about a model.

    Attributes:
        dtype: The name of its float type.
        config: The values in the config of a model of transformers or diffusers.
        attributes: Its numbers and flags, and in nested dicts those of its nearest children.
        defaults: The plain default values of ``forward``.
        of_hugging_face: Whether None means "not given", and ``return_dict=False`` asks for a tuple.
    """

    dtype: str = "float32"
    config: dict[str, Any] | None = None
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    of_hugging_face: bool = False

    @classmethod
    def of(cls, model: nn.Module) -> ModelMetadata:
        parameters = inspect.signature(model.forward).parameters.values()
        defaults = {
            one.name: one.default for one in parameters if isinstance(one.default, int | float | str | None)
        }
        config = getattr(model, "config", None)
        is_theirs = any(map(is_of_hugging_face, (model, config)))
        if is_theirs:
            off = (name for name in _OFF_BY_DEFAULT if not getattr(config, name, False))
            defaults |= dict.fromkeys((*off, "use_cache"), False)
        return cls(
            _float_type(model), _config_values(config), _attributes(model, _CHILD_LEVELS), defaults, is_theirs
        )

    def encode(self) -> bytes:
        return json.dumps(vars(self), default=str).encode()

    @classmethod
    def decode(cls, content: bytes) -> ModelMetadata:
        data = json.loads(content)
        return cls(**{field.name: data[field.name] for field in dataclasses.fields(cls)})

    def attribute(self, name: str) -> Any:
        return _as_fields(self.attributes[name])

    def build_config(self) -> Any:
        """Return transformers' own config if it has one, or else values to read by key or attribute."""
        if self.config is None:
            return None
        if "model_type" in self.config:
            # transformers may be absent, or a release without this architecture.
            with contextlib.suppress(Exception), quiet():
                from transformers import CONFIG_MAPPING

                return CONFIG_MAPPING[self.config["model_type"]].from_dict(dict(self.config))
        return Fields(self.config)

    def adapt(
        self, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], bool]:
        """Drop the arguments that are at their defaults, and add those that were compiled at theirs.

        Also return whether the caller asks for a tuple instead of the output class. A call that can't be
        made to fit is returned as it is, for the signature to refuse.
        """
        given = {**dict(zip(signature.positional, args, strict=False)), **kwargs}
        if len(given) != len(args) + len(kwargs):
            return tuple(args), dict(kwargs), False
        fixed = {spec.name: spec.value for spec in signature.inputs if isinstance(spec, FixedValue)}
        as_tuple = False
        if self.of_hugging_face and fixed.get("return_dict") is not False:
            as_tuple = given.pop("return_dict", None) is False
            given |= {"return_dict": fixed["return_dict"]} if "return_dict" in fixed else {}
        for name in [name for name in given if name not in signature.arguments]:
            if self.is_default(name, given[name]):
                del given[name]
            elif name in self.defaults:
                raise TrtQuantError(
                    f"the engine was compiled without it, so for its default, {self.defaults[name]!r}",
                    where=f"input {name!r}",
                    remedy="Leave it out, or compile with it among the arguments.",
                )
        omitted = (name for name in signature.arguments if name not in given and name in fixed)
        given |= {name: fixed[name] for name in omitted if self.is_default(name, fixed[name])}
        return *signature.as_call(given), as_tuple

    def is_default(self, name: str, value: Any) -> bool:
        if self.of_hugging_face and (value is None or (name.endswith("_kwargs") and value == {})):
            return self.defaults.get(name) is None or name in (*_OFF_BY_DEFAULT, "use_cache")
        return (
            isinstance(value, int | float | str | None)
            and name in self.defaults
            and value == self.defaults[name]
        )


def is_of_hugging_face(value: object) -> bool:
    return any(cls.__module__.partition(".")[0] in _LIBRARIES for cls in type(value).__mro__)


def _float_type(model: nn.Module) -> str:
    """Return the type that the model states, or else that of its first weight, packed or not."""
    stated = (vars(module).get("dtype") for module in model.modules())
    types = (*(parameter.dtype for parameter in model.parameters()), *stated)
    own = getattr(model, "dtype", None) if next(model.parameters(), None) is not None else None
    floats = (one for one in (own, *types) if isinstance(one, torch.dtype) and one.is_floating_point)
    return next((str(one).removeprefix("torch.") for one in floats), "float32")


def _config_values(config: Any) -> dict[str, Any] | None:
    if not is_of_hugging_face(config) or not (isinstance(config, Mapping) or hasattr(config, "to_dict")):
        return None
    return _public(config if isinstance(config, Mapping) else config.to_dict())


def _public(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Copy a config without its private keys, which name the folder that it came from."""
    return {
        str(key): _public(value) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if not str(key).startswith("_") and key != "quantization_config"
    }


def _attributes(module: nn.Module, levels: int) -> dict[str, Any]:
    found = {name: value for name, value in vars(module).items() if name != "training" and _is_numeric(value)}
    found |= {name: text for name in _TEXTS if isinstance(text := getattr(type(module), name, None), str)}
    children = module.named_children() if levels else ()
    found |= {name: _attributes(child, levels - 1) for name, child in children if name.isidentifier()}
    return {name: value for name, value in found.items() if not name.startswith("_")}


def _is_numeric(value: Any) -> bool:
    if type(value) in (tuple, list):
        return len(value) <= 16 and all(type(item) in (bool, int, float) for item in value)
    return value is None or type(value) in (bool, int, float)


def _as_fields(value: Any) -> Any:
    return (
        Fields({name: _as_fields(item) for name, item in value.items()}) if isinstance(value, dict) else value
    )
