"""The packed weights, input quantizers and smoothing scales of a quantized model, and how they are saved."""

from __future__ import annotations

import copy
import json
import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trt_quant.common.context import isolated
from trt_quant.common.tensors import as_bytes
from trt_quant.data.running import device_of
from trt_quant.detection import detect
from trt_quant.detection.borrowing import unwrap
from trt_quant.errors import TrtQuantError
from trt_quant.formats import InputQuantizer, PackedWeight, attach_input_quantizer, state
from trt_quant.formats.attach import CHANNEL_FACTORS, PACKED_SUFFIX
from trt_quant.ir.graph import clean_path
from trt_quant.quantization import legacy, rtn
from trt_quant.quantization.half_precision import narrow
from trt_quant.quantization.rtn import Grid
from trt_quant.quantization.smoothing import scaled
from trt_quant.quantization.solver import Rounded
from trt_quant.quantization.weights import Weight, find_weights, with_packed_weights
from trt_quant.runtime.artifact import Artifact

QUANTIZATION = "quantization.json"
# `save` keeps the attachments in this folder only with the simulator, without which nothing verifies.
TENSORS = "simulator/quantization.bin"

_ATTRIBUTE, _VERSION = "_trt_quant_record", 2
_FLOAT_TYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16")}
_STORED_TYPES = _FLOAT_TYPES | {name: getattr(torch, name) for name in ("uint8", "int64", "float8_e4m3fn")}
_CHECKED_VALUES = 2**18
_OTHER_MODEL = "Pass the model that was compiled."


@dataclass(frozen=True)
class Plan:
    """How to make a quantized model from a float one.

    Attributes:
        inputs: The quantizer for the first argument of each module, by its path.
        rows: By a parameter's name, the factor that its output channels absorb.
        columns: By a weight's name, the factor that its input channels are divided by.
        dtype: The type that an FP32 model's float remainder becomes, if any.
    """

    packed: dict[Weight, PackedWeight] = field(default_factory=dict)
    inputs: dict[str, InputQuantizer] = field(default_factory=dict)
    rows: dict[str, Tensor] = field(default_factory=dict)
    columns: dict[str, Tensor] = field(default_factory=dict)
    dtype: torch.dtype | None = None

    def with_groups(self, groups: Iterable[Rounded]) -> Plan:
        plan = Plan({**self.packed}, {**self.inputs}, self.rows, {**self.columns}, self.dtype)
        for rounded in groups:
            plan.packed.update(rounded.packed)
            plan.inputs.update(rounded.inputs)
            plan.columns.update(rounded.columns)
        return plan

    def apply(self, model: nn.Module, weights: Iterable[Weight] = ()) -> nn.Module:
        """Return the quantized copy. `weights` must have those that stay float and have a factor."""
        quantized = with_packed_weights(model, {w: _another(one, w) for w, one in self.packed.items()})
        device = device_of(model)
        for path, quantizer in self.inputs.items():
            # One each, so that `verify` finds them under their own paths.
            module, quantizer = quantized.get_submodule(path), copy.deepcopy(quantizer)
            attach_input_quantizer(module, quantizer.to(_device_within(module, device)).eval())
        if self.dtype is not None:
            narrow(quantized, self.dtype)
        transposed = {weight.name for weight in weights if weight.transposed}
        # The packed weights have their factors already, and are no parameters.
        for path, parameter in quantized.named_parameters():
            name = clean_path(path)
            if name in self.rows:
                parameter.data = scaled(parameter, self.rows[name])
            if name in self.columns:
                parameter.data = scaled(parameter, 1 / self.columns[name], 0 if name in transposed else 1)
        return quantized


def _another(packed: PackedWeight, weight: Weight) -> PackedWeight:
    """Return a module with the same tensors, which a trial model can move and cast as its own."""
    parts = packed.payload, packed.scale, packed.global_scale, packed.offset
    parameter = weight.parameter
    return type(packed)(*parts, packed.shape, packed.format, parameter.dtype).to(parameter.device)


def _device_within(module: nn.Module, default: torch.device) -> torch.device:
    return next((buffer.device for buffer in module.buffers()), default)


def finish(model: nn.Module, weights: list[Weight], plan: Plan, recipe: str) -> nn.Module:
    """Return the quantized copy, with a note of what its modules don't show."""
    quantized = plan.apply(model, weights)
    # Plain data, since pickles hold it too.
    vars(quantized)[_ATTRIBUTE] = {
        "format": recipe,
        "narrowed": plan.dtype and _name_of(plan.dtype),
        "checksums": {w.name: [_checksum(w, dtype) for dtype in _FLOAT_TYPES.values()] for w in plan.packed},
        "factors": {
            f"{side}/{name}": factor.cpu().numpy()
            for side, factors in (("rows", plan.rows), ("columns", plan.columns))
            for name, factor in factors.items()
        },
    }
    for weight in weights:
        for path in weight.layers:
            # A quantizer applies its own factor, after the layer has got its usual input.
            is_loose = getattr(plan.inputs.get(path), "pre_scale", None) is not None
            factors = None if is_loose else plan.columns.get(weight.name), plan.rows.get(weight.name)
            if any(factor is not None for factor in factors):
                arrays = tuple(None if factor is None else factor.cpu().numpy() for factor in factors)
                vars(quantized.get_submodule(path))[CHANNEL_FACTORS] = arrays
    return quantized


