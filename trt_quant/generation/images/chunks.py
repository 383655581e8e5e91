"""Cuts a prompt into the chunks of its prefill, keeping together the tokens that attend to each other."""

from __future__ import annotations

import torch
from torch import Tensor

from trt_quant.errors import TrtQuantError


def chunk_edges(width: int, chunk: int, sees_ahead: Tensor | None) -> list[int] | None:
    """Return where the chunks start and the last one ends; None if the rows need different places.

    `sees_ahead` is as the step takes it, for rows that start at their first token.
    """
    if sees_ahead is None:
        return [*range(0, width, chunk), width]
    places = torch.arange(width)
    reach = (places + sees_ahead.cpu().amax((0, 2))).cummax(0).values
    possible, edges = places[reach == places] + 1, [0]
    while edges[-1] < width:
        fitting = possible[(possible > edges[-1]) & (possible <= edges[-1] + chunk)]
        if not len(fitting) and len(sees_ahead) > 1:
            return None
        if not len(fitting):
            raise TrtQuantError(
                f"more tokens attend to each other than the {chunk} that a step takes",
                remedy="Put some text between the images.",
            )
        edges.append(int(fitting[-1]))
    return edges
