"""Finds a model's weights, and makes copies of the model in which they can be replaced."""

from __future__ import annotations

import copy
import dataclasses
import fnmatch
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trt_quant.common.context import EXCLUSIVE
from trt_quant.common.mapped import is_mapped, spilled_copy
from trt_quant.common.quiet import warn
from trt_quant.common.text import did_you_mean
from trt_quant.detection import detect
from trt_quant.detection.borrowing import rescales_its_weights, unwrap
from trt_quant.detection.experts.routed import is_experts, projections_of
from trt_quant.detection.offloading import not_loaded
from trt_quant.errors import TrtQuantError
from trt_quant.formats import PackedWeight, attach_weight
from trt_quant.formats.attach import add_placeholders
from trt_quant.ir.graph import clean_path
from trt_quant.quantization.blocks import find_blocks
from trt_quant.quantization.recurrent import find_recurrent_gates
from trt_quant.quantization.routers import find_routers
from trt_quant.targets import limits

Kind = Literal["matrix", "convolution"]

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


@dataclass(frozen=True, eq=False)
class Weight:
    """One parameter, however many modules share it.

    Attributes:
        name: Its path in the first module that holds it.
        holders: The path of each module that has it, and the parameter's name there.
        transposed: Whether its inputs come first, as in GPT-2's ``Conv1D``.
        layers: The paths of the holders that multiply their first argument by it.
        is_head: Whether it computes the model's logits or other final output.
        is_gate: Whether it chooses among experts, or steers a recurrence.
        is_adapted: Whether PEFT adds an adapter to the parameter itself, which must then stay one.
        is_ignored: Whether the user wants it in float.
    """

    name: str
    parameter: Tensor
    kind: Kind
    transposed: bool
    is_table: bool
    holders: tuple[tuple[str, str], ...]
    layers: tuple[str, ...] = ()
    is_head: bool = False
    groups: int = 1
    is_gate: bool = False
    is_adapted: bool = False
    is_ignored: bool = False

    @property
    def stays_float(self) -> bool:
        return self.is_gate or self.is_adapted or self.is_ignored

    @property
    def path(self) -> str:
        """The path of the first module that holds it."""
        return self.name.rpartition(".")[0]

    @property
    def is_stack(self) -> bool:
        """Whether it stacks the matrices of a mixture of experts."""
        return self.kind == "matrix" and self.parameter.dim() == 3

    @property
    def packed_shape(self) -> tuple[int, ...]:
        """Its shape once it is packed, where a matrix has its inputs last."""
        return tuple(
            (self.parameter.mT if self.transposed and self.kind == "matrix" else self.parameter).shape
        )

    @property
    def inputs(self) -> int:
        """A matrix's number of input channels."""
        return self.packed_shape[-1] if self.is_stack else self.parameter.shape[0 if self.transposed else 1]

    @property
    def is_mapped(self) -> bool:
        return self.parameter.layout == torch.strided and is_mapped(self.parameter)

    def matrix(self, device: torch.device | None = None) -> Tensor:
        """Return a matrix's values in FP32, as ``[outputs, inputs]``. Experts follow one another."""
        values = self.parameter.detach().to(device, torch.float32)
        return (values.mT.contiguous() if self.transposed else values).flatten(0, -2)


def are_mapped(weights: Sequence[Weight]) -> bool:
    """Whether the model lies in files. It may not fit the memory then, so all that grows with it does too."""
    return any(weight.is_mapped for weight in weights)


def find_weights(model: nn.Module) -> list[Weight]:
    """Return the weights of linear layers, embeddings and convolutions, in the model's order."""
    if not isinstance(model, nn.Module):
        raise TrtQuantError(f"the model is a {type(model).__name__}", remedy="Pass a float nn.Module.")
    if sources := detect(model):
        raise TrtQuantError(
            f"the model is quantized already ({', '.join(sources)})",
            remedy="Pass the float model, or leave quantizing out: this one compiles as it is.",
        )
    uses: dict[Tensor, list[tuple[str, nn.Module, str]]] = {}
    for path, module in unwrap(model).named_modules():
        for name, parameter in module._parameters.items():
            # LoRA adapters stay float: they are small, and may be swapped.
            if parameter is not None and not {"lora_A", "lora_B"} & set(path.split(".")):
                uses.setdefault(parameter, []).append((path, module, name))
    weights, head, gates = [], _head_of(unwrap(model)), find_routers(model) | find_recurrent_gates(model)
    adapted = _adapted_parameters(model)
    for tensor, users in uses.items():
        layout = next((found for _, module, name in users if (found := _layout(module, name))), None)
        if layout and tensor.dtype in FLOAT_TYPES and not nn.parameter.is_lazy(tensor) and tensor.numel():
            holders = tuple((path, name) for path, _, name in users)
            name = clean_path(".".join(holders[0])).lstrip(".")
            is_table = any(isinstance(module, nn.Embedding) for _, module, _ in users)
            layers = tuple(path for path, module, name in users if _is_layer(module, name))
            is_head = any(module is head for _, module, _ in users)
            groups = getattr(users[0][1], "groups", 1) if layout[0] == "convolution" else 1
            roles = any(module in gates for _, module, _ in users), tensor in adapted
            weights.append(
                _checked(Weight(name, tensor, *layout, is_table, holders, layers, is_head, groups, *roles))
            )
    if not weights:
        raise TrtQuantError(
            "it has no linear layer, embedding or convolution to quantize",
            where=type(model).__name__,
            remedy="Pass the model itself, in FP32, FP16 or BF16, and not an exported graph.",
        )
    return weights


