"""Computes a mixture of experts with `EXPERT_LINEAR`. In transformers' code, shapes depend on data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trt_quant.detection.experts.packed import INPUTS_SUFFIX, ExpertWeights
from trt_quant.formats.attach import PACKED_SUFFIX
from trt_quant.ir.custom_ops import EXPERT_LINEAR

# transformers' decorator ``use_experts_implementation`` sets these.
_DESCRIPTION = ("has_gate", "has_bias", "is_transposed", "_apply_gate")


def is_experts(module: nn.Module) -> bool:
    """Whether it is a module of transformers that holds all experts' weights in stacks."""
    return all(hasattr(module, name) for name in _DESCRIPTION)


def projections_of(experts: Any) -> tuple[str, str]:
    """Return the names of the two stacks."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def route_always(experts: nn.Module) -> None:
    """Replace the module's forward pass for good, since its own would skip our input quantizers."""
    vars(experts)["forward"] = functools.partial(_routed, experts)


def route_while_exporting(model: nn.Module) -> None:
    """Change a borrowed model's experts for export only, so that `verify` still runs their own code."""

    def forward(experts: nn.Module, own: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_exporting():
            return _routed(experts, *args, **kwargs)
        return own(*args, **kwargs)

    for experts in filter(is_experts, model.modules()):
        vars(experts)["forward"] = functools.partial(forward, experts, experts.forward)


def _routed(experts: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    # Architectures name the last two arguments differently, but only the choices are integers.
    named = sorted(kwargs.items(), key=lambda item: (item[0] != "hidden_states", item[1].is_floating_point()))
    tokens, chosen, shares = *args, *(value for _, value in named)
    for other in (chosen, shares):
        torch._check(other.shape[0] == tokens.shape[0])
    first, second = projections_of(experts)
    hidden = _project(experts, first, tokens.unsqueeze(1), chosen)
    rows = hidden.flatten(0, 1)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    results = _project(experts, second, rows.unflatten(0, chosen.shape), chosen)
    if getattr(experts, "has_post_expert_norm", False):
        results = experts.post_expert_norm(results)
    return (results * shares.unsqueeze(-1)).sum(1).to(tokens.dtype)


def _project(experts: Any, name: str, rows: Tensor, chosen: Tensor) -> Tensor:
    children = experts._modules
    if name + INPUTS_SUFFIX in children:
        rows = children[name + INPUTS_SUFFIX](rows, chosen)
    elif f"{name}_input_quantizer" in children:
        rows = children[f"{name}_input_quantizer"](rows)
    packed = children.get(name + PACKED_SUFFIX)
    weights = packed.without_factor() if isinstance(packed, ExpertWeights) else _weights(experts, name)
    result = EXPERT_LINEAR(rows.to(weights.dtype), weights, chosen)
    if isinstance(packed, ExpertWeights) and packed.factor is not None:
        result = (result * packed.factor[chosen]).to(result.dtype)
    return result + getattr(experts, f"{name}_bias")[chosen] if experts.has_bias else result


def _weights(experts: Any, name: str) -> Tensor:
    """Return ``[experts, outputs, inputs]``, through ModelOpt's quantizers if the module has them."""
    weights, children = getattr(experts, name), experts._modules
    weights = weights.mT if experts.is_transposed else weights
    if (quantizer := children.get(f"{name}_weight_quantizer")) is not None:
        return quantizer(weights.contiguous())
    if (quantizers := children.get(f"{name}_weight_quantizers")) is not None:
        matrices = [quantizer(weights[index]) for index, quantizer in enumerate(quantizers)]
        return torch.cat(matrices).view(weights.shape)
    return weights
