"""Mixed-precision search: the cheapest format for each layer that keeps the accuracy budget.

The noise that different layers add is nearly independent, so it is summed. The sums only rank the choices:
whether one keeps the budget is always measured.
"""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from torch import nn

from trt_quant.common.progress import Progress
from trt_quant.data.batches import Batch
from trt_quant.data.running import score_of
from trt_quant.errors import TrtQuantError
from trt_quant.formats import PackedWeight
from trt_quant.quality.noise import Baseline, decibels, energy
from trt_quant.quantization import rtn
from trt_quant.quantization.calibration import Group
from trt_quant.quantization.schemes import FLOAT
from trt_quant.quantization.solver import Rounded
from trt_quant.quantization.weights import Weight, copy_model
from trt_quant.targets import limits
from trt_quant.targets.toolchain import Toolchain

_DEFAULT_SQNR_DB = 30.0
_FRONTIER_POINTS = 4096

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

Choice = Mapping[Weight, str]
"""A format's name for each weight. One that is left out stays float."""

_GROUPS_TRIED_ALONE = 16
# The estimate can't tell smaller gains apart, so they are not worth any noise.
_WORTHWHILE_GAIN = 1.02

GroupChoice = Mapping[Group, Rounded]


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

    def is_kept(self, trial: nn.Module, baseline: Baseline | None) -> bool:
        if baseline and self.min_sqnr_db is not None and decibels(baseline.noise(trial)) < self.min_sqnr_db:
            return False
        return self.metric is None or score_of(trial, self.metric) >= self.min_score  # type: ignore[operator]

    def check_within_reach(self, float_model: nn.Module) -> None:
        if self.metric is not None and not self.is_kept(float_model, None):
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


@dataclass(frozen=True)
class Option(Generic[_Value]):
    """One way to store or run something. `cost` is its bytes or its time."""

    value: _Value
    cost: float
    noise: float


def cheapest_kept(
    options: Mapping[_Key, Sequence[Option[_Value]]], is_kept: Callable[[dict[_Key, _Value]], bool]
) -> dict[_Key, _Value]:
    """Bisect the Pareto frontier for the cheapest choice that keeps the budget, or else all float."""
    count, choice_at = _frontier(options)
    missed, kept = -1, count - 1
    while kept - missed > 1:
        middle = (missed + kept) // 2
        missed, kept = (missed, middle) if is_kept(choice_at(middle)) else (middle, kept)
    return choice_at(kept)


def _frontier(
    options: Mapping[_Key, Sequence[Option[_Value]]],
) -> tuple[int, Callable[[int], dict[_Key, _Value]]]:
    """Find the Pareto frontier of cost and summed noise, ordered from the cheapest choice to all float.

    Returns the number of choices on it, and a function from an index to a choice.
    """
    costs, noises = np.zeros(1), np.zeros(1)
    survivors = []
    for found in options.values():
        costs = np.add.outer(costs, [option.cost for option in found]).ravel()
        noises = np.add.outer(noises, [option.noise for option in found]).ravel()
        order = np.lexsort((noises, costs))
        order = order[noises[order] < np.minimum.accumulate(np.r_[np.inf, noises[order][:-1]])]
        if len(order) > _FRONTIER_POINTS:
            steps = np.geomspace(costs[order[0]], costs[order[-1]], _FRONTIER_POINTS)
            order = order[np.unique(np.searchsorted(costs[order], steps, side="right") - 1)]
        costs, noises = costs[order], noises[order]
        survivors.append(order)

    def choice_at(index: int) -> dict[_Key, _Value]:
        choice = {}
        for (key, found), order in zip(reversed(list(options.items())), reversed(survivors), strict=True):
            index, picked = divmod(int(order[index]), len(found))
            choice[key] = found[picked].value
        return choice

    return len(costs), choice_at


def shrink_each(
    choice: dict[_Key, _Value],
    options: Mapping[_Key, Sequence[Option[_Value]]],
    is_kept: Callable[[dict[_Key, _Value]], bool],
) -> dict[_Key, _Value]:
    """Try cheaper options for each key in turn, the costliest first: a metric need not follow the noise."""
    for key, found in sorted(options.items(), key=lambda item: -item[1][0].cost):
        for option in found[[option.value for option in found].index(choice[key]) + 1 :]:
            if not is_kept({**choice, key: option.value}):
                break
            choice = {**choice, key: option.value}
    return choice


