"""The linear recurrence of gated delta networks and Mamba-2, as matmuls over chunks of tokens.

It is one operator in an export, so that its many calls are traced once for all layers.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


def _solve(lower: Tensor, right: Tensor) -> Tensor:
    """Solve ``(I + tril(lower, -1)) @ x = right``.

    Each round of this elimination takes one matmul, and doubles the diagonal blocks that are the identity.
    A series of powers is as short, but its terms grow to 1e17 when a text repeats a token.
    """
    size = lower.shape[-1]
    index = torch.arange(size, device=lower.device)
    identity, is_below = (index[:, None] == index).float(), index[:, None] > index
    system = torch.cat([lower * is_below.float() + identity, right], -1)
    for level in range((size - 1).bit_length()):
        blocks = index // 2 ** (level + 1)
        system = (identity - system[..., :size] * ((blocks[:, None] == blocks) & is_below).float()) @ system
    return system[..., size:]


def in_chunks(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor, most: int
) -> tuple[Tensor, Tensor]:
    """For each token: ``state = state * exp(decay) + outer(value, key)``, with the result ``state @ query``.

    With `beta`, the delta rule first takes ``beta * (value - state * exp(decay) @ key)`` for the value.
    Tokens' tensors are ``[batch, tokens, heads, size]``, and `state` is ``[batch, heads, values, keys]``.
    `decay` has the size of the keys, or 1. There are at `most` that many tokens.
    """
    tokens = query.shape[1]
    size = min(CHUNK, most)
    count = math.ceil(most / size)
    whole = count * size

    def chunked(one: Tensor) -> Tensor:
        # Tokens of zeros leave the state as it is.
        return F.pad(one.transpose(1, 2), (0, 0, 0, whole)).narrow(2, 0, whole).unflatten(2, (count, size))

    query, key, value, total = chunked(query), chunked(key), chunked(value), chunked(decay).cumsum(3)
    index = torch.arange(size, device=key.device)
    is_past = (index[:, None] >= index)[..., None]
    between = torch.where(is_past, total.unsqueeze(4) - total.unsqueeze(3), -math.inf).exp()

    rows = query if beta is None else torch.cat([query, key], 3)
    if decay.shape[-1] == 1:
        scores = (rows @ key.mT).unflatten(3, (-1, size)) * between.squeeze(-1).unsqueeze(3)
    else:
        scores = (rows.unflatten(3, (-1, size)).unsqueeze(5) * (key.unsqueeze(3) * between).unsqueeze(3)).sum(
            -1
        )
    last = total[:, :, :, -1:]
    query, written, kept, starts = query * total.exp(), key * (last - total).exp(), last.exp(), [state]
    if beta is None:
        added = value.mT @ written
        for at in range(count):
            starts.append(starts[-1] * kept[:, :, at] + added[:, :, at])
        result = scores[:, :, :, 0] @ value
    else:
        # A token writes `value - read @ start`, with the state at its chunk's start. Both parts are linear.
        beta, sizes = chunked(beta), [value.shape[-1], key.shape[-1]]
        parts = _solve(scores[:, :, :, 1] * beta, torch.cat([value, key * total.exp()], -1) * beta)
        both = torch.cat([scores[:, :, :, 0], written.mT], 3) @ parts
        result, seen = both[:, :, :, :size].split(sizes, -1)
        added, taken = both[:, :, :, size:].mT.split(sizes, 3)
        for at in range(count):
            starts.append(starts[-1] * kept[:, :, at] + added[:, :, at] - starts[-1] @ taken[:, :, at])
        query = query - seen
    result = result + query @ torch.stack(starts[:-1], 2).mT
    return result.flatten(2, 3).narrow(2, 0, tokens).transpose(1, 2).contiguous(), starts[-1].contiguous()


@torch.library.custom_op("trt_quant::recurrence", in_chunks, mutates_args=()).register_fake
def _(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Any, state: Tensor, most: int) -> Any:
    return value.new_empty(value.shape), state.new_empty(state.shape)


RECURRENCE = torch.ops.trt_quant.recurrence.default
