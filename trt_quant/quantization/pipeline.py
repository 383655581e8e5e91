"""Quantizes a float model by a recipe: calibrate and round block by block, then keep the budget."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import nn

from trt_quant.common.context import isolated
from trt_quant.common.progress import Progress, track
from trt_quant.data.batches import Batch
from trt_quant.detection.borrowing import unwrap
from trt_quant.errors import MissingFormatError, TrtQuantError, TrtQuantWarning
from trt_quant.ir.graph import clean_path
from trt_quant.quality.noise import Baseline, decibels
from trt_quant.quantization import half_precision, schemes, search, state
from trt_quant.quantization.calibration import (
    Calibration,
    Group,
    Part,
    Usage,
    compute_device,
    on_gpu_if_it_fits,
)
from trt_quant.quantization.legacy import quantize_linear_layers
from trt_quant.quantization.recipe import AUTO, WEIGHTS_ONLY, WITH_ACTIVATIONS, Recipe
from trt_quant.quantization.schemes import FLOAT, SCHEMES, Scheme
from trt_quant.quantization.search import Budget
from trt_quant.quantization.sensitivity import sensitivities
from trt_quant.quantization.smoothing import Producers
from trt_quant.quantization.solver import Rounded, Solver
from trt_quant.quantization.state import Plan
from trt_quant.quantization.weights import find_weights
from trt_quant.targets import capabilities
from trt_quant.targets.toolchain import TargetSpec, Toolchain, parse_targets

_CHECKED_BATCHES = 1
# Sixteen bits may add half of the quantized model's own noise, or else stay 50 dB below the signal.
_NOISE_GROWTH, _NEGLIGIBLE_NOISE = 1.5, 1e-5
_RUINED_DB = 3.0


def quantize_model(
    model: nn.Module,
    recipe: Recipe,
    target: TargetSpec = None,
    batches: Sequence[Batch] = (),
    extra: Sequence[Batch] = (),
) -> nn.Module:
    """Return a quantized copy.

    `batches` are the recipe's data, or stand in for data that it lacks. `extra` ones only add to the
    statistics that the weights are fitted to.
    """
    if recipe.as_torchao:
        scheme = SCHEMES[recipe.format]
        entry = "int4/32" if recipe.format == "int4" else scheme.entry
        return quantize_linear_layers(model, entry, per_token_inputs=scheme.rounds_input)
    with isolated():
        return _Job(model, recipe, target, batches or extra, extra if batches else ()).run()


class _Job:
    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        target: TargetSpec,
        batches: Sequence[Batch],
        extra: Sequence[Batch],
    ) -> None:
        self.weights = find_weights(model)
        self.model, self.recipe, self.batches, self.extra = unwrap(model), recipe, batches, extra
        self.budget = (
            Budget.read(recipe.min_sqnr_db, recipe.metric, recipe.min_score) if recipe.has_budget else None
        )
        self.toolchain = _toolchain(recipe, target)
        # Made-up inputs can rank the weights, but would give activations the wrong ranges.
        self.weights_only = recipe.format in WEIGHTS_ONLY or recipe.data is None
        # An adapter that is small or inactive would pass a fold's trial, and then read rescaled channels.
        self.has_adapters = any("lora_A" in module._modules for module in self.model.modules())
        self.progress, self.plan, self.peak = Progress(), Plan(), half_precision.Peak()
        self.solved: dict[Group, list[Rounded]] = {}
        self.times: dict[Group, list[float]] = {}

    def run(self) -> nn.Module:
        if self.budget is not None:
            self.budget.check_within_reach(self._trial(self.plan))
        baseline, gains = None, {}
        with self.progress.stage("quantize"):
            if self.batches:
                calibration = Calibration(self.model, self.weights, [*self.batches, *self.extra], self.peak)
                baseline = Baseline(
                    calibration.model, self.batches[: None if self.budget else _CHECKED_BATCHES]
                )
                # A part that is left open would keep the lock on borrowed models.
                with contextlib.closing(calibration.parts(self.progress)) as parts:
                    for part in parts:
                        self._solve(part.groups, calibration.model, part)
                if self.budget is not None:
                    gains = sensitivities(calibration.model, self.weights, self.batches)
                del calibration
            else:
                for weight in track(self.progress, self.weights, "weight"):
                    self._solve([Group((weight,), Usage())])
        self._check_coverage()
        with self.progress.stage("check" if self.budget is None else "choose"):
            if self.budget is None:
                plan = self.plan.with_groups(found[0] for found in self.solved.values())
                plan = plan if baseline is None else self._checked(plan, baseline)
            else:
                by_group = {group: sum(gains.get(w, 1.0) for w in group.weights) for group in self.solved}
                plan = self._within(self.budget, by_group, baseline)
        return state.finish(self.model, self.weights, plan, self.recipe.format)

    def _solve(
        self, groups: Iterable[Group], copy: nn.Module | None = None, part: Part | None = None
    ) -> None:
        """Choose all the part's factors, and then round: a weight may absorb a later layer's factor."""
        producers = Producers(copy, part) if copy is not None and part is not None else None
        solvers = {Solver(group, compute_device(self.model)): self._ladder(group) for group in groups}
        for solver, ladder in solvers.items():
            if producers and solver.wants_factor(ladder[0]):
                absorbing = None if self.has_adapters else producers.of(solver.group)
                solver.choose_factor(ladder[0], absorbing is not None)
                if not absorbing and solver.factor is not None and not producers.allows_product(solver.group):
                    solver.factor = None
                if absorbing and solver.factor is not None:
                    factor = solver.factor.cpu()
                    self.plan.columns.update({weight.name: factor for weight in solver.group.weights})
                    for name in map(clean_path, absorbing):
                        self.plan.rows[name] = self.plan.rows.get(name, 1) * factor
        for solver, ladder in solvers.items():
            # The statistics are what takes the memory.
            group = dataclasses.replace(solver.group, statistics=None)
            self.solved[group] = [solver.solve(scheme, self.plan.rows) for scheme in ladder]
            if self.budget is not None:
                times = [self._time(group, scheme) for scheme in ladder]
                is_named = self.recipe.format != AUTO
                self.times[group] = search.never_faster_when_wider(times) if is_named else times

    def _ladder(self, group: Group) -> list[Scheme]:
        ladder = schemes.ladder(group, self.recipe.format, self.toolchain, weights_only=self.weights_only)
        if self.recipe.format == AUTO:
            in_float = self._time(group, FLOAT)
            return [scheme for scheme in ladder if scheme == FLOAT or self._time(group, scheme) < in_float]
        return ladder if self.budget else ladder[:1]

    def _time(self, group: Group, scheme: Scheme) -> float:
        assert self.toolchain is not None
        # Made-up inputs don't show how many rows a call has, and weights alone pay off for few.
        decoding = self.recipe.decoding or self.recipe.data is None
        return schemes.estimate_ms(
            group, scheme, self.toolchain, len(self.batches) + len(self.extra), decoding=decoding
        )

    def _trial(self, plan: Plan) -> nn.Module:
        trial = plan.apply(self.model, self.weights)
        # A metric feeds the model from the device that the user's model is on.
        return trial if self.recipe.metric else on_gpu_if_it_fits(trial)

    @property
    def _may_narrow(self) -> bool:
        return not (self.weights_only or self.recipe.keeps_type)

    def _checked(self, plan: Plan, baseline: Baseline) -> Plan:
        """Run the result once, and narrow it if that adds little noise."""
        noise = baseline.noise(self._trial(plan))
        if decibels(noise) < _RUINED_DB:
            figure = f"{decibels(noise):.1f} dB above its noise" if math.isfinite(noise) else "not finite"
            _warn(f"in {self.recipe.format} the model's output is {figure}. Use a wider recipe, or 'auto'.")

        def is_good(dtype: torch.dtype) -> bool:
            found = baseline.noise(self._trial(dataclasses.replace(plan, dtype=dtype)))
            return found < max(_NOISE_GROWTH * noise, _NEGLIGIBLE_NOISE)

        return self._narrowed(plan, is_good)

    def _narrowed(self, plan: Plan, is_good: Callable[[torch.dtype], bool]) -> Plan:
        dtype = half_precision.choose_type(self.model, self.peak.value, is_good) if self._may_narrow else None
        return dataclasses.replace(plan, dtype=dtype)

    def _within(self, budget: Budget, gains: dict[Group, float], baseline: Baseline | None) -> Plan:
        # Sixteen bits must leave most of the budget to the formats.
        strict = dataclasses.replace(budget, min_sqnr_db=budget.min_sqnr_db and budget.min_sqnr_db + 6)
        plan = self._narrowed(
            self.plan,
            lambda dtype: strict.is_kept(self._trial(dataclasses.replace(self.plan, dtype=dtype)), baseline),
        )

        def build(choice: search.GroupChoice) -> nn.Module:
            return self._trial(plan.with_groups(choice.values()))

        choice = search.widen(self.solved, self.times, gains, build, budget, baseline, self.progress)
        return plan.with_groups(choice.values())

    def _check_coverage(self) -> None:
        """Say which layers the recipe could not reach, and refuse if that is all of them."""
        name, toolchain = self.recipe.format, self.toolchain
        if toolchain is None:
            return
        where = f"{toolchain.name} on sm{toolchain.oldest}"
        firsts = {group: found[0].scheme for group, found in self.solved.items()}
        has_convolutions = any(g.weights[0].kind != "matrix" and g.weights[0].groups == 1 for g in firsts)
        missing = (
            name == "w8a8"
            and has_convolutions
            and capabilities.missing_kernel("int8", "convolution", toolchain)
        )
        is_all_float = all(scheme == FLOAT for scheme in firsts.values())
        if is_all_float and name == AUTO:
            _warn(f"no layer should be faster quantized with {where}, so all stay float.")
        elif is_all_float:
            remedy = "Use w8a8-fp8 from sm89 on, or compile" if missing else "Compile"
            raise TrtQuantError(
                f"none of its layers has a kernel for {name} with {where}",
                where=type(self.model).__name__,
                remedy=f"{remedy} the model in FP16.",
            )
        if missing:
            _warn(f"{where} has no INT8 convolution, so those stay float. From sm89 on, w8a8-fp8 has one.")
        unseen = [g.weights[0] for g in firsts if not g.usage.tensors]
        unseen = [weight for weight in unseen if not (weight.is_table or weight.is_stack)]
        if unseen and name in WITH_ACTIVATIONS:
            more = f" and {len(unseen) - 1} more" if unseen[1:] else ""
            _warn(f"the data never calls {unseen[0].name}{more} as a layer, so their inputs stay float.")


def _warn(message: str) -> None:
    warnings.warn(message, TrtQuantWarning, stacklevel=2)


def _toolchain(recipe: Recipe, target: TargetSpec) -> Toolchain | None:
    """Return what the model will be built with; None if the recipe does not depend on that."""
    toolchain, architectures, are_candidates = None, parse_targets(target), False
    if recipe.has_budget or recipe.format not in WEIGHTS_ONLY:
        from trt_quant.upstream.toolchain import choose_toolchain

        toolchain, are_candidates = choose_toolchain(target, builds=False)
        architectures = toolchain.architectures
    if recipe.format == AUTO:
        return toolchain
    family, is_rtx = SCHEMES[recipe.format].format.family, toolchain is None or toolchain.rtx
    having = tuple(one for one in architectures if capabilities.has_type(family, one, is_rtx))
    if having != architectures and not are_candidates:
        raise MissingFormatError(
            f"sm{min(architectures)} has no {family.upper()}",
            where=recipe.format,
            remedy=f"Target sm{capabilities.FIRST_ARCHITECTURE[family]} or later, or use int8 or w8a8.",
        )
    return toolchain and dataclasses.replace(toolchain, architectures=having)
