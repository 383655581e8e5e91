"""Finds the routers of mixtures of experts. A little noise there sends a token to other experts."""

from __future__ import annotations

import re

from torch import nn

_ROUTER = re.compile(r"rout(er|ing)", re.IGNORECASE)
# Only beside experts: a gated MLP has a gate too.
_GATE = re.compile(r"(\w+_)?gat(e|ing)(_(net|network|layer|linear))?|w_?g", re.IGNORECASE)
_LISTS = (nn.ModuleList, nn.ModuleDict)


def find_routers(model: nn.Module) -> set[nn.Module]:
    """Return the routers and their parts: by their names, or by their one output for each expert beside."""
    found: set[nn.Module] = set()
    for module in (module for module in model.modules() if not isinstance(module, nn.ModuleList)):
        names_experts = any("expert" in name.lower() for name in (*module._modules, *module._parameters))
        for name, child in module.named_children():
            is_named = _ROUTER.search(name) or (names_experts and _GATE.fullmatch(name))
            # A list of routers, one for each layer, looks like a list of experts.
            parts = child.children() if isinstance(child, _LISTS) else [child]
            if (is_named and not any(map(_holds_experts, parts))) or _scores_experts(child, module):
                found.update(child.modules())
    return found


def _holds_experts(module: nn.Module) -> bool:
    return any("experts" in path for path, _ in module.named_modules()) or any(_expert_counts(module, 2))


def _scores_experts(module: nn.Module, parent: nn.Module) -> bool:
    outputs = [part.out_features for part in module.modules() if isinstance(part, nn.Linear)]
    if not outputs or _holds_experts(module) or 2 * _size(module) > _size(parent):
        return False
    return outputs[-1] in _expert_counts(parent, 2)


def _expert_counts(module: nn.Module, depth: int) -> set[int]:
    """Return the lengths of the lists of like modules, and of the stacks of matrices, down to a depth."""
    if isinstance(module, _LISTS) and len(set(map(type, module.children()))) == 1:
        return {len(module)} if len(module) > 1 and _size(module) else set()
    if isinstance(module, nn.ModuleList | nn.modules.conv._ConvNd):
        return set()
    own = (one for one in module.parameters(recurse=False) if not nn.parameter.is_lazy(one))
    counts = {len(one) for one in own if one.dim() == 3 and min(one.shape) > 1}
    return counts.union(*(_expert_counts(child, depth - 1) for child in module.children() if depth))


def _size(module: nn.Module) -> int:
    return sum(one.numel() for one in module.parameters() if not nn.parameter.is_lazy(one))