class Trials:
    """Evaluates choices of formats on a copy of the model.

    A weight is swapped for its rounded values in float, so a trial costs no more than a run of the float
    model.
    """

    def __init__(
        self, model: nn.Module, weights: list[Weight], batches: list[Batch], toolchain: Toolchain
    ) -> None:
        self.weights, self.toolchain = weights, toolchain
        self._model, self._twins = copy_model(model, weights)
        self._packed: dict[tuple[Weight, str], PackedWeight] = {}
        self._current = dict.fromkeys(weights, rtn.FLOAT)
        self.baseline = Baseline(self._model, batches)

    def packed(self, weight: Weight, name: str) -> PackedWeight:
        if (weight, name) not in self._packed:
            self._packed[weight, name] = rtn.pack_searched(weight, name)
        return self._packed[weight, name]

    def bytes_of(self, weight: Weight, name: str) -> int:
        if name == rtn.FLOAT:
            return weight.parameter.nbytes
        return rtn.stored_bytes(weight, self.packed(weight, name), self.toolchain)

    def weight_error(self, weight: Weight, name: str) -> float:
        return energy(self.packed(weight, name)().float() - weight.parameter.float())

    def noise(self, choice: Choice) -> float:
        return self.baseline.noise(self.model(choice))

    def model(self, choice: Choice) -> nn.Module:
        """Return the one copy, with these formats until the next call."""
        for weight, twin in self._twins.items():
            name = choice.get(weight, rtn.FLOAT)
            if name != self._current[weight]:
                twin.data = weight.parameter.detach() if name == rtn.FLOAT else self.packed(weight, name)()
                self._current[weight] = name
        return self._model


def search(trials: Trials, budget: Budget, progress: Progress) -> Choice:
    formats = rtn.formats_of(trials.toolchain)
    budget.check_within_reach(trials.model({}))
    options: dict[Weight, list[Option[str]]] = {}
    with progress.stage("measure"):
        for number, weight in enumerate(trials.weights, 1):
            progress.detail(f"weight {number} of {len(trials.weights)}, {weight.name}")
            options[weight] = _measure_options(trials, weight, formats)
    # The batches say nothing about a weight that they never reach, so it gets the finest format.
    unseen = {w: found[1].value for w, found in options.items() if found[1:] and not found[-1].noise}
    options = {weight: found for weight, found in options.items() if weight not in unseen}

    def is_kept(choice: Choice) -> bool:
        progress.detail(f"trying {_bytes(trials, choice) / 1e6:.2f} MB of weights")
        return budget.is_kept(trials.model(choice), trials.baseline)

    with progress.stage("choose"):
        choice: Choice = cheapest_kept(options, lambda tried: is_kept({**unseen, **tried}))
        if budget.metric is not None:
            choice = shrink_each(dict(choice), options, lambda tried: is_kept({**unseen, **tried}))
        if all(name == rtn.FLOAT for name in choice.values()):
            raise _out_of_reach(trials, options, budget)
        # A metric may reach weights that the batches don't.
        choice = {**unseen, **choice} if not unseen or is_kept({**unseen, **choice}) else choice
        for uniform in _uniform_choices(trials, formats):
            if _plan_bytes(trials, uniform) < _plan_bytes(trials, choice) and is_kept(uniform):
                choice = uniform
    return choice


def _measure_options(trials: Trials, weight: Weight, formats: Sequence[str]) -> list[Option[str]]:
    """Measure the size and noise of each useful format for a weight, from float to the smallest.

    A format is useful only if it rounds the weight more accurately than every smaller one.
    """
    as_float = Option(rtn.FLOAT, trials.bytes_of(weight, rtn.FLOAT), 0.0)
    suited = [name for name in formats if rtn.suits(weight, name)]
    options, least_error = [], math.inf
    for size, error, name in sorted(
        (trials.bytes_of(weight, n), trials.weight_error(weight, n), n) for n in suited
    ):
        if error < least_error and size < as_float.cost:
            least_error = error
            options.append(Option(name, size, trials.noise({weight: name})))
    return [as_float, *(option for option in reversed(options) if math.isfinite(option.noise))]


def _uniform_choices(trials: Trials, formats: Sequence[str]) -> list[Choice]:
    return [{w: name if rtn.suits(w, name) else "int8" for w in trials.weights} for name in formats]


def _bytes(trials: Trials, choice: Choice) -> int:
    return sum(trials.bytes_of(weight, choice.get(weight, rtn.FLOAT)) for weight in trials.weights)


