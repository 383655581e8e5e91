"""Gives linear layers a LoRA branch whose weights become inputs of the engine."""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from trt_quant.checkpoints.lora_config import unplain_settings
from trt_quant.checkpoints.names import former_names, library_of
from trt_quant.detection.borrowing import unwrap
from trt_quant.errors import TrtQuantError
from trt_quant.formats.smoothing import smoothing_scales_of
from trt_quant.ir.graph import clean_path, module_path
from trt_quant.saving.lora import Slot

STACK_PREFIX = "swappable_lora_"
"""A buffer of the model with a name like this is an input of the graph."""

_MERGE = "Compile without lora_rank, which builds the adapter in."
# PEFT's classes for LoRA that differs only in training. Plain LoRA has none.
_PLAIN_VARIANTS = ("NoneType", "MiCALinear", "VeloraLinear", "MontecloraLinear")
# PEFT's own modules, which the branch stands in for, and ours and other libraries' quantizers.
_INSIDE_A_LAYER = re.compile(r"(^|\.)(base_layer|lora_\w+|\w+_packed|\w+_quantizers?)(\.|$)")


class SwappableLora(nn.Module):
    """One layer's branch. `weights` returns its ``down`` and ``up``.

    An adapter is for the float model, so the branch undoes the smoothing scales that `quantize` applied to
    the layer's input channels, and applies those of its output channels.
    """

    before: Tensor | None
    after: Tensor | None

    def __init__(self, weights: Callable[[], tuple[Tensor, Tensor]], layer: nn.Module) -> None:
        super().__init__()
        self.weights, dtype = weights, _shape_of(layer)[2]
        inputs, outputs = smoothing_scales_of(layer)
        self.register_buffer("before", None if inputs is None else (1 / inputs).to(dtype))
        self.register_buffer("after", None if outputs is None else outputs.to(dtype))

    def forward(self, values: Tensor) -> Tensor:
        down, up = self.weights()
        values = values.to(down.dtype)
        result = F.linear(F.linear(values if self.before is None else values * self.before, down), up)
        return result if self.after is None else result * self.after


class LoraBranches:
    """The layers that get a branch.

    Attributes:
        stacks: Zeros in the shape of each of the engine's extra inputs.
        adapter: A PEFT model's active adapters, as one.
        slots: After export, those of the layers that ran.
    """

    def __init__(self, model: Any, rank: int, targets: Sequence[str] | None) -> None:
        if not isinstance(model, nn.Module):
            raise TrtQuantError(
                "lora_rank needs the model's modules", remedy="Pass the module, not a program."
            )
        self._model = unwrap(model)
        _refuse_other_trained_weights(self._model)
        self._layers = _choose_layers(unwrap(model), targets)
        self.adapter = {
            _base_path(path): found
            for path, layer in self._layers.items()
            if (found := _own_adapter(path, layer))
        }
        if (needed := max((len(down) for down, _ in self.adapter.values()), default=0)) > rank:
            raise TrtQuantError(
                f"its own adapter has rank {needed}",
                where=type(model).__name__,
                remedy=f"Raise lora_rank from {rank}.",
            )
        alike: dict[tuple[int, int, torch.dtype], list[str]] = defaultdict(list)
        for path, layer in self._layers.items():
            alike[_shape_of(layer)].append(path)
        self.stacks: dict[str, Tensor] = {}
        self.slots: dict[str, Slot] = {}
        self._planned: dict[str, Slot] = {}
        for number, ((inputs, outputs, dtype), paths) in enumerate(alike.items()):
            down, up = f"{STACK_PREFIX}down_{number}", f"{STACK_PREFIX}up_{number}"
            self.stacks[down] = torch.zeros(len(paths), rank, inputs, dtype=dtype)
            self.stacks[up] = torch.zeros(len(paths), outputs, rank, dtype=dtype)
            self._planned |= {path: Slot(down, up, position) for position, path in enumerate(paths)}

    def attach(self, model: nn.Module) -> None:
        """Add the branches to a borrowed model, instead of PEFT's own."""
        device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)
        for name, stack in self.stacks.items():
            model.register_buffer(name, stack.to(device))
        for path, layer in self._layers.items():
            branch = SwappableLora(functools.partial(self._weights, model, path), layer)
            layer.add_module("swappable_lora", branch.to(device))
            if _is_peft_layer(layer):
                vars(layer)["forward"] = functools.partial(_call_base, layer)
            _add_branch(layer)

    def other_names(self, program: ExportedProgram) -> dict[str, str | None]:
        """Return the slots' paths by their former names, and None by the names of modules that never run."""
        modules = {clean_path(path): one for path, one in self._model.named_modules(remove_duplicate=False)}
        reached = {owner for path in _paths_in(program) for owner in _and_owners(path)} | {""}
        # A shared module runs under one of its paths.
        running = {modules[path] for path in reached if path in modules}
        modules = {_base_path(path): one for path, one in modules.items()}
        absent = [
            path
            for path, one in modules.items()
            if one not in running and not _INSIDE_A_LAYER.search(path) and [*one.parameters(), *one.buffers()]
        ]
        modules[""] = _base_model(self._model)
        names: dict[str, str | None] = dict.fromkeys(absent)
        for prefix, part in _outermost_transformers(modules).items():
            inner = [path.removeprefix(prefix) for path in (*self.slots, *absent) if path.startswith(prefix)]
            for former, path in former_names(part, inner).items():
                # A present name keeps its meaning.
                if prefix + former not in modules:
                    names[prefix + former] = prefix + path if prefix + path in self.slots else None
        return names

    def _weights(self, model: nn.Module, path: str) -> tuple[Tensor, Tensor]:
        slot = self.slots[_base_path(path)] = self._planned[path]
        return getattr(model, slot.down)[slot.position], getattr(model, slot.up)[slot.position]