def attachments_of(model: Any) -> dict[str, bytes]:
    """Return the record of a model that `quantize` made, and nothing for any other."""
    if not isinstance(model, nn.Module) or (known := vars(unwrap(model)).get(_ATTRIBUTE)) is None:
        return {}
    tensors = {name: torch.from_numpy(factor) for name, factor in known["factors"].items()}
    entries: dict[str, dict[str, Any]] = {"weights": {}, "inputs": {}}
    for path, module in unwrap(model).named_modules(remove_duplicate=False):
        name = clean_path(path).removesuffix(PACKED_SUFFIX)
        if isinstance(module, PackedWeight) and name in known["checksums"]:
            kind, more = "weights", {"checksums": known["checksums"][name]}
        elif isinstance(module, InputQuantizer):
            kind, name, more = "inputs", path.rpartition(".")[0], {}
        else:
            continue
        entry, parts = state.describe(module)
        entries[kind][name] = entry | more
        tensors |= {f"{kind}/{name}/{part}": tensor for part, tensor in parts.items()}
    listed = {name: [_name_of(tensor.dtype), list(tensor.shape)] for name, tensor in tensors.items()}
    record = {"format": known["format"], "version": _VERSION, "narrowed": known["narrowed"], **entries}
    return {
        QUANTIZATION: json.dumps({**record, "tensors": listed}).encode(),
        TENSORS: b"".join(as_bytes(tensor).numpy().data for tensor in tensors.values()),
    }


def quantize_as(artifact: Artifact, model: Any) -> Any:
    """Quantize a float model as the artifact's record says. Any other model is returned unchanged."""
    if QUANTIZATION not in artifact.attachments or detect(model) or hasattr(model, _ATTRIBUTE):
        return model
    try:
        record = json.loads(artifact.attachments[QUANTIZATION])
        if "version" not in record:
            return legacy.quantize_again(record, model, artifact.file_name)
        if record["version"] != _VERSION:
            raise ValueError(record["version"])
        if TENSORS not in artifact.attachments:
            raise TrtQuantError(
                "it was saved without its network",
                where=artifact.file_name,
                remedy="Save it with simulator=True.",
            )
        with isolated():
            weights = find_weights(model)
            tensors = _read_tensors(record["tensors"], artifact.attachments[TENSORS])
            return _read_plan(record, tensors, unwrap(model), weights, artifact.file_name).apply(
                model, weights
            )
    except (ValueError, TypeError, LookupError) as error:
        raise artifact.damaged(QUANTIZATION) from error


def _read_tensors(listed: dict[str, Any], content: bytes) -> dict[str, Tensor]:
    tensors, start = {}, 0
    for name, (type_name, shape) in listed.items():
        dtype = _STORED_TYPES[type_name]
        end = start + math.prod(shape) * dtype.itemsize
        if not start < end <= len(content):
            raise ValueError(f"{name} is cut short")
        tensors[name] = torch.frombuffer(bytearray(content[start:end]), dtype=dtype).reshape(shape)
        start = end
    return tensors


def _read_plan(
    record: dict[str, Any],
    tensors: dict[str, Tensor],
    model: nn.Module,
    weights: list[Weight],
    file: str | None,
) -> Plan:
    def within(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): one for name, one in tensors.items() if name.startswith(prefix)}

    narrowed = record["narrowed"] and _FLOAT_TYPES[record["narrowed"]]
    plan = Plan(rows=within("rows/"), columns=within("columns/"), dtype=narrowed)
    by_name, modules = (
        {weight.name: weight for weight in weights},
        dict(model.named_modules(remove_duplicate=False)),
    )
    for name, entry in record["weights"].items():
        weight = by_name.get(name)
        if weight is None or list(weight.packed_shape) != entry["shape"]:
            raise TrtQuantError(
                f"the model has no weight {name!r} of shape {entry['shape']}", where=file, remedy=_OTHER_MODEL
            )
        packed = state.weight_from(entry, within(f"weights/{name}/").__getitem__, weight.parameter.dtype)
        if _checksum(weight, weight.parameter.dtype) not in entry["checksums"]:
            packed = _on_the_same_grid(weight, packed, plan)
        plan.packed[weight] = rtn.for_module(weight, packed)
    for path, entry in record["inputs"].items():
        if path not in modules:
            raise TrtQuantError(f"the model has no module {path!r}", where=file, remedy=_OTHER_MODEL)
        plan.inputs[path] = state.quantizer_from(entry, within(f"inputs/{path}/").__getitem__)
    return plan


def _on_the_same_grid(weight: Weight, recorded: PackedWeight, plan: Plan) -> PackedWeight:
    """Round a weight that is not the one compiled, so that the comparison shows how it differs."""
    values = weight.matrix(torch.device("cpu")) if weight.kind == "matrix" else weight.parameter.float().cpu()
    if weight.name in plan.rows:
        values = scaled(values, plan.rows[weight.name])
    scale = recorded.scale.flatten(0, 1) if weight.is_stack else recorded.scale
    grid = Grid(recorded.format, scale, recorded.global_scale)
    return grid.pack(grid.nearest(values / plan.columns.get(weight.name, 1)), recorded.dtype)


def _checksum(weight: Weight, dtype: torch.dtype) -> int:
    """Return a checksum of evenly spread values, as they are once the model is loaded in this type."""
    values = weight.parameter.detach().flatten()
    return zlib.crc32(as_bytes(values[:: len(values) // _CHECKED_VALUES | 1].to(dtype)).numpy().data)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
