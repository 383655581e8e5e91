"""The mixed-precision search: the cheapest choice of formats that meets an accuracy budget.

`autoquant` counts the cost in bytes, and `quantize` in estimated time. The noise of different layers is
nearly independent, so it is summed to rank the choices. Whether a choice meets the budget is always measured.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from trt_quant.common.progress import Progress
from trt_quant.data.running import score_of
from trt_quant.errors import TrtQuantError
from trt_quant.quality.noise import Baseline, decibels
from trt_quant.quantization.solver import QuantizedGroup

_DEFAULT_SQNR_DB = 30.0
_FRONTIER_POINTS = 4096
# Keeps float last on the frontier, even beside a format that adds no noise.
_TIE_BREAK = 1e-20

Choice = list[QuantizedGroup]
"""One candidate for each group of layers."""


@dataclass(frozen=True)
class Budget:
    min_sqnr_db: float | None
    metric: Callable[[nn.Module], Any] | None
    min_score: float | None

    @classmethod
    def read(cls, min_sqnr_db: Any, metric: Any, min_score: Any) -> Budget:
        """Check the user's arguments. With none of them, the budget is 30 dB."""
        for name, value in (("min_sqnr_db", min_sqnr_db), ("min_score", min_score)):
            if value is not None and (not isinstance(value, numbers.Real) or math.isnan(value)):
                raise TrtQuantError(f"`{name}` is {value!r:.40}", remedy="Pass a number.")
        if (metric is None) != (min_score is None) or not (metric is None or callable(metric)):
            raise TrtQuantError(
                "`metric` and `min_score` go together",
                remedy="Pass a function from a model to a score, and the lowest score to accept.",
            )
        return cls(
            _DEFAULT_SQNR_DB if min_sqnr_db is None and metric is None else min_sqnr_db, metric, min_score
        )

    def is_met(self, trial: nn.Module, baseline: Baseline | None) -> bool:
        if baseline and self.min_sqnr_db is not None and decibels(baseline.noise(trial)) < self.min_sqnr_db:
            return False
        return self.metric is None or score_of(trial, self.metric) >= self.min_score  # type: ignore[operator]

    def check_within_reach(self, float_model: nn.Module) -> None:
        if self.metric is not None and not self.is_met(float_model, None):
            raise TrtQuantError(
                f"{self.describe()} is out of reach: the best figure is {self.measure(float_model, None)}, "
                "which is the float model's",
                remedy="Lower min_score. A higher score must mean a better model, so negate a loss.",
            )

    def describe(self) -> str:
        return _figures(self.min_sqnr_db, self.min_score)

    def measure(self, trial: nn.Module, baseline: Baseline | None) -> str:
        return _figures(
            None if self.min_sqnr_db is None or baseline is None else decibels(baseline.noise(trial)),
            None if self.metric is None else score_of(trial, self.metric),
        )


def _figures(sqnr_db: float | None, score: float | None) -> str:
    parts = (sqnr_db is not None and f"{sqnr_db:.1f} dB", score is not None and f"a score of {score:.6g}")
    return " and ".join(part for part in parts if part)


class _Option(NamedTuple):
    candidate: QuantizedGroup
    cost: float
    noise: float


