"""Finds the small layers that steer a recurrence. Their error would add up in its state, token by token."""

from __future__ import annotations

from torch import nn

# Gates, time steps and convolutions are a few percent of a mixer at most, and a projection is an eighth.
_LARGEST_SHARE = 1 / 16


def find_recurrent_gates(model: nn.Module) -> set[nn.Module]:
    """Return the small layers of each mixer: a module with a convolution, and a decay named ``A_log``."""
    found = set()
    for mixer in model.modules():
        children = list(mixer.children())
        has_decay = any("A_log" in part._parameters for part in (mixer, *children))
        if has_decay and any(isinstance(child, nn.Conv1d) for child in children):
            most = _LARGEST_SHARE * sum(one.numel() for one in mixer.parameters())
            found |= {
                part for part in mixer.modules() if sum(p.numel() for p in part.parameters(False)) <= most
            }
    return found