def with_ignored(weights: Sequence[Weight], patterns: Sequence[str]) -> list[Weight]:
    """Mark the weights within the modules that the patterns name by whole paths, or else by their ends."""
    paths: dict[str, set[Weight]] = defaultdict(set)
    ends: dict[str, set[Weight]] = defaultdict(set)
    for weight in weights:
        for holder in weight.holders:
            parts = clean_path(".".join(holder)).lstrip(".").split(".")
            for start, end in itertools.combinations(range(len(parts) + 1), 2):
                (ends if start else paths)[".".join(parts[start:end])].add(weight)
    ignored: set[Weight] = set()
    for pattern in patterns:
        matching = [paths[name] for name in paths if fnmatch.fnmatchcase(name, pattern)]
        matching = matching or [ends[name] for name in ends if fnmatch.fnmatchcase(name, pattern)]
        if not matching:
            hint = did_you_mean(pattern, paths | ends) or "Give a module's path, with * as a wildcard."
            warn(f"`ignore` has {pattern!r:.80}, which names no module with a weight to quantize. {hint}")
        ignored.update(*matching)
    return [dataclasses.replace(weight, is_ignored=weight in ignored) for weight in weights]


def _adapted_parameters(model: nn.Module) -> set[Tensor]:
    """Return those that a LoRA's ``target_parameters`` name."""
    wrappers: list[Any] = [one for one in model.modules() if "lora_A" in one._modules]
    return {one.get_param() for one in wrappers if "parameter_name" in vars(one)}


def _is_layer(module: nn.Module, name: str) -> bool:
    return name == "weight" and not isinstance(module, nn.Embedding) and _layout(module, name) is not None


def _head_of(model: nn.Module) -> nn.Module | None:
    """Return the output layer that transformers names, or else a last linear layer that follows blocks."""
    if (named := getattr(model, "get_output_embeddings", lambda: None)()) is not None:
        return named
    layers = [(path, module) for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    blocks = tuple(f"{path}." for path in find_blocks(model))
    return layers[-1][1] if layers and blocks and not layers[-1][0].startswith(blocks) else None


def _layout(module: nn.Module, name: str) -> tuple[Kind, bool] | None:
    if isinstance(module, nn.MultiheadAttention) and name in _ATTENTION_WEIGHTS:
        return "matrix", False
    if is_experts(module) and name in projections_of(module):
        return "matrix", bool(module.is_transposed)
    if name != "weight":
        return None
    # An embedding with max_norm writes to its table.
    if isinstance(module, nn.Linear) or (isinstance(module, nn.Embedding) and module.max_norm is None):
        return "matrix", False
    if any(cls.__name__ == "Conv1D" and "transformers" in cls.__module__ for cls in type(module).__mro__):
        return "matrix", True
    if isinstance(module, nn.modules.conv._ConvNd):
        # Groups cost speed, not bytes, so only the width of a group counts here.
        narrow = limits.why_convolution_stays_float(module.weight.shape, "int8")
        return None if narrow else ("convolution", module.transposed)
    return None


def _checked(weight: Weight) -> Weight:
    if weight.parameter.is_meta:
        raise not_loaded(weight.name)
    if not torch.stack(weight.parameter.detach().aminmax()).isfinite().all():
        raise TrtQuantError("it holds NaN or infinity", where=weight.name, remedy="Load sound weights.")
    return weight


def copy_model(model: nn.Module, shared: list[Weight]) -> tuple[nn.Module, dict[Weight, Tensor]]:
    """Copy the model, in eval mode. Also return the copy's parameters for `shared`, which are not cloned.

    The other parameters that lie in files are cloned to files.
    """
    parameters: dict[Weight, Tensor] = {
        w: nn.Parameter(w.parameter.detach(), requires_grad=False) for w in shared
    }
    copies = {id(weight.parameter): own for weight, own in parameters.items()}
    for one in model.parameters():
        if (
            id(one) not in copies
            and type(one) is nn.Parameter
            and one.layout == torch.strided
            and is_mapped(one)
        ):
            copies[id(one)] = nn.Parameter(spilled_copy(one.detach()), one.requires_grad)
    try:
        with EXCLUSIVE:
            duplicate = copy.deepcopy(unwrap(model), copies)
    except Exception as error:
        raise TrtQuantError(
            f"it can't be copied ({type(error).__name__}: {error})",
            where=type(model).__name__,
            remedy="Remove what copy.deepcopy() refuses, such as an open file or a tensor with a gradient.",
        ) from error
    for module in duplicate.modules():
        module.training = False
        if rescales_its_weights(module):
            vars(module)["config"].rescale_every = 0
    return duplicate, parameters


def with_packed_weights(
    model: nn.Module, packed: Mapping[Weight, PackedWeight], shared: Sequence[Weight] = ()
) -> nn.Module:
    duplicate, _ = copy_model(model, [*packed, *shared])
    for weight, replacement in packed.items():
        for path, name in weight.holders:
            attach_weight(duplicate.get_submodule(path), replacement.eval(), name)
    add_placeholders(duplicate)
    return duplicate
