"""`autoquant`: weight-only RTN in mixed formats, searched for the fewest bytes within a budget."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from trt_quant.common.files import FilePath
from trt_quant.common.progress import Progress, track
from trt_quant.data.batches import Batch
from trt_quant.errors import TrtQuantError
from trt_quant.formats import PackedWeight
from trt_quant.formats.state import QuantizationState
from trt_quant.quality.noise import Baseline, energy
from trt_quant.quantization import legacy, rtn
from trt_quant.quantization.choice_file import read_choice, write_choice
from trt_quant.quantization.schemes import FLOAT, Scheme
from trt_quant.quantization.search import Budget, Choice, Search
from trt_quant.quantization.solver import QuantizedGroup
from trt_quant.quantization.state import apply_state, with_checksums
from trt_quant.quantization.weights import Weight, copy_model
from trt_quant.targets import capabilities, limits
from trt_quant.targets.quirks import Quirk
from trt_quant.targets.toolchain import TargetSpec, Toolchain
from trt_quant.upstream.toolchain import choose_toolchain


def quantize_smallest(
    model: nn.Module,
    weights: list[Weight],
    batches: list[Batch],
    budget: Budget,
    target: TargetSpec,
    save_choice: FilePath | None,
) -> nn.Module:
    choice = _smallest_choice(model, weights, batches, budget, choose_toolchain(target, builds=False)[0])
    if save_choice is not None:
        formats = {one.weights[0]: one.scheme.weight_format for one in choice}
        write_choice(save_choice, weights, formats, is_searched=True)
    return _quantized(model, weights, {w.name: packed for one in choice for w, packed in one.packed.items()})


def apply_choice_file(
    model: nn.Module, weights: list[Weight], file: FilePath, target: TargetSpec, save_choice: FilePath | None
) -> nn.Module:
    toolchain = None if target is None else choose_toolchain(target, builds=False)[0]
    formats, is_searched = read_choice(file, weights, toolchain)
    if save_choice is not None:
        write_choice(save_choice, weights, formats, is_searched)
    pack: Any = rtn.pack if is_searched else legacy.pack_absmax
    return _quantized(
        model, weights, {w.name: pack(w, name) for w, name in formats.items() if name != rtn.FLOAT}
    )


def _quantized(model: nn.Module, weights: list[Weight], packed: dict[str, PackedWeight]) -> nn.Module:
    return apply_state(with_checksums(QuantizationState(packed), weights), model, weights)


def _smallest_choice(
    model: nn.Module, weights: list[Weight], batches: list[Batch], budget: Budget, toolchain: Toolchain
) -> Choice:
    """Choose a format for each weight. Each is a group of its own."""
    weights = [weight for weight in weights if not weight.stays_float]
    trial, progress = _TrialModel(model, weights), Progress()
    baseline = Baseline(trial.with_choice([]), batches)
    budget.check_within_reach(trial.with_choice([]))
    size = functools.partial(_bytes, toolchain=toolchain)
    noise = functools.cache(lambda candidate: baseline.noise(trial.with_choice([candidate])))
    formats = _formats_of(toolchain)
    candidates: dict[Weight, dict[str, QuantizedGroup]] = {}
    searched: list[list[QuantizedGroup]] = []
    unreached: Choice = []
    with progress.stage("measure"):
        for weight in track(progress, weights, "weight"):
            candidates[weight] = {name: _rounded(weight, name) for name in formats if rtn.suits(weight, name)}
            as_float = QuantizedGroup((weight,), FLOAT)
            smaller = [one for one in candidates[weight].values() if size(one) < size(as_float)]
            if smaller and not noise(min(smaller, key=lambda one: (size(one), one.error))):
                # The batches say nothing about a weight that they never reach, so it gets the finest format.
                unreached.append(min(smaller, key=lambda one: (one.error, size(one))))
            else:
                searched.append([as_float, *smaller])

    def build(choice: Choice) -> nn.Module:
        return trial.with_choice([*unreached, *choice])

    with progress.stage("choose"):
        search = Search(size, noise, build, budget, baseline, progress)
        choice = search.run(searched)
        if all(one.is_float for one in choice):
            raise TrtQuantError(
                "no weight that could be made smaller has an effect on the outputs",
                remedy="Pass batches that reach the model's layers.",
            )
        choice += unreached
        # One format for all needs fewer kernels, which can outweigh the bytes that mixing saves.
        for name in formats:
            uniform = [own.get(name, own["int8"]) for own in candidates.values()]
            is_smaller = _plan_bytes(uniform, weights, toolchain) < _plan_bytes(choice, weights, toolchain)
            if is_smaller and search.meets_budget(uniform):
                choice = uniform
    return choice


class _TrialModel:
    """One copy of the model, with dequantized weights swapped in. So a trial costs only a float run."""

    def __init__(self, model: nn.Module, weights: list[Weight]) -> None:
        self._model, self._parameters = copy_model(model, weights)
        self._current: Mapping[Weight, PackedWeight] = {}

    def with_choice(self, choice: Choice) -> nn.Module:
        """Return the copy, which has these weights until the next call."""
        wanted = {weight: packed for one in choice for weight, packed in one.packed.items()}
        for weight, parameter in self._parameters.items():
            if (packed := wanted.get(weight)) is not self._current.get(weight):
                parameter.data = weight.parameter.detach() if packed is None else packed()
        self._current = wanted
        return self._model


def _formats_of(toolchain: Toolchain) -> list[str]:
    """Return the formats that all targets support. TensorRT documents no INT4 in blocks of 32."""
    return [
        name
        for name, format in rtn.FORMATS.items()
        if capabilities.has_type(format.family, toolchain.oldest, toolchain.rtx) and name != "int4/32"
    ]


def _rounded(weight: Weight, name: str) -> QuantizedGroup:
    packed = rtn.pack(weight, name)
    error = energy(packed().float() - weight.parameter.float())
    return QuantizedGroup((weight,), Scheme(name), {weight: packed}, error=error)


def _bytes(candidate: QuantizedGroup, toolchain: Toolchain) -> int:
    """Return a weight's size in a plan, with padded last blocks and any upcast of a table's FP8 scales."""
    (weight,) = candidate.weights
    if candidate.is_float:
        return weight.parameter.nbytes
    packed = candidate.packed[weight]
    size, format = packed.nbytes, packed.format
    if not format.is_microscaled:
        # A plan holds the scales in the weight's type.
        size += packed.scale.numel() * (packed.dtype.itemsize - packed.scale.itemsize)
    if format.is_blocked:
        padding = -packed.shape[-1] % format.block[-1]
        size += format.element.payload_bytes(math.prod(packed.shape[:-1]) * padding)
    if format.is_microscaled and weight.is_table and Quirk.FOLDED_FP8 in toolchain.quirks:
        size += packed.scale.numel() * (packed.dtype.itemsize - 1)
    return size


def _plan_bytes(choice: Choice, weights: Sequence[Weight], toolchain: Toolchain) -> int:
    """Estimate the plan's size: the weights, plus a kernel for each pair of format and shape."""
    schemes = {one.weights[0]: one.scheme for one in choice}
    kernels = {(scheme, w.parameter.shape) for w, scheme in schemes.items() if scheme != FLOAT}
    # Siblings such as query, key and value merge by format, so each further mixture has kernels of its own.
    siblings = itertools.groupby(weights, lambda w: (w.name.rsplit(".", 2)[0], w.parameter.shape))
    runs = ((shape, tuple(schemes[weight] for weight in run)) for (_, shape), run in siblings)
    mixtures = {(shape, formats) for shape, formats in runs if len(formats) > 1}
    further = len(mixtures) - len({shape for shape, _ in mixtures})
    kernel_bytes = (len(kernels) + further) * limits.KERNEL_SOURCE_BYTES
    return sum(_bytes(one, toolchain) for one in choice) + kernel_bytes