def _plan_bytes(trials: Trials, choice: Choice) -> int:
    """Estimate the plan's size: the weights, plus a kernel for each pair of format and shape."""
    kernels = {(name, w.parameter.shape) for w, name in choice.items() if name != rtn.FLOAT}
    # Siblings such as query, key and value merge by format, so each further mixture has kernels of its own.
    siblings = itertools.groupby(trials.weights, lambda w: (w.name.rsplit(".", 2)[0], w.parameter.shape))
    runs = ((shape, tuple(choice.get(w, rtn.FLOAT) for w in run)) for (_, shape), run in siblings)
    mixtures = {(shape, formats) for shape, formats in runs if len(formats) > 1}
    further = len(mixtures) - len({shape for shape, _ in mixtures})
    return _bytes(trials, choice) + (len(kernels) + further) * limits.KERNEL_SOURCE_BYTES


def _out_of_reach(trials: Trials, options: dict[Weight, list[Option[str]]], budget: Budget) -> TrtQuantError:
    gentlest = {
        weight: min(found[1:], key=lambda o: o.noise) for weight, found in options.items() if found[1:]
    }
    if not gentlest:
        return TrtQuantError(
            "no weight that could be made smaller has an effect on the outputs",
            remedy="Pass batches that reach the model's layers.",
        )
    weight, option = min(gentlest.items(), key=lambda item: item[1].noise)
    everything = {weight: option.value for weight, option in gentlest.items()}
    best, finest = (
        budget.measure(trials.model(choice), trials.baseline)
        for choice in ({weight: option.value}, everything)
    )
    return TrtQuantError(
        f"{budget.describe()} is out of reach: the best figure is {best}, with only {weight.name} in "
        f"{option.value}. With every weight in its finest format it is {finest}",
        remedy="Lower the budget, or compile the float model.",
    )


def widen(
    solved: Mapping[Group, Sequence[Rounded]],
    times: Mapping[Group, Sequence[float]],
    gains: Mapping[Group, float],
    build: Callable[[GroupChoice], nn.Module],
    budget: Budget,
    baseline: Baseline | None,
    progress: Progress,
) -> GroupChoice:
    """Choose among each group's schemes, whose estimated times are in `times`.

    A group's noise at the outputs is taken to be its own error times its gain. That only ranks the choices:
    whether one keeps the budget is measured.
    """
    options = {group: _options(found, times[group], gains[group]) for group, found in solved.items()}

    def is_kept(choice: GroupChoice) -> bool:
        wide = sum(rounded.scheme == FLOAT for rounded in choice.values())
        progress.detail(f"trying {len(choice) - wide} of {len(choice)} groups of layers quantized")
        return budget.is_kept(build(choice), baseline)

    fastest = {group: found[-1].value for group, found in options.items()}
    if not any(found[1:] for found in options.values()) or is_kept(fastest):
        return fastest
    choice = cheapest_kept(options, is_kept)
    if budget.metric is not None:
        # A metric need not follow the noise. Each try runs it, so only the largest savings get one.
        def saving(group: Group) -> float:
            return next(o.cost for o in options[group] if o.value is choice[group]) - options[group][-1].cost

        largest = sorted(options, key=saving, reverse=True)[:_GROUPS_TRIED_ALONE]
        choice = shrink_each(choice, {group: options[group] for group in largest}, is_kept)
    if all(rounded.scheme == FLOAT for rounded in choice.values()):
        group = min((one for one in options if options[one][1:]), key=lambda one: options[one][1].noise)
        best = budget.measure(build({**choice, group: options[group][1].value}), baseline)
        raise TrtQuantError(
            f"{budget.describe()} is out of reach: the best figure is {best}, with only "
            f"{group.weights[0].module_name} quantized",
            remedy="Lower the budget, or compile the float model.",
        )
    return choice


def _options(found: Sequence[Rounded], times: Sequence[float], gain: float) -> list[Option[Rounded]]:
    """Return the useful options from float to the fastest: each is faster than all that are more exact."""
    options: list[Option[Rounded]] = []
    for rounded, time in sorted(
        zip(found, times, strict=True), key=lambda p: (p[0].scheme != FLOAT, p[0].error)
    ):
        if not options or time * _WORTHWHILE_GAIN < options[-1].cost:
            options.append(Option(rounded, time, gain * rounded.error + 1e-20 * len(options)))
    return options


def never_faster_when_wider(times: Sequence[float]) -> list[float]:
    """Make the times rise along a named recipe's ladder, so that it is left only for the budget's sake."""
    rising: list[float] = []
    for time in times:
        rising.append(max(time, rising[-1] * _WORTHWHILE_GAIN**2) if rising else time)
    return rising