@dataclass(frozen=True)
class Search:
    """Chooses one of each group's candidates, among which is float.

    Attributes:
        cost: What to minimize, summed over the groups.
        noise: The relative noise that a candidate adds to the model's outputs.
        build: Returns a model to measure a choice on.
        min_gain: A less accurate candidate must be cheaper by this factor.
        most_refined: With a metric, how many groups are also tried one at a time. None means all.
        may_stay_float: Whether all float is an answer, and not an error, if nothing else meets the budget.
    """

    cost: Callable[[QuantizedGroup], float]
    noise: Callable[[QuantizedGroup], float]
    build: Callable[[Choice], nn.Module]
    budget: Budget
    baseline: Baseline | None
    progress: Progress
    min_gain: float = 1.0
    most_refined: int | None = None
    may_stay_float: bool = False

    def run(self, candidates: Sequence[Sequence[QuantizedGroup]]) -> Choice:
        options = [self._options(group) for group in candidates]
        cheapest = [group[-1].candidate for group in options]
        if all(one.is_float for one in cheapest) or self.meets_budget(cheapest):
            return cheapest
        choice = self._bisect(options)
        if self.budget.metric is not None:
            choice = self._refine(choice, options)
        if all(one.is_float for one in choice) and not self.may_stay_float:
            raise self._out_of_reach(options)
        return choice

    def meets_budget(self, choice: Choice) -> bool:
        count = sum(not one.is_float for one in choice)
        self.progress.detail(f"trying {count} of {len(choice)} groups of layers quantized")
        return self.budget.is_met(self.build(choice), self.baseline)

    def _options(self, candidates: Sequence[QuantizedGroup]) -> list[_Option]:
        """Return the candidates from float to the cheapest, without those that a more accurate one beats."""
        options: list[_Option] = []
        for one in sorted(candidates, key=lambda one: (not one.is_float, one.error, self.cost(one))):
            if not options:
                options.append(_Option(one, self.cost(one), 0.0))
            elif self.cost(one) * self.min_gain < options[-1].cost:
                self.progress.detail(f"measuring {one.describe()}")
                options.append(_Option(one, self.cost(one), self.noise(one) + _TIE_BREAK * len(options)))
        return [option for option in options if math.isfinite(option.noise)]

    def _bisect(self, options: list[list[_Option]]) -> Choice:
        """Return the cheapest choice on the Pareto frontier that meets the budget, or else all float."""
        count, choice_at = _pareto_frontier(options)
        missed, met = -1, count - 1
        while met - missed > 1:
            middle = (missed + met) // 2
            missed, met = (missed, middle) if self.meets_budget(choice_at(middle)) else (middle, met)
        return choice_at(met)

    def _refine(self, choice: Choice, options: list[list[_Option]]) -> Choice:
        """Try each group's cheaper options on their own, since a metric need not follow the noise."""
        cheaper = [
            [option for option in group if option.cost < self.cost(chosen)]
            for group, chosen in zip(options, choice, strict=True)
        ]
        indices = list(range(len(options)))
        if self.most_refined is not None:
            indices.sort(key=lambda index: options[index][-1].cost - self.cost(choice[index]))
        for index in sorted(indices[: self.most_refined], key=lambda index: -options[index][0].cost):
            for option in cheaper[index]:
                trial = [*choice[:index], option.candidate, *choice[index + 1 :]]
                if not self.meets_budget(trial):
                    break
                choice = trial
        return choice

    def _out_of_reach(self, options: list[list[_Option]]) -> TrtQuantError:
        finest = [min(group[1:], key=lambda option: option.noise) for group in options if group[1:]]
        gentlest = min(finest, key=lambda option: option.noise).candidate
        alone, together = (
            self.budget.measure(self.build(choice), self.baseline)
            for choice in ([gentlest], [option.candidate for option in finest])
        )
        return TrtQuantError(
            f"{self.budget.describe()} is out of reach: the best figure is {alone}, with only "
            f"{gentlest.describe()}. With every weight in its finest format it is {together}",
            remedy="Lower the budget, or compile the float model.",
        )


def _pareto_frontier(options: list[list[_Option]]) -> tuple[int, Callable[[int], Choice]]:
    """Find the frontier of cost and summed noise, ordered from the cheapest choice to all float.

    Returns the number of choices on it, and a function from an index to a choice.
    """
    costs, noises = np.zeros(1), np.zeros(1)
    survivors = []
    for group in options:
        costs = np.add.outer(costs, [option.cost for option in group]).ravel()
        noises = np.add.outer(noises, [option.noise for option in group]).ravel()
        order = np.lexsort((noises, costs))
        order = order[noises[order] < np.minimum.accumulate(np.r_[np.inf, noises[order][:-1]])]
        if len(order) > _FRONTIER_POINTS:
            steps = np.geomspace(costs[order[0]], costs[order[-1]], _FRONTIER_POINTS)
            order = order[np.unique(np.searchsorted(costs[order], steps, side="right") - 1)]
        costs, noises = costs[order], noises[order]
        survivors.append(order)

    def choice_at(index: int) -> Choice:
        choice = []
        for group, order in zip(reversed(options), reversed(survivors), strict=True):
            index, picked = divmod(int(order[index]), len(group))
            choice.append(group[picked].candidate)
        return choice[::-1]

    return len(costs), choice_at
