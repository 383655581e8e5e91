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


def unit_lower_inverse(matrices: Tensor) -> Tensor:
    """Return the inverses of ``I + tril(matrices, -1)``, by doubling the size of inverted diagonal blocks.

    ``[[A, 0], [C, B]]`` has the inverse ``[[A', 0], [-B' C A', B']]``. A series of powers takes as many
    matmuls, but its terms grow to 1e17 when a text repeats a token.
    """
    size = matrices.shape[-1]
    index = torch.arange(size, device=matrices.device)

    def corners(block: int) -> Tensor:
        rows, columns = index[:, None] // block, index // block
        return matrices * ((rows % 2 == 1) & (rows == columns + 1)).float()

    inverse = (index[:, None] == index).float() - corners(1)
    for level in range(1, (size - 1).bit_length()):
        inverse = inverse - inverse @ corners(2**level) @ inverse
    return inverse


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

    def scores(rows: Tensor) -> Tensor:
        if decay.shape[-1] == 1:
            return (rows @ key.mT) * between.squeeze(-1)
        return (rows.unsqueeze(4) * key.unsqueeze(3) * between).sum(-1)

    last = total[:, :, :, -1:]
    written, kept, starts = key * (last - total).exp(), last.exp(), [state]
    if beta is None:
        added = value.mT @ written
        for at in range(count):
            starts.append(starts[-1] * kept[:, :, at] + added[:, :, at])
    else:
        beta = chunked(beta)
        inverse = unit_lower_inverse(scores(key) * beta) * beta.mT
        value, read, corrected = inverse @ value, inverse @ (key * total.exp()), []
        for at in range(count):
            corrected.append(value[:, :, at] - read[:, :, at] @ starts[-1].mT)
            starts.append(starts[-1] * kept[:, :, at] + corrected[-1].mT @ written[:, :, at])
        value = torch.stack(corrected, 2)
    result = (query * total.exp()) @ torch.stack(starts[:-1], 2).mT + scores(query) @ value
    return result.flatten(2, 3).narrow(2, 0, tokens).transpose(1, 2).contiguous(), starts[-1].contiguous()


@torch.library.custom_op("trt_quant::recurrence", in_chunks, mutates_args=()).register_fake
def _(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Any, state: Tensor, most: int) -> Any:
    return value.new_empty(value.shape), state.new_empty(state.shape)


RECURRENCE = torch.ops.trt_quant.recurrence.default