def _base_model(model: Any) -> nn.Module:
    """Return the model inside PEFT's wrapper or a language model's step."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _paths_in(program: ExportedProgram) -> Iterator[str]:
    """Yield the paths of the modules that the program calls, and of the tensors that it reads."""
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    yield from (clean_path(spec.target) for node, spec in inputs if node.users and spec.target)
    for graph in (one.graph for one in program.graph_module.modules() if isinstance(one, fx.GraphModule)):
        yield from map(module_path, graph.nodes)


def _and_owners(path: str) -> Iterator[str]:
    return itertools.accumulate(path.split("."), "{}.{}".format)


def _outermost_transformers(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Return the models of transformers that lie within no other, by the prefixes of their layers' paths."""
    found: dict[str, nn.Module] = {}
    for path, module in modules.items():
        if not path.startswith(tuple(found)) and library_of(module) == "transformers":
            found[path and f"{path}."] = module
    return found


def _refuse_other_trained_weights(model: nn.Module) -> None:
    """Whatever else an adapter trains or changes would be built in, and stay under every later adapter."""
    tuned: list[Any] = [one for one in model.modules() if "base_layer" in one._modules]
    active = {
        name for one in tuned for name in getattr(one, "active_adapters", ()) if not one.disable_adapters
    }
    for path, module in (*model.named_modules(), ("", _base_model(model))):
        if any(module._modules.get(name) for name in ("modules_to_save", "token_adapter")):
            cause = "its adapter replaces this module's weights, so it can't be swapped"
            raise TrtQuantError(
                cause, where=_base_path(clean_path(path)) or type(model).__name__, remedy=_MERGE
            )
        # PEFT's wrapper has the second name, for an adapter that adds to the prompt.
        configs = vars(module).get("peft_config") or vars(module).get("_peft_config") or {}
        for name, config in configs.items():
            if getattr(config, "bias", "none") != "none":
                cause = f"its adapter {name!r} trains the model's biases, so it can't be swapped"
                raise TrtQuantError(cause, where=type(module).__name__, remedy=_MERGE)
            for key, cause in unplain_settings(
                config.to_dict(), is_active=name in active or config.is_prompt_learning
            ):
                cause = f"in its adapter {name!r}, {key} {cause}"
                raise TrtQuantError(cause, where=type(module).__name__, remedy=_MERGE)


