"""Random models of blocks, wired in the ways that make a norm's or a layer's result matter elsewhere."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

WIDTH = 64

_BLOCKS = st.fixed_dictionaries(
    {
        "norm": st.sampled_from(["LayerNorm", "RMSNorm"]),
        "place": st.sampled_from(["pre", "post", "skip after"]),
        "activation": st.sampled_from(["relu", "gelu", "gated"]),
        "shares": st.sampled_from([None, "norm", "up", "weight"]),
        "side": st.sampled_from([None, "hook", "attribute", "list", "tied read", "on request"]),
    }
)
STRUCTURES = st.lists(_BLOCKS, min_size=1, max_size=3)


class Block(nn.Module):
    def __init__(self, earlier, norm, place, activation, shares, side):
        super().__init__()
        self.place, self.activation, self.side = place, activation, side
        self.norm = getattr(nn, norm)(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate = nn.Linear(WIDTH, WIDTH) if activation == "gated" else None
        # Trained models have a few large channels, which is what makes smoothing worth while.
        self.norm.weight.data[::16] += 6
        self.up.weight.data[3::16] *= 6
        if earlier and shares == "weight":
            self.up.weight = earlier.up.weight
        elif earlier and shares:
            setattr(self, shares, getattr(earlier, shares))

    def mlp(self, x):
        hidden = self.up(x)
        return self.down(
            hidden * self.gate(x).sigmoid() if self.gate else getattr(F, self.activation)(hidden)
        )

    def forward(self, x, sides, everything):
        normed = self.norm(x + self.mlp(x) if self.place == "post" else x)
        if self.side == "attribute":
            self.kept = normed
        if self.side == "list" or (self.side == "on request" and everything):
            sides.append(normed)
        return normed if self.place == "post" else (x if self.place == "pre" else normed) + self.mlp(normed)


class Structure(nn.Module):
    """Returns its last block's result, and the side outputs. `everything` takes more branches."""

    def __init__(self, blocks):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList()
        for block in blocks:
            self.blocks.append(Block(self.blocks[-1] if self.blocks else None, **block))
            if block["side"] == "hook":
                self.blocks[-1].norm.register_forward_hook(self.tap)
        self.eval().requires_grad_(False)

    def tap(self, module, args, output):
        self.sides.append(output)

    def forward(self, x, everything=False):
        self.sides = []
        for block in self.blocks:
            x = block(x, self.sides, everything)
        for block in self.blocks:
            if block.side == "attribute":
                self.sides.append(block.kept)
            elif block.side == "tied read":
                self.sides.append(x @ block.up.weight)
        return x, self.sides
