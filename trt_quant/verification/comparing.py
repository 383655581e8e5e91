"""Compares a compiled model with its source on the user's inputs and at other sizes."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from trt_quant.common.quiet import warn
from trt_quant.common.text import first_line
from trt_quant.errors import TrtQuantError
from trt_quant.report.verification import LayerCheck, LayerError, Verification
from trt_quant.runtime.artifact import Artifact
from trt_quant.signature.probe import Probe
from trt_quant.verification.measuring import ALL_NAN, LIMIT_DB, Comparison, judge, sqnr_db
from trt_quant.verification.recording import (
    EagerRun,
    after_batch_norm,
    float_values,
    record,
    record_export_branches,
)
from trt_quant.verification.reference import Roundings
from trt_quant.verification.replaying import Output, Place, Replay, outputs_by_keys
from trt_quant.verification.sizes import Resizer, Sizes

_NOT_RUN = Comparison(-LIMIT_DB, LIMIT_DB, "not checked: the model did not run this layer")

LAYER_KINDS = ("matmul", "convolution", "attention")

_REQUIRED_DB = {torch.float32: 70.0, torch.float16: 55.0, torch.bfloat16: 40.0}
# INT8's own noise is at 41 to 44 dB, so BF16's figure would let a lost Q/DQ through.
_INT8_LAYER_DB = 45.0
# The noise that models rounding is this far below what a value of the type must reach.
_NOISE_MARGIN_DB = 7.0
_NOISE_DRAWS = 8


def compare(
    model: nn.Module | ExportedProgram,
    artifact: Artifact,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    float_model: nn.Module | ExportedProgram | None = None,
    repair: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> Verification:
    """Compare the main program's networks with the model that it was compiled from.

    `repair` makes the arguments valid again after they were resized, if some index into others.
    """
    inputs = artifact.main.signature.flatten(args, kwargs)
    probes = list(dict.fromkeys(probe for engine in artifact.engines for probe in engine.probes))
    normalized = [] if float_model is None else [after_batch_norm(probe) for probe in probes]
    recording = record(model, args, kwargs, {*probes, *normalized}, roundings=Roundings.of(artifact))
    losses = {}
    if float_model is not None:
        in_float = float_values(float_model, args, kwargs, recording.values)
        actual = Replay(artifact.main, inputs, in_float).run()
        losses = {probe: sqnr_db(value, actual[probe]) for probe, value in in_float.items()}

    trial = run_trial(model, artifact, args, kwargs, recording, probes)
    verdicts = trial.verdicts | dict.fromkeys(trial.missing, _NOT_RUN)
    tried, skipped = (
        _try_other_sizes(model, artifact, inputs, recording, probes, repair, verdicts)
        if trial.passed
        else ([], [])
    )

    layers = [probe for probe in probes if probe in verdicts and probe.kind in LAYER_KINDS]
    others = [place for place in verdicts if place.kind not in LAYER_KINDS]
    names = _unique_names(layers) | _unique_names(others)
    if trial.missing:
        warn(
            f"the model did not run {len(trial.missing)} of the engine's layers, such as "
            f"{names[trial.missing[0]] or '(model)'}. Is it the model that was compiled?"
        )
    ranking = [LayerError(names[probe], probe.kind, figure) for probe, figure in losses.items()]
    return Verification(
        [LayerCheck(names[probe], probe.kind, *verdicts[probe]) for probe in layers],
        [LayerCheck(names[place], place.kind, *verdicts[place]) for place in others],
        sorted(ranking, key=lambda error: error.sqnr_db),
        sorted({layer.name for layer in artifact.report.layers} - {probe.module for probe in layers}),
        tried,
        skipped,
    )


def _try_other_sizes(
    model: nn.Module | ExportedProgram,
    artifact: Artifact,
    inputs: Sequence[Any],
    given: EagerRun,
    probes: Sequence[Probe],
    repair: Callable[[dict[str, Any]], dict[str, Any]],
    verdicts: dict[Place, Comparison],
) -> tuple[list[str], list[str]]:
    """Put each place's first failure at another size into `verdicts`. Return the shapes tried and skipped."""
    signature = artifact.main.signature
    leaves = pytree.tree_leaves((inputs, given.output, given.values))
    recorded = sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor))
    planned, tried, skipped = list[tuple[Resizer, Sizes]](), [], []
    for resizer in (Resizer(one, inputs, recorded) for one in signature.for_each_profile()):
        fitting, too_large = resizer.plan()
        planned += [(resizer, sizes) for sizes in fitting]
        skipped += [f"{resizer.describe(sizes)}: too large to simulate" for sizes in too_large]
    for resizer, sizes in planned:
        shapes = resizer.describe(sizes)
        args, kwargs = signature.as_call(repair(signature.arguments_from(resizer.resize(sizes))))
        try:
            recording = record(model, args, kwargs, set(probes), roundings=Roundings.of(artifact))
        except Exception as error:  # The resized values may be invalid, as an index beyond a smaller size is.
            skipped.append(f"{shapes}: the model fails there ({first_line(error):.120})")
            continue
        tried.append(shapes)
        # A module may run other layers at this size. Then only the values after it can be compared.
        comparable = [p for p in probes if recording.counts[p[:2]] == given.counts[p[:2]]]
        try:
            found = run_trial(model, artifact, args, kwargs, recording, comparable).verdicts
        except Exception as error:  # From the simulator, or from an operator that PyTorch runs.
            last = next(reversed(verdicts), Output(()))
            found = {last: Comparison(-LIMIT_DB, LIMIT_DB, f"the engine fails ({first_line(error)})")}
        for place, verdict in found.items():
            # NaN in both is the right answer to some sizes, such as a variance of one value.
            is_new_failure = not verdict.passed and verdict.problem != ALL_NAN
            if is_new_failure and (place not in verdicts or verdicts[place].passed):
                problem = f"at {shapes}: {verdict.problem or 'the agreement is too low'}"
                verdicts[place] = verdict._replace(problem=problem)
    return tried, skipped


