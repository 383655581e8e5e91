"""Finds the routers of mixtures of experts. A little noise there sends a token to other experts."""

from __future__ import annotations

import re

from torch import nn

_ROUTER = re.compile(r"rout(er|ing)", re.IGNORECASE)
_GATE = re.compile(r"(\w+_)?gat(es?|ing)(_(net|network|layer|linear))?|w_?g", re.IGNORECASE)
# These run one after another.
_STAGES = ("blocks", "layers", "layer", "stages", "h")
_LISTS = (nn.ModuleList, nn.ModuleDict)


def find_routers(model: nn.Module) -> set[nn.Module]:
    """Return the routers and their parts: by their names, or by their one output for each expert beside."""
    found: set[nn.Module] = set()
    for parent in (module for module in model.modules() if not isinstance(module, nn.ModuleList)):
        counts, size = _expert_counts(parent), _size(parent)
        for name, child in parent.named_children():
            # A list of routers, one for each layer or task, looks like a list of experts.
            parts = list(child.children()) if isinstance(child, _LISTS) else [child]
            if "expert" in name.lower() or any(map(_holds_experts, parts)):
                continue
            is_named = _ROUTER.search(name) or (_GATE.fullmatch(name) and _is_routing_gate(child, parent))
            if (is_named or _outputs(child) in counts) and 2 * _size(child) <= size:
                found.update(child.modules())
    return found


def _is_routing_gate(gate: nn.Module, parent: nn.Module) -> bool:
    """A gated MLP has a gate too, which is as wide as the layer that it multiplies."""
    if any("expert" in name.lower() for name in (*parent._modules, *parent._parameters)):
        return True
    widths = [_outputs(other) for other in parent.children() if other is not gate]
    return (
        isinstance(gate, nn.Linear)
        and gate.out_features < gate.in_features
        and gate.out_features not in widths
    )


def _holds_experts(module: nn.Module) -> bool:
    return any("experts" in path for path, _ in module.named_modules()) or bool(_expert_counts(module))


def _outputs(module: nn.Module) -> int | None:
    """Return the width of the module's last layer, or the rows of its table of centroids."""
    names = "out_features", "out_channels", "num_embeddings"
    widths = [vars(part)[name] for part in module.modules() for name in names if name in vars(part)]
    return widths[-1] if widths else None


def _expert_counts(module: nn.Module, depth: int = 2) -> set[int]:
    """Return the numbers of experts in the module's lists, stacks and attributes, down to a depth."""
    if isinstance(module, nn.modules.conv._ConvNd):
        return set()
    own = (one for one in module.parameters(recurse=False) if not nn.parameter.is_lazy(one))
    counts = {len(one) for one in own if one.dim() == 3 and min(one.shape) > 1}
    counts.add(sum(bool(re.fullmatch(r"expert_?\d+", name)) for name in module._modules))
    for name, child in module.named_children():
        is_list = isinstance(child, _LISTS) and len(set(map(type, child.children()))) == 1 and _size(child)
        if ("expert" in name.lower() and isinstance(child, (*_LISTS, nn.Sequential))) or (
            is_list and name not in _STAGES
        ):
            counts.add(len(child._modules))
        elif depth and not isinstance(child, nn.ModuleList):
            counts |= _expert_counts(child, depth - 1)
    return counts - {0, 1}


def _size(module: nn.Module) -> int:
    return sum(one.numel() for one in module.parameters() if not nn.parameter.is_lazy(one))