def _call_base(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    return layer.base_layer(*args, **kwargs)


def _add_branch(layer: Any) -> None:
    """The branch reads the layer's input before any quantizer does, as PEFT's does."""
    inputs: list[Tensor] = []

    def remember(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs.append(args[0] if args else next(iter(kwargs.values())))

    layer.register_forward_pre_hook(remember, prepend=True, with_kwargs=True)
    layer.register_forward_hook(
        lambda _, __, result: result + layer.swappable_lora(inputs.pop()).to(result.dtype)
    )


def _choose_layers(model: nn.Module, targets: Sequence[str] | None) -> dict[str, Any]:
    """Return PEFT's layers and those that `targets` names. With neither, all linear layers but the head."""
    modules = {clean_path(path): module for path, module in model.named_modules()}
    own = {path: module for path, module in modules.items() if _is_peft_layer(module)}
    inside = {part for layer in own.values() for part in layer.modules()}
    plain = {path: module for path, module in modules.items() if _is_linear(module) and module not in inside}

    def is_named(path: str, target: str) -> bool:
        return path == target or path.endswith(f".{target}")

    for target in targets or ():
        if not any(is_named(path, target) for path in (*own, *plain)):
            raise TrtQuantError(
                f"lora_modules names {target!r}, which is no linear layer",
                where=type(model).__name__,
                remedy="Give the ends of paths, such as q_proj.",
            )
    if targets:
        return own | {
            path: layer for path, layer in plain.items() if any(is_named(path, one) for one in targets)
        }
    if not (layers := own or {path: layer for path, layer in plain.items() if not is_named(path, "lm_head")}):
        raise TrtQuantError(
            "it has no linear layer for an adapter", where=type(model).__name__, remedy="Leave lora_rank out."
        )
    return layers


def _is_peft_layer(module: nn.Module) -> bool:
    return {"base_layer", "lora_A", "lora_B"} <= module._modules.keys()


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or (
        hasattr(module, "nf") and hasattr(module, "nx")
    )  # GPT-2's Conv1D.


def _shape_of(layer: Any) -> tuple[int, int, torch.dtype]:
    layer = layer.base_layer if _is_peft_layer(layer) else layer
    sizes = (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else (layer.nx, layer.nf)
    weight = layer._modules.get("weight_packed") or layer.weight
    # ModelOpt's compressed weights are bytes, and keep their dtype in metadata.
    return *sizes, getattr(weight, "metadata", {}).get("dtype", weight.dtype)


def _base_path(path: str) -> str:
    return path.removeprefix("base_model.model.")


def _own_adapter(path: str, layer: Any) -> tuple[Tensor, Tensor] | None:
    """Return a PEFT layer's active adapters, joined along the rank, with their scales in ``up``."""
    if not _is_peft_layer(layer):
        return None
    active = (
        [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.lora_A]
    )
    obstacles = {
        "it adapts no linear layer": not _is_linear(layer.base_layer),
        "its adapter is merged into the weight": layer.merged,
        "its adapter is DoRA or another variant, or has a bias": any(
            not type(layer.lora_variant.get(name)).__name__.startswith(_PLAIN_VARIANTS)
            or layer.lora_B[name].bias is not None
            for name in active
        ),
        "ModelOpt rounds its adapter together with its weight": "weight_quantizer" in layer._modules
        and not hasattr(layer.base_layer.weight, "metadata"),
    }
    for cause in filter(obstacles.get, obstacles):
        raise TrtQuantError(f"{cause}, so it can't be swapped", where=path, remedy=_MERGE)
    if not active:
        return None
    down = torch.cat([layer.lora_A[name].weight.float() for name in active])
    up = torch.cat([layer.lora_B[name].weight.float() * layer.scaling[name] for name in active], 1)
    return down.detach().cpu(), up.detach().cpu()
