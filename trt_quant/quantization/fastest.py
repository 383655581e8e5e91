"""The recipe "auto": proposes mixtures of formats, and keeps the one whose engine is the fastest."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from trt_quant.quantization.schemes import FLOAT, Scheme
from trt_quant.quantization.search import Choice, Search
from trt_quant.quantization.solver import QuantizedGroup
from trt_quant.quantization.timing import Timer
from trt_quant.targets.cost import LAUNCH_MS

# A smaller share of the float engine's work is worth no noise.
_LEAST_GAIN = 0.01


def fastest_choice(search: Search, candidates: Sequence[Sequence[QuantizedGroup]], timer: Timer) -> Choice:
    """Return the fastest choice within the budget, among the search's, each scheme throughout, and float.

    Each scheme's engine gives the search its costs. They don't quite add up in a mixture, since neighbours
    share kernels, so the mixture is built too.
    """
    schemes = dict.fromkeys(one.scheme for group in candidates for one in group if not one.is_float)
    in_float, *uniform = (_throughout(candidates, scheme) for scheme in (FLOAT, *schemes))
    costs: dict[QuantizedGroup, float] = {}
    # Float is last, so that a group that stays float has its time among float neighbours.
    for choice in (*uniform, in_float):
        search.progress.detail("building trial engines")
        costs |= timer.time(choice).of_group
    # A table has no matmul, and keeps the cost that it has.
    timed = {one: costs[one] for group in candidates if set(group) <= costs.keys() for one in group}
    mixture = dataclasses.replace(search, cost=lambda one: timed.get(one, search.cost(one))).run(candidates)
    plain = timer.time(in_float)
    limit = plain.ms - _LEAST_GAIN * (plain.ms - plain.launches * LAUNCH_MS)
    for choice in sorted((mixture, *uniform), key=lambda choice: timer.time(choice).ms):
        if timer.time(choice).ms < limit and (choice is mixture or search.meets_budget(choice)):
            return choice
    return in_float


def _throughout(candidates: Sequence[Sequence[QuantizedGroup]], scheme: Scheme) -> Choice:
    """Return the choice with the scheme in each group that can have it, and float in the others."""
    return [min(group, key=lambda one: (one.scheme != scheme, not one.is_float)) for group in candidates]