def _unique_names(places: Iterable[Place]) -> dict[Place, str]:
    """Name each place by its module or keys. Those that share a name get ``#1``, ``#2`` and so on."""
    plain = {
        place: place.module
        if isinstance(place, Probe)
        else "output" + "".join(f"[{k!r}]" for k in place.keys)
        for place in places
    }
    counts = Counter(plain.values())
    numbers = {name: itertools.count(1) for name in counts}
    return {
        place: name if counts[name] == 1 else f"{name or '(model)'}#{next(numbers[name])}"
        for place, name in plain.items()
    }


@dataclass(frozen=True)
class Trial:
    """The verdict at each place, and the network's layers that the model did not run."""

    verdicts: dict[Place, Comparison]
    missing: list[Probe]

    @property
    def passed(self) -> bool:
        return not self.missing and all(verdict.passed for verdict in self.verdicts.values())


def run_trial(
    model: nn.Module | ExportedProgram,
    artifact: Artifact,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    recording: EagerRun,
    probes: Collection[Probe],
) -> Trial:
    """Compare the networks with the model's recorded run on these arguments, at the outputs and `probes`."""
    inputs = artifact.main.signature.flatten(args, kwargs)

    def compare(values: Mapping[Probe, Tensor]) -> Trial:
        replay = Replay(artifact.main, inputs, {probe: values[probe] for probe in probes if probe in values})
        missing = [p for p in probes if p.kind in (*LAYER_KINDS, "embedding") and p not in values]
        return Trial(_judge_all(artifact, replay, outputs_by_keys(recording.output)), missing)

    def on_the_branches_of_export() -> Trial | None:
        values = record_export_branches(model, args, kwargs, probes, recording, Roundings.of(artifact))
        return compare(values) if values else None

    try:
        trial = compare(recording.values)
    except TrtQuantError:
        # A value of another layer, such as one expert's, may fit a tensor's stated shape and no more.
        if (other := on_the_branches_of_export()) is None:
            raise
        return other
    return trial if trial.passed else on_the_branches_of_export() or trial


def _judge_all(artifact: Artifact, replay: Replay, outputs: dict[Place, Any]) -> dict[Place, Comparison]:
    actual = replay.run()
    if (count := len(actual) - len(replay.values)) != len(outputs):
        raise TrtQuantError(
            f"the model returns {len(outputs)} values, and the engine {count}",
            remedy="Pass the model that was compiled.",
        )
    expected: dict[Any, Any] = {**replay.values, **outputs}
    by_type = _required_db(artifact, [*replay.inputs, *outputs.values()])
    input_types = {layer.name: layer.input_type for layer in artifact.report.layers}

    def input_type(place: Place) -> str:
        if isinstance(place, Probe) and place.kind in ("matmul", "convolution"):
            return input_types.get(place.module) or ""
        return ""

    def judge_at(place: Place, tied: Sequence[Any] = (), perturbed: Sequence[Any] = ()) -> Comparison:
        required = max(by_type, _INT8_LAYER_DB) if input_type(place) == "int8" else by_type
        if place not in expected:
            return Comparison(-LIMIT_DB, required, "the model has no such output")
        # An MX scale is a power of two, so the division is exact and all implementations agree on ties.
        tied = () if input_type(place).startswith("mx") else tied
        others = ([run[place] for run in runs] for runs in (tied, perturbed))
        return judge(expected[place], actual[place], required, *others)

    def doubtful() -> set[Place]:
        """The floats that failed by an amount, which rounding may still explain."""
        failed = (place for place, v in verdicts.items() if not v.passed and v.sqnr_db > -LIMIT_DB)
        return {place for place in failed if verdicts[place].required_db < LIMIT_DB}

    verdicts = {
        place: judge_at(place)
        for place, value in actual.items()
        if value is not None or expected.get(place) is not None
    }
    # Other rounding can take the network where it fails, such as to an index out of range.
    with contextlib.suppress(TrtQuantError):
        if places := doubtful():
            # A library that multiplies by a reciprocal rounds some exact ties the other way, as a GPU may.
            tied = [replay.run(places, tie_bias=bias) for bias in (1, -1)]
            verdicts |= {place: judge_at(place, tied) for place in places}
        if places := doubtful():
            noise = 10 ** (-(by_type + _NOISE_MARGIN_DB) / 20)
            perturbed = [replay.run(places, noise=noise, seed=seed) for seed in range(_NOISE_DRAWS)]
            verdicts |= {place: judge_at(place, tied, perturbed) for place in places}
    return verdicts


def _required_db(artifact: Artifact, values: Sequence[Any]) -> float:
    """Return the agreement to require, by the coarsest float type in the networks and among these values."""
    types = {value.dtype for value in values if isinstance(value, Tensor)}
    for engine in artifact.engines:
        types |= {t.torch_dtype for t in engine.kept_network().tensors.values() if "float" in t.dtype}
    return min(_REQUIRED_DB[dtype] for dtype in (torch.float32, *types) if dtype in _REQUIRED_DB)
